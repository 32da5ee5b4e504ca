// This file packs segments into rows, using only their lengths.
#pragma once

#include <cstdint>
#include <numeric>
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

// OpenRows holds the rows that still have room. It keeps a stack of rows for each amount of room, and a two-level
// bitmap that says which stacks are not empty.
class OpenRows {
 public:
  static constexpr uint32_t kNone = UINT32_MAX;

  OpenRows(uint32_t capacity, size_t max_rows)
      : top_(capacity + 1, kNone), under_(max_rows), bits_(capacity / 64 + 1), words_(capacity / 4096 + 1) {}

  void put(uint32_t row, uint32_t room) {
    under_[row] = top_[room];
    top_[room] = row;
    bits_[room / 64] |= bit(room);
    words_[room / 4096] |= bit(room / 64);
  }

  // Removes and returns a row that has exactly this much room.
  uint32_t take(uint32_t room) {
    const uint32_t row = top_[room];
    if ((top_[room] = under_[row]) == kNone && !(bits_[room / 64] &= ~bit(room)))
      words_[room / 4096] &= ~bit(room / 64);
    return row;
  }

  // Returns the smallest room of at least `need` that some row has, or kNone.
  uint32_t tightest(uint32_t need) const {
    if (const uint64_t rest = bits_[need / 64] >> need % 64) return need + __builtin_ctzll(rest);
    for (size_t word = need / 64 + 1; word < bits_.size(); word = (word / 64 + 1) * 64) {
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

// Places the segments from the longest to the shortest, each into the fullest row that has room for it.
inline Placement best_fit_decreasing(const std::vector<Segment>& segments, RowShape shape) {
  const auto [seq_length, align, max_segments] = shape;
  Placement packed{std::vector<Segment>(segments.size()), std::vector<uint32_t>(segments.size())};
  // This is a counting sort. It is stable, so segments of equal length stay in their shuffled order.
  std::vector<uint32_t> next(seq_length + 2);
  for (const Segment& segment : segments) ++next[seq_length - segment.length + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (const Segment& segment : segments) packed.segments[next[seq_length - segment.length]++] = segment;

  OpenRows open(seq_length, segments.size());
  std::vector<uint32_t> held(segments.size());
  for (size_t i = 0; i < segments.size(); ++i) {
    const uint32_t need = round_up(packed.segments[i].length, align);
    uint32_t room = open.tightest(need);
    if (room == OpenRows::kNone) {
      packed.rows[i] = packed.row_count++;
      room = seq_length;
    } else {
      packed.rows[i] = open.take(room);
    }
    if (room > need && ++held[packed.rows[i]] < max_segments) open.put(packed.rows[i], room - need);
  }
  return packed;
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
      Segment head = segment;
      head.length = room;
      head.flags &= Segment::kOpened | Segment::kFim;
      head.flags |= head.sentinels() ? 0 : Segment::kContinued;
      place(head, row);
      segment.start += head.tokens(), segment.length -= head.tokens();
      segment.flags &= ~Segment::kOpened;
      room = 0;
    }
    if (segment.length > room) row = packed.row_count++, room = seq_length, held = 0;
    place(segment, row);
    room = ++held < max_segments ? room - round_up(segment.length, align) : 0;
  }
  return packed;
}

// Groups the segments by row. It also shuffles the rows, because packing has sorted them by length.
inline Rows shuffle_rows(const Placement& packed, uint64_t key) {
  const std::vector<uint32_t> position = shuffled(packed.row_count, key);
  Rows rows{std::vector<Segment>(packed.segments.size()), std::vector<uint32_t>(packed.row_count + 1)};
  for (const uint32_t row : packed.rows) ++rows.starts[position[row] + 1];
  std::partial_sum(rows.starts.begin(), rows.starts.end(), rows.starts.begin());
  std::vector<uint32_t> next = rows.starts;
  for (size_t i = 0; i < packed.rows.size(); ++i) rows.segments[next[position[packed.rows[i]]]++] = packed.segments[i];
  return rows;
}

}  // namespace pack

// Packs segments into rows. `key` decides the order of the rows.
inline Rows pack_rows(std::vector<Segment> segments, Packing packing, RowShape shape, uint64_t key) {
  if (packing == Packing::best_fit) return pack::shuffle_rows(pack::best_fit_decreasing(segments, shape), key);
  if (packing == Packing::concat) return pack::shuffle_rows(pack::concatenate(segments, shape), key);
  std::vector<uint32_t> starts(segments.size() + 1);
  std::iota(starts.begin(), starts.end(), 0);
  return {std::move(segments), std::move(starts)};
}

}  // namespace mmdata
