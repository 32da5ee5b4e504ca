// The compact form of a micro-batch, which is all that travels, and the tensors that it expands to.
//
// It is one buffer of 32-bit words: a Span for each segment, then the tokens.
#pragma once

#include <cstdint>

#include "mask.h"

namespace mmdata {

// As a span's `next`, this says that the label of its last token is the first token of the following span. It is looked
// up only on expanding, so it follows whatever a document stage has done to that token.
inline constexpr uint32_t kFollowingSpan = 0xffffffffu;

struct Span {
  int32_t length;     // what attention sees
  int32_t slots;      // the length with its padding
  int32_t offset;     // of its first token; negative for the segment that covers unused slots
  uint32_t next;      // the token after its last one, kUntrained or kFollowingSpan
  uint32_t position;  // of its first token in the document
  uint32_t key_low, key_high;

  MM_HOST_DEVICE int32_t token_count() const { return offset < 0 ? 0 : length; }
  MM_HOST_DEVICE uint64_t key() const { return uint64_t(key_high) << 32 | key_low; }
};
inline constexpr int kSpanWords = sizeof(Span) / 4;

MM_HOST_DEVICE int32_t label_of(uint32_t token) { return token & kUntrained ? kNoLabel : int32_t(token); }

enum class Objective : int32_t { causal, mlm };

// Everything that expanding needs. The pointers are all on the host or all on one device.
struct Expansion {
  const Span* spans;
  const uint32_t* tokens;
  int32_t span_count;
  int32_t slots;  // of the whole micro-batch
  int32_t width;  // of a row under bshd; 0 under thd
  int32_t cp_rank, cp_size;
  int32_t pad_id;
  Objective objective;
  bool positions_by_row;  // under bshd, they count from the start of the row and not of the span

  int32_t *cu_seqlens, *cu_seqlens_padded;
  // The rest have slots / cp_size entries.
  int64_t* position_ids;
  bool* token_mask;             // true on real tokens
  int64_t *input_ids, *labels;  // these three are null on a pipeline stage that gets no tokens
  float* loss_mask;
};

}  // namespace mmdata
