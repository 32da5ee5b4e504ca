// This file has permutations that depend only on a key.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "../random.h"
#include "../simd.h"

namespace mmdata {

// A Permutation of [0, size) can give any part of a shuffle without computing the rest. It is a Feistel network on the
// smallest square that is large enough. A value that lands beyond `size` goes through the network again.
class Permutation {
 public:
  Permutation(uint64_t size, uint64_t key) : size_(size) {
    while (uint64_t(side_) * side_ < size) ++side_;
    for (int round = 0; round < kRounds; ++round) keys_[round] = uint32_t(derive(key, round));
  }

  // Returns the values to which first, ..., first + count - 1 are mapped.
  std::vector<uint64_t> slice(uint64_t first, size_t count) const {
    std::vector<uint32_t> highs(count), lows(count);
    uint32_t high = uint32_t(first / side_), low = uint32_t(first % side_);
    for (size_t i = 0; i < count; ++i) {
      highs[i] = high, lows[i] = low;
      if (++low == side_) low = 0, ++high;
    }
    vectorised([&] {
      const Permutation self = *this;  // no store can alias a local copy, so the loop vectorises
      uint32_t *__restrict a = highs.data(), *__restrict b = lows.data();
      for (size_t i = 0, end = count; i < end; ++i) self.scramble(a[i], b[i]);
    });
    std::vector<uint64_t> images(count);
    for (size_t i = 0; i < count; ++i)
      while ((images[i] = uint64_t(highs[i]) * side_ + lows[i]) >= size_) scramble(highs[i], lows[i]);
    return images;
  }

 private:
  static constexpr int kRounds = 8;

  void scramble(uint32_t& high, uint32_t& low) const {
    uint32_t a = high, b = low;
#pragma GCC unroll 8
    for (int round = 0; round < kRounds; ++round) {
      const uint32_t sum = a + below(mix32(b ^ keys_[round]), side_);
      a = b;
      b = sum >= side_ ? sum - side_ : sum;
    }
    high = a, low = b;
  }

  uint64_t size_;
  uint32_t side_ = 16;  // a smaller square mixes badly
  uint32_t keys_[kRounds];
};

// Returns a whole permutation of [0, size), made by the Fisher-Yates shuffle.
inline std::vector<uint32_t> shuffled(uint32_t size, uint64_t key) {
  std::vector<uint32_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  for (uint32_t left = size; left > 1; --left)
    std::swap(order[left - 1], order[below(uint32_t(derive(key, left)), left)]);
  return order;
}

// Merges the items [first, middle) with the items [middle, end) into `out`, so that any run of the result takes the
// same share of both sides' sizes, to within one item. Each side keeps its order. `sizes` must be positive.
inline void interleave(const uint32_t* first, const uint32_t* middle, const uint32_t* end, const uint64_t* sizes,
                       uint64_t key, uint32_t* out) {
  const auto total = [&](const uint32_t* from, const uint32_t* to) {
    return std::accumulate(from, to, uint64_t(0), [&](uint64_t sum, uint32_t item) { return sum + sizes[item]; });
  };
  const uint64_t left_total = total(first, middle), right_total = total(middle, end);
  // An item is due once its side has advanced to about its middle. The random offset decides which side goes first.
  constexpr uint64_t kSteps = 256, kMaxOffset = 31;
  const uint64_t phase = kSteps / 2 - kMaxOffset + 2 * below(draw(key, 0), kMaxOffset + 1);
  uint64_t left_done = 0, right_done = 0;
  const uint32_t *left = first, *right = middle;
  while (left < middle && right < end) {
    const __uint128_t left_due = __uint128_t(left_done) * kSteps + __uint128_t(sizes[*left]) * phase;
    const __uint128_t right_due = __uint128_t(right_done) * kSteps + __uint128_t(sizes[*right]) * (kSteps - phase);
    if (left_due * right_total < right_due * left_total)
      left_done += sizes[*left], *out++ = *left++;
    else
      right_done += sizes[*right], *out++ = *right++;
  }
  std::copy(right, end, std::copy(left, middle, out));
}

// Returns an order of items in which any run is a stratified sample: it takes the same share of the size of every
// stretch of consecutive items. It cuts the items into two halves of equal size, orders each, and interleaves them.
inline std::vector<uint32_t> stratified(const std::vector<uint64_t>& sizes, uint64_t key) {
  std::vector<uint64_t> before(sizes.size() + 1);
  std::partial_sum(sizes.begin(), sizes.end(), before.begin() + 1);
  std::vector<uint32_t> order(sizes.size()), merged(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  const auto arrange = [&](const auto& self, size_t first, size_t end, uint64_t own_key) -> void {
    if (end - first < 2) return;
    const uint64_t half = before[first] + (before[end] - before[first]) / 2;
    size_t middle = std::lower_bound(&before[first + 1], &before[end - 1], half) - before.data();
    if (middle > first + 1 && before[middle] + before[middle - 1] > 2 * half) --middle;  // that boundary is nearer
    self(self, first, middle, derive(own_key, 0));
    self(self, middle, end, derive(own_key, 1));
    interleave(&order[first], &order[middle], order.data() + end, sizes.data(), own_key, merged.data());
    std::copy_n(merged.begin(), end - first, &order[first]);
  };
  arrange(arrange, 0, sizes.size(), key);
  return order;
}

}  // namespace mmdata
