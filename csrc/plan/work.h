// This file counts the work that a row gives a model, from which Python estimates its cost.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "block.h"

namespace mmdata {

// A Work has the counts for one row.
struct Work {
  int64_t seq_length, slots;  // the row's length, and the slots that its documents take with their padding
  int64_t pairs, near_pairs;  // the query-key pairs of causal attention: all, and those in a sliding window
  int64_t media_tokens;
};

// Guesses where a document's media records start. The guess is right if every document has equally many, as is usual.
inline const MediaRecord* likely_media(const Shard& shard, uint32_t document) {
  return shard.media + size_t(__uint128_t(document) * shard.media_count / shard.documents);
}

// Returns the number of a segment's tokens that stand for media. The search widens outwards from the guess.
inline int64_t media_tokens(const Shard& shard, const Segment& segment) {
  const MediaRecord *begin = shard.media, *end = begin + shard.media_count;
  const auto is_before = [&](const MediaRecord& record) { return record.document < segment.document; };
  const MediaRecord *low = likely_media(shard, segment.document), *high = low;
  for (ptrdiff_t step = 1; low > begin && !is_before(low[-1]); step *= 2) low -= std::min(step, low - begin);
  for (ptrdiff_t step = 1; high < end && is_before(*high); step *= 2) high += std::min(step, end - high);
  int64_t tokens = 0;
  for (auto at = std::partition_point(low, high, is_before); at < end && at->document == segment.document; ++at) {
    if (int64_t(at->position) + at->tokens > int64_t(segment.start) + segment.length) break;
    if (at->position >= segment.start) tokens += at->tokens;
  }
  return tokens;
}

// Returns the Work of `count` rows from the row `first` on. `reach` is the number of keys in a sliding window.
inline std::vector<Work> work_of(const Window& window, uint32_t first, uint32_t count, uint32_t align, int64_t reach) {
  constexpr uint32_t kAhead = 16;
  const Block& block = *window.block;
  const std::vector<Segment>& segments = window.rows.segments;
  const uint32_t last = window.bounds(first, count).second;
  std::vector<Work> found(count, {block.seq_length(), 0, 0, 0, 0});
  for (uint32_t row = 0; row < count; ++row)
    for (auto [i, end] = window.bounds(first + row, 1); i < end; ++i) {
      const int64_t length = segments[i].length, near = std::min(length, reach);
      found[row].slots += align == 1 ? length : round_up(segments[i].length, align);
      found[row].pairs += length * (length + 1) / 2;
      found[row].near_pairs += near * (near + 1) / 2 + (length - near) * near;
    }
  if (!block.has_media()) return found;
  block.reading_lengths([&] {
    for (uint32_t row = 0; row < count; ++row)
      for (auto [i, end] = window.bounds(first + row, 1); i < end; ++i) {
        const Segment& ahead = segments[std::min(i + kAhead, last - 1)];
        __builtin_prefetch(likely_media(block.shard(ahead.shard), ahead.document));
        found[row].media_tokens += media_tokens(block.shard(segments[i].shard), segments[i]);
      }
  });
  return found;
}

}  // namespace mmdata
