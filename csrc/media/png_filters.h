// This file undoes the filters of PNG, which store each byte as its difference from a prediction.
#pragma once

#include "resample.h"

namespace mmdata::png {

enum RowFilter { kNone, kSub, kUp, kAverage, kPaeth };

// Up to this many bytes may be read and written past the end of a row.
inline constexpr int64_t kRowSlack = 16;

// Levels has eight bytes, which is the most that a pixel has, in 16 bits each.
using Levels = int16_t __attribute__((vector_size(16)));

inline Levels load(const uint8_t* from) {
#ifdef __x86_64__
  return Levels(_mm_unpacklo_epi8(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)), _mm_setzero_si128()));
#else
  return Levels(vmovl_u8(vld1_u8(from)));
#endif
}

inline void store(Levels levels, uint8_t* to) {
#ifdef __x86_64__
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(__m128i(levels), __m128i(levels)));
#else
  vst1_u8(to, vmovn_u16(uint16x8_t(levels)));
#endif
}

// Adds two Levels modulo 256.
inline Levels add_bytes(Levels a, Levels b) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  return Levels(Bytes(a) + Bytes(b));
}

// Returns whichever of the three neighbours is nearest to `left + above - corner`. Each pixel waits for the one to its
// left, so this is arranged to take few steps from `left` on.
inline Levels paeth(Levels left, Levels above, Levels corner) {
  const Levels threshold = 3 * corner - above - left;
  const Levels lower = left < above ? left : above, upper = left < above ? above : left;
  const Levels not_upper = upper > threshold ? corner : lower;
  return threshold > lower ? not_upper : upper;
}

// Writes the first `size` bytes of a row to `out`. `above` is the row before it, and a pixel has `step` bytes.
inline void unfilter(int filter, const uint8_t* __restrict in, const uint8_t* __restrict above, int64_t step,
                     int64_t size, uint8_t* __restrict out) {
  // A pixel fills only some of the lanes. The others write bytes that the next pixel overwrites.
  auto undo = [=](auto predict) {
    Levels left = {}, corner = {};
    for (int64_t at = 0; at < size; at += step) {
      const Levels upper = load(above + at);
      left = add_bytes(load(in + at), predict(left, upper, corner));
      store(left, out + at);
      corner = upper;
    }
  };
  vectorised([=] {
    if (filter == kNone) {
      std::memcpy(out, in, size);
    } else if (filter == kSub) {
      undo([](Levels left, Levels, Levels) { return left; });
    } else if (filter == kUp) {
      const uint8_t *__restrict differences = in, *__restrict upper = above;
      uint8_t* __restrict to = out;
      for (int64_t at = 0, end = size; at < end; ++at) to[at] = differences[at] + upper[at];
    } else if (filter == kAverage) {
      undo([](Levels left, Levels upper, Levels) { return (left + upper) >> 1; });
    } else {
      undo([](Levels left, Levels upper, Levels corner) { return paeth(left, upper, corner); });
    }
  });
}

}  // namespace mmdata::png
