// This file works out what is left of a block after some of its rows have been read, so that a run can go on with other
// settings or other shards, and neither repeat nor lose a token.
#pragma once

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "block.h"

namespace mmdata {

// A Taken says which segments of a window have been read. They are numbered in their shuffled order, and not by row, so
// it stays true without the shards that are excluded later, whose lengths the packing depended on.
struct Taken {
  std::vector<uint8_t> bits;  // a bit for each segment, which is set if any of it has been read
  // The segments that `concat` has cut, of which one part has been read. The value is the number of slots in the first
  // part, and is negative if the part that has been read is the second.
  std::map<uint32_t, int32_t> cuts;

  bool has(uint64_t segment) const { return bits[segment / 8] >> segment % 8 & 1; }
};

// A Gap is the numbers [first, second) of a block's segments, which belonged to a shard that it no longer has.
using Gap = std::pair<uint64_t, uint64_t>;

// Returns what the first `rows` rows of a window hold.
inline Taken taken_by(const Window& window, uint32_t rows) {
  const Block& block = *window.block;
  std::vector<Segment> segments;
  block.reading_lengths([&] { segments = window.shuffled_segments(); });
  using Start = std::tuple<uint64_t, uint32_t, uint32_t>;  // the document, the first token, and the segment's number
  std::vector<Start> starts;
  for (const Segment& segment : segments) starts.emplace_back(block.place_of(segment), segment.start, starts.size());
  std::sort(starts.begin(), starts.end());

  Taken taken{std::vector<uint8_t>((segments.size() + 7) / 8), {}};
  for (auto [i, end] = window.bounds(0, rows); i < end; ++i) {
    const Segment& part = window.rows.segments[i];
    const Start own{block.place_of(part), part.start, UINT32_MAX};
    const auto after = std::upper_bound(starts.begin(), starts.end(), own);
    // The rejected document of a pair has no segment of its own.
    if (after == starts.begin() || std::get<0>(after[-1]) != block.place_of(part)) continue;
    const uint32_t number = std::get<2>(after[-1]);
    const Segment& whole = segments[number];
    if (taken.has(number))
      taken.cuts.erase(number);
    else if (part.start > whole.start)
      taken.cuts[number] = -int32_t(whole.length - part.tokens());
    else if (part.length < whole.length)
      taken.cuts[number] = int32_t(part.length);
    taken.bits[number / 8] |= 1 << number % 8;
  }
  return taken;
}

// Calls `visit(place, segment)` for the places [first, end) of a block's shuffle, except for those in the `gaps`.
template <class Visit>
void each_in_shuffle(const Block& block, const std::vector<Gap>& gaps, uint64_t key, uint64_t first, uint64_t end,
                     Visit visit) {
  std::vector<uint64_t> missing_before{0};
  for (const Gap& gap : gaps) missing_before.push_back(missing_before.back() + gap.second - gap.first);
  const Permutation order(block.size() + missing_before.back(), key);
  for (constexpr uint64_t kStep = 1 << 16; first < end; first += kStep) {
    std::vector<uint64_t> places, numbers;
    uint64_t place = first;
    for (const uint64_t number : order.slice(first, std::min(kStep, end - first))) {
      const auto gap = std::partition_point(gaps.begin(), gaps.end(), [=](Gap each) { return each.second <= number; });
      if (gap == gaps.end() || number < gap->first)
        places.push_back(place), numbers.push_back(number - missing_before[gap - gaps.begin()]);
      ++place;
    }
    const std::vector<Segment> segments = block.segments(numbers);
    for (size_t i = 0; i < segments.size(); ++i) visit(places[i], segments[i]);
  }
}

// Sorts the unread parts of a shard's documents, and joins them again where they touch.
inline std::vector<Segment> joined(std::vector<Segment> parts) {
  const auto order_of = [](const Segment& s) { return std::tie(s.document, s.start, s.length, s.flags); };
  std::sort(parts.begin(), parts.end(), [&](const Segment& a, const Segment& b) { return order_of(a) < order_of(b); });
  std::vector<Segment> stretches;
  for (const Segment& part : parts) {
    Segment* last = stretches.empty() ? nullptr : &stretches.back();
    const bool closed = last && last->flags & Segment::kClosed, opened = part.flags & Segment::kOpened;
    // Under MLM, neighbours with a SEP and a CLS between them overlap by those two slots.
    if (last && last->document == part.document && closed == opened &&
        part.start + 2 * opened == last->start + last->length) {
      last->length = part.start + part.length - last->start;
      last->flags = (last->flags & Segment::kOpened) | (part.flags & ~Segment::kOpened);
    } else {
      stretches.push_back(part);
    }
  }
  return stretches;
}

// Returns what is left of a block that was made from the `earlier` rest. Its shuffle has been read up to the place
// `first`, and so has what is `taken` of the window from there to `end`. The `gaps` are sorted.
inline Rest rest_of(const Block& block, const Rest& earlier, const std::vector<Gap>& gaps, uint64_t key, uint64_t first,
                    uint64_t end, const Taken& taken) {
  Rest rest;
  std::vector<Rest::OfShard*> of_shard;
  for (const Shard& shard : block.shards()) {
    const Rest::OfShard* before = earlier.of(shard);
    of_shard.push_back(&rest.shards[shard.number]);
    of_shard.back()->begun = before ? before->begun : std::vector<bool>(shard.documents);
  }
  const auto take = [&](uint64_t place, const Segment& segment) {
    if (place >= first && !taken.has(place - first)) return;
    const Shard& shard = block.shard(segment.shard);
    // Under another seed, the epoch would draw another of the record's documents.
    uint32_t document = segment.document, last = segment.document;
    if (shard.siblings == Siblings::one_of) {
      while (document > 0 && shard.record(document - 1) == shard.record(last)) --document;
      while (last + 1 < shard.documents && shard.record(last + 1) == shard.record(last)) ++last;
    }
    for (; document <= last; ++document) of_shard[segment.shard]->begun[document] = true;
  };
  const auto leave = [&](uint64_t place, Segment segment) {
    if (place < end && taken.has(place - first)) {
      const auto cut = taken.cuts.find(uint32_t(place - first));
      if (cut == taken.cuts.end()) return;
      const uint32_t room = uint32_t(std::abs(int64_t(cut->second)));
      if (room <= segment.sentinels() || room >= segment.length) throw DamagedIndex(block.shard(segment.shard).path);
      const auto [head, tail] = pack::cut_in_two(segment, room);
      segment = cut->second > 0 ? tail : head;
    }
    segment.length = segment.tokens();
    if (Rest::OfShard& own = *of_shard[segment.shard]; own.begun[segment.document]) own.stretches.push_back(segment);
  };
  uint64_t size = block.size();
  for (const Gap& gap : gaps) size += gap.second - gap.first;
  if (first > end || end > size || taken.bits.size() != (end - first + 7) / 8)
    throw std::invalid_argument("the window lies outside the block");
  block.reading_lengths([&] {
    each_in_shuffle(block, gaps, key, 0, end, take);
    each_in_shuffle(block, gaps, key, first, size, leave);
  });
  for (Rest::OfShard* own : of_shard) own->stretches = joined(std::move(own->stretches));
  return rest;
}

}  // namespace mmdata
