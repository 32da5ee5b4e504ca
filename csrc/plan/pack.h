// This file packs segments into rows, using only their lengths.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "shard.h"
#include "shuffle.h"

namespace mmdata {

// `best_fit` keeps segments whole, `concat` cuts them at the end of a row, and `none` gives each a row of its own.
enum class Packing { best_fit, concat, none };

// A RowShape has the limits of a row. Each segment takes a multiple of `align` slots.
struct RowShape {
  uint32_t seq_length, align;
  uint32_t max_segments = UINT32_MAX;
};

// Rows holds packed rows. Row r is segments[starts[r], starts[r + 1]).
struct Rows {
  std::vector<Segment> segments;
  std::vector<uint32_t> starts;

  size_t size() const { return starts.size() - 1; }
};

inline uint32_t round_up(uint32_t value, uint32_t multiple) {
  return multiple == 1 ? value : (value + multiple - 1) / multiple * multiple;
}

namespace pack {

// Stacks holds numbered items, such as rows by their room. It keeps a stack of items for each amount, and a two-level
// bitmap that says which stacks are not empty.
class Stacks {
 public:
  static constexpr uint32_t kNone = UINT32_MAX;

  Stacks(uint32_t max_amount, size_t items)
      : top_(max_amount + 1, kNone), under_(items), bits_(max_amount / 64 + 1), words_(max_amount / 4096 + 1) {}

  void put(uint32_t item, uint32_t amount) {
    under_[item] = top_[amount];
    top_[amount] = item;
    bits_[amount / 64] |= bit(amount);
    words_[amount / 4096] |= bit(amount / 64);
  }

  bool has(uint32_t amount) const { return bits_[amount / 64] & bit(amount); }

  // Removes and returns an item that has exactly this amount.
  uint32_t take(uint32_t amount) {
    const uint32_t item = top_[amount];
    if ((top_[amount] = under_[item]) == kNone && !(bits_[amount / 64] &= ~bit(amount)))
      words_[amount / 4096] &= ~bit(amount / 64);
    return item;
  }

  // Returns the smallest amount of at least `least` that some item has, or kNone.
  uint32_t smallest_from(uint32_t least) const {
    if (const uint64_t rest = bits_[least / 64] >> least % 64) return least + __builtin_ctzll(rest);
    for (size_t word = least / 64 + 1; word < bits_.size(); word = (word / 64 + 1) * 64) {
      const uint64_t rest = words_[word / 64] >> word % 64;
      if (!rest) continue;
      word += __builtin_ctzll(rest);
      return uint32_t(word * 64 + __builtin_ctzll(bits_[word]));
    }
    return kNone;
  }

 private:
  static uint64_t bit(uint32_t index) { return uint64_t(1) << index % 64; }

  std::vector<uint32_t> top_, under_;
  std::vector<uint64_t> bits_, words_;
};

// A Placement has the segments in the order in which they were placed, and the row of each.
struct Placement {
  std::vector<Segment> segments;
  std::vector<uint32_t> rows;
  uint32_t row_count = 0;
};

// Returns the segments from the longest to the shortest. Those of equal length stay in their shuffled order.
inline std::vector<Segment> by_falling_length(const std::vector<Segment>& segments, uint32_t seq_length) {
  std::vector<Segment> sorted(segments.size());
  std::vector<uint32_t> next(seq_length + 2);
  for (const Segment& segment : segments) ++next[seq_length - segment.length + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (const Segment& segment : segments) sorted[next[seq_length - segment.length]++] = segment;
  return sorted;
}

// Places sorted segments in their order, each into the fullest row that has room for it.
inline Placement best_fit_decreasing(std::vector<Segment> sorted, RowShape shape) {
  const auto [seq_length, align, max_segments] = shape;
  const size_t count = sorted.size();
  Placement packed{std::move(sorted), std::vector<uint32_t>(count)};
  Stacks open(seq_length, count);
  std::vector<uint32_t> held(count);
  for (size_t i = 0; i < count; ++i) {
    const uint32_t need = round_up(packed.segments[i].length, align);
    uint32_t room = open.smallest_from(need);
    if (room == Stacks::kNone) {
      packed.rows[i] = packed.row_count++;
      room = seq_length;
    } else {
      packed.rows[i] = open.take(room);
    }
    if (room > need && ++held[packed.rows[i]] < max_segments) open.put(packed.rows[i], room - need);
  }
  return packed;
}

// Fills one row after another from sorted segments. A row begins with the longest that is left, goes on with some drawn
// at random, and ends with one that fits exactly. Best fit decreasing would leave the shortest segments to the last
// rows, so that one row could hold as many documents as the rest of its training step.
inline Placement best_fit_mixed(const std::vector<Segment>& segments, RowShape shape) {
  constexpr int kMaxMisses = 8;
  // Lengths count in multiples of `align` here. A segment is stacked by the room that it leaves in an empty row.
  const uint32_t capacity = shape.seq_length / shape.align, count = uint32_t(segments.size());
  std::vector<uint32_t> needs(count);
  Stacks waiting(capacity, count);
  for (uint32_t i = count; i-- > 0;) {
    needs[i] = shape.align == 1 ? segments[i].length : (segments[i].length - 1) / shape.align + 1;
    waiting.put(i, capacity - needs[i]);
  }
  const auto has_length = [&](uint32_t need) { return waiting.has(capacity - need); };
  const auto longest_within = [&](uint32_t room) {
    const uint32_t spare = waiting.smallest_from(capacity - room);
    return spare == Stacks::kNone ? 0 : capacity - spare;
  };

  Placement packed{std::vector<Segment>(count), std::vector<uint32_t>(count)};
  uint32_t placed = 0, room = 0, held = 0;
  const auto place = [&](uint32_t need) {
    const uint32_t i = waiting.take(capacity - need);
    packed.segments[placed] = segments[i], packed.rows[placed++] = packed.row_count;
    needs[i] = 0, room -= need, ++held;
  };
  // This goes round the segments that are not placed yet. Its key is fixed, so that the number of rows depends only on
  // the lengths, and a small source has as many in every epoch.
  std::vector<uint32_t> queue = shuffled(count, 0);
  size_t next = 0, kept = 0, queued = count;
  const auto next_length = [&] {
    for (;;) {
      if (next == queued) queued = kept, next = kept = 0;
      if (const uint32_t i = queue[next++]; needs[i]) return queue[kept++] = i, needs[i];
    }
  };

  for (uint32_t longest = capacity; placed < count; ++packed.row_count) {
    room = capacity, held = 0;
    place(longest = longest_within(longest));
    for (int misses = 0; room > 0 && placed < count && held + 1 < shape.max_segments && misses < kMaxMisses;) {
      const uint32_t need = next_length();
      if (need == room || (need < room && (room - need >= longest || has_length(room - need))))
        place(need);
      else
        misses += has_length(room) ? kMaxMisses : 1;
    }
    for (uint32_t need; room > 0 && held < shape.max_segments && (need = longest_within(room));) place(need);
  }
  return packed;
}

// Returns the mixed placement, unless best fit decreasing saves more than one row in 2,000. It can do so where a row
// has room for only a few segments, and then its rows differ little anyway.
inline Placement mixed_unless_wasteful(const std::vector<Segment>& segments, RowShape shape) {
  Placement mixed = best_fit_mixed(segments, shape);
  const uint32_t tolerated = mixed.row_count - mixed.row_count / 2000;
  uint64_t slots = 0;
  for (const Segment& segment : segments) slots += round_up(segment.length, shape.align);
  if (slots + shape.seq_length > uint64_t(tolerated) * shape.seq_length) return mixed;  // no placement has fewer rows
  Placement tight = best_fit_decreasing(segments, shape);
  return tight.row_count < tolerated ? std::move(tight) : std::move(mixed);
}

// Cuts a segment in two, the first of which takes `room` slots.
inline std::pair<Segment, Segment> cut_in_two(const Segment& segment, uint32_t room) {
  Segment head = segment, tail = segment;
  head.length = room;
  head.flags &= Segment::kOpened | Segment::kFim;
  head.flags |= head.sentinels() ? 0 : Segment::kContinued;
  tail.start += head.tokens(), tail.length -= head.tokens();
  tail.flags &= ~Segment::kOpened;
  return {head, tail};
}

// Fills one row after another, and cuts a segment in two where a row ends.
inline Placement concatenate(const std::vector<Segment>& segments, RowShape shape) {
  const auto [seq_length, align, max_segments] = shape;
  Placement packed;
  auto place = [&](const Segment& segment, uint32_t row) {
    packed.segments.push_back(segment);
    packed.rows.push_back(row);
  };
  uint32_t row = 0, room = 0, held = 0;
  for (Segment segment : segments) {
    // A segment that fills a row gets one of its own, since a cut would only shorten its context.
    if (round_up(segment.length, align) == seq_length) {
      place(segment, packed.row_count++);
      continue;
    }
    if (segment.length > room && room > segment.sentinels()) {  // each of the two parts gets its own sentinels
      const auto [head, tail] = cut_in_two(segment, room);
      place(head, row);
      segment = tail, room = 0;
    }
    if (segment.length > room) row = packed.row_count++, room = seq_length, held = 0;
    place(segment, row);
    room = ++held < max_segments ? room - round_up(segment.length, align) : 0;
  }
  return packed;
}

// Returns a position for each row, so that any run of rows has the window's mix of long and short segments. The rows
// are ranked by their number of segments, and cut into strata. Each round of positions has one row of each stratum.
inline std::vector<uint32_t> spread_evenly(const Placement& packed, uint64_t key) {
  constexpr uint32_t kStrataBits = 6, kStrata = 1 << kStrataBits, kEmpty = UINT32_MAX;
  const uint32_t row_count = packed.row_count;
  if (row_count == 0) return {};
  std::vector<uint32_t> held(row_count);
  for (const uint32_t row : packed.rows) ++held[row];
  std::vector<uint32_t> next_rank(*std::max_element(held.begin(), held.end()) + 2);
  for (const uint32_t count : held) ++next_rank[count + 1];
  std::partial_sum(next_rank.begin(), next_rank.end(), next_rank.begin());
  std::vector<uint8_t> strata(row_count);
  for (uint32_t row = 0; row < row_count; ++row)
    strata[row] = uint8_t(uint64_t(next_rank[held[row]]++) * kStrata / row_count);

  // With their bits reversed, neighbouring strata lie far apart, so that a part of a round is even too. Random
  // swaps between the halves of a round, then between its quarters and so on keep that. Without them, a data-parallel
  // rank would get the same strata all the time.
  uint32_t reversed[kStrata] = {}, rounds[kStrata] = {};
  for (uint32_t stratum = 1; stratum < kStrata; ++stratum)
    reversed[stratum] = reversed[stratum / 2] / 2 | (stratum % 2) << (kStrataBits - 1);
  std::vector<uint32_t> places(round_up(row_count, kStrata), kEmpty);
  std::vector<uint64_t> swaps(places.size() / kStrata * kStrataBits);  // a bit for each pair of places
  for (size_t i = 0; i < swaps.size(); ++i) swaps[i] = derive(derive(key, 0), i);
  for (const uint32_t row : shuffled(row_count, key)) {
    const uint32_t round = rounds[strata[row]]++;
    uint32_t place = reversed[strata[row]];
    for (uint32_t bit = kStrataBits; bit-- > 0;)
      place ^= (swaps[round * kStrataBits + bit] >> (place & ~(1u << bit)) & 1) << bit;
    places[round * kStrata + place] = row;
  }
  std::vector<uint32_t> positions(row_count);
  uint32_t position = 0;
  for (const uint32_t row : places)
    if (row != kEmpty) positions[row] = position++;
  return positions;
}

// Groups the segments by row, and puts each row at its position.
inline Rows arrange_rows(const Placement& packed, const std::vector<uint32_t>& position) {
  Rows rows{std::vector<Segment>(packed.segments.size()), std::vector<uint32_t>(packed.row_count + 1)};
  for (const uint32_t row : packed.rows) ++rows.starts[position[row] + 1];
  std::partial_sum(rows.starts.begin(), rows.starts.end(), rows.starts.begin());
  std::vector<uint32_t> next = rows.starts;
  for (size_t i = 0; i < packed.rows.size(); ++i) rows.segments[next[position[packed.rows[i]]]++] = packed.segments[i];
  return rows;
}

}  // namespace pack

// Packs segments into rows. `key` decides the order of the rows. With `mixes_lengths`, each row and each run of rows
// has the mix of lengths that all the segments have, as far as that costs no room.
inline Rows pack_rows(std::vector<Segment> segments, Packing packing, bool mixes_lengths, RowShape shape,
                      uint64_t key) {
  if (packing == Packing::none) {  // the segments are shuffled, so any run of them is a fair sample already
    std::vector<uint32_t> starts(segments.size() + 1);
    std::iota(starts.begin(), starts.end(), 0);
    return {std::move(segments), std::move(starts)};
  }
  pack::Placement packed;
  if (packing == Packing::concat)
    packed = pack::concatenate(segments, shape);
  else if (mixes_lengths)
    packed = pack::mixed_unless_wasteful(pack::by_falling_length(segments, shape.seq_length), shape);
  else
    packed = pack::best_fit_decreasing(pack::by_falling_length(segments, shape.seq_length), shape);
  return pack::arrange_rows(packed, mixes_lengths ? pack::spread_evenly(packed, key) : shuffled(packed.row_count, key));
}

}  // namespace mmdata
