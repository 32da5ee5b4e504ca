// What masking for MLM does to one token.
#pragma once

#include <cstdint>

#include "../random.h"

namespace mmdata {

inline constexpr int32_t kNoLabel = -100;

// The top bit of a stored token says that it is never a label: a prompt, or a placeholder for a picture.
inline constexpr uint32_t kUntrained = 0x80000000u, kIdBits = ~kUntrained;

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

MM_HOST_DEVICE int32_t random_id(const Masking& masking, uint64_t key, uint32_t position) {
  int32_t id = below(draw(mix64(key), position), masking.ordinary_count);
  for (int i = 0; i < masking.range_count; ++i) id += id >= masking.special[i].first ? masking.special[i].count : 0;
  return id;
}

// A value that is no id, being negative or too large, is never chosen.
MM_HOST_DEVICE uint32_t token_of(int64_t id) { return uint64_t(id) <= kIdBits ? uint32_t(id) : kUntrained; }

// Masks `id`, which is that of `token`, and returns its label.
MM_HOST_DEVICE int64_t mask_token(const Masking& masking, uint64_t key, uint32_t position, uint32_t token,
                                  int64_t& id) {
  const uint32_t its_lot = lot(key, position);
  if (its_lot >= masking.chosen_below || token & kUntrained) return kNoLabel;
  for (int i = 0; i < masking.range_count; ++i)
    if (token - masking.special[i].first < uint32_t(masking.special[i].count) && id != masking.unknown_id)
      return kNoLabel;
  if (its_lot < masking.mask_below)
    id = masking.mask_id;
  else if (its_lot < masking.random_below)
    id = random_id(masking, key, position);
  return token;
}

}  // namespace mmdata
