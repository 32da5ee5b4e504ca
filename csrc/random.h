// This file has counter-based random numbers. Every draw is a function of a key and a counter, so it is the same on any
// thread, CPU or GPU. These functions define the order of every saved run's data, so they must never change.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define MM_HOST_DEVICE __host__ __device__ inline
#else
#define MM_HOST_DEVICE inline
#endif

namespace mmdata {

// Scrambles 64 bits with the finaliser of SplitMix64.
MM_HOST_DEVICE uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

// Scrambles 32 bits with the multipliers of Wellons' lowbias32. Every vector unit can multiply 32-bit integers.
MM_HOST_DEVICE uint32_t mix32(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// Returns a new, independent key for each value of `counter`.
MM_HOST_DEVICE uint64_t derive(uint64_t key, uint64_t counter) {
  return mix64(key ^ mix64(counter + 0x9e3779b97f4a7c15ull));
}

// Returns 32 random bits. Half of the key enters only after the first round, so that two keys do not give shifted
// copies of one sequence.
MM_HOST_DEVICE uint32_t draw(uint64_t key, uint32_t counter) {
  return mix32(mix32(counter ^ uint32_t(key)) + uint32_t(key >> 32));
}

// Scales a 32-bit draw to [0, bound).
MM_HOST_DEVICE uint32_t below(uint32_t value, uint32_t bound) { return uint32_t((uint64_t(value) * bound) >> 32); }

}  // namespace mmdata
