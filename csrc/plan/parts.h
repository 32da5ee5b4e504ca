// This file finds the document to which a segment belongs, using about two bits of memory for each document.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace mmdata {

// Parts stores in unary how many parts, or segments, each document has: a one for each part, and then a zero. The
// number of zeros before the n-th one is therefore the document of the n-th part.
class Parts {
 public:
  void add_document(uint32_t parts) {
    for (; parts > 0; --parts) push(true);
    push(false);
  }

  // Returns the number of parts of all documents.
  uint64_t size() const { return ones_; }

  // Returns the document of each of these parts. It works in passes, so that the cache misses within each pass overlap.
  // The first two find the cache line that has the part's bit, and the third finds the bit.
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
      for (int next = 0, ones = 0; next < int(kLineWords) - 1; ++next) {  // this has no branch to mispredict
        const int here = __builtin_popcountll(line[next]), before = (ones += here) <= left;
        word += before, passed += here & -before;
      }
      found[i] = (found[i] * kLineWords + word) * 64 + nth_one(line[word], left - passed) - numbers[i];
    }
    return found;
  }

  // Returns the index of a part within its document, which is the number of ones just before its own.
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

  // Returns the position of a word's n-th set bit, counting from 0.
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
  std::vector<uint64_t> ones_before_;     // the number of ones before each line of kLineWords words
  std::vector<uint32_t> line_of_sample_;  // the line in which every kSample-th one lies
  uint64_t bits_ = 0, ones_ = 0;
  bool uneven_ = false;  // whether some document does not have exactly one part
};

}  // namespace mmdata
