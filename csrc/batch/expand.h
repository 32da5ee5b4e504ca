// Expands a compact micro-batch on the host. ../cuda/kernels.cuh does the same on a GPU.
#pragma once

#include <algorithm>
#include <cstdint>

#include "../simd.h"
#include "compact.h"

namespace mmdata {
namespace host {

// Calls visit(i, lot) for each i below `count` whose lot is below `chosen_below`. The lots are drawn in
// vectors and the few that matter are picked without a branch, which would be mispredicted one time in seven.
template <class Visit>
void each_chosen(const Masking& masking, uint64_t key, uint32_t position, int64_t count, Visit visit) {
  constexpr int kTile = 64;
  const uint32_t chosen_below = masking.chosen_below;
  for (int64_t base = 0; base < count; base += kTile) {
    uint32_t lots[kTile];
    uint8_t chosen[kTile];
    for (uint32_t i = 0; i < kTile; ++i) {
      lots[i] = lot(key, position + uint32_t(base) + i);
      chosen[i] = lots[i] < chosen_below;
    }
    uint64_t bits = 0;
    for (int byte = 0; byte < kTile / 8; ++byte) {
      uint64_t eight;
      __builtin_memcpy(&eight, chosen + 8 * byte, 8);
      bits |= (eight * 0x0102040810204080ull) >> 56 << 8 * byte;  // moves the low bit of each byte into one byte
    }
    if (count - base < kTile) bits &= (uint64_t(1) << (count - base)) - 1;
    for (; bits; bits &= bits - 1) {
      const int i = __builtin_ctzll(bits);
      visit(base + i, lots[i]);
    }
  }
}

// Writes the slots [begin, end) of `span` to the outputs from `out` on.
inline void write_slots(const Expansion& job, const Masking& masking, const Span span, int32_t begin, int32_t end,
                        int64_t out) {
  const int32_t size = end - begin, real = std::clamp(span.token_count() - begin, 0, size);
  int64_t* __restrict positions = job.position_ids + out;
  for (int32_t i = 0; i < size; ++i) positions[i] = begin + i;
  if (job.attention_mask) {
    std::fill_n(job.attention_mask + out, real, true);
    std::fill_n(job.attention_mask + out + real, size - real, false);
  }
  if (!job.input_ids) return;

  int64_t* __restrict ids = job.input_ids + out;
  int64_t* __restrict labels = job.labels + out;
  float* __restrict loss = job.loss_mask + out;
  int32_t labelled = 0;
  const uint32_t* __restrict tokens = real ? job.tokens + span.offset + begin : nullptr;
  if (real && job.objective != Objective::mlm) {
    const bool given = job.objective == Objective::given;
    const uint32_t* __restrict targets = given ? job.given_labels + span.offset + begin : tokens + 1;
    const int32_t within = given || begin + real < span.length ? real : real - 1;
    for (int32_t i = 0; i < within; ++i) labels[i] = label_of(targets[i]);
    for (int32_t i = 0; i < within; ++i) loss[i] = float(int32_t(~targets[i] >> 31));
    if (within < real) labels[within] = label_of(span.next), loss[within] = !(span.next & kUntrained);
    labelled = real;
  }
  for (int32_t i = 0; i < real; ++i) ids[i] = tokens[i] & kIdBits;
  std::fill(ids + real, ids + size, job.pad_id);
  std::fill(labels + labelled, labels + size, kNoLabel);
  std::fill(loss + labelled, loss + size, 0.0f);

  if (job.objective != Objective::mlm) return;
  const uint32_t position = span.position + begin;
  each_chosen(masking, span.key(), position, real, [&](int64_t i, uint32_t its_lot) {
    int32_t id = int32_t(tokens[i]);
    if (id < 0 || !corrupt(masking, span.key(), position + uint32_t(i), its_lot, id)) return;
    ids[i] = id, labels[i] = tokens[i], loss[i] = 1.0f;
  });
}

// Writes the part of a span, which starts at slot `start`, that falls to this cp rank.
inline void write_span(const Expansion& job, const Masking& masking, const Span& span, int32_t start) {
  if (job.cp_size == 1) return write_slots(job, masking, span, 0, span.slots, start);
  // What is cut into 2 * cp chunks: the row under bshd, the segment under thd.
  const int32_t whole_start = job.width ? start - start % job.width : start;
  const int32_t chunk = (job.width ? job.width : span.slots) / (2 * job.cp_size);
  for (int half = 0; half < 2; ++half) {
    const int32_t chunk_start = whole_start + chunk * (half ? 2 * job.cp_size - 1 - job.cp_rank : job.cp_rank);
    const int32_t begin = std::max(chunk_start, start), end = std::min(chunk_start + chunk, start + span.slots);
    const int64_t out = whole_start / job.cp_size + half * chunk + (begin - chunk_start);
    if (begin < end) write_slots(job, masking, span, begin - start, end - start, out);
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
    std::copy_n(ids, count, masked);
    std::fill_n(labels, count, kNoLabel);
    each_chosen(masking, key, 0, count, [&](int64_t i, uint32_t its_lot) {
      if (corrupt(masking, key, uint32_t(i), its_lot, masked[i])) labels[i] = ids[i];
    });
  });
}

}  // namespace host
}  // namespace mmdata
