// This file computes the three-axis positions (M-RoPE) of Qwen2-VL and its successors.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <tuple>
#include <vector>

namespace mmdata {

// A Grid is the tokens of one picture or video. It holds their first slot, their number in time, height and width, and
// the difference between the time positions of two consecutive frames.
using Grid = std::tuple<int64_t, int64_t, int64_t, int64_t, float>;

// Writes positions of shape [3, slots]. They start again from 0 after each of `ends`, and the grids must be in order. A
// text token has the same position on all three axes. After a grid, text continues from the end of its longest axis.
inline void grid_positions(const std::vector<int64_t>& ends, const std::vector<Grid>& grids, int32_t* positions) {
  const int64_t slots = ends.back();
  int64_t slot = 0;
  auto put = [&](int64_t time, int64_t y, int64_t x) {
    if (slot >= slots) throw std::out_of_range("a grid lies outside the batch");
    positions[slot] = time, positions[slots + slot] = y, positions[2 * slots + slot] = x;
    ++slot;
  };
  auto grid = grids.begin();
  for (const int64_t end : ends)
    for (int64_t next = 0; slot < end;) {
      if (grid == grids.end() || std::get<0>(*grid) != slot) {
        put(next, next, next);
        ++next;
        continue;
      }
      const auto [first, frames, height, width, step] = *grid++;
      for (int64_t time = 0; time < frames; ++time)
        for (int64_t y = 0; y < height; ++y)
          for (int64_t x = 0; x < width; ++x) put(next + int64_t(time * step), next + y, next + x);
      next += std::max({int64_t((frames - 1) * step) + 1, height, width});
    }
}

}  // namespace mmdata
