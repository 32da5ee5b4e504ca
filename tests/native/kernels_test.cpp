// Runs the GPU kernels' own source, and the host's vector code, against a plain reference.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <random>
#include <set>

#include "cuda_on_host.h"
// after the stand-ins
#include "batch/expand.h"
#include "cuda/kernels.cuh"

using namespace mmdata;
static_assert(gpu::kThreads == on_host::kBlock);

namespace {

std::mt19937 rng(0);
int between(int least, int most) { return least + rng() % (most - least + 1); }

void expect(bool condition, const char* what) {
  if (condition) return;
  std::printf("differs: %s\n", what);
  std::exit(1);
}

const std::set<int64_t> kSpecial = {0, 1, 2, 3, 20, 49};
const Masking kMasking = {400000000, 600000000, 800000000, 20, 2, 44, 3, {{0, 4}, {20, 1}, {49, 1}}};

// Returns the label, and changes `id`.
int64_t plain_mask(uint64_t key, uint32_t position, int64_t& id) {
  const int64_t original = id;
  const uint32_t value = draw(key, position) / 2;
  if (value >= kMasking.chosen_below || (kSpecial.count(id) && id != kMasking.unknown_id)) return -100;
  std::vector<int64_t> ordinary;
  for (int64_t other = 0; other < 50; ++other)
    if (!kSpecial.count(other)) ordinary.push_back(other);
  if (value < kMasking.mask_below)
    id = kMasking.mask_id;
  else if (value < kMasking.random_below)
    id = ordinary[uint64_t(draw(mix64(key), position)) * ordinary.size() >> 32];
  return original;
}

struct Slot {
  int64_t id, label, position;
  bool real;
};

// Whole rows first, then the cp rank's chunks of them.
std::vector<Slot> plain_expand(const Expansion& job) {
  std::vector<Slot> whole, share;
  std::vector<size_t> cuts = {0};
  for (int s = 0; s < job.span_count; ++s) {
    const Span& span = job.spans[s];
    for (int i = 0; i < span.slots; ++i) {
      Slot slot = {job.pad_id, -100, i, span.offset >= 0 && i < span.length};
      if (job.positions_by_row) slot.position = whole.size() % job.width;
      if (slot.real) {
        const uint32_t token = job.tokens[span.offset + i];
        uint32_t target = i + 1 < span.length ? job.tokens[span.offset + i + 1] : span.next;
        if (target == kFollowingSpan) target = job.tokens[job.spans[s + 1].offset];
        slot.id = token % kUntrained;
        if (job.objective != Objective::mlm)
          slot.label = target < kUntrained ? int64_t(target) : -100;
        else if (token < kUntrained)
          slot.label = plain_mask(span.key(), span.position + i, slot.id);
      }
      whole.push_back(slot);
    }
    if (!job.width || whole.size() % job.width == 0) cuts.push_back(whole.size());
  }
  if (job.cp_size == 1) return whole;
  for (size_t i = 1; i < cuts.size(); ++i) {
    const size_t size = (cuts[i] - cuts[i - 1]) / (2 * job.cp_size);
    for (const int chunk : {job.cp_rank, 2 * job.cp_size - 1 - job.cp_rank})
      std::copy_n(whole.begin() + cuts[i - 1] + chunk * size, size, std::back_inserter(share));
  }
  return share;
}

uint32_t random_token() { return between(0, 49) | (between(0, 9) ? 0 : kUntrained); }

void check_expand(Objective objective, bool flat, int cp_size, int rows, int longest, bool with_tokens,
                  bool positions_by_row = false) {
  const int width = 12 * between(1, 20), align = flat && cp_size > 1 ? 2 * cp_size : 1;
  std::vector<Span> spans;
  std::vector<uint32_t> tokens;
  for (int row = 0; row < rows; ++row)
    for (int room = width; room > 0; room -= spans.back().slots) {
      const int length = between(1, std::min(room, longest)), slots = (length + align - 1) / align * align;
      if (between(0, 30) == 0) {
        spans.push_back({room, room, -1, kUntrained, 0, 0, 0});
        continue;
      }
      spans.push_back({length, slots, int32_t(tokens.size()), random_token(), uint32_t(between(0, 999)),
                       uint32_t(rng()), uint32_t(rng())});
      for (int i = 0; i < length; ++i) tokens.push_back(random_token());
    }
  for (size_t s = 1; s < spans.size(); ++s)
    if (spans[s - 1].offset >= 0 && spans[s].offset >= 0 && between(0, 1)) spans[s - 1].next = kFollowingSpan;
  spans.shrink_to_fit(), tokens.shrink_to_fit();  // so that one word too far is caught

  Expansion job = {};
  job.spans = spans.data(), job.tokens = tokens.data();
  job.span_count = spans.size(), job.slots = rows * width, job.width = flat ? 0 : width;
  job.cp_rank = between(0, cp_size - 1), job.cp_size = cp_size, job.pad_id = 3, job.objective = objective;
  job.positions_by_row = positions_by_row;
  const std::vector<Slot> expected = plain_expand(job);

  for (const bool on_gpu : {true, false}) {
    const size_t count = expected.size();
    std::vector<int32_t> real(spans.size() + 1, -7), padded = real;
    std::vector<int64_t> ids(count, -7), labels = ids, positions = ids;
    std::vector<float> loss(count, -7);
    auto mask = std::make_unique<bool[]>(count);
    job.cu_seqlens = real.data(), job.cu_seqlens_padded = padded.data(), job.position_ids = positions.data();
    job.token_mask = mask.get();
    if (with_tokens) job.input_ids = ids.data(), job.labels = labels.data(), job.loss_mask = loss.data();
    on_gpu ? gpu::expand(on_host::Launch{3}, job, kMasking) : host::expand(job, kMasking);

    expect(real[0] == 0 && padded[0] == 0, "first boundary");
    for (size_t s = 0; s < spans.size(); ++s)
      expect(real[s + 1] - real[s] == spans[s].length && padded[s + 1] - padded[s] == spans[s].slots, "boundaries");
    for (size_t i = 0; i < count; ++i) {
      expect(positions[i] == expected[i].position && mask[i] == expected[i].real, "positions or mask");
      if (with_tokens)
        expect(ids[i] == expected[i].id && labels[i] == expected[i].label && loss[i] == (labels[i] != -100), "tokens");
    }
  }
}

template <class Length>
void check_scan(size_t count) {
  std::vector<Length> lengths(count);
  for (Length& length : lengths) length = between(0, 99999);
  std::vector<int32_t> expected(count + 1), on_gpu(count + 1, -7), on_cpu = on_gpu;
  std::partial_sum(lengths.begin(), lengths.end(), expected.begin() + 1);
  gpu::running_sum(on_host::Launch{1}, lengths.data(), count, on_gpu.data());
  host::running_sum(lengths.data(), count, on_cpu.data());
  expect(on_gpu == expected && on_cpu == expected, "running sum");
}

void check_mask(size_t count) {
  std::vector<int64_t> ids(count), expected_labels(count);
  for (int64_t& id : ids) id = between(0, 49);
  std::vector<int64_t> expected = ids;
  for (size_t i = 0; i < count; ++i) expected_labels[i] = plain_mask(77, i, expected[i]);
  for (const bool on_gpu : {true, false}) {
    std::vector<int64_t> masked(count, -7), labels = masked;
    on_gpu ? gpu::mask_ids(on_host::Launch{2}, kMasking, 77, ids.data(), count, masked.data(), labels.data())
           : host::mask_ids(kMasking, 77, ids.data(), count, masked.data(), labels.data());
    expect(masked == expected && labels == expected_labels, "masking");
  }
}

}  // namespace

int main() {
  for (const size_t count : {0, 1, 33, 1023, 1024, 1025, 5000}) check_scan<int32_t>(count);
  check_scan<int64_t>(2049);
  for (const size_t count : {0, 63, 64, 1500}) check_mask(count);
  for (const Objective objective : {Objective::causal, Objective::mlm})
    for (const bool flat : {true, false})
      for (const int cp_size : {1, 2, 3}) check_expand(objective, flat, cp_size, between(1, 9), 150, true);
  check_expand(Objective::mlm, true, 1, 300, 2, true);  // more segments than one tile of the scan
  check_expand(Objective::causal, false, 2, 4, 50, false);
  for (const int cp_size : {1, 3}) check_expand(Objective::causal, false, cp_size, 5, 50, true, true);
  check_expand(Objective::causal, false, 2, 4, 50, false, true);
  std::puts("all equal");
}
