// This file resamples along one axis with the antialiased filters of Pillow and torch. A tap is the weight of one
// source pixel in one output pixel. All sums are of integers, so every instruction set gives the same pixels.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "../simd.h"

#ifdef __x86_64__
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

namespace mmdata {

using Pixel = uint32_t;  // its bytes are red, green, blue and one that is unused

enum class Filter { bilinear, bicubic, lanczos };

// This chooses whose pixels to reproduce. They differ because torch rounds its weights to 16 bits.
enum class Like { pillow, torch };

// A Side is one axis of an upright picture, which may have been shrunk while it was decoded.
struct Side {
  int64_t length;         // the length at full size
  int64_t shrink = 1;     // the number of original pixels that one decoded pixel stands for
  bool reversed = false;  // whether the pixel that stands for the remainder is the first, and not the last

  int64_t pixels() const { return (length + shrink - 1) / shrink; }
};

// A Cut says that a side is resized to `length`. Of the result, `count` pixels from `first` on are kept, and they are
// put at `place` on the canvas.
struct Cut {
  int64_t length, first, count, place;
};

// Weights have this many bits after the point, as in Pillow. A weighted sum of bytes then just fits in 32 bits.
inline constexpr int kWeightBits = 22;

// A Quad has the weights of four neighbouring pixels. Each is split as `256 * high + low`, because vector instructions
// multiply 16 bits at a time.
struct Quad {
  int16_t high[4], low[4];
};

// Taps has, for each kept pixel of one axis, the weights of `size` neighbouring pixels of the source.
struct Taps {
  // These bound the source pixels that affect the result. Up to `size` more are read, with a weight of zero.
  int64_t begin = 0, end = 0;
  int64_t size;
  std::vector<int64_t> starts;  // the first source pixel of each kept pixel, counted from `begin`
  std::vector<Quad> quads;
  // For torch's pixels, `narrow` also has the weights in 16 bits, with `narrow_bits` of them after the point.
  int narrow_bits = 0;
  std::vector<int16_t> narrow;

  Taps(Side side, Cut cut, Filter filter, Like like) : starts(cut.count) {
    const double extent = double(side.length) / side.shrink, step = extent / cut.length;
    const double origin = side.reversed ? side.pixels() - extent : 0;
    if (step == 1 && origin == 0) filter = Filter::bilinear;  // every filter then copies, and this has the fewest taps
    const double spread = std::max(step, 1.0), inverse = 1 / spread;
    const double reach = spread * (int(filter) + 1);
    size = (std::min<int64_t>(std::ceil(2 * reach), side.pixels()) + 3) / 4 * 4;
    quads.resize(cut.count * size / 4);

    // Torch's rounding depends on the largest weight of the whole side, so it also needs the pixels that are cropped
    // away.
    const int64_t skipped = like == Like::torch ? 0 : cut.first, count = like == Like::torch ? cut.length : cut.count;
    std::vector<double> weights(count * size);
    for (int64_t i = 0; i < count; ++i) {
      const double centre = origin + (skipped + i + 0.5) * step;
      const int64_t first = std::max<int64_t>(centre - reach + 0.5, 0), kept = skipped + i - cut.first;
      const int64_t last = std::min({int64_t(centre + reach + 0.5), side.pixels(), first + size});
      if (kept == 0) begin = first;
      if (kept >= 0 && kept < cut.count) starts[kept] = first - begin, end = last;
      double sum = 0, *own = &weights[i * size];
      for (int64_t at = first; at < last; ++at) sum += own[at - first] = weigh((at - centre + 0.5) * inverse, filter);
      for (int64_t tap = 0; tap < last - first; ++tap) own[tap] /= sum;
    }
    if (like == Like::torch) {
      const double largest = *std::max_element(weights.begin(), weights.end());
      while (narrow_bits < kWeightBits && int(0.5 + largest * (2 << narrow_bits)) < 1 << 15) ++narrow_bits;
      narrow.resize(cut.count * size);
    }
    const int bits = narrow_bits ? narrow_bits : kWeightBits;
    for (size_t tap = 0; tap < size_t(cut.count * size); ++tap) {
      const double share = weights[(cut.first - skipped) * size + tap] * (1 << bits);
      const int32_t rounded = share + std::copysign(0.5, share), weight = rounded * (1 << (kWeightBits - bits));
      quads[tap / 4].high[tap % 4] = weight >> 8, quads[tap / 4].low[tap % 4] = weight & 255;
      if (narrow_bits) narrow[tap] = rounded;
    }
  }

  int64_t count() const { return starts.size(); }
  int64_t span() const { return end - begin; }

 private:
  static double sinc(double x) { return x == 0 ? 1 : std::sin(x * M_PI) / (x * M_PI); }

  // Returns a filter's weight at a distance from its centre.
  static double weigh(double distance, Filter filter) {
    const double x = std::abs(distance);
    if (filter == Filter::bilinear) return std::max(1 - x, 0.0);
    if (filter == Filter::lanczos) return x < 3 ? sinc(x) * sinc(x / 3) : 0;
    return x < 1 ? 1 + x * x * (1.5 * x - 2.5) : x < 2 ? -0.5 * (x - 1) * (x - 2) * (x - 2) : 0;
  }
};

// A band is this many lines, which are resampled together.
inline constexpr int64_t kBand = 8;

namespace resampling {

inline constexpr int32_t kHalf = 1 << (kWeightBits - 1);

// Computes one output pixel of one line, using only SSE2 or NEON.
inline Pixel weighted(const Pixel* from, const Quad* quad, const Quad* stop) {
#ifdef __x86_64__
  const __m128i zero = _mm_setzero_si128();
  __m128i high = zero, low = _mm_set1_epi32(kHalf);
  for (; quad < stop; ++quad, from += 4) {
    const __m128i weights = _mm_loadu_si128(reinterpret_cast<const __m128i*>(quad));
    const __m128i pixels = _mm_shuffle_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)), 0b11'01'10'00);
    const __m128i paired = _mm_unpacklo_epi8(pixels, _mm_srli_si128(pixels, 8));
    const __m128i near = _mm_unpacklo_epi8(paired, zero), far = _mm_unpackhi_epi8(paired, zero);
    high = _mm_add_epi32(high, _mm_madd_epi16(near, _mm_shuffle_epi32(weights, 0x00)));
    high = _mm_add_epi32(high, _mm_madd_epi16(far, _mm_shuffle_epi32(weights, 0x55)));
    low = _mm_add_epi32(low, _mm_madd_epi16(near, _mm_shuffle_epi32(weights, 0xaa)));
    low = _mm_add_epi32(low, _mm_madd_epi16(far, _mm_shuffle_epi32(weights, 0xff)));
  }
  const __m128i sums = _mm_srai_epi32(_mm_add_epi32(low, _mm_slli_epi32(high, 8)), kWeightBits);
  return _mm_cvtsi128_si32(_mm_packus_epi16(_mm_packs_epi32(sums, zero), zero));
#else
  int32x4_t high = vdupq_n_s32(0), low = vdupq_n_s32(kHalf);
  for (; quad < stop; ++quad, from += 4) {
    const uint8x16_t pixels = vld1q_u8(reinterpret_cast<const uint8_t*>(from));
    const int16x8_t near = vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(pixels)));
    const int16x8_t far = vreinterpretq_s16_u16(vmovl_high_u8(pixels));
    auto add = [&](int32x4_t sums, int16x4_t weights) {
      sums = vmlal_high_lane_s16(vmlal_lane_s16(sums, vget_low_s16(near), weights, 0), near, weights, 1);
      return vmlal_high_lane_s16(vmlal_lane_s16(sums, vget_low_s16(far), weights, 2), far, weights, 3);
    };
    high = add(high, vld1_s16(quad->high)), low = add(low, vld1_s16(quad->low));
  }
  const int16x4_t sums = vmovn_s32(vshrq_n_s32(vaddq_s32(low, vshlq_n_s32(high, 8)), kWeightBits));
  return vget_lane_u32(vreinterpret_u32_u8(vqmovun_s16(vcombine_s16(sums, sums))), 0);
#endif
}

// Implements `resample_band` for any CPU.
inline void baseline(const Pixel* in, int64_t in_stride, const Taps& taps, Pixel* out, int64_t out_stride) {
  const Quad* quad = taps.quads.data();
  for (const int64_t start : taps.starts) {
    const Quad* stop = quad + taps.size / 4;
    for (int line = 0; line < kBand; ++line) out[line] = weighted(in + line * in_stride + start, quad, stop);
    quad = stop, out += out_stride;
  }
}

#ifdef __x86_64__
// Implements `resample_band` with AVX2. Each half of a register holds four pixels of one line, and each multiply-add
// takes one channel of two of them. kNarrow selects torch's 16-bit weights.
template <bool kNarrow>
__attribute__((target("avx2"))) void avx2(const Pixel* in, int64_t in_stride, const Taps& taps, Pixel* out,
                                          int64_t out_stride) {
  const __m128i spread = _mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1);
  const __m256i near = _mm256_broadcastsi128_si256(spread), far = _mm256_add_epi16(near, _mm256_set1_epi16(8));
  const char* next = kNarrow ? reinterpret_cast<const char*>(taps.narrow.data())
                             : reinterpret_cast<const char*>(taps.quads.data());
  const int64_t size = taps.size;
  const int bits = kNarrow ? taps.narrow_bits : kWeightBits;
  for (const int64_t start : taps.starts) {
    __m256i highs[4] = {}, sums[4];
    for (__m256i& sum : sums) sum = _mm256_set1_epi32(1 << (bits - 1));
    const Pixel *from = in + start, *stop = from + size;
    do {
      __m256i weights[4];
      for (int i = kNarrow ? 2 : 0; i < 4; ++i, next += 4) {
        int32_t pair;
        std::memcpy(&pair, next, 4);
        weights[i] = _mm256_set1_epi32(pair);
      }
      for (int line = 0; line < 4; ++line) {
        const __m128i lower = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + line * in_stride));
        const __m128i upper = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + (line + 4) * in_stride));
        const __m256i pixels = _mm256_inserti128_si256(_mm256_castsi128_si256(lower), upper, 1);
        for (int pair = 0; pair < 2; ++pair) {
          const __m256i levels = _mm256_shuffle_epi8(pixels, pair ? far : near);
          if (!kNarrow) highs[line] = _mm256_add_epi32(highs[line], _mm256_madd_epi16(levels, weights[pair]));
          sums[line] = _mm256_add_epi32(sums[line], _mm256_madd_epi16(levels, weights[2 + pair]));
        }
      }
    } while ((from += 4) < stop);
    for (int line = 0; line < 4; ++line)
      sums[line] = _mm256_srai_epi32(_mm256_add_epi32(sums[line], _mm256_slli_epi32(highs[line], 8)), bits);
    const __m256i first = _mm256_packs_epi32(sums[0], sums[1]), second = _mm256_packs_epi32(sums[2], sums[3]);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), _mm256_packus_epi16(first, second));
    out += out_stride;
  }
}
#endif

}  // namespace resampling

// Resamples kBand lines, and writes them as columns. Doing that twice resizes a picture along both axes.
inline void resample_band(const Pixel* in, int64_t in_stride, const Taps& taps, Pixel* out, int64_t out_stride) {
#ifdef __x86_64__
  if (simd() != Simd::baseline)
    return (taps.narrow_bits ? resampling::avx2<true> : resampling::avx2<false>)(in, in_stride, taps, out, out_stride);
#endif
  resampling::baseline(in, in_stride, taps, out, out_stride);
}

}  // namespace mmdata
