// Masking for MLM, one token at a time. The host and the GPU both call this.
#pragma once

#include <cstdint>

#include "../random.h"

namespace mmdata {

inline constexpr int32_t kNoLabel = -100;

// Passed to kernels by value, so that masking needs no table in device memory.
struct Masking {
  static constexpr int kMostRanges = 128;

  // A token's 31-bit lot makes it MASK below the first, a random id below the second, and a label below the third.
  uint32_t mask_below, random_below, chosen_below;
  int32_t mask_id;
  int32_t unknown_id;  // special, so never drawn as a replacement, but it stands for a real token and may be chosen
  uint32_t ordinary_count;
  int32_t range_count;
  struct Range {
    int32_t first, count;
  } special[kMostRanges];  // ascending
};

MM_HOST_DEVICE uint32_t lot(uint64_t key, uint32_t position) { return draw(key, position) >> 1; }

// For a token whose lot is below `chosen_below`: replaces `id` as the lot says, unless it is special.
// Returns whether it becomes a label.
template <class Id>
MM_HOST_DEVICE bool corrupt(const Masking& masking, uint64_t key, uint32_t position, uint32_t its_lot, Id& id) {
  bool special = false;
  for (int i = 0; i < masking.range_count; ++i)
    special |= uint64_t(id) - uint64_t(masking.special[i].first) < uint64_t(masking.special[i].count);
  if (special && id != masking.unknown_id) return false;
  if (its_lot - masking.mask_below < masking.random_below - masking.mask_below) {
    id = below(draw(mix64(key), position), masking.ordinary_count);
    for (int i = 0; i < masking.range_count; ++i) id += id >= masking.special[i].first ? masking.special[i].count : 0;
  } else {
    id = its_lot < masking.mask_below ? masking.mask_id : id;
  }
  return true;
}

// Masks `id` in place and returns its label.
MM_HOST_DEVICE int64_t mask_token(const Masking& masking, uint64_t key, uint32_t position, int64_t& id) {
  const int64_t original = id;
  const uint32_t its_lot = lot(key, position);
  return its_lot < masking.chosen_below && corrupt(masking, key, position, its_lot, id) ? original : kNoLabel;
}

}  // namespace mmdata
