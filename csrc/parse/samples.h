// This file groups the members of a tar archive into WebDataset's samples, and collects those as columns.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tar.h"

namespace mmdata {

// Splits a member's name into its key and its field: `a.b/c.d.jpg` has the key `a.b/c` and the field `d.jpg`. Both are
// empty for a member that belongs to no sample.
inline std::pair<std::string_view, std::string_view> key_and_field(std::string_view name) {
  if (name.substr(0, 2) == "./") name.remove_prefix(2);
  const size_t file = name.rfind('/') + 1, dot = name.find('.', file);
  if (dot == name.npos || dot == file || dot + 1 == name.size()) return {};  // also ._x.jpg and .DS_Store
  const std::string_view top = file > 1 ? name.substr(0, name.find('/')) : name.substr(file);
  if (top.size() >= 4 && top.substr(0, 2) == "__" && top.substr(top.size() - 2) == "__") return {};  // __meta__
  return {name.substr(0, dot), name.substr(dot + 1)};
}

// SampleColumns describes a batch of consecutive samples.
struct SampleColumns {
  std::vector<std::string> keys;
  std::vector<int64_t> firsts;      // the index of each sample's first member, and then the number of members
  std::vector<std::string> fields;  // the names of the fields, in the order in which they first appear
  std::vector<int64_t> members;     // three numbers for each member: its field's index, its offset and its size
  std::vector<uint8_t> heads;       // the first bytes of each member
  std::vector<int64_t> head_starts = {0};
};

// A SampleScanner is fed the pieces of a tar that it asks for, so the caller can skip the bulk of large members.
class SampleScanner {
 public:
  // The scanner keeps the first `head_bytes` of each member. A batch ends with the sample that brings it to
  // `batch_bytes` of such heads, or to `batch_samples` samples.
  SampleScanner(int64_t head_bytes, size_t batch_bytes, size_t batch_samples)
      : head_bytes_(head_bytes), batch_bytes_(batch_bytes), batch_samples_(batch_samples) {}

  // Keeps only the samples whose first header lies in [start, end). The scan begins at `from`, which is the start of
  // the file or the `place()` of an earlier scanner, since nothing else can tell a header from data that looks like one.
  void select(int64_t start, int64_t end, TarScanner::Place from) {
    start_ = start, end_ = end, place_ = from;
    tar_ = TarScanner(from);
  }

  // Keeps only `head_bytes` of a member that has at least `min_size` bytes, if its field ends with one of the suffixes,
  // which are in lower case.
  void skip_bodies(std::vector<std::string> suffixes, int64_t min_size, int64_t head_bytes) {
    skipped_suffixes_ = std::move(suffixes), min_skipped_size_ = min_size, skipped_head_bytes_ = head_bytes;
  }

  // Returns where the latest sample before `end` begins.
  TarScanner::Place place() const { return place_; }
  // Returns whether a sample at or beyond `end` has begun, so that the rest of the file does not matter.
  bool is_past_end() const { return is_past_end_; }

  // The next piece must start at `position()`, and have at least `wanted()` bytes.
  int64_t position() const { return awaited_ ? last_.offset : tar_.position; }
  int64_t wanted() const { return awaited_ ? awaited_ : tar_.wanted; }
  bool ended() const { return tar_.ended; }
  void finish() const { tar_.finish(); }
  const TarScanner::Member& last() const { return last_; }

  // Scans a piece that starts at `position()`, and returns the batches that it completes.
  std::vector<SampleColumns> scan(std::string_view piece) {
    std::vector<SampleColumns> full;
    const int64_t start = position();
    const auto from = [&](int64_t at) { return piece.substr(std::min<int64_t>(at - start, piece.size())); };
    if (awaited_) add_head(piece);
    while (!is_past_end_) {
      std::vector<TarScanner::Member> members = tar_.scan(from(tar_.position), end_);
      if (members.empty()) break;
      for (TarScanner::Member& member : members) {
        last_ = std::move(member);
        if (add_last_member(full)) add_head(from(last_.offset));  // only the piece's last member can reach past it
      }
    }
    return full;
  }

  // Returns the current batch and starts a new one. The last batch is complete once the archive has ended.
  SampleColumns take() {
    batch_.firsts.push_back(batch_.members.size() / 3);
    field_numbers_.clear();
    return std::exchange(batch_, {});
  }

 private:
  // Adds the last member to its sample, and returns whether that is one of the selected ones.
  bool add_last_member(std::vector<SampleColumns>& full) {
    const auto [key, field] = key_and_field(last_.name);
    if (key.empty()) return false;
    const bool begins_sample = key != key_;
    if (begins_sample) {
      is_past_end_ = last_.place.header >= end_;
      if (is_past_end_) return false;
      key_ = key, place_ = last_.place;
    }
    if (place_.header < start_) return false;
    if (begins_sample) {
      if (batch_.heads.size() >= batch_bytes_ || batch_.keys.size() >= batch_samples_) full.push_back(take());
      batch_.keys.emplace_back(key);
      batch_.firsts.push_back(batch_.members.size() / 3);
    }
    const auto [known, is_new] = field_numbers_.try_emplace(std::string(field), batch_.fields.size());
    if (is_new) batch_.fields.emplace_back(field);
    batch_.members.insert(batch_.members.end(), {known->second, last_.offset, last_.size});
    awaited_ = std::min(last_.size, is_body_skipped(field) ? skipped_head_bytes_ : head_bytes_);
    return true;
  }

  bool is_body_skipped(std::string_view field) const {
    if (last_.size < min_skipped_size_) return false;
    std::string suffix(field.substr(field.rfind('.') + 1));
    for (char& letter : suffix) letter += letter >= 'A' && letter <= 'Z' ? 'a' - 'A' : 0;
    return std::find(skipped_suffixes_.begin(), skipped_suffixes_.end(), suffix) != skipped_suffixes_.end();
  }

  void add_head(std::string_view bytes) {
    if (int64_t(bytes.size()) < awaited_) return;
    const auto* head = reinterpret_cast<const uint8_t*>(bytes.data());
    batch_.heads.insert(batch_.heads.end(), head, head + std::exchange(awaited_, 0));
    batch_.head_starts.push_back(batch_.heads.size());
  }

  const int64_t head_bytes_;
  const size_t batch_bytes_, batch_samples_;
  int64_t start_ = 0, end_ = INT64_MAX;
  std::vector<std::string> skipped_suffixes_;
  int64_t min_skipped_size_ = INT64_MAX, skipped_head_bytes_ = 0;
  bool is_past_end_ = false;
  std::string key_;  // this and `place_` are those of the current sample, selected or not
  TarScanner::Place place_;
  TarScanner tar_;
  TarScanner::Member last_;
  int64_t awaited_ = 0;  // the size of the last member's head if it is still to be read, and otherwise 0
  SampleColumns batch_;
  std::map<std::string, int64_t> field_numbers_;
};

}  // namespace mmdata
