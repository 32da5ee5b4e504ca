// This file shuffles documents and packs them into rows. A block is a set of shards whose documents are shuffled
// together. A window is a range of that shuffle, packed into rows.
#pragma once

#include <algorithm>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "pack.h"
#include "parts.h"
#include "shard.h"
#include "shuffle.h"

namespace mmdata {

// A DocumentRange is the documents [first, second) of a shard.
using DocumentRange = std::pair<uint32_t, uint32_t>;

// A SplitRange selects the documents of one split, such as train. Each record has a fixed 32-bit draw. A document is
// selected if its draw lies in [low, high), and if it lies in its shard's range of documents. If its record names a
// split, that overrules both.
struct SplitRange {
  uint64_t low, high;
  std::vector<DocumentRange> documents;  // one for each shard of the block, or none for all documents
  bool by_content;                       // whether the draws that a shard stores replace those by position
  std::optional<uint32_t> mark;          // the number by which records name this split; none if that is ignored

  DocumentRange documents_of(size_t shard) const {
    return documents.empty() ? DocumentRange{0, UINT32_MAX} : documents.at(shard);
  }

  bool holds(const Shard& shard, DocumentRange range, uint32_t document) const {
    if (const uint32_t named = mark && shard.draws ? shard.draws[document] & 3 : 0) return named == *mark;
    if (document < range.first || document >= range.second) return false;
    if (high - low == uint64_t(1) << 32) return true;
    const uint64_t value = by_content && shard.draws ? shard.draws[document] : draw_by_position(shard, document);
    return low <= value && value < high;
  }

  static uint64_t draw_by_position(const Shard& shard, uint32_t document) {
    const uint64_t drawn = shard.siblings == Siblings::chunks ? document : shard.record(document);
    return derive(shard.split_key, shard.first_drawn + drawn) >> 32;
  }
};

// A Rest says what is left of the shards that have been partly read, by their numbers.
struct Rest {
  struct OfShard {
    std::vector<bool> begun;         // whether each document has been begun
    std::vector<Segment> stretches;  // the unread parts of those documents, not yet cut to the new length
  };
  std::map<uint64_t, OfShard> shards;

  const OfShard* of(const Shard& shard) const {
    const auto found = shards.find(shard.number);
    return found == shards.end() ? nullptr : &found->second;
  }
};

// A Block numbers the segments that its shards give in one split, and finds any segment by its number.
class Block {
 public:
  Block(std::vector<Shard> shards, SplitRange split, Cutter cutter, const Rest& rest)
      : shards_(std::move(shards)), cutter_(cutter) {
    reading_lengths([&] {
      for (const Shard& shard : shards_) {
        const DocumentRange range = split.documents_of(firsts_.size());
        const uint64_t segments_before = parts_.size();
        firsts_.push_back(documents_);
        documents_ += shard.documents;
        const Rest::OfShard* left = rest.of(shard);
        if (left && left->begun.size() != shard.documents) throw DamagedIndex(shard.path);
        has_pairs_ |= shard.paired(), has_media_ |= shard.media_count > 0;
        const bool one_of = shard.siblings == Siblings::one_of;
        for (uint32_t document = 0, drawn = 0; document < shard.documents; ++document) {
          if (one_of && (document == 0 || shard.record(document) != shard.record(document - 1)))
            drawn = cutter.drawn_sibling(shard, document);
          // Only the chosen document of a pair is counted, and it stands for both.
          const bool stands = one_of ? document == drawn : !shard.paired() || shard.is_chosen(document);
          const bool counts = stands && split.holds(shard, range, document) && !(left && left->begun[document]);
          parts_.add_document(counts ? cutter.count(shard, document) : 0);
        }
        counts_.push_back(parts_.size() - segments_before);
      }
      for (uint32_t index = 0; index < shards_.size(); ++index) add_leftovers(index, rest.of(shards_[index]));
    });
  }

  // Runs `work` while the shards' index files are mapped. `segments` and `pack` must be called within it.
  template <class Work>
  void reading_lengths(Work work) const {
    const MappedFile::Reading reading;
    for (const Shard& shard : shards_) reading.use(shard.index_file.get());
    work();
    if (reading.met_fault())
      for (const Shard& shard : shards_) reading.use(shard.index_file.get());
  }

  // Returns the number of segments, after long documents have been cut.
  uint64_t size() const { return parts_.size() + leftovers_.size(); }
  // Returns how many segments each shard has, and then how many leftovers each has. They are numbered in that order.
  const std::vector<uint64_t>& counts() const { return counts_; }
  uint64_t place_of(const Segment& segment) const { return firsts_[segment.shard] + segment.document; }
  const std::vector<Shard>& shards() const { return shards_; }
  const Shard& shard(uint32_t index) const { return shards_[index]; }
  uint32_t seq_length() const { return cutter_.seq_length; }
  bool has_media() const { return has_media_; }
  const Fim& fim() const { return *cutter_.fim; }

  // Returns the segments that have these numbers.
  std::vector<Segment> segments(const std::vector<uint64_t>& numbers) const {
    if (leftovers_.empty()) return cut_documents(numbers);
    std::vector<uint64_t> own;
    std::copy_if(numbers.begin(), numbers.end(), std::back_inserter(own),
                 [&](uint64_t n) { return n < parts_.size(); });
    const std::vector<Segment> cut = cut_documents(own);
    std::vector<Segment> found;
    auto next = cut.begin();
    for (const uint64_t n : numbers) found.push_back(n < parts_.size() ? *next++ : leftovers_[n - parts_.size()]);
    return found;
  }

  // Packs segments into rows. A pair is packed as one segment, which includes the padding between its two documents,
  // and is then taken apart within its row.
  Rows pack(std::vector<Segment> segments, Packing packing, bool mixes_lengths, uint32_t align, uint32_t max_segments,
            uint64_t key) const {
    const RowShape shape{seq_length(), align, has_pairs_ ? max_segments / 2 : max_segments};
    if (!has_pairs_) return pack_rows(std::move(segments), packing, mixes_lengths, shape, key);
    if (packing == Packing::concat) throw std::invalid_argument("pairs cannot be cut");
    for (Segment& segment : segments) {
      const Shard& shard = shards_[segment.shard];
      if (!shard.paired()) continue;
      const int64_t rejected = shard.kept(segment.document + 1);
      const int64_t both = round_up(uint32_t(shard.kept(segment.document)), align) + rejected;
      if (rejected == 0 || both > seq_length()) throw DamagedIndex(shard.path);
      segment.length = uint32_t(both);
    }
    const Rows joined = pack_rows(std::move(segments), packing, mixes_lengths, shape, key);
    Rows rows{{}, {0}};
    for (size_t row = 0; row < joined.size(); ++row) {
      for (uint32_t i = joined.starts[row]; i < joined.starts[row + 1]; ++i) {
        const Segment& segment = joined.segments[i];
        const Shard& shard = shards_[segment.shard];
        if (!shard.paired()) {
          rows.segments.push_back(segment);
          continue;
        }
        for (const uint32_t document : {segment.document, segment.document + 1})
          rows.segments.push_back({segment.shard, document, 0, uint32_t(shard.kept(document)), 0});
      }
      rows.starts.push_back(uint32_t(rows.segments.size()));
    }
    return rows;
  }

 private:
  static constexpr size_t kAhead = 24;

  // Cuts the unread parts of a shard's begun documents into segments.
  void add_leftovers(uint32_t index, const Rest::OfShard* left) {
    const size_t before = leftovers_.size();
    for (size_t i = 0; left && i < left->stretches.size(); ++i) {
      Segment stretch = left->stretches[i];
      stretch.shard = index;
      if (stretch.sentinels()) {  // an earlier run may have had other settings of fill-in-the-middle
        stretch.flags &= ~Segment::kFim;
        stretch.flags |= cutter_.fim ? cutter_.fim->added_slots() << Segment::kFimShift : 0;
      }
      for (uint32_t part = 0, parts = cutter_.parts(shards_[index], stretch); part < parts; ++part)
        leftovers_.push_back(cutter_.part_of(shards_[index], stretch, part));
    }
    counts_.push_back(leftovers_.size() - before);
  }

  // Returns the segments with these numbers, none of which is a leftover. It works in separate passes, so that the
  // cache misses within each pass overlap.
  std::vector<Segment> cut_documents(const std::vector<uint64_t>& numbers) const {
    std::vector<Segment> found(numbers.size());
    vectorised([&] {  // this enables the popcount instruction
      const std::vector<uint64_t> documents = parts_.documents_of(numbers);
      for (size_t i = 0; i < found.size(); ++i) {
        const uint64_t document = documents[i];
        const uint32_t shard = shard_of(document);
        found[i] = {shard, uint32_t(document - firsts_[shard]), 0, 0, 0};
      }
    });
    for (size_t i = 0; i < found.size(); ++i) {
      const Segment& ahead = found[std::min(i + kAhead, found.size() - 1)];
      __builtin_prefetch(shards_[ahead.shard].offsets + ahead.document);
      found[i].length = uint32_t(shards_[found[i].shard].kept(found[i].document));
    }
    for (size_t i = 0; i < found.size(); ++i) {
      Segment& segment = found[i];
      const Shard& shard = shards_[segment.shard];
      if (shard.limits && segment.length < shard.length(segment.document)) segment.flags = cutter_.closing(shard);
      if (segment.length > cutter_.seq_length)
        cutter_.cut(shard, parts_.part_of(numbers[i], place_of(segment)), segment);
      else if (cutter_.fim)
        cutter_.fit(shard, segment);
    }
    return found;
  }

  // Returns the shard of a document, by a binary search that has no branch to mispredict.
  uint32_t shard_of(uint64_t document) const {
    size_t found = 0;
    for (size_t left = firsts_.size(); left > 1; left -= left / 2)
      found += firsts_[found + left / 2] <= document ? left / 2 : 0;
    return uint32_t(found);
  }

  std::vector<Shard> shards_;
  Cutter cutter_;
  std::vector<uint64_t> firsts_;  // each shard's first document
  uint64_t documents_ = 0;
  Parts parts_;
  std::vector<uint64_t> counts_;
  std::vector<Segment> leftovers_;  // the segments of the begun documents, numbered after all the others
  bool has_pairs_ = false, has_media_ = false;
};

// A Window is the rows that were packed from one range of a block's shuffle.
struct Window {
  std::shared_ptr<const Block> block;
  Rows rows;
  uint64_t mask_key;
  uint64_t order_key = 0, first = 0, end = 0;  // the key of the block's shuffle, and this window's range of it

  // Returns the range of `rows.segments` that `count` rows from `row` on take.
  std::pair<uint32_t, uint32_t> bounds(uint32_t row, uint32_t count) const {
    if (size_t(row) + count > rows.size()) throw std::out_of_range("the window has no such row");
    return {rows.starts[row], rows.starts[row + count]};
  }

  // Returns the segment whose document follows a row. That is the first one after the row's `last` segment that begins
  // a document. The search wraps round the window, and returns `last` itself if there is no other.
  const Segment& successor(const Segment* last) const {
    const size_t count = rows.segments.size(), own = last - rows.segments.data();
    for (size_t step = 1; step < count; ++step) {
      const Segment& segment = rows.segments[(own + step) % count];
      if (segment.start == 0) return segment;
    }
    return *last;
  }

  // Returns the segments that were packed, in their shuffled order. It must be called within `reading_lengths`.
  std::vector<Segment> shuffled_segments() const {
    return block->segments(Permutation(block->size(), order_key).slice(first, end - first));
  }

  uint64_t number_of(const Segment& segment) const { return block->shard(segment.shard).number_of(segment.document); }
};

}  // namespace mmdata
