// This file defines what masking for MLM does to one token. The CPU and the GPU both use it.
#pragma once

#include <cstdint>

#include "../random.h"

namespace mmdata {

// The loss ignores a slot with this label, as torch's cross entropy does.
inline constexpr int32_t kNoLabel = -100;

// The top bit of a stored token says that the token is never a label, as for a prompt or a picture's placeholder.
inline constexpr uint32_t kUntrained = 0x80000000u, kIdBits = ~kUntrained;

// A Masking has the settings of MLM. Kernels take it by value, so masking needs no table in device memory.
struct Masking {
  static constexpr int kMaxRanges = 128;

  // Each token draws a 31-bit number, its lot. A lot below `mask_below` turns the token into MASK, and any other below
  // `random_below` turns it into a random id. Every token whose lot is below `chosen_below` gets a label.
  uint32_t mask_below, random_below, chosen_below;
  int32_t mask_id;
  // UNK is special, so it is never drawn as a replacement. But it stands for a real token, so it may be chosen.
  int32_t unknown_id;
  uint32_t ordinary_count;  // the number of ids that are not special
  int32_t range_count;
  struct Range {
    int32_t first, count;
  } special[kMaxRanges];  // the ranges of special ids, in ascending order
};

// Returns the lot of the token at a position.
MM_HOST_DEVICE uint32_t lot(uint64_t key, uint32_t position) { return draw(key, position) >> 1; }

// Draws an id that is not special, each with the same probability.
MM_HOST_DEVICE int32_t random_id(const Masking& masking, uint64_t key, uint32_t position) {
  int32_t id = below(draw(mix64(key), position), masking.ordinary_count);
  for (int i = 0; i < masking.range_count; ++i) id += id >= masking.special[i].first ? masking.special[i].count : 0;
  return id;
}

// Converts an id to a stored token. A negative or too large value becomes untrained, so it is never chosen.
MM_HOST_DEVICE uint32_t token_of(int64_t id) { return uint64_t(id) <= kIdBits ? uint32_t(id) : kUntrained; }

// Returns the label of one token, and replaces `id` if the token is masked. The caller sets `id` to the token's id.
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
