// From RGB bytes to the planes of floats that models take.
#pragma once

#include <array>
#include <cstdint>

#include "../simd.h"

namespace mmdata {

// (level - centre) * scale: unlike a product and then a sum, no instruction set fuses it and rounds otherwise.
// [pictures, pixels, 3] become [pictures, 3, repeats, pixels].
inline void normalise(const uint8_t* rgb, int64_t pictures, int64_t pixels, int64_t repeats,
                      std::array<float, 3> centre, std::array<float, 3> scale, float* planes) {
  vectorised([=] {
    for (int64_t picture = 0; picture < pictures; ++picture)
      for (int64_t repeat = 0; repeat < repeats; ++repeat) {
        const uint8_t* __restrict from = rgb + 3 * picture * pixels;
        float* __restrict to = planes + (3 * picture * repeats + repeat) * pixels;
        const int64_t plane = repeats * pixels, count = pixels;
        const auto [centres, scales] = std::pair(centre, scale);
#pragma GCC ivdep
        for (int64_t i = 0; i < count; ++i)
          for (int channel = 0; channel < 3; ++channel)
            to[channel * plane + i] = (from[3 * i + channel] - centres[channel]) * scales[channel];
      }
  });
}

}  // namespace mmdata
