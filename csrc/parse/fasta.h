// This file parses FASTA.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace mmdata {

// A FastaScanner is fed a file in pieces, which may end anywhere. It turns sequences to upper case unless `keep_case`.
class FastaScanner {
 public:
  using Record = std::pair<std::string, std::string>;  // the header without its '>', and the sequence

  explicit FastaScanner(size_t max_bytes, bool keep_case = false) : max_bytes_(max_bytes), keep_case_(keep_case) {}

  // Returns the records that this piece completes. An empty piece marks the end of the file.
  std::vector<Record> scan(std::string_view piece) {
    std::vector<Record> records;
    for (const char byte : piece) {
      if (byte == '\n' || byte == '\r') {
        state_ = State::line_start;
      } else if (state_ == State::header) {
        record_.first += byte;
      } else if (state_ == State::comment || uint8_t(byte) <= ' ') {
        if (byte == '\0') throw std::invalid_argument("it holds a zero byte");
      } else if (byte == '>') {  // also within a line: `cat` joins files that lack their last newline
        finish(records);
        open_ = true, state_ = State::header;
      } else if (state_ == State::line_start && (byte == ';' || byte == '#')) {
        state_ = State::comment;
      } else {
        if (!open_) throw std::invalid_argument("it does not start with a '>' line");
        record_.second += !keep_case_ && byte >= 'a' && byte <= 'z' ? char(byte - 32) : byte;
        state_ = State::sequence;
      }
    }
    if (record_.first.size() + record_.second.size() > max_bytes_)
      throw std::length_error("a record is longer than the limit of " + std::to_string(max_bytes_ >> 20) + " MiB");
    if (piece.empty()) finish(records);
    return records;
  }

 private:
  enum class State { line_start, header, comment, sequence };

  void finish(std::vector<Record>& records) {
    if (open_) records.push_back(std::exchange(record_, {}));
    open_ = false;
  }

  size_t max_bytes_;
  bool keep_case_;
  State state_ = State::line_start;
  bool open_ = false;
  Record record_;
};

}  // namespace mmdata
