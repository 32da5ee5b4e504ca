// A block is the shards whose documents are shuffled together; a window is a packed stretch of that shuffle.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "pack.h"
#include "parts.h"
#include "shard.h"
#include "shuffle.h"

namespace mmdata {

// Each document has a fixed 32-bit draw. A split is the documents whose draw lies in [low, high).
struct SplitRange {
  uint64_t low, high;

  bool holds(const Shard& shard, uint32_t document) const {
    if (high - low == uint64_t(1) << 32) return true;
    const uint64_t value = derive(shard.split_key, document) >> 32;
    return low <= value && value < high;
  }
};

class Block {
 public:
  Block(std::vector<Shard> shards, SplitRange split, Cutter cutter) : shards_(std::move(shards)), cutter_(cutter) {
    uint64_t documents = 0;
    for (const Shard& shard : shards_) {
      firsts_.push_back(documents);
      documents += shard.documents;
      for (uint32_t document = 0; document < shard.documents; ++document)
        parts_.add_document(split.holds(shard, document) ? cutter.count(shard, shard.kept(document)) : 0);
    }
  }

  // How many segments there are once long documents are cut.
  uint64_t size() const { return parts_.size(); }
  const Shard& shard(uint32_t index) const { return shards_[index]; }
  uint32_t seq_length() const { return cutter_.seq_length; }

  // Separate passes, so that the cache misses of each overlap.
  std::vector<Segment> segments(const std::vector<uint64_t>& numbers) const {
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
      if (segment.length <= cutter_.seq_length) continue;
      cutter_.cut(shard, parts_.part_of(numbers[i], firsts_[segment.shard] + segment.document), segment);
    }
    return found;
  }

 private:
  static constexpr size_t kAhead = 24;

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
  Parts parts_;
};

struct Window {
  std::shared_ptr<const Block> block;
  Rows rows;
  uint64_t mask_key;

  // Where `count` rows from `first` start and end among the segments.
  std::pair<uint32_t, uint32_t> bounds(uint32_t first, uint32_t count) const {
    if (size_t(first) + count > rows.size()) throw std::out_of_range("the window has no such row");
    return {rows.starts[first], rows.starts[first + count]};
  }

  // Tells a segment's document from all others of its source.
  uint64_t number_of(const Segment& segment) const {
    return block->shard(segment.shard).number << 32 | segment.document;
  }
};

}  // namespace mmdata
