// This file defines the compact form of a micro-batch, and the tensors that it expands to. Only the compact form
// travels to the device or to other ranks. It is one buffer of 32-bit words: a Span for each segment, and then the
// tokens.
//
// A segment is the part of one document that lies in one row. A slot is one position in the output tensors, which holds
// either a token or padding.
#pragma once

#include <cstdint>

#include "mask.h"

namespace mmdata {

// A span's `next` has this value if the label of its last token is the first token of the following span. That token is
// looked up only during expansion, so the label follows whatever a document stage has done to it.
inline constexpr uint32_t kFollowingSpan = 0xffffffffu;

// A Span describes one segment, or a run of unused slots.
struct Span {
  int32_t length;     // the number of tokens that attention sees
  int32_t slots;      // the length, with the segment's padding
  int32_t offset;     // the index of its first token, or -1 for a span of unused slots
  uint32_t next;      // the label of its last token, or kUntrained, or kFollowingSpan
  uint32_t position;  // the position of its first token within the document
  uint32_t key_low, key_high;  // the halves of the document's random key

  MM_HOST_DEVICE int32_t token_count() const { return offset < 0 ? 0 : length; }
  MM_HOST_DEVICE uint64_t key() const { return uint64_t(key_high) << 32 | key_low; }
};
inline constexpr int kSpanWords = sizeof(Span) / 4;

// Returns the label that a stored token gives the slot before it.
MM_HOST_DEVICE int32_t label_of(uint32_t token) { return token & kUntrained ? kNoLabel : int32_t(token); }

enum class Objective : int32_t { causal, mlm };

// An Expansion has the inputs and the outputs of expanding one micro-batch. Its pointers are either all on the host or
// all on one device.
struct Expansion {
  const Span* spans;
  const uint32_t* tokens;
  int32_t span_count;
  int32_t slots;  // the number of slots in the whole micro-batch
  int32_t width;  // the number of slots in a row under bshd, or 0 under thd
  int32_t cp_rank, cp_size;
  int32_t pad_id;
  Objective objective;
  bool positions_by_row;  // whether positions count from the start of the row, and not of the span (bshd only)

  int32_t *cu_seqlens, *cu_seqlens_padded;
  // The remaining outputs each have slots / cp_size entries.
  int64_t* position_ids;
  bool* token_mask;             // true on real tokens
  int64_t *input_ids, *labels;  // these three are null on a pipeline stage that gets no tokens
  float* loss_mask;
};

}  // namespace mmdata
