// This file resizes, crops and pads a picture to a given size, with exactly the pixels that Pillow or torch would give.
#pragma once

#include <array>
#include <memory>
#include <utility>

#include "../parse/image.h"
#include "resample.h"
#include "rows.h"

namespace mmdata {

// A picture whose ratio differs from the target's is cropped about its centre, padded around it, or stretched.
enum class Resize { crop, pad, stretch };

// An Upright describes the two axes of a stored picture after its EXIF orientation has been applied.
struct Upright {
  bool transposed;
  Side down, across;

  Upright(ImageHeader stored, int64_t shrink) : transposed(stored.orientation > 4) {
    const uint32_t turn = stored.orientation;
    down = {transposed ? stored.width : stored.height, shrink, turn == 3 || turn == 4 || turn == 7 || turn == 8};
    across = {transposed ? stored.height : stored.width, shrink, turn == 2 || turn == 3 || turn == 6 || turn == 7};
  }
};

// A Fitting has the settings that say how pictures are resized.
struct Fitting {
  Resize resize;
  int64_t short_side;  // the length to resize to before cropping, or 0 for the target's own size
  Filter filter;
  std::array<uint8_t, 3> padding;
  Like like = Like::pillow;
  std::pair<int64_t, int64_t> resized = {};  // the size to resize to, if the caller has worked it out

  // Returns how the vertical and the horizontal axis are resized and then cropped or padded.
  std::pair<Cut, Cut> cuts(const Upright& picture, int64_t height, int64_t width) const {
    if (resized.first) return {centred(resized.first, height), centred(resized.second, width)};
    const int64_t old_height = picture.down.length, old_width = picture.across.length;
    int64_t new_height = short_side ? short_side : height, new_width = short_side ? short_side : width;
    if (resize != Resize::stretch) {
      if ((new_height * old_width >= new_width * old_height) == (resize == Resize::crop))
        new_width = std::max<int64_t>(1, old_width * new_height / old_height);
      else
        new_height = std::max<int64_t>(1, old_height * new_width / old_width);
    }
    return {centred(new_height, height), centred(new_width, width)};
  }

  // Returns the largest factor by which a JPEG can be shrunk while it is decoded, without being enlarged afterwards.
  int64_t max_shrink(ImageHeader stored, int64_t height, int64_t width) const {
    const Upright picture(stored, 1);
    const auto [down, across] = cuts(picture, height, width);
    const int64_t room = std::min(picture.down.length / down.length, picture.across.length / across.length);
    return room >= 8 ? 8 : room >= 4 ? 4 : room >= 2 ? 2 : 1;
  }

 private:
  // Returns the cut that crops or pads `length` pixels to `room`, equally at both ends.
  static Cut centred(int64_t length, int64_t room) {
    return length > room ? Cut{length, (length - room) / 2, room, 0} : Cut{length, 0, length, (room - length) / 2};
  }
};

// A Canvas is the memory that receives a resized picture as RGB. If `patch` is 0, it is filled row after row. Otherwise
// it is filled patch after patch, and the patches of each square of `merge` by `merge` lie together, as Qwen wants
// them.
struct Canvas {
  uint8_t* data;
  int64_t height, width, patch = 0, merge = 1;

  // Stores one row of the picture.
  void put_row(int64_t y, const uint8_t* rgb) const {
    if (!patch) return void(std::memcpy(data + 3 * y * width, rgb, 3 * width));
    const int64_t side = merge, row = y / patch, cells = width / (patch * side), line = 3 * patch, area = line * patch;
    uint8_t* to = data + (row / side * cells * side + row % side) * side * area + y % patch * line;
    for (int64_t cell = 0; cell < cells; ++cell, to += side * side * area)
      for (int64_t column = 0; column < side; ++column, rgb += line) copy_line(rgb, line, to + column * area);
  }

 private:
  // Copies one line of a patch. It is too short to be worth a call, so two copies of a fixed size overlap to cover it.
  static void copy_line(const uint8_t* from, int64_t count, uint8_t* to) {
    if (count < 32 || count > 64) return void(std::memcpy(to, from, count));
    std::memcpy(to, from, 32), std::memcpy(to + count - 32, from + count - 32, 32);
  }
};

// A Strided is a view of RGB bytes, with any distance in bytes between rows (`down`) and between pixels (`across`).
struct Strided {
  const uint8_t* data;
  int64_t down, across;

  Strided transposed() const { return {data, across, down}; }
};

#ifdef __x86_64__
// Copies pixels four at a time from one step to the other, of which one is 3 bytes and one is 4. It stops before it
// would touch the last pixel, and returns how many it has copied.
template <int kFromStep, int kToStep>
__attribute__((target("avx2"))) int64_t repack(const uint8_t* from, uint8_t* to, int64_t count) {
  const __m128i order = kFromStep == 3 ? _mm_setr_epi8(0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0)
                                       : _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0);
  int64_t done = 0;
#pragma GCC unroll 4
  for (; done < count - 6; done += 4) {
    const __m128i four = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + kFromStep * done));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + kToStep * done), _mm_shuffle_epi8(four, order));
  }
  return done;
}
#endif

// Copies `count` pixels between two strides. Copying four bytes is faster than three, and is safe because the fourth
// lies before another pixel. That may not hold at the two ends, so those pixels are copied exactly.
inline void copy_pixels(const uint8_t* from, int64_t from_step, uint8_t* to, int64_t to_step, int64_t count) {
  if (from_step == 4 && to_step == 4) return void(std::memcpy(to, from, 4 * count - 1));
  int64_t done = 0;
#ifdef __x86_64__
  if (simd() != Simd::baseline && from_step == 3 && to_step == 4) done = repack<3, 4>(from, to, count);
  if (simd() != Simd::baseline && from_step == 4 && to_step == 3) done = repack<4, 3>(from, to, count);
#endif
  std::memcpy(to, from, 3);
#pragma GCC unroll 4
  for (int64_t i = std::max<int64_t>(done, 1); i < count - 1; ++i)
    std::memcpy(to + i * to_step, from + i * from_step, 4);
  std::memcpy(to + (count - 1) * to_step, from + (count - 1) * from_step, 3);
}

// Returns uninitialised pixels. Every pixel that affects the result is written first. The others are read only by taps
// of zero weight, and by the lines that fill up a band.
inline std::unique_ptr<Pixel[]> scratch(int64_t pixels) { return std::unique_ptr<Pixel[]>(new Pixel[pixels]); }

// A Fitter resizes one picture onto a canvas, in one pass along each axis.
class Fitter {
  const Fitting& fitting_;
  const Canvas canvas_;
  const std::pair<Cut, Cut> cuts_;

 public:
  const Taps down, across;  // these also say which rows and columns of the upright picture are needed
  // This says whether the vertical pass comes first. Levels are clipped after each pass, so the order shows at sharp
  // edges. We choose it as Pillow 13 does.
  const bool down_first;

  Fitter(const Fitting& fitting, const Upright& picture, Canvas canvas)
      : fitting_(fitting),
        canvas_(canvas),
        cuts_(fitting.cuts(picture, canvas.height, canvas.width)),
        down(picture.down, cuts_.first, fitting.filter, fitting.like),
        across(picture.across, cuts_.second, fitting.filter, fitting.like),
        down_first(fitting.like == Like::pillow &&
                   picture.down.pixels() - cuts_.first.length >
                       std::max<int64_t>(0, 2 * (picture.across.pixels() - cuts_.second.length))) {}

  // Resizes a picture that the caller supplies in bands. `next_band(count)` returns the first needed pixel of the next
  // `count` lines, which lie `stride` apart. The lines are rows, or columns if `down_first`. kBand lines must be
  // readable, each with room at its end for the taps of zero weight.
  template <class NextBand>
  void fit_bands(int64_t stride, NextBand next_band) const {
#ifdef __x86_64__
    if (!down_first && simd() != Simd::baseline) {
      Rows rows(across, down);
      return paint([&](int64_t row, uint8_t* out) { rows.write(row, out, stride, next_band); });
    }
#endif
    const Taps &first = down_first ? down : across, &second = down_first ? across : down;
    const int64_t long_side = whole_bands(second.span() + second.size), lines = whole_bands(first.count());
    const auto halfway = scratch(lines * long_side), done = scratch(second.count() * lines);
    const BandResampler first_pass(first), second_pass(second);
    for (int64_t line = 0; line < second.span(); line += kBand)
      first_pass(next_band(std::min(kBand, second.span() - line)), stride, &halfway[line], long_side);
    for (int64_t line = 0; line < lines; line += kBand)
      second_pass(&halfway[line * long_side], long_side, &done[line], lines);
    Strided fitted{reinterpret_cast<const uint8_t*>(done.get()), 4 * lines, 4};
    if (down_first) fitted = fitted.transposed();
    paint([&](int64_t row, uint8_t* out) {
      copy_pixels(fitted.data + row * fitted.down, fitted.across, out, 3, across.count());
    });
  }

  // Resizes a whole upright picture that is in memory.
  void fit(Strided picture) const {
    fit_part({picture.data + down.begin * picture.down + across.begin * picture.across, picture.down, picture.across});
  }

  // Resizes a part of an upright picture that is in memory. `needed` starts at the first pixel that the taps need.
  void fit_part(Strided needed) const {
    const Taps& first = down_first ? down : across;
    if (down_first) needed = needed.transposed();
    const int64_t stride = first.span() + first.size;
    const auto band = scratch(kBand * stride);
    fit_bands(stride, [&](int64_t count) {
      for (int64_t line = 0; line < count; ++line, needed.data += needed.down)
        copy_pixels(needed.data, needed.across, reinterpret_cast<uint8_t*>(&band[line * stride]), 4, first.span());
      return band.get();
    });
  }

 private:
  static int64_t whole_bands(int64_t lines) { return (lines + kBand - 1) / kBand * kBand; }

  // Fills the canvas. It calls `write_row(row, out)` for each row of the resized picture, and pads around those.
  template <class WriteRow>
  void paint(WriteRow write_row) const {
    const auto& [vertical, horizontal] = cuts_;
    std::vector<uint8_t> blank(3 * canvas_.width + kSlack);
    for (size_t i = 0; i < blank.size(); ++i) blank[i] = fitting_.padding[i % 3];
    std::vector<uint8_t> line = blank;
    for (int64_t y = 0; y < canvas_.height; ++y) {
      const int64_t row = y - vertical.place;
      const bool inside = row >= 0 && row < vertical.count;
      if (inside) {
        const int64_t end = 3 * (horizontal.place + horizontal.count);
        write_row(row, &line[3 * horizontal.place]);
        std::memcpy(&line[end], &blank[end], kSlack);
      }
      canvas_.put_row(y, (inside ? line : blank).data());
    }
  }
};

}  // namespace mmdata
