// This file has permutations that depend only on a key.
#pragma once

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

}  // namespace mmdata
