// This file lets the document stages read and edit the compact form of a micro-batch in place.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>
#include <vector>

#include "compact.h"

namespace mmdata {

// A SegmentTable is a view of a compact buffer, which must outlive it. Its numbers of documents do not count the spans
// of unused slots.
class SegmentTable {
 public:
  SegmentTable(int32_t* words, size_t word_count, size_t segments)
      : spans_(reinterpret_cast<Span*>(words)), tokens_(reinterpret_cast<uint32_t*>(words) + segments * kSpanWords) {
    if (segments * kSpanWords > word_count) throw std::invalid_argument("the words hold fewer segments");
    for (size_t i = 0; i < segments; ++i) {
      ends_.push_back((i ? ends_.back() : 0) + spans_[i].slots);
      if (spans_[i].offset >= 0) documents_.push_back(i);
    }
  }

  // Returns the slot at which each span ends, including the spans of unused slots.
  const std::vector<int64_t>& ends() const { return ends_; }
  int64_t first_slot(size_t document) const { return ends_[documents_.at(document)] - span(document).slots; }
  uint64_t key(size_t document) const { return span(document).key(); }

  // Removes all the labels of a document. If `replacement` is given, it also replaces each of the document's ids.
  void mask_loss(size_t document, std::optional<uint32_t> replacement) {
    Span& masked = span(document);
    for (uint32_t *token = tokens_ + masked.offset, *end = token + masked.length; token != end; ++token)
      *token = replacement.value_or(*token) | kUntrained;
    masked.next = kUntrained;
  }

  // Removes the label of each token that has this id.
  void mask_loss_after(uint32_t id) {
    for (size_t document = 0; document < documents_.size(); ++document) {
      Span& own = span(document);
      uint32_t* stored = tokens(document);
      for (int32_t i = 1; i < own.length; ++i) stored[i] |= (stored[i - 1] & kIdBits) == id ? kUntrained : 0;
      if ((stored[own.length - 1] & kIdBits) == id) own.next = kUntrained;
    }
  }

  // Writes a position for each slot. Positions start at 0 in each row of `width` slots, and after each token with this
  // id.
  void positions_after(uint32_t id, int32_t width, int32_t* positions) const {
    int32_t position = 0;
    for (size_t number = 0; number < ends_.size(); ++number) {
      const Span& own = spans_[number];
      const int64_t start = ends_[number] - own.slots;
      if (start % width == 0) position = 0;
      for (int32_t i = 0; i < own.slots; ++i) {
        positions[start + i] = position;
        const bool is_end = i < own.token_count() && (tokens_[own.offset + i] & kIdBits) == id;
        position = is_end ? 0 : position + 1;
      }
    }
  }

  Span& span(size_t document) const { return spans_[documents_.at(document)]; }
  uint32_t* tokens(size_t document) const { return tokens_ + span(document).offset; }

  // Numbers the placeholders of some media items from 0, and gives all other slots -1. Each stretch is one item: its
  // document, its position in that document and its length. The placeholders are the tokens in it that have `id`.
  void number_placeholders(const std::vector<std::array<int64_t, 3>>& stretches, uint32_t id, int32_t* numbers) const {
    std::fill_n(numbers, ends_.back(), -1);
    int32_t next = 0;
    for (const auto& [document, first, length] : stretches) {
      if (first < 0 || first + length > span(document).length)
        throw std::out_of_range("media lies outside its segment");
      const uint32_t* own = tokens(document);
      int32_t* slots = numbers + first_slot(document);
      for (int64_t i = first; i < first + length; ++i)
        if ((own[i] & kIdBits) == id) slots[i] = next++;
    }
  }

 private:
  Span* spans_;
  uint32_t* tokens_;
  std::vector<int64_t> ends_;
  std::vector<size_t> documents_;
};

}  // namespace mmdata
