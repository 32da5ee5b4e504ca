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

  uint64_t document_of(uint64_t number) const {
    if (!uneven_) return number;
    const size_t sample = number / kSample;
    const auto from = ones_before_.begin() + line_of_sample_[sample];
    const auto to = sample + 1 < line_of_sample_.size() ? ones_before_.begin() + line_of_sample_[sample + 1] + 1
                                                        : ones_before_.end();
    const size_t line = std::upper_bound(from, to, number) - ones_before_.begin() - 1;
    size_t word = line * kLineWords;
    int left = int(number - ones_before_[line]);
    for (int here; (here = __builtin_popcountll(words_[word])) <= left; ++word) left -= here;
    return word * 64 + nth_one(words_[word], left) - number;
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
    if (bits_ % 64 == 0) {
      if (words_.size() % kLineWords == 0) ones_before_.push_back(ones_);
      words_.push_back(0);
    }
    if (one && ones_++ % kSample == 0) line_of_sample_.push_back(uint32_t(ones_before_.size() - 1));
    uneven_ |= one == (bits_ % 2 == 1);
    words_.back() |= uint64_t(one) << bits_++ % 64;
  }

  static int nth_one(uint64_t word, int n) {
    int place = 0;
    for (int width = 32; width > 0; width /= 2) {
      const int low = __builtin_popcountll(word >> place & ((uint64_t(1) << width) - 1));
      place += low <= n ? width : 0;
      n -= low <= n ? low : 0;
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
