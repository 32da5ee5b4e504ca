// Expands a compact micro-batch on the host. ../cuda/kernels.cuh does the same on a GPU.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "../simd.h"
#include "compact.h"

namespace mmdata {
namespace host {

inline constexpr int kPiece = 256;

// With `?:` the compiler may make branches, and then not vectorise.
inline int32_t either(bool first, int32_t one, int32_t other) { return other ^ ((one ^ other) & -int32_t(first)); }

// Does to `count` tokens, kPiece at most, what `mask_token` does to one. Only the few random ids are not vectorised.
// `also(i, label)` writes whatever else goes with a token, in the same pass.
template <class Also>
void mask_piece(const Masking& masking, uint64_t key, uint32_t position, const uint32_t* tokens, int count,
                int64_t* ids, int64_t* labels, Also also) {
  const uint32_t mask_below = masking.mask_below, random_share = masking.random_below - mask_below;
  const uint32_t chosen_below = masking.chosen_below, unknown = masking.unknown_id, mask_id = masking.mask_id;
  const auto shield = [unknown](uint32_t token, uint32_t first, uint32_t size) {
    return uint32_t((token - first < size) & (token != unknown)) << 31;
  };
  alignas(64) uint32_t lots[kPiece];
  alignas(64) uint8_t random[kPiece];
  for (int i = 0, padded = (count + 31) / 32 * 32; i < padded; ++i) {  // whole vectors, with no remainder to branch on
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

inline float loss_of(int32_t label) { return float(int32_t(~uint32_t(label) >> 31)); }

// Writes the slots [begin, end) of `span` to the outputs from `out` on. The span starts at slot `start`.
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
    const int32_t piece = real <= kPiece ? real : real / (real / kPiece + 1) + 1;  // so that none is short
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

// Writes the part of a span, which starts at slot `start`, that falls to this cp rank.
inline void write_span(const Expansion& job, const Masking& masking, const Span& span, int32_t start) {
  if (job.cp_size == 1) return write_slots(job, masking, span, start, 0, span.slots, start);
  // What is cut into 2 * cp chunks: the row under bshd, the segment under thd.
  const int32_t whole_start = job.width ? start - start % job.width : start;
  const int32_t chunk = (job.width ? job.width : span.slots) / (2 * job.cp_size);
  for (int half = 0; half < 2; ++half) {
    const int32_t chunk_start = whole_start + chunk * (half ? 2 * job.cp_size - 1 - job.cp_rank : job.cp_rank);
    const int32_t begin = std::max(chunk_start, start), end = std::min(chunk_start + chunk, start + span.slots);
    const int64_t out = whole_start / job.cp_size + half * chunk + (begin - chunk_start);
    if (begin < end) write_slots(job, masking, span, start, begin - start, end - start, out);
  }
}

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

template <class Length>
void running_sum(const Length* lengths, int64_t count, int32_t* sums) {
  int64_t total = sums[0] = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (lengths[i] < 0) throw std::invalid_argument("lengths[" + std::to_string(i) + "] is negative.");
    if (lengths[i] > INT32_MAX - total) throw std::invalid_argument("The lengths add up to more than int32 holds.");
    sums[i + 1] = int32_t(total += lengths[i]);
  }
}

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
