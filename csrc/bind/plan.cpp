// This file binds the code in ../plan, which decides which documents go into which rows.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../plan/blend.h"
#include "../plan/block.h"
#include "../plan/deal.h"
#include "../plan/rest.h"
#include "../plan/work.h"
#include "arrays.h"

namespace mmdata {
namespace {

using Tokens = nb::ndarray<nb::ro, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Constructs a Shard that points into the given arrays, after checking that their sizes agree.
void make_shard(Shard* self, Tokens tokens, In<int64_t> offsets, uint32_t number, uint64_t split_key, bool has_cls_sep,
                std::string path, std::optional<In<uint32_t>> limits, std::optional<In<uint32_t>> records,
                Siblings siblings, std::optional<In<int64_t>> items, std::optional<In<uint32_t>> media,
                std::optional<In<uint32_t>> draws, uint32_t first_drawn) {
  require(tokens.dtype().code == uint8_t(nb::dlpack::dtype_code::UInt) && tokens.itemsize() <= 8,
          "tokens must be unsigned");
  require(offsets.size() >= 1 && offsets.size() <= UINT32_MAX, "a shard holds fewer than 2^32 documents");
  require(!limits || limits->size() + 1 == offsets.size(), "there must be a limit for each document");
  require(!records || records->size() + 1 == offsets.size(), "there must be a record for each document");
  require(!draws || draws->size() + 1 == offsets.size(), "there must be a draw for each document");
  require(!items || items->size() % 2 == 0, "an item is a beginning and an end");
  require(!media || media->nbytes() % sizeof(MediaRecord) == 0, "media must be whole records");
  const Item* first_item = items ? reinterpret_cast<const Item*>(items->data()) : nullptr;
  // Holding an array would keep its file mapped. So the shard holds the file itself, which is mapped only while it is
  // in use, and holds only those arrays that lie in other memory.
  const auto index_file = MappedFile::holding(offsets.data()), token_file = MappedFile::holding(tokens.data());
  const auto unless_in_file = [&](const std::optional<In<uint32_t>>& array) {
    return index_file && array && MappedFile::holding(array->data()) == index_file ? std::nullopt : array;
  };
  const std::tuple arrays(token_file ? Tokens() : tokens, index_file ? In<int64_t>() : offsets, limits,
                          unless_in_file(records), items, unless_in_file(media), unless_in_file(draws));
  new (self) Shard{tokens.data(),
                   int64_t(tokens.size()),
                   int(tokens.itemsize()),
                   offsets.data(),
                   limits ? limits->data() : nullptr,
                   records ? records->data() : nullptr,
                   uint32_t(offsets.size() - 1),
                   number,
                   split_key,
                   has_cls_sep,
                   siblings,
                   first_item,
                   first_item + (items ? items->size() / 2 : 0),
                   media ? reinterpret_cast<const MediaRecord*>(media->data()) : nullptr,
                   media ? media->nbytes() / sizeof(MediaRecord) : 0,
                   std::move(path),
                   std::make_shared<std::decay_t<decltype(arrays)>>(arrays),
                   index_file,
                   token_file};
  self->draws = draws ? draws->data() : nullptr;
  self->first_drawn = first_drawn;
}

void make_fim(Fim* self, uint64_t rate, uint64_t spm, uint32_t prefix, uint32_t middle, uint32_t suffix, int64_t bos,
              int64_t eos, bool cuts_characters, uint32_t spare, uint64_t key) {
  require(spare <= (Segment::kFim >> Segment::kFimShift) - Fim::kSentinels, "there are too many spare slots");
  new (self) Fim{rate, spm, prefix, middle, suffix, bos, eos, key, cuts_characters, spare};
}

void make_block(Block* self, std::vector<Shard> shards, std::pair<uint64_t, uint64_t> split, uint32_t seq_length,
                Overlong overlong, bool mlm, std::optional<Fim> fim, const Rest* rest, uint64_t key,
                std::vector<DocumentRange> documents, bool by_content, std::optional<uint32_t> mark) {
  require(seq_length > (fim ? fim->added_slots() : 0) && seq_length <= INT32_MAX, "seq_length is out of range");
  require(documents.empty() || documents.size() == shards.size(), "there must be a range for each shard");
  require(!fim || !mlm, "fill-in-the-middle is causal");
  nb::gil_scoped_release released;
  new (self) Block(std::move(shards), {split.first, split.second, std::move(documents), by_content, mark},
                   {seq_length, overlong, mlm, fim, key}, rest ? *rest : Rest{});
}

// Packs the segments [first, first + count) of the block's shuffle into rows.
Window shuffled_window(std::shared_ptr<Block> block, uint64_t first, uint32_t count, Packing packing, uint32_t align,
                       uint64_t key, uint64_t mask_key, std::optional<uint32_t> max_documents, bool mixes_lengths) {
  require(first <= block->size() && count <= block->size() - first, "the window lies outside the block");
  require(align > 0 && block->seq_length() % align == 0, "align must divide seq_length");
  nb::gil_scoped_release released;
  Window window{block, {}, mask_key, derive(key, 0), first, first + count};
  block->reading_lengths([&] {
    const uint32_t max_segments = max_documents.value_or(UINT32_MAX);
    window.rows =
        block->pack(window.shuffled_segments(), packing, mixes_lengths, align, max_segments, derive(key, first + 1));
  });
  return window;
}

// Returns a window with one segment in each row, in the block's own order.
Window ordered_window(std::shared_ptr<Block> block, uint64_t mask_key) {
  std::vector<uint64_t> numbers(block->size());
  std::iota(numbers.begin(), numbers.end(), 0);
  Window window{block, {}, mask_key};
  block->reading_lengths([&] { window.rows = block->pack(block->segments(numbers), Packing::none, false, 1, 2, 0); });
  return window;
}

std::pair<nb::bytes, std::map<uint32_t, int32_t>> taken_in(const Window& window, uint32_t rows) {
  const Taken taken = without_gil([&] { return taken_by(window, rows); });
  return {nb::bytes(taken.bits.data(), taken.bits.size()), taken.cuts};
}

// `key` is the one that `shuffled_window` was given.
Rest rest_in(const Block& block, const Rest* earlier, const std::vector<Gap>& gaps, uint64_t key, uint64_t first,
             uint64_t end, nb::bytes bits, std::map<uint32_t, int32_t> cuts) {
  const uint8_t* bytes = static_cast<const uint8_t*>(bits.data());
  const Taken taken{{bytes, bytes + bits.size()}, std::move(cuts)};
  nb::gil_scoped_release released;
  return rest_of(block, earlier ? *earlier : Rest{}, gaps, derive(key, 0), first, end, taken);
}

// Returns the shard's number, the document, the start and the length of each segment of a row.
std::vector<std::tuple<uint64_t, uint32_t, uint32_t, uint32_t>> segments_of(const Window& window, uint32_t row) {
  std::vector<std::tuple<uint64_t, uint32_t, uint32_t, uint32_t>> found;
  for (auto [i, end] = window.bounds(row, 1); i < end; ++i) {
    const Segment& segment = window.rows.segments[i];
    found.emplace_back(window.block->shard(segment.shard).number, segment.document, segment.start, segment.length);
  }
  return found;
}

std::vector<uint8_t> flags_of(const Window& window, uint32_t first, uint32_t count) {
  std::vector<uint8_t> found;
  for (auto [i, end] = window.bounds(first, count); i < end; ++i) found.push_back(window.rows.segments[i].flags);
  return found;
}

// Returns the fields of each row's Work, in one flat array.
Array<int64_t> work_in(const Window& window, uint32_t first, uint32_t count, uint32_t align, int64_t reach) {
  require(align > 0 && reach > 0, "align and reach must be positive");
  const std::vector<Work> found = without_gil([&] { return work_of(window, first, count, align, reach); });
  const int64_t* numbers = reinterpret_cast<const int64_t*>(found.data());
  return to_array(std::vector(numbers, numbers + found.size() * sizeof(Work) / sizeof(int64_t)));
}

// Assigns items to groups of equal size and similar cost. `costs` has the cost of each item's text and of its media.
Array<int64_t> deal(In<int64_t> costs, size_t groups) {
  const size_t count = costs.size() / 2;
  require(groups > 0 && count > 0 && count < 1 << 24 && costs.size() % (2 * groups) == 0,
          "the groups must be of one size");
  require(std::all_of(costs.data(), costs.data() + costs.size(),
                      [](uint64_t cost) { return cost <= 1 << Deal::kCostBits; }),
          "a cost is out of range");
  const Load* items = reinterpret_cast<const Load*>(costs.data());
  return to_array(without_gil([&] { return Deal(items, count, groups).groups(); }));
}

uint32_t segment_count(const Window& window, uint32_t first, uint32_t count) {
  const auto [begin, end] = window.bounds(first, count);
  return end - begin;
}

// Returns the document that follows a row, or nothing unless the row ends where a document does.
std::optional<uint64_t> successor_of(const Window& window, uint32_t row) {
  const Segment& last = window.rows.segments[window.bounds(row, 1).second - 1];
  std::optional<uint64_t> found;
  window.block->reading_lengths([&] {
    if (last.ends_document(window.block->shard(last.shard))) found = window.number_of(window.successor(&last));
  });
  return found;
}

// Returns the number of tokens in a window's first `rows` rows.
uint64_t tokens_of(const Window& window, uint32_t rows) {
  uint64_t tokens = 0;
  for (auto [i, end] = window.bounds(0, rows); i < end; ++i) tokens += window.rows.segments[i].length;
  return tokens;
}

// Looks for the `sorted` documents in some rows. For each match it returns the row and the segment, both counted from
// the row `first`, and the document.
std::vector<std::tuple<uint32_t, uint32_t, uint64_t>> find(const Window& window, In<uint64_t> sorted, uint32_t first,
                                                           uint32_t count) {
  std::vector<std::tuple<uint32_t, uint32_t, uint64_t>> found;
  const uint32_t begin = window.bounds(first, count).first;
  for (uint32_t row = 0; row < count; ++row)
    for (auto [i, end] = window.bounds(first + row, 1); i < end; ++i) {
      const uint64_t number = window.number_of(window.rows.segments[i]);
      if (std::binary_search(sorted.data(), sorted.data() + sorted.size(), number))
        found.emplace_back(row, i - begin, number);
    }
  return found;
}

void make_blend(Blend* self, const std::vector<uint64_t>& weights) {
  require(!weights.empty() && *std::min_element(weights.begin(), weights.end()) > 0, "weights must be positive");
  new (self) Blend(weights);
}

Array<uint64_t> permutation(uint64_t size, uint64_t key, uint64_t first, uint32_t count) {
  require(first <= size && count <= size - first, "the slice lies outside the permutation");
  return to_array(Permutation(size, key).slice(first, count));
}

// Returns 1 for each of a shard's documents that lies in a split, and 0 for the others.
Array<uint8_t> in_split(const Shard& shard, std::pair<uint64_t, uint64_t> draws, std::optional<DocumentRange> documents,
                        bool by_content, std::optional<uint32_t> mark) {
  const SplitRange split{draws.first, draws.second, {}, by_content, mark};
  const DocumentRange range = documents.value_or(split.documents_of(0));
  std::vector<uint8_t> found(shard.documents);
  const MappedFile::Reading reading;
  reading.use(shard.index_file.get());
  for (uint32_t document = 0; document < shard.documents; ++document)
    found[document] = split.holds(shard, range, document);
  if (reading.met_fault()) reading.use(shard.index_file.get());
  return to_array(std::move(found));
}

void check_sizes(const std::vector<uint64_t>& sizes) {
  require(sizes.size() <= UINT32_MAX && !std::count(sizes.begin(), sizes.end(), 0), "sizes must be positive");
}

std::vector<uint32_t> stratified_order(const std::vector<uint64_t>& sizes, uint64_t key) {
  check_sizes(sizes);
  return stratified(sizes, key);
}

std::vector<uint32_t> interleaved_order(const std::vector<uint64_t>& sizes, size_t middle, uint64_t key) {
  check_sizes(sizes);
  require(middle <= sizes.size(), "the middle lies outside the sizes");
  std::vector<uint32_t> items(sizes.size()), order(sizes.size());
  std::iota(items.begin(), items.end(), 0);
  interleave(items.data(), items.data() + middle, items.data() + items.size(), sizes.data(), key, order.data());
  return order;
}

}  // namespace

void bind_plan(nb::module_& module) {
  nb::enum_<Overlong>(module, "Overlong")
      .value("split", Overlong::split)
      .value("truncate", Overlong::truncate)
      .value("drop", Overlong::drop)
      .value("crop", Overlong::crop);
  nb::enum_<Siblings>(module, "Siblings")
      .value("pack", Siblings::pack)
      .value("pair", Siblings::pair)
      .value("one_of", Siblings::one_of)
      .value("chunks", Siblings::chunks);
  module.attr("CONTINUED") = int(Segment::kContinued);
  module.attr("OPENED") = int(Segment::kOpened);
  module.attr("CLOSED") = int(Segment::kClosed);
  nb::enum_<Packing>(module, "Packing")
      .value("best_fit", Packing::best_fit)
      .value("concat", Packing::concat)
      .value("none", Packing::none);

  nb::class_<Shard>(module, "Shard")
      .def("__init__", make_shard, "tokens"_a.noconvert(), "offsets"_a.noconvert(), "number"_a = 0, "split_key"_a = 0,
           "has_cls_sep"_a = false, "path"_a = "", "limits"_a.noconvert() = nb::none(),
           "records"_a.noconvert() = nb::none(), "siblings"_a = Siblings::pack, "items"_a.noconvert() = nb::none(),
           "media"_a.noconvert() = nb::none(), "draws"_a.noconvert() = nb::none(), "first_drawn"_a = 0);
  nb::class_<Fim>(module, "Fim")
      .def("__init__", make_fim, "rate"_a, "spm"_a, "prefix"_a, "middle"_a, "suffix"_a, "bos"_a, "eos"_a,
           "cuts_characters"_a, "spare"_a, "key"_a);
  nb::class_<Rest>(module, "Rest");
  nb::class_<Window>(module, "Window", nb::is_weak_referenceable())
      .def("taken", taken_in, "rows"_a)
      .def("__len__", [](const Window& window) { return window.rows.size(); })
      .def("segments", segments_of, "row"_a)
      .def("flags", flags_of, "first"_a, "count"_a)
      .def("work", work_in, "first"_a, "count"_a, "align"_a, "window"_a)
      .def("segment_count", segment_count, "first"_a, "count"_a)
      .def("successor", successor_of, "row"_a)
      .def("tokens", tokens_of, "rows"_a)
      .def("find", find, "documents"_a.noconvert(), "first"_a, "count"_a);
  nb::class_<Block>(module, "Block")
      .def("__init__", make_block, "shards"_a, "draws"_a, "seq_length"_a, "overlong"_a, "mlm"_a,
           "fim"_a = nb::none(), "rest"_a = nb::none(), "key"_a = 0, "documents"_a = std::vector<DocumentRange>(),
           "by_content"_a = false, "mark"_a = nb::none())
      .def("counts", &Block::counts)
      .def("rest", rest_in, "earlier"_a.none(), "gaps"_a, "key"_a, "first"_a, "end"_a, "bits"_a, "cuts"_a)
      .def("__len__", &Block::size)
      .def("window", shuffled_window, "first"_a, "count"_a, "packing"_a, "align"_a, "key"_a, "mask_key"_a,
           "max_documents"_a = nb::none(), "mixes_lengths"_a = false)
      .def("in_order", ordered_window, "mask_key"_a);
  nb::class_<Blend>(module, "Blend")
      .def("__init__", make_blend, "weights"_a)
      .def("ranges", &Blend::ranges, "first"_a, "count"_a)
      .def(
          "sources",
          [](const Blend& blend, uint64_t first, uint32_t count) { return to_array(blend.sources(first, count)); },
          "first"_a, "count"_a)
      .def("counts", &Blend::counts, "rows"_a);

  module.attr("MAX_COST") = 1 << Deal::kCostBits;
  module.def("deal", deal, "costs"_a.noconvert(), "groups"_a);
  module.def("shuffled", shuffled, "size"_a, "key"_a);
  module.def("in_split", in_split, "shard"_a, "draws"_a, "documents"_a.none(), "by_content"_a, "mark"_a.none());
  module.def("stratified", stratified_order, "sizes"_a, "key"_a, WithoutGil());
  module.def("interleaved", interleaved_order, "sizes"_a, "middle"_a, "key"_a, WithoutGil());
  module.def("permutation", permutation, "size"_a, "key"_a, "first"_a, "count"_a);
}

}  // namespace mmdata
