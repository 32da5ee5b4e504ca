// This file decodes only the part of a JPEG that the resized picture needs.
#pragma once

#include "fit.h"
#include "libjpeg.h"

namespace mmdata {

// A JpegRows decodes the rows of a stored picture from `top` on. Each has at least the columns from `left` to `right`.
// `Unit` is Pixel for four bytes to a pixel, or uint8_t for RGB bytes.
template <class Unit>
class JpegRows {
 public:
  int64_t lead, width;  // the number of decoded columns before `left`, and the number of them in all

  JpegRows(const libjpeg::Library& library, std::string_view bytes, ImageHeader stored, int64_t shrink, int64_t top,
           int64_t left, int64_t right)
      : library_(library), decoder_(library) {
    jpeg_decompress_struct& state = decoder_.state;
    decoder_.call(library.mem_src, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    decoder_.call(library.read_header, 1);
    state.out_color_space = std::is_same_v<Unit, Pixel> ? JCS_EXT_RGBX : JCS_EXT_RGB;
    state.scale_num = 1, state.scale_denom = shrink;
    // Leaving columns out could change the others in two cases. A progressive picture may be smoothed with distant
    // blocks, and libjpeg-turbo 2 miscounts the columns of some pictures that it shrinks.
    const bool whole_rows = shrink > 1 || decoder_.call(library.has_multiple_scans);
    decoder_.call(library.start);
    if (state.output_height != Side{stored.height, shrink}.pixels() ||
        state.output_width != Side{stored.width, shrink}.pixels())
      throw JpegError("it is not of the size that its header gives");

    JDIMENSION first = whole_rows ? 0 : std::max<int64_t>(left - kMargin, 0);
    JDIMENSION count =
        (whole_rows ? state.output_width : std::min<int64_t>(right + kMargin, state.output_width)) - first;
    if (count < state.output_width) decoder_.call(library.crop, &first, &count);
    lead = left - first, width = count;
    skip_to(top);
  }

  // Decodes the next `count` rows, `stride` units apart.
  void read(Unit* rows, int64_t stride, int64_t count) {
    for (const int64_t end = next_ + count; next_ < end;) {
      JSAMPROW lines[kBand];
      const int64_t asked = std::min(kBand, end - next_);
      for (int64_t line = 0; line < asked; ++line) lines[line] = reinterpret_cast<JSAMPROW>(rows + line * stride);
      const int64_t given = decoder_.call(library_.read, lines, asked);
      if (!given) throw JpegError("it gives no more rows");
      next_ += given, rows += given * stride;
    }
  }

  // Parses the rest of the file, so that damage is noticed whichever part of the picture is used.
  void finish() {
    if (next_ < decoder_.state.output_height) {
      skip_to(decoder_.state.output_height - 1);  // skipping the last row too would parse nothing
      read(reinterpret_cast<Unit*>(scratch(width).get()), 0, 1);
    }
    decoder_.call(library_.finish);
  }

 private:
  // A crop gets this many extra columns, because colours are interpolated and come out wrong at its edge.
  static constexpr int64_t kMargin = 8;

  void skip_to(int64_t row) {
    if (row > next_) next_ += decoder_.call(library_.skip, row - next_);
  }

  const libjpeg::Library& library_;
  libjpeg::Decompressor decoder_;
  int64_t next_ = 0;
};

// Decodes a JPEG onto a canvas. The pixels are the same as from decoding it whole, turning it upright and fitting it.
inline void fit_jpeg(const libjpeg::Library& library, std::string_view bytes, ImageHeader stored, int64_t shrink,
                     const Fitting& fitting, Canvas canvas) {
  const Upright picture(stored, shrink);
  const Fitter fitter(fitting, picture, canvas);
  auto stored_range = [](const Side& side, const Taps& taps) {
    const int64_t first = side.reversed ? side.pixels() - taps.end : taps.begin;
    return std::pair(first, first + taps.span());
  };
  auto rows = stored_range(picture.down, fitter.down), columns = stored_range(picture.across, fitter.across);
  if (picture.transposed) std::swap(rows, columns);
  JpegRows<Pixel> jpeg(library, bytes, stored, shrink, rows.first, columns.first, columns.second);

  if (stored.orientation == 1 && !fitter.down_first) {  // each band is resized while it is still in the cache
    const int64_t stride = jpeg.width + fitter.across.size;
    const auto band = scratch(kBand * stride);
    fitter.fit_bands(stride, [&](int64_t count) { return jpeg.read(band.get(), stride, count), &band[jpeg.lead]; });
  } else {
    const auto part = scratch((rows.second - rows.first) * jpeg.width);
    jpeg.read(part.get(), jpeg.width, rows.second - rows.first);
    Strided needed{reinterpret_cast<const uint8_t*>(&part[jpeg.lead]), 4 * jpeg.width, 4};
    if (picture.transposed) needed = needed.transposed();
    if (picture.down.reversed) needed.data += (fitter.down.span() - 1) * needed.down, needed.down *= -1;
    if (picture.across.reversed) needed.data += (fitter.across.span() - 1) * needed.across, needed.across *= -1;
    fitter.fit(needed);
  }
  jpeg.finish();
}

}  // namespace mmdata
