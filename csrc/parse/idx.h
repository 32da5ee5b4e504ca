// This file reads the .idx of a Megatron .bin/.idx pair, which has this layout:
//   "MMIDIDX\0\0" | version u64 | type u8 | sequences u64 | boundaries u64
//   | each sequence's length i32 | each sequence's byte offset i64 | each document's first sequence i64
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace mmdata {

// A MegatronIndex is a checked view of an .idx. It throws std::invalid_argument with the cause if the file is wrong.
class MegatronIndex {
 public:
  int token_bytes;
  uint64_t documents;

  // Checks the header against the size of the .bin. The bytes of `idx` must outlive this object.
  MegatronIndex(std::string_view idx, uint64_t bin_size) : idx_(idx), bin_size_(bin_size) {
    require(idx.size() >= kHeader && idx.substr(0, 9) == std::string_view("MMIDIDX\0\0", 9), "it is no Megatron index");
    require(at<uint64_t>(9) == 1, "its version is not 1");
    constexpr int kBytesOfType[] = {0, 1, 1, 2, 4, 8, 0, 0, 2};  // 6 and 7 are floats
    token_bytes = at<uint8_t>(17) <= 8 ? kBytesOfType[at<uint8_t>(17)] : 0;
    require(token_bytes > 0, "its tokens are not integers");
    sequences_ = at<uint64_t>(18);
    const uint64_t boundaries = at<uint64_t>(26), room = idx.size() - kHeader;
    require(sequences_ <= room / 12 && boundaries <= (room - 12 * sequences_) / 8, "it is cut short");
    require(boundaries > 0 && boundary(0) == 0, "its first document does not start at 0");
    // Sequences that were added with no end_document() are documents of their own, as they are to GPTDataset.
    ended_ = boundaries - 1;
    require(boundary(ended_) <= sequences_, "a document ends past the last sequence");
    documents = ended_ + sequences_ - boundary(ended_);
    require(start(0) == 0, "its first sequence does not start at 0");
    const uint64_t needed = sequences_ ? end(sequences_ - 1) : 0;
    require(needed == bin_size, "the .bin is not of the size that it gives");
  }

  // Returns the number of tokens in each of some documents, after checking that they follow one another in the .bin.
  std::vector<int64_t> lengths(uint64_t first, uint64_t count) const {
    require(first <= documents && count <= documents - first, "it has no such documents");
    std::vector<int64_t> found(count);
    for (uint64_t i = 0; i < count; ++i) {
      const uint64_t begin = first_sequence(first + i), stop = first_sequence(first + i + 1);
      require(begin <= stop && stop <= sequences_, "its documents are out of order");
      for (uint64_t sequence = begin; sequence < stop; ++sequence)
        require(end(sequence) == start(sequence + 1), "its sequences do not follow one another");
      found[i] = (start(stop) - start(begin)) / token_bytes;
      require(found[i] <= INT32_MAX, "a document has 2^31 tokens or more");
    }
    return found;
  }

  // Returns the byte of the .bin at which a document starts, or the size of the .bin after the last document.
  uint64_t start_of(uint64_t document) const {
    require(document <= documents, "it has no such documents");
    return start(first_sequence(document));
  }

  // Returns how many documents start before a byte of the .bin.
  uint64_t documents_before(uint64_t byte) const {
    uint64_t low = 0, high = documents;
    while (low < high) {
      const uint64_t middle = low + (high - low) / 2;
      if (start_of(middle) < byte)
        low = middle + 1;
      else
        high = middle;
    }
    return low;
  }

 private:
  static constexpr uint64_t kHeader = 34;

  static void require(bool condition, const char* cause) {
    if (!condition) throw std::invalid_argument(cause);
  }

  template <class T>
  T at(uint64_t offset) const {
    T value;
    std::memcpy(&value, idx_.data() + offset, sizeof(T));
    return value;
  }

  // Returns one entry of the table of each document's first sequence.
  uint64_t boundary(uint64_t number) const { return at<uint64_t>(kHeader + 12 * sequences_ + 8 * number); }
  uint64_t first_sequence(uint64_t document) const {
    return document <= ended_ ? boundary(document) : boundary(ended_) + document - ended_;
  }
  // Returns the byte in the .bin at which a sequence starts.
  uint64_t start(uint64_t sequence) const {
    return sequence < sequences_ ? at<uint64_t>(kHeader + 4 * sequences_ + 8 * sequence) : bin_size_;
  }
  uint64_t end(uint64_t sequence) const {
    const int32_t length = at<int32_t>(kHeader + 4 * sequence);
    require(length >= 0 && start(sequence) <= bin_size_, "a sequence lies outside the .bin");
    return start(sequence) + uint64_t(length) * token_bytes;
  }

  std::string_view idx_;
  uint64_t bin_size_, sequences_, ended_;
};

}  // namespace mmdata
