// This file does the second pass of a resize as weighted sums of whole rows. It gives the same pixels as a second
// BandResampler but is faster, since what it reads stays in the cache.
#pragma once

#include <memory>

#include "resample.h"

namespace mmdata {

// Up to this many bytes may be written past the end of a row.
inline constexpr int64_t kSlack = 32;

#ifdef __x86_64__
// Rows is a ring buffer of the latest rows from the first pass, as RGB. It needs AVX2.
class Rows {
 public:
  Rows(const Taps& across, const Taps& down)
      : across_(across),
        down_(down),
        first_pass_(across),
        // A stride of an odd number of cache lines spreads the rows over the cache's sets.
        stride_((3 * across.count() + 2 * kSlack + 63) / 64 * 64 | 64),
        kept_(power_of_two_from(down.size + kBand)),
        columns_((across.count() + kBand) * kBand),
        rows_(new uint8_t[kept_ * stride_]) {}

  // Writes one output row, running the first pass as far as that needs. Rows must be asked for in order. `next_band` is
  // the callback that `Fitter::fit_bands` describes.
  template <class NextBand>
  void write(int64_t row, uint8_t* out, int64_t in_stride, NextBand& next_band) {
    const int64_t start = down_.starts[row], stop = down_.stops[row];
    for (; lines_ < stop; lines_ += kBand) {
      first_pass_(next_band(std::min(kBand, down_.span() - lines_)), in_stride, columns_.data(), kBand);
      turn(line(lines_));
    }
    pairs_.clear();
    for (int64_t at = start, half = 0; at < stop; ++at) {
      const int64_t tap = down_.first_tap(row) + at - start;
      const int16_t high = down_.high[tap], low = down_.narrow_bits ? down_.narrow[tap] : down_.low[tap];
      if (!high && !low) continue;
      if (!half) pairs_.push_back({{line(at), line(at)}});
      Pair& pair = pairs_.back();
      pair.rows[half] = line(at), pair.high[half] = high, pair.low[half] = low;
      half ^= 1;
    }
    down_.narrow_bits ? sum<true>(out, down_.narrow_bits) : sum<false>(out, kWeightBits);
  }

 private:
  // A Pair is two source rows with their weights, which one multiply-add combines.
  struct Pair {
    const uint8_t* rows[2];
    int16_t high[2] = {}, low[2] = {};
  };

  static int64_t power_of_two_from(int64_t least) { return int64_t(2) << (63 - __builtin_clzll(least - 1)); }

  uint8_t* line(int64_t number) const { return &rows_[(number & (kept_ - 1)) * stride_]; }

  __attribute__((target("avx2"))) static __m256i load(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }

  // Transposes the band that the first pass wrote as columns into rows of RGB, four columns at a time.
  __attribute__((target("avx2"))) void turn(uint8_t* out) const {
    const __m256i rgb = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0));
    const int64_t count = across_.count(), stride = stride_;
    const Pixel* from = columns_.data();
    for (int64_t x = 0; x < count; x += 4, from += 4 * kBand, out += 12) {
      const __m256i a = load(from), b = load(from + kBand), c = load(from + 2 * kBand), d = load(from + 3 * kBand);
      const __m256i ab[] = {_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)};
      const __m256i cd[] = {_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d)};
      for (int y = 0; y < 4; ++y) {
        const __m256i four = y % 2 ? _mm256_unpackhi_epi64(ab[y / 2], cd[y / 2])
                                   : _mm256_unpacklo_epi64(ab[y / 2], cd[y / 2]);
        _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(out + (y + 4) * stride),
                             reinterpret_cast<__m128i*>(out + y * stride), _mm256_shuffle_epi8(four, rgb));
      }
    }
  }

  // Writes the weighted sum of the rows in `pairs_`. The weights have `bits` bits after the point.
  template <bool kNarrow>
  __attribute__((target("avx2"))) void sum(uint8_t* out, int bits) const {
    using resampling::twice;
    const __m256i zero = _mm256_setzero_si256();
    const Pair *first = pairs_.data(), *stop = first + pairs_.size();
    for (int64_t x = 0, bytes = 3 * across_.count(); x < bytes; x += 32) {
      __m256i highs[4] = {}, sums[4];
      for (__m256i& each : sums) each = _mm256_set1_epi32(1 << (bits - 1));
      for (const Pair* pair = first; pair < stop; ++pair) {
        const __m256i upper = load(pair->rows[0] + x), lower = load(pair->rows[1] + x);
        const __m256i both[] = {_mm256_unpacklo_epi8(upper, lower), _mm256_unpackhi_epi8(upper, lower)};
        for (int i = 0; i < 4; ++i) {
          const __m256i levels = i % 2 ? _mm256_unpackhi_epi8(both[i / 2], zero)
                                       : _mm256_unpacklo_epi8(both[i / 2], zero);
          if (!kNarrow) highs[i] = _mm256_add_epi32(highs[i], _mm256_madd_epi16(levels, twice(pair->high)));
          sums[i] = _mm256_add_epi32(sums[i], _mm256_madd_epi16(levels, twice(pair->low)));
        }
      }
      for (int i = 0; i < 4; ++i)
        sums[i] = _mm256_srai_epi32(_mm256_add_epi32(sums[i], _mm256_slli_epi32(highs[i], 8)), bits);
      const __m256i near = _mm256_packs_epi32(sums[0], sums[1]), far = _mm256_packs_epi32(sums[2], sums[3]);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + x), _mm256_packus_epi16(near, far));
    }
  }

  const Taps &across_, &down_;
  const BandResampler first_pass_;
  const int64_t stride_, kept_;
  int64_t lines_ = 0;
  std::vector<Pixel> columns_;
  const std::unique_ptr<uint8_t[]> rows_;
  std::vector<Pair> pairs_;
};
#endif

}  // namespace mmdata
