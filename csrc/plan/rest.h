// This file works out what is left of a block after some of its rows have been read, so that a run can go on with
// another `seq_length` and neither repeat nor lose a token.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "block.h"

namespace mmdata {

// Returns what is left after all the windows before `window`, and after its own first `rows` rows.
inline Rest rest_after(const Window& window, uint32_t rows) {
  const Block& block = *window.block;
  const Permutation order(block.size(), window.order_key);
  const auto each_in_shuffle = [&](uint64_t first, uint64_t end, auto visit) {
    for (constexpr uint64_t kStep = 1 << 16; first < end; first += kStep)
      for (const Segment& segment : block.segments(order.slice(first, std::min(kStep, end - first)))) visit(segment);
  };
  const auto& own = window.rows.segments;
  const auto first_left = own.begin() + window.bounds(0, rows).second;

  Rest rest{block.begun(), {}};
  rest.begun.resize(block.documents());
  std::vector<Segment> parts;
  const auto take = [&](const Segment& segment) { rest.begun[block.place_of(segment)] = true; };
  const auto leave = [&](Segment segment) {
    if (rest.begun[block.place_of(segment)]) segment.length = segment.tokens(), parts.push_back(segment);
  };
  block.reading_lengths([&] {
    each_in_shuffle(0, window.first, take);
    std::for_each(own.begin(), first_left, take);
    std::for_each(first_left, own.end(), leave);
    each_in_shuffle(window.end, block.size(), leave);
  });

  // The unread parts of each document are sorted, and joined again where they touch.
  const auto order_of = [](const Segment& s) { return std::tie(s.shard, s.document, s.start, s.length, s.flags); };
  std::sort(parts.begin(), parts.end(), [&](const Segment& a, const Segment& b) { return order_of(a) < order_of(b); });
  for (const Segment& part : parts) {
    Segment* last = rest.stretches.empty() ? nullptr : &rest.stretches.back();
    const bool closed = last && last->flags & Segment::kClosed, opened = part.flags & Segment::kOpened;
    // Under MLM, neighbours with a SEP and a CLS between them overlap by those two slots.
    if (last && last->shard == part.shard && last->document == part.document && closed == opened &&
        part.start + 2 * opened == last->start + last->length) {
      last->length = part.start + part.length - last->start;
      last->flags = (last->flags & Segment::kOpened) | (part.flags & ~Segment::kOpened);
    } else {
      rest.stretches.push_back(part);
    }
  }
  return rest;
}

}  // namespace mmdata
