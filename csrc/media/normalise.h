// This file turns RGB bytes into the planes of floats that models take.
#pragma once

#include <array>
#include <cstdint>

#include "../simd.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace mmdata {

// Copies floats with stores that bypass the cache, so that the CPU need not first read the lines that it overwrites.
inline void stream(const float* from, int64_t count, float* to) {
#ifdef __x86_64__
  if (uintptr_t(to) % 16 == 0)
    for (; count >= 4; count -= 4, from += 4, to += 4) _mm_stream_ps(to, _mm_loadu_ps(from));
#endif
  std::copy_n(from, count, to);
}

// Turns [pictures, pixels, 3] into [pictures, 3, repeats, pixels]. Each value is (level - centre) * scale, or (level -
// centre) / scale if kDivide. The subtraction comes first because a product followed by a sum could be fused into one
// instruction, which rounds differently on some CPUs.
template <bool kDivide>
void normalise(const uint8_t* rgb, int64_t pictures, int64_t pixels, int64_t repeats, std::array<float, 3> centre,
               std::array<float, 3> scale, float* planes) {
  vectorised([=] {
    constexpr int64_t kBlock = 1024;
    alignas(64) float block[3][kBlock];
    const auto [centres, scales] = std::pair(centre, scale);
    for (int64_t picture = 0; picture < pictures; ++picture)
      for (int64_t first = 0; first < pixels; first += kBlock) {
        const uint8_t* __restrict from = rgb + 3 * (picture * pixels + first);
        const int64_t count = std::min(kBlock, pixels - first);
        for (int64_t i = 0; i < count; ++i)
          for (int channel = 0; channel < 3; ++channel) {
            const float level = from[3 * i + channel] - centres[channel];
            block[channel][i] = kDivide ? level / scales[channel] : level * scales[channel];
          }
        for (int64_t plane = 0; plane < 3 * repeats; ++plane)
          stream(block[plane / repeats], count, planes + (3 * repeats * picture + plane) * pixels + first);
      }
  });
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace mmdata
