// This file resamples along one axis with the antialiased filters of Pillow and torch. A tap is the weight of one
// source pixel in one output pixel. All sums are of integers, so every instruction set gives the same pixels.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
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

// Taps has, for each kept pixel of one axis, the weights of `size` neighbouring pixels of the source.
struct Taps {
  // These bound the source pixels that affect the result. Up to `size` more are read, with a weight of zero.
  int64_t begin = 0, end = 0;
  int64_t size;
  std::vector<int64_t> starts;  // the first source pixel of each kept pixel, counted from `begin`
  std::vector<int64_t> stops;   // the source pixel after its last one with a weight, counted in the same way
  // Each weight is split as `256 * high + low`, because vector instructions multiply 16 bits at a time.
  std::vector<int16_t> high, low;
  // For torch's pixels, `narrow` also has the weights in 16 bits, with `narrow_bits` of them after the point.
  int narrow_bits = 0;
  std::vector<int16_t> narrow;

  Taps(Side side, Cut cut, Filter filter, Like like) : starts(cut.count), stops(cut.count) {
    const double extent = double(side.length) / side.shrink, step = extent / cut.length;
    const double origin = side.reversed ? side.pixels() - extent : 0;
    if (step == 1 && origin == 0) filter = Filter::bilinear;  // every filter then copies, and this has the fewest taps
    const double spread = std::max(step, 1.0), inverse = 1 / spread;
    const double reach = spread * (int(filter) + 1);
    size = (std::min<int64_t>(std::ceil(2 * reach), side.pixels()) + 3) / 4 * 4;
    high.resize(first_tap(cut.count)), low.resize(high.size());

    // Torch's rounding depends on the largest weight of the whole side, so it also needs the pixels that are cropped
    // away.
    const int64_t skipped = like == Like::torch ? 0 : cut.first, count = like == Like::torch ? cut.length : cut.count;
    std::vector<double> weights(count * size);
    for (int64_t i = 0; i < count; ++i) {
      const double centre = origin + (skipped + i + 0.5) * step;
      const int64_t first = std::max<int64_t>(centre - reach + 0.5, 0), kept = skipped + i - cut.first;
      const int64_t last = std::min({int64_t(centre + reach + 0.5), side.pixels(), first + size});
      if (kept == 0) begin = first;
      if (kept >= 0 && kept < cut.count) starts[kept] = first - begin, stops[kept] = last - begin, end = last;
      double sum = 0, *own = &weights[i * size];
      for (int64_t at = first; at < last; ++at) sum += own[at - first] = weigh((at - centre + 0.5) * inverse, filter);
      for (int64_t tap = 0; tap < last - first; ++tap) own[tap] /= sum;
    }
    if (like == Like::torch) {
      const double largest = *std::max_element(weights.begin(), weights.end());
      while (narrow_bits < kWeightBits && int(0.5 + largest * (2 << narrow_bits)) < 1 << 15) ++narrow_bits;
      narrow.resize(high.size());
    }
    const int bits = narrow_bits ? narrow_bits : kWeightBits;
    for (int64_t kept = 0; kept < cut.count; ++kept) {
      const double* own = &weights[(cut.first - skipped + kept) * size];
      const int64_t first = first_tap(kept), length = stops[kept] - starts[kept];
      for (int64_t tap = 0; tap < length; ++tap) {
        const double share = own[tap] * (1 << bits);
        const int32_t rounded = share + std::copysign(0.5, share), weight = rounded * (1 << (kWeightBits - bits));
        high[first + tap] = weight >> 8, low[first + tap] = weight & 255;
        if (narrow_bits) narrow[first + tap] = rounded;
      }
    }
  }

  // Returns the index of a kept pixel's first weight. A zero lies before and after each pixel's weights, so that they
  // can be read in pairs from an even or an odd source pixel on.
  int64_t first_tap(int64_t kept) const { return 1 + kept * (size + 1); }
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
inline Pixel weighted(const Pixel* from, const int16_t* highs, const int16_t* lows, int64_t size) {
#ifdef __x86_64__
  const __m128i zero = _mm_setzero_si128();
  __m128i high = zero, low = _mm_set1_epi32(kHalf);
  for (int64_t tap = 0; tap < size; tap += 4, from += 4) {
    const __m128i weights = _mm_unpacklo_epi64(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(highs + tap)),
                                               _mm_loadl_epi64(reinterpret_cast<const __m128i*>(lows + tap)));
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
  for (int64_t tap = 0; tap < size; tap += 4, from += 4) {
    const uint8x16_t pixels = vld1q_u8(reinterpret_cast<const uint8_t*>(from));
    const int16x8_t near = vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(pixels)));
    const int16x8_t far = vreinterpretq_s16_u16(vmovl_high_u8(pixels));
    auto add = [&](int32x4_t sums, int16x4_t weights) {
      sums = vmlal_high_lane_s16(vmlal_lane_s16(sums, vget_low_s16(near), weights, 0), near, weights, 1);
      return vmlal_high_lane_s16(vmlal_lane_s16(sums, vget_low_s16(far), weights, 2), far, weights, 3);
    };
    high = add(high, vld1_s16(highs + tap)), low = add(low, vld1_s16(lows + tap));
  }
  const int16x4_t sums = vmovn_s32(vshrq_n_s32(vaddq_s32(low, vshlq_n_s32(high, 8)), kWeightBits));
  return vget_lane_u32(vreinterpret_u32_u8(vqmovun_s16(vcombine_s16(sums, sums))), 0);
#endif
}

#ifdef __x86_64__
// Returns a vector that repeats two 16-bit weights.
__attribute__((target("avx2"))) inline __m256i twice(const int16_t* weights) {
  int32_t both;
  std::memcpy(&both, weights, 4);
  return _mm256_set1_epi32(both);
}
#endif

}  // namespace resampling

// A BandResampler resamples kBand lines at a time, and writes them as columns. Doing that twice resizes a picture along
// both axes.
class BandResampler {
 public:
  explicit BandResampler(const Taps& taps) : taps_(taps) {
#ifdef __x86_64__
    if (simd() != Simd::baseline) pairs_.reset(new Pair[taps.span() / 2 + 2]);
#endif
  }

  void operator()(const Pixel* in, int64_t in_stride, Pixel* out, int64_t out_stride) const {
#ifdef __x86_64__
    if (pairs_ && taps_.narrow_bits) return avx2<true>(in, in_stride, out, out_stride);
    if (pairs_) return avx2<false>(in, in_stride, out, out_stride);
#endif
    for (int64_t kept = 0; kept < taps_.count(); ++kept, out += out_stride) {
      const int16_t *highs = &taps_.high[taps_.first_tap(kept)], *lows = &taps_.low[taps_.first_tap(kept)];
      for (int line = 0; line < kBand; ++line)
        out[line] = resampling::weighted(in + line * in_stride + taps_.starts[kept], highs, lows, taps_.size);
    }
  }

 private:
  const Taps& taps_;

#ifdef __x86_64__
  // A Pair has two neighbouring pixels of every line, in the form that one multiply-add takes for each channel. A pixel
  // has a weight in four or more output pixels, so it pays to bring it into this form once.
  struct alignas(32) Pair {
    int16_t levels[3][kBand][2];
  };
  std::unique_ptr<Pair[]> pairs_;

  // The source is rearranged for this many output pixels at a time, so that it is used while it is in the cache.
  static constexpr int64_t kStretch = 32;

  // Rearranges four pixels of every line into two Pairs.
  __attribute__((target("avx2"))) static void rearrange(const Pixel* from, int64_t stride, Pair* to) {
    const __m256i by_channel =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 8, 4, 12, 1, 9, 5, 13, 2, 10, 6, 14, 3, 11, 7, 15));
    __m256i lines[4];
    for (int line = 0; line < 4; ++line) {
      const __m256i pixels = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(from + (line + 4) * stride),
                                                 reinterpret_cast<const __m128i*>(from + line * stride));
      lines[line] = _mm256_shuffle_epi8(pixels, by_channel);
    }
    const __m256i red_green[] = {_mm256_unpacklo_epi32(lines[0], lines[1]), _mm256_unpacklo_epi32(lines[2], lines[3])};
    const __m256i blue[] = {_mm256_unpackhi_epi32(lines[0], lines[1]), _mm256_unpackhi_epi32(lines[2], lines[3])};
    const __m256i channels[] = {_mm256_unpacklo_epi64(red_green[0], red_green[1]),
                                _mm256_unpackhi_epi64(red_green[0], red_green[1]),
                                _mm256_unpacklo_epi64(blue[0], blue[1])};
    for (int channel = 0; channel < 3; ++channel) {
      const __m256i first = _mm256_and_si256(channels[channel], _mm256_set1_epi16(255));
      _mm256_store_si256(reinterpret_cast<__m256i*>(to[0].levels[channel]), first);
      _mm256_store_si256(reinterpret_cast<__m256i*>(to[1].levels[channel]), _mm256_srli_epi16(channels[channel], 8));
    }
  }

  // Resamples with AVX2. kNarrow selects torch's 16-bit weights.
  template <bool kNarrow>
  __attribute__((target("avx2"))) void avx2(const Pixel* in, int64_t in_stride, Pixel* out, int64_t out_stride) const {
    const __m256i by_line =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    const int16_t *highs = taps_.high.data(), *lows = kNarrow ? taps_.narrow.data() : taps_.low.data();
    const int64_t *starts = taps_.starts.data(), *stops = taps_.stops.data();
    const int64_t count = taps_.count(), spacing = taps_.first_tap(1) - taps_.first_tap(0);
    const int bits = kNarrow ? taps_.narrow_bits : kWeightBits;
    const __m256i half = _mm256_set1_epi32(1 << (bits - 1));
    Pair* const pairs = pairs_.get();
    for (int64_t kept = 0, first_tap = taps_.first_tap(0), ready = 0; kept < count;) {
      const int64_t last = std::min(kept + kStretch, count);
      for (const int64_t stop = stops[last - 1]; ready < stop; ready += 4)
        rearrange(in + ready, in_stride, pairs + (ready >> 1));
      for (; kept < last; ++kept, first_tap += spacing, out += out_stride) {
        __m256i high_sums[3] = {}, sums[3] = {half, half, half};
        const Pair *pair = pairs + (starts[kept] >> 1), *stop = pairs + ((stops[kept] + 1) >> 1);
        int64_t tap = first_tap - (starts[kept] & 1);
        do {
          const __m256i high = resampling::twice(highs + tap), low = resampling::twice(lows + tap);
          for (int channel = 0; channel < 3; ++channel) {
            const __m256i levels = _mm256_load_si256(reinterpret_cast<const __m256i*>(pair->levels[channel]));
            if (!kNarrow) high_sums[channel] = _mm256_add_epi32(high_sums[channel], _mm256_madd_epi16(levels, high));
            sums[channel] = _mm256_add_epi32(sums[channel], _mm256_madd_epi16(levels, low));
          }
          tap += 2;
        } while (++pair < stop);
        for (int channel = 0; channel < 3; ++channel) {
          const __m256i sum = _mm256_add_epi32(sums[channel], _mm256_slli_epi32(high_sums[channel], 8));
          sums[channel] = _mm256_srai_epi32(sum, bits);
        }
        const __m256i red_green = _mm256_packs_epi32(sums[0], sums[1]), blue = _mm256_packs_epi32(sums[2], sums[2]);
        const __m256i pixels = _mm256_shuffle_epi8(_mm256_packus_epi16(red_green, blue), by_line);
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), pixels);
      }
    }
  }
#endif
};

}  // namespace mmdata
