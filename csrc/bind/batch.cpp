// This file binds the code in ../batch and ../cuda, which gathers a micro-batch and expands it into tensors.
//
// The extension does not link against torch. So a tensor is passed as its address, and a CUDA stream as a pair of a
// device and a stream. The Python side owns the tensors and checks their sizes.
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../batch/expand.h"
#include "../batch/gather.h"
#include "../batch/segments.h"
#include "../cuda/device.h"
#include "arrays.h"

namespace mmdata {
namespace {

// A Queue is the device and the stream on which to run, or nothing for the CPU.
using Queue = std::optional<std::pair<int, uintptr_t>>;

struct Sizes {
  int32_t segments, slots, width;
};

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

// Constructs a Masking, joining consecutive special ids into ranges.
void make_masking(Masking* self, std::array<uint32_t, 3> thresholds, int32_t mask_id, int32_t unknown_id,
                  int32_t vocab_size, const std::vector<int32_t>& sorted_special_ids) {
  Masking masking{thresholds[0], thresholds[1], thresholds[2], mask_id, unknown_id, uint32_t(vocab_size), 0, {}};
  int32_t previous = -2;
  for (const int32_t id : sorted_special_ids) {
    if (id != previous + 1) {
      if (masking.range_count == Masking::kMaxRanges)
        throw std::invalid_argument("the special ids form more than 128 separate ranges");
      masking.special[masking.range_count++] = {id, 0};
    }
    ++masking.special[masking.range_count - 1].count;
    masking.ordinary_count -= id < vocab_size;
    previous = id;
  }
  if (masking.ordinary_count == 0) throw std::invalid_argument("every id of the vocabulary is special");
  new (self) Masking(masking);
}

void make_layout(Layout* self, uint32_t seq_length, uint32_t align, uint32_t multiple, bool flat, bool tight,
                 uint32_t id_limit, std::vector<uint32_t> closers, bool links_documents) {
  if (!align || !multiple) throw std::invalid_argument("align and multiple must be positive");
  new (self) Layout{seq_length, align, multiple, flat, tight, id_limit, std::move(closers), links_documents};
}

void make_speller(Speller* self, const std::vector<nb::bytes>& spellings, Speller::Encode encode) {
  std::vector<std::string_view> views;
  for (const nb::bytes& spelling : spellings) views.emplace_back(spelling.c_str(), spelling.size());
  new (self) Speller(views, [encode = std::move(encode)](const std::vector<std::string>& fragments) {
    std::vector<Speller::Ids> ids = encode(fragments);
    if (ids.size() != fragments.size()) throw std::invalid_argument("there must be ids for each fragment");
    return ids;
  });
}

// Returns the compact buffer of some rows, with the public fields of their Gather.
nb::tuple gather(const Layout& layout, const std::vector<RowRange>& ranges, uint32_t fillers, const Speller* speller,
                 const PadRule* pad_rule) {
  Pooled words;
  const Gather batch = without_gil([&] {
    Gather made(layout, ranges, fillers, speller, pad_rule);
    made.write(static_cast<uint32_t*>((words = Pooled(4 * made.words())).get()));
    return made;
  });
  return nb::make_tuple(adopt<int32_t, ForTorch>(words.release(), {batch.words()}), batch.spans.size(),
                        batch.token_count, batch.slots, batch.width, batch.max_seqlen, batch.has_gaps,
                        batch.filler_spans, batch.invalid);
}

void make_segment_table(SegmentTable* self, nb::ndarray<int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu> words,
                        size_t segments) {
  new (self) SegmentTable(words.data(), words.size(), segments);
}

// An Expander expands compact micro-batches for one cp rank.
struct Expander {
  Objective objective;
  Masking masking;
  int32_t pad_id, cp_rank, cp_size;
  bool positions_by_row;

  // Describes the expansion of one buffer. It calls `output(pointer, name, shape)` for each output, to get its memory.
  template <class Output>
  Expansion job(uintptr_t words, Sizes sizes, bool has_tokens, Output output) const {
    const uint32_t* tokens = at<uint32_t>(words) + int64_t(sizes.segments) * kSpanWords;
    Expansion job{at<Span>(words), tokens,  sizes.segments, sizes.slots, sizes.width,
                  cp_rank,         cp_size, pad_id,         objective};
    job.positions_by_row = positions_by_row && sizes.width > 0;
    const size_t boundaries = sizes.segments + 1, height = sizes.width ? sizes.slots / sizes.width : 1;
    const std::initializer_list<size_t> per_segment{boundaries}, per_token{height, sizes.slots / height / cp_size};
    output(job.cu_seqlens, "cu_seqlens", per_segment);
    output(job.cu_seqlens_padded, "cu_seqlens_padded", per_segment);
    output(job.position_ids, "position_ids", per_token);
    output(job.token_mask, "token_mask", per_token);
    if (has_tokens) {
      output(job.input_ids, "input_ids", per_token);
      output(job.labels, "labels", per_token);
      output(job.loss_mask, "loss_mask", per_token);
    }
    return job;
  }

  // Expands on the CPU, and returns the outputs by name. Their memory comes from the pool.
  nb::dict on_host(uintptr_t words, int32_t segments, int32_t slots, int32_t width, bool has_tokens) const {
    nb::dict arrays;
    const auto allocate = [&](auto*& pointer, const char* name, std::initializer_list<size_t> shape) {
      auto array = pooled<std::remove_reference_t<decltype(*pointer)>, ForTorch>(shape);
      pointer = array.data(), arrays[interned(name)] = array;
    };
    const Expansion made = job(words, {segments, slots, width}, has_tokens, allocate);
    without_gil([&] { host::expand(made, masking); });
    return arrays;
  }

  // Queues the expansion on a GPU. `out` has the address of each output, by name.
  void on_device(uintptr_t words, int32_t segments, int32_t slots, int32_t width, nb::dict out, Queue queue) const {
    const auto look_up = [&](auto*& pointer, const char* name, std::initializer_list<size_t>) {
      pointer = at<std::remove_reference_t<decltype(*pointer)>>(nb::cast<uintptr_t>(out[name]));
    };
    const Expansion made = job(words, {segments, slots, width}, out.contains("input_ids"), look_up);
    nb::gil_scoped_release released;
    queue ? device::expand({queue->first, queue->second}, made, masking) : host::expand(made, masking);
  }
};

void make_expander(Expander* self, Objective objective, const Masking* masking, int32_t pad_id, int32_t cp_rank,
                   int32_t cp_size, bool positions_by_row) {
  if (cp_rank < 0 || cp_rank >= cp_size) throw std::invalid_argument("there is no such cp rank");
  new (self) Expander{objective, masking ? *masking : Masking{}, pad_id, cp_rank, cp_size, positions_by_row};
}

// Runs `running_sum` on the CPU or a GPU. `wide` says that the lengths are int64, and not int32.
void running_sum(uintptr_t lengths, bool wide, int64_t count, uintptr_t sums, Queue queue) {
  auto run = [&](const auto* typed) {
    if (queue)
      device::running_sum({queue->first, queue->second}, typed, count, at<int32_t>(sums));
    else
      host::running_sum(typed, count, at<int32_t>(sums));
  };
  wide ? run(at<int64_t>(lengths)) : run(at<int32_t>(lengths));
}

void mask_ids(const Masking& masking, uint64_t key, uintptr_t ids, int64_t count, uintptr_t masked, uintptr_t labels,
              Queue queue) {
  if (queue)
    device::mask_ids({queue->first, queue->second}, masking, key, at<int64_t>(ids), count, at<int64_t>(masked),
                     at<int64_t>(labels));
  else
    host::mask_ids(masking, key, at<int64_t>(ids), count, at<int64_t>(masked), at<int64_t>(labels));
}

}  // namespace

void bind_batch(nb::module_& module) {
  nb::enum_<Objective>(module, "Objective")
      .value("causal", Objective::causal)
      .value("mlm", Objective::mlm);
  nb::class_<Masking>(module, "Masking")
      .def("__init__", make_masking, "thresholds"_a, "mask_id"_a, "unknown_id"_a, "vocab_size"_a, "special_ids"_a);
  nb::class_<Layout>(module, "Layout")
      .def("__init__", make_layout, "seq_length"_a, "align"_a, "multiple"_a, "flat"_a, "tight"_a, "id_limit"_a,
           "closers"_a, "links_documents"_a = false);
  nb::class_<Speller>(module, "Speller").def("__init__", make_speller, "spellings"_a, "encode"_a);
  nb::class_<PadRule>(module, "PadRule")
      .def(nb::init<uint32_t, bool, bool>(), "id"_a, "is_never_a_token"_a, "may_be_delimiter"_a);
  nb::class_<Expander>(module, "Expander")
      .def("__init__", make_expander, "objective"_a, "masking"_a.none(), "pad_id"_a, "cp_rank"_a, "cp_size"_a,
           "positions_by_row"_a = false)
      .def("on_device", &Expander::on_device, "words"_a, "segments"_a, "slots"_a, "width"_a, "out"_a, "queue"_a.none())
      .def("on_host", &Expander::on_host, "words"_a, "segments"_a, "slots"_a, "width"_a, "has_tokens"_a);
  nb::class_<SegmentTable>(module, "SegmentTable")
      .def("__init__", make_segment_table, "words"_a.noconvert(), "segments"_a, nb::keep_alive<1, 2>())
      .def("ends", &SegmentTable::ends)
      .def("first_slot", &SegmentTable::first_slot, "document"_a)
      .def("key", &SegmentTable::key, "document"_a)
      .def(
          "tokens",
          [](const SegmentTable& table, size_t document) {
            return nb::ndarray<nb::numpy, uint32_t>(table.tokens(document), {size_t(table.span(document).length)});
          },
          "document"_a, nb::rv_policy::reference_internal)
      .def(
          "set_next", [](SegmentTable& table, size_t document, uint32_t token) { table.span(document).next = token; },
          "document"_a, "token"_a)
      .def(
          "number_placeholders",
          [](const SegmentTable& table, const std::vector<std::array<int64_t, 3>>& stretches, uint32_t id) {
            auto numbers = pooled<int32_t>({size_t(table.ends().back())});
            table.number_placeholders(stretches, id, numbers.data());
            return numbers;
          },
          "stretches"_a, "id"_a)
      .def(
          "positions_after",
          [](const SegmentTable& table, uint32_t id, int32_t width) {
            if (width <= 0) throw std::invalid_argument("width must be positive");
            auto positions = pooled<int32_t>({size_t(table.ends().back())});
            table.positions_after(id, width, positions.data());
            return positions;
          },
          "id"_a, "width"_a)
      .def("mask_loss_after", &SegmentTable::mask_loss_after, "id"_a)
      .def("mask_loss", &SegmentTable::mask_loss, "document"_a, "replacement"_a = nb::none());

  module.attr("SPAN_WORDS") = kSpanWords;
  module.attr("has_cuda") = device::built();
  module.def("cuda_obstacle", device::obstacle, "device"_a);
  module.def("gather", gather, "layout"_a, "ranges"_a, "fillers"_a, "speller"_a = nb::none(),
             "pad_rule"_a = nb::none());
  module.def("running_sum", running_sum, "lengths"_a, "wide"_a, "count"_a, "sums"_a, "queue"_a.none(), WithoutGil());
  module.def("mask_ids", mask_ids, "masking"_a, "key"_a, "ids"_a, "count"_a, "masked"_a, "labels"_a, "queue"_a.none(),
             WithoutGil());
}

}  // namespace mmdata
