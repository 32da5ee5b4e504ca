// A block is the shards whose documents are shuffled together; a window is a packed stretch of that shuffle.
#pragma once

#include <algorithm>
#include <iterator>
#include <memory>
#include <vector>

#include "pack.h"
#include "parts.h"
#include "shard.h"
#include "shuffle.h"

namespace mmdata {

// The first of some consecutive documents of a shard, and the one after them.
using DocumentRange = std::pair<uint32_t, uint32_t>;

// Each record has a fixed 32-bit draw. A split is the documents whose draw lies in [low, high), and which lie in
// their shard's range.
struct SplitRange {
  uint64_t low, high;
  std::vector<DocumentRange> documents;  // one for each shard of the block, or none for all documents

  DocumentRange documents_of(size_t shard) const {
    return documents.empty() ? DocumentRange{0, UINT32_MAX} : documents.at(shard);
  }

  bool holds_draw(const Shard& shard, uint32_t document) const {
    if (high - low == uint64_t(1) << 32) return true;
    const uint32_t drawn = shard.siblings == Siblings::chunks ? document : shard.record(document);
    const uint64_t value = derive(shard.split_key, drawn) >> 32;
    return low <= value && value < high;
  }
};

// What a change of `seq_length` has left of a block.
struct Rest {
  std::vector<bool> begun;         // for each document; empty if none is
  std::vector<Segment> stretches;  // what is still to come of those, uncut
};

class Block {
 public:
  Block(std::vector<Shard> shards, SplitRange split, Cutter cutter, Rest rest = {})
      : shards_(std::move(shards)), cutter_(cutter), begun_(std::move(rest.begun)) {
    reading_lengths([&] {
      for (const Shard& shard : shards_) {
        const DocumentRange range = split.documents_of(firsts_.size());
        const uint64_t first = firsts_.emplace_back(documents_);
        documents_ += shard.documents;
        if (!begun_.empty() && begun_.size() < documents_) throw DamagedIndex(shard.path);
        has_pairs_ |= shard.paired(), has_media_ |= shard.media_count > 0;
        const bool one_of = shard.siblings == Siblings::one_of;
        for (uint32_t document = 0, drawn = 0; document < shard.documents; ++document) {
          if (one_of && (document == 0 || shard.record(document) != shard.record(document - 1)))
            drawn = cutter.drawn_sibling(shard, document);
          // A chosen document stands for its pair.
          const bool stands = one_of ? document == drawn : !shard.paired() || shard.is_chosen(document);
          const bool in_split = range.first <= document && document < range.second && split.holds_draw(shard, document);
          const bool counts = stands && in_split && (begun_.empty() || !begun_[first + document]);
          parts_.add_document(counts ? cutter.count(shard, document) : 0);
        }
      }
    });
    for (const Segment& stretch : rest.stretches) {
      const Shard& shard = shards_.at(stretch.shard);
      for (uint32_t part = 0, parts = cutter.parts(shard, stretch); part < parts; ++part)
        leftovers_.push_back(cutter.part_of(shard, stretch, part));
    }
  }

  // `segments` and `pack` must be called within this.
  template <class Work>
  void reading_lengths(Work work) const {
    const MappedFile::Reading reading;
    for (const Shard& shard : shards_) reading.use(shard.index_file.get());
    work();
    if (reading.met_fault())
      for (const Shard& shard : shards_) reading.use(shard.index_file.get());
  }

  // How many segments there are once long documents are cut.
  uint64_t size() const { return parts_.size() + leftovers_.size(); }
  uint64_t documents() const { return documents_; }
  uint64_t place_of(const Segment& segment) const { return firsts_[segment.shard] + segment.document; }
  const std::vector<bool>& begun() const { return begun_; }
  const Shard& shard(uint32_t index) const { return shards_[index]; }
  uint32_t seq_length() const { return cutter_.seq_length; }
  bool has_media() const { return has_media_; }
  const Fim& fim() const { return *cutter_.fim; }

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

  // A pair is packed as one segment, with the padding between its documents, and then taken apart in its row.
  Rows pack(std::vector<Segment> segments, Packing packing, uint32_t align, uint32_t most, uint64_t key) const {
    if (!has_pairs_) return pack_rows(std::move(segments), packing, {seq_length(), align, most}, key);
    if (packing == Packing::concat) throw std::invalid_argument("pairs cannot be cut");
    for (Segment& segment : segments) {
      const Shard& shard = shards_[segment.shard];
      if (!shard.paired()) continue;
      const int64_t rejected = shard.kept(segment.document + 1);
      const int64_t both = round_up(uint32_t(shard.kept(segment.document)), align) + rejected;
      if (rejected == 0 || both > seq_length()) throw DamagedIndex(shard.path);
      segment.length = uint32_t(both);
    }
    const Rows joined = pack_rows(std::move(segments), packing, {seq_length(), align, most / 2}, key);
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

  // Separate passes, so that the cache misses of each overlap.
  std::vector<Segment> cut_documents(const std::vector<uint64_t>& numbers) const {
    std::vector<Segment> found(numbers.size());
    vectorised([&] {  // for the instruction that counts bits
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

  // A bisection with no branch to mispredict.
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
  std::vector<bool> begun_;
  std::vector<Segment> leftovers_;  // of those; they are numbered after the parts
  bool has_pairs_ = false, has_media_ = false;
};

struct Window {
  std::shared_ptr<const Block> block;
  Rows rows;
  uint64_t mask_key;
  uint64_t order_key = 0, first = 0, end = 0;  // the block's shuffle, and its own stretch of that

  // Where `count` rows from `row` start and end among the segments.
  std::pair<uint32_t, uint32_t> bounds(uint32_t row, uint32_t count) const {
    if (size_t(row) + count > rows.size()) throw std::out_of_range("the window has no such row");
    return {rows.starts[row], rows.starts[row + count]};
  }

  // The segment whose document follows a row: the next that begins a document, after the row's `last` segment. The
  // search goes round the window, and gives `last` itself if there is no other.
  const Segment& successor(const Segment* last) const {
    const size_t count = rows.segments.size(), own = last - rows.segments.data();
    for (size_t step = 1; step < count; ++step) {
      const Segment& segment = rows.segments[(own + step) % count];
      if (segment.start == 0) return segment;
    }
    return *last;
  }

  uint64_t number_of(const Segment& segment) const { return block->shard(segment.shard).number_of(segment.document); }
};

}  // namespace mmdata
