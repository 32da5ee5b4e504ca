// A block is the shards whose documents are shuffled together; a window is a packed stretch of that shuffle.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "pack.h"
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
    for (const Shard& shard : shards_) {
      firsts_.push_back(documents_.size());
      for (uint32_t document = 0; document < shard.documents; ++document) {
        if (!split.holds(shard, document)) continue;
        for (uint32_t parts = cutter.count(shard, shard.kept(document)); parts > 0; --parts)
          documents_.push_back(document);
      }
    }
    documents_.shrink_to_fit();
  }

  // How many segments there are once long documents are cut.
  uint64_t size() const { return documents_.size(); }
  const Shard& shard(uint32_t index) const { return shards_[index]; }
  uint32_t seq_length() const { return cutter_.seq_length; }

  // Separate passes, so that the cache misses of each overlap.
  std::vector<Segment> segments(const std::vector<uint64_t>& numbers) const {
    std::vector<Segment> found(numbers.size());
    for (size_t i = 0; i < found.size(); ++i) found[i] = {shard_of(numbers[i]), documents_[numbers[i]], 0, 0, 0};
    for (Segment& segment : found) segment.length = uint32_t(shards_[segment.shard].kept(segment.document));
    for (size_t i = 0; i < found.size(); ++i) {
      Segment& segment = found[i];
      const Shard& shard = shards_[segment.shard];
      if (shard.limits && segment.length < shard.length(segment.document)) segment.flags = cutter_.closing(shard);
      if (segment.length <= cutter_.seq_length) continue;
      const auto self = documents_.begin() + numbers[i];
      const auto first = std::lower_bound(documents_.begin() + firsts_[segment.shard], self, segment.document);
      cutter_.cut(shard, uint32_t(self - first), segment);
    }
    return found;
  }

 private:
  // A bisection with no branch to mispredict.
  uint32_t shard_of(uint64_t number) const {
    size_t found = 0;
    for (size_t left = firsts_.size(); left > 1; left -= left / 2)
      found += firsts_[found + left / 2] <= number ? left / 2 : 0;
    return uint32_t(found);
  }

  std::vector<Shard> shards_;
  Cutter cutter_;
  std::vector<uint64_t> firsts_;     // each shard's first segment
  std::vector<uint32_t> documents_;  // each segment's document
};

struct Window {
  std::shared_ptr<const Block> block;
  Rows rows;
  uint64_t mask_key;
};

}  // namespace mmdata
