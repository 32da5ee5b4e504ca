// This file expands a compact micro-batch into its tensors on the CPU. ../cuda/kernels.cuh does the same on a GPU, and
// the two must give the same results.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "../simd.h"
#include "compact.h"

namespace mmdata {
namespace host {

// MLM masks this many tokens at a time, so that its scratch arrays fit on the stack.
inline constexpr int kPiece = 256;

// Returns `first ? one : other` without a branch. The compiler may turn `?:` into a branch, and then not vectorise.
inline int32_t either(bool first, int32_t one, int32_t other) { return other ^ ((one ^ other) & -int32_t(first)); }

// Does to at most kPiece tokens what `mask_token` does to one. Everything but the few random ids is vectorised. The
// callback `also(i, label)` lets the caller write a token's other outputs in the same pass.
template <class Also>
void mask_piece(const Masking& masking, uint64_t key, uint32_t position, const uint32_t* tokens, int count,
                int64_t* ids, int64_t* labels, Also also) {
  const uint32_t mask_below = masking.mask_below, random_share = masking.random_below - mask_below;
  const uint32_t chosen_below = masking.chosen_below, unknown = masking.unknown_id, mask_id = masking.mask_id;
  // This gives the top bit for a token in a range of special ids. A lot with that bit set is never chosen.
  const auto shield = [unknown](uint32_t token, uint32_t first, uint32_t size) {
    return uint32_t((token - first < size) & (token != unknown)) << 31;
  };
  alignas(64) uint32_t lots[kPiece];
  alignas(64) uint8_t random[kPiece];
  // The loop runs over whole vectors, so that there is no remainder to branch on.
  for (int i = 0, padded = (count + 31) / 32 * 32; i < padded; ++i) {
    lots[i] = lot(key, position + i);
    random[i] = lots[i] - mask_below < random_share;
  }
  for (int range = 1; range < masking.range_count; ++range) {
    const uint32_t first = masking.special[range].first, size = masking.special[range].count;
    in_blocks(count, [=, &lots](int i) { lots[i] |= shield(tokens[i], first, size); });
  }
  const uint32_t first = masking.special[0].first, size = masking.special[0].count;
  in_blocks(count, [=, &lots](int i) {
    const uint32_t token = tokens[i], its_lot = lots[i] | (token & kUntrained) | shield(token, first, size);
    const int32_t label = either(its_lot < chosen_below, token, kNoLabel);
    ids[i] = either(its_lot < mask_below, mask_id, token & kIdBits);
    labels[i] = label;
    also(i, label);
  });
  for (const uint8_t* at = random; (at = static_cast<const uint8_t*>(std::memchr(at, 1, random + count - at))); ++at)
    if (labels[at - random] != kNoLabel) ids[at - random] = random_id(masking, key, position + uint32_t(at - random));
}

// Returns 1 for a label and 0 for a value with its top bit set, such as kNoLabel, without a branch.
inline float loss_of(int32_t label) { return float(int32_t(~uint32_t(label) >> 31)); }

// Writes the slots [begin, end) of a span to the outputs, from the index `out` on. `start` is the span's first slot in
// the micro-batch.
inline void write_slots(const Expansion& job, const Masking& masking, const Span span, int32_t start, int32_t begin,
                        int32_t end, int64_t out) {
  const int64_t first_position = begin + (job.positions_by_row ? start % job.width : 0);
  const int32_t size = end - begin, real = std::clamp(span.token_count() - begin, 0, size);
  int64_t* positions = job.position_ids + out;
  for (int32_t i = job.input_ids ? real : 0; i < size; ++i) positions[i] = first_position + i;
  std::fill_n(job.token_mask + out, real, true);
  std::fill_n(job.token_mask + out + real, size - real, false);
  if (!job.input_ids) return;

  int64_t *ids = job.input_ids + out, *labels = job.labels + out;
  float* loss = job.loss_mask + out;
  std::fill(ids + real, ids + size, job.pad_id);
  std::fill(labels + real, labels + size, kNoLabel);
  std::fill(loss + real, loss + size, 0.0f);
  if (real == 0) return;

  const uint32_t* tokens = job.tokens + span.offset + begin;
  if (job.objective == Objective::mlm) {
    // The pieces are made about equal, because a short one would not be vectorised.
    const int32_t piece = real <= kPiece ? real : real / (real / kPiece + 1) + 1;
    for (int32_t at = 0; at < real; at += piece)
      mask_piece(masking, span.key(), span.position + begin + at, tokens + at, std::min(piece, real - at), ids + at,
                 labels + at, [=](int i, int32_t label) {
                   positions[at + i] = first_position + at + i, loss[at + i] = loss_of(label);
                 });
    return;
  }
  const auto write = [=](int i, uint32_t target) {
    positions[i] = first_position + i, ids[i] = int32_t(tokens[i] & kIdBits);
    labels[i] = label_of(target), loss[i] = loss_of(int32_t(target));
  };
  const bool has_last_target = begin + real < span.length || span.next == kFollowingSpan;
  const int32_t within = has_last_target ? real : real - 1;
  in_blocks(within, [=](int i) { write(i, tokens[i + 1]); });
  if (within < real) write(within, span.next);
}

// Writes the part of a span that belongs to this cp rank. `start` is the span's first slot in the micro-batch.
inline void write_span(const Expansion& job, const Masking& masking, const Span& span, int32_t start) {
  if (job.cp_size == 1) return write_slots(job, masking, span, start, 0, span.slots, start);
  // Megatron cuts each row (bshd) or each segment (thd) into 2 * cp chunks. Rank r gets the r-th chunk from each end.
  const int32_t whole_start = job.width ? start - start % job.width : start;
  const int32_t chunk = (job.width ? job.width : span.slots) / (2 * job.cp_size);
  for (int half = 0; half < 2; ++half) {
    const int32_t chunk_start = whole_start + chunk * (half ? 2 * job.cp_size - 1 - job.cp_rank : job.cp_rank);
    const int32_t begin = std::max(chunk_start, start), end = std::min(chunk_start + chunk, start + span.slots);
    const int64_t out = whole_start / job.cp_size + half * chunk + (begin - chunk_start);
    if (begin < end) write_slots(job, masking, span, start, begin - start, end - start, out);
  }
}

// Writes all the outputs of an Expansion.
inline void expand(const Expansion& job, const Masking& masking) {
  job.cu_seqlens[0] = job.cu_seqlens_padded[0] = 0;
  for (int32_t i = 0; i < job.span_count; ++i) {
    job.cu_seqlens[i + 1] = job.cu_seqlens[i] + job.spans[i].length;
    job.cu_seqlens_padded[i + 1] = job.cu_seqlens_padded[i] + job.spans[i].slots;
  }
  vectorised([&] {
    for (int32_t i = 0; i < job.span_count; ++i) write_span(job, masking, job.spans[i], job.cu_seqlens_padded[i]);
  });
}

// Writes 0 and the running sums of `lengths` to `sums`. It throws if a length is negative or the total overflows.
template <class Length>
void running_sum(const Length* lengths, int64_t count, int32_t* sums) {
  int64_t total = sums[0] = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (lengths[i] < 0) throw std::invalid_argument("lengths[" + std::to_string(i) + "] is negative.");
    if (lengths[i] > INT32_MAX - total) throw std::invalid_argument("The lengths add up to more than int32 holds.");
    sums[i + 1] = int32_t(total += lengths[i]);
  }
}

// Masks a flat array of ids for MLM. The index of each id is its position for the random draws.
inline void mask_ids(const Masking& masking, uint64_t key, const int64_t* ids, int64_t count, int64_t* masked,
                     int64_t* labels) {
  vectorised([&] {
    for (int64_t first = 0; first < count; first += kPiece) {
      const int size = int(std::min<int64_t>(kPiece, count - first));
      uint32_t tokens[kPiece];
      for (int i = 0; i < size; ++i) tokens[i] = token_of(ids[first + i]);
      mask_piece(masking, key, uint32_t(first), tokens, size, masked + first, labels + first, [](int, int32_t) {});
      for (int64_t i = first; i < first + size; ++i) masked[i] = labels[i] == kNoLabel ? ids[i] : masked[i];
    }
  });
}

}  // namespace host
}  // namespace mmdata
