// This file has what the decoders of JPEG, PNG and WebP share. Each is a class that decodes a Window row by row:
//
//   width                       is the number of pixels that it writes for each row.
//   lead                        is the number of those that lie to the left of the window.
//   read(rows, stride, count)   writes the next `count` rows, `stride` pixels apart.
//   finish()                    checks the rest of the file, so that damage is noticed whichever part is used.
//
// The constructor and both functions may throw DecodeError.
#pragma once

#include "fit.h"

namespace mmdata {

// This is the size at which Pillow refuses a picture as a decompression bomb.
inline constexpr int64_t kMaxPixels = 178'956'970;

// A Window is the part of a stored picture that is needed. It ends before `bottom` and `right`.
struct Window {
  int64_t top, bottom, left, right;

  int64_t height() const { return bottom - top; }
  int64_t width() const { return right - left; }
};

// Returns a pixel whose fourth byte is its opacity laid over white, rounded as by Pillow's `alpha_composite`.
inline Pixel over_white(Pixel pixel) {
  // Red and blue are computed together, in the two halves of one integer.
  const uint32_t alpha = pixel >> 24, white = 255 * (255 - alpha) + 128;
  const uint32_t red_blue = (pixel & 0xff00ff) * alpha + (white << 16 | white);
  const uint32_t green = (pixel >> 8 & 0xff) * alpha + white;
  return ((red_blue + (red_blue >> 8 & 0xff00ff)) >> 8 & 0xff00ff) | ((green + (green >> 8)) & 0xff00);
}

// Lays `count` pixels of RGBA bytes over white.
inline void over_white(const uint8_t* rgba, int64_t count, Pixel* out) {
  vectorised([=] {
    for (int64_t x = 0; x < count; ++x) {
      Pixel pixel;
      std::memcpy(&pixel, rgba + 4 * x, 4);
      out[x] = over_white(pixel);
    }
  });
}

}  // namespace mmdata
