// This file has the GPU kernels, and chooses how many blocks each is launched with.
//
// The kernels use no library, so that tests/native can compile this file for the CPU and run it under sanitizers. The
// callback `launch(kernel, blocks, arguments...)` starts `blocks` blocks of kThreads threads.
#pragma once

#include <cstdint>

#include "../batch/compact.h"

namespace mmdata {
namespace gpu {

inline constexpr int kThreads = 256, kWarp = 32, kPerThread = 4;
inline constexpr int64_t kMaxBlocks = 1 << 16;

// Writes 0 and the running sums of value(0), ..., value(count - 1). One block does all the work, a tile at a time. A
// micro-batch has only hundreds of segments, so one block and one launch are faster than a scan across blocks.
template <class Value>
__device__ void block_scan(Value value, int64_t count, int32_t* sums) {
  __shared__ uint32_t warp_totals[kThreads / kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  if (threadIdx.x == 0) sums[0] = 0;
  uint32_t carried = 0;
  for (int64_t tile = 0; tile < count; tile += kThreads * kPerThread) {
    const int64_t first = tile + threadIdx.x * kPerThread;
    uint32_t own[kPerThread], own_total = 0;
    for (int i = 0; i < kPerThread; ++i) own[i] = own_total += first + i < count ? uint32_t(value(first + i)) : 0;

    uint32_t in_warp = own_total;
    for (int step = 1; step < kWarp; step *= 2) {
      const uint32_t lower = __shfl_up_sync(0xffffffffu, in_warp, step);
      if (lane >= step) in_warp += lower;
    }
    if (lane == kWarp - 1) warp_totals[warp] = in_warp;
    __syncthreads();

    uint32_t before = carried + in_warp - own_total;
    for (int other = 0; other < kThreads / kWarp; ++other) {
      if (other < warp) before += warp_totals[other];
      carried += warp_totals[other];
    }
    for (int i = 0; i < kPerThread; ++i)
      if (first + i < count) sums[first + i + 1] = int32_t(before + own[i]);
    __syncthreads();  // the next tile overwrites warp_totals
  }
}

template <class Length>
__global__ void scan_lengths(const Length* lengths, int64_t count, int32_t* sums) {
  block_scan([=](int64_t i) { return lengths[i]; }, count, sums);
}

// Writes cu_seqlens in block 0, and cu_seqlens_padded in block 1.
__global__ void scan_spans(const Span* spans, int32_t count, int32_t* real, int32_t* padded) {
  const bool first = blockIdx.x == 0;
  block_scan([=](int64_t i) { return first ? spans[i].length : spans[i].slots; }, count, first ? real : padded);
}

// Returns the index of the span that holds a slot, by binary search.
__device__ inline int32_t span_at(const Expansion& job, int32_t slot) {
  int32_t found = 0;
  for (int32_t left = job.span_count; left > 1; left -= left / 2)
    found += job.cu_seqlens_padded[found + left / 2] <= slot ? left / 2 : 0;
  return found;
}

// Returns where this cp rank's `index`-th slot lies within a row or a segment of `size` slots. Megatron cuts that into
// 2 * cp chunks, and rank r gets the r-th chunk from each end.
__device__ inline int32_t zigzag(const Expansion& job, int32_t index, int32_t size) {
  if (job.cp_size == 1) return index;
  const int32_t chunk = size / (2 * job.cp_size);
  return index + chunk * (index < chunk ? job.cp_rank : 2 * job.cp_size - 2 - job.cp_rank);
}

// Writes the entry `out` of every per-token output.
__device__ inline void write_slot(const Expansion& job, const Masking& masking, int32_t out) {
  int32_t which, position;
  if (job.width) {
    const int32_t share = job.width / job.cp_size;
    const int32_t slot = out / share * job.width + zigzag(job, out % share, job.width);
    which = span_at(job, slot);
    position = slot - job.cu_seqlens_padded[which];
  } else {
    which = span_at(job, out * job.cp_size);
    position = zigzag(job, out - job.cu_seqlens_padded[which] / job.cp_size, job.spans[which].slots);
  }
  const Span span = job.spans[which];
  const bool real = position < span.token_count();
  job.position_ids[out] = job.positions_by_row ? job.cu_seqlens_padded[which] % job.width + position : position;
  job.token_mask[out] = real;
  if (!job.input_ids) return;

  int64_t id = job.pad_id, label = kNoLabel;
  if (real) {
    const int32_t at = span.offset + position;
    const uint32_t token = job.tokens[at];
    id = token & kIdBits;
    const bool next_is_stored = position + 1 < span.length || span.next == kFollowingSpan;
    if (job.objective == Objective::causal)
      label = label_of(next_is_stored ? job.tokens[at + 1] : span.next);
    else
      label = mask_token(masking, span.key(), span.position + position, token, id);
  }
  job.input_ids[out] = id;
  job.labels[out] = label;
  job.loss_mask[out] = label == kNoLabel ? 0.0f : 1.0f;
}

// Runs one thread for each output slot, so that all writes coalesce however long the segments are.
__global__ void write_slots(const __grid_constant__ Expansion job, const __grid_constant__ Masking masking) {
  const int64_t count = job.slots / job.cp_size, stride = int64_t(gridDim.x) * kThreads;
  for (int64_t out = int64_t(blockIdx.x) * kThreads + threadIdx.x; out < count; out += stride)
    write_slot(job, masking, int32_t(out));
}

// Masks a flat array of ids for MLM.
__global__ void mask_tokens(const __grid_constant__ Masking masking, uint64_t key, const int64_t* ids, int64_t count,
                            int64_t* masked, int64_t* labels) {
  const int64_t stride = int64_t(gridDim.x) * kThreads;
  for (int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x; i < count; i += stride) {
    int64_t id = ids[i];
    labels[i] = mask_token(masking, key, uint32_t(i), token_of(id), id);
    masked[i] = id;
  }
}

// Returns the number of blocks for `count` elements. Beyond kMaxBlocks, each thread loops over several elements.
inline int blocks_for(int64_t count) {
  const int64_t blocks = (count + kThreads - 1) / kThreads;
  return int(blocks < kMaxBlocks ? blocks : kMaxBlocks);
}

template <class Launch>
void expand(Launch launch, const Expansion& job, const Masking& masking) {
  launch(scan_spans, 2, job.spans, job.span_count, job.cu_seqlens, job.cu_seqlens_padded);
  launch(write_slots, blocks_for(job.slots / job.cp_size), job, masking);
}

template <class Launch, class Length>
void running_sum(Launch launch, const Length* lengths, int64_t count, int32_t* sums) {
  launch(scan_lengths<Length>, 1, lengths, count, sums);
}

template <class Launch>
void mask_ids(Launch launch, const Masking& masking, uint64_t key, const int64_t* ids, int64_t count, int64_t* masked,
              int64_t* labels) {
  if (count) launch(mask_tokens, blocks_for(count), masking, key, ids, count, masked, labels);
}

}  // namespace gpu
}  // namespace mmdata
