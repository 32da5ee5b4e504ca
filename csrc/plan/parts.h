// Finds the document of a segment, in about two bits of memory a document.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace mmdata {

// In unary: for each document a one for each of its parts, then a zero. The zeros before the n-th one count the
// documents before the n-th part.
class Parts {
 public:
  void add_document(uint32_t parts) {
    for (; parts > 0; --parts) push(true);
    push(false);
  }

  uint64_t size() const { return ones_; }

  // In passes, so that the cache misses of each overlap.
  std::vector<uint64_t> documents_of(const std::vector<uint64_t>& numbers) const {
    if (!uneven_) return numbers;
    std::vector<uint64_t> found(numbers.size());
    for (size_t i = 0; i < found.size(); ++i) {
      found[i] = line_of_sample_[numbers[i] / kSample];
      __builtin_prefetch(ones_before_.data() + found[i]);
    }
    for (size_t i = 0; i < found.size(); ++i) {
      const size_t next = numbers[i] / kSample + 1;
      const auto end =
          next < line_of_sample_.size() ? ones_before_.begin() + line_of_sample_[next] + 1 : ones_before_.end();
      found[i] = std::upper_bound(ones_before_.begin() + found[i], end, numbers[i]) - ones_before_.begin() - 1;
      __builtin_prefetch(words_.data() + found[i] * kLineWords);
    }
    for (size_t i = 0; i < found.size(); ++i) {
      const uint64_t* line = words_.data() + found[i] * kLineWords;
      int left = int(numbers[i] - ones_before_[found[i]]), word = 0, passed = 0;
      for (int next = 0, ones = 0; next < int(kLineWords) - 1; ++next) {  // with no branch to mispredict
        const int here = __builtin_popcountll(line[next]), before = (ones += here) <= left;
        word += before, passed += here & -before;
      }
      found[i] = (found[i] * kLineWords + word) * 64 + nth_one(line[word], left - passed) - numbers[i];
    }
    return found;
  }

  // Which part of its document it is: the ones just before its own.
  uint32_t part_of(uint64_t number, uint64_t document) const {
    uint32_t part = 0;
    for (uint64_t end = number + document; end > 0;) {
      const int below = int((end - 1) % 64) + 1;
      const uint64_t zeros = ~words_[(end - 1) / 64] << (64 - below);
      if (zeros) return part + __builtin_clzll(zeros);
      part += below, end -= below;
    }
    return part;
  }

 private:
  static constexpr uint64_t kLineWords = 8, kSample = 512;

  void push(bool one) {
    if (bits_ % (64 * kLineWords) == 0) {
      ones_before_.push_back(ones_);
      words_.resize(words_.size() + kLineWords);
    }
    if (one && ones_++ % kSample == 0) line_of_sample_.push_back(uint32_t(ones_before_.size() - 1));
    uneven_ |= one == (bits_ % 2 == 1);
    words_[bits_ / 64] |= uint64_t(one) << bits_ % 64;
    ++bits_;
  }

  static int nth_one(uint64_t word, int n) {
    int place = 0;
    for (int width = 32; width > 0; width /= 2) {
      const int low = __builtin_popcountll(word >> place & ((uint64_t(1) << width) - 1));
      const int above = -int(low <= n);
      place += width & above, n -= low & above;
    }
    return place;
  }

  std::vector<uint64_t> words_;
  std::vector<uint64_t> ones_before_;     // each line of kLineWords words
  std::vector<uint32_t> line_of_sample_;  // where every kSample-th one lies
  uint64_t bits_ = 0, ones_ = 0;
  bool uneven_ = false;  // some document has not exactly one part
};

}  // namespace mmdata
