// This file decodes a JPEG, a PNG or a WebP, either whole or straight into its resized form.
#pragma once

#include "jpeg.h"
#include "png_rows.h"
#include "webp.h"

namespace mmdata {

// Decoders has the libraries that were found. A format whose library is missing is left to Pillow.
struct Decoders {
  std::optional<libjpeg::Library> jpeg;
  std::optional<libdeflate::Library> png;
  std::optional<libwebp::Library> webp;
};

// A Target is one resized copy of a picture.
struct Target {
  std::pair<int64_t, int64_t> resized;  // the size to resize to, or zeros for the fitting's own rule
  Canvas canvas;
};

// A Picture is a file whose header has been read. Its constructor and its functions may throw DecodeError.
class Picture {
 public:
  ImageHeader header;

  Picture(const Decoders& decoders, std::string_view bytes)
      : decoders_(decoders), bytes_(bytes), is_jpeg_(bytes.substr(0, 2) == "\xff\xd8") {
    if (decoders.webp && webp::is_webp(bytes))
      header = webp_.emplace(*decoders.webp, bytes).header;
    else if (is_jpeg_ ? bool(decoders.jpeg) : bool(decoders.png))
      header = read_image_header(bytes);
    const uint64_t pixels = uint64_t(header.height) * header.width;
    if (pixels == 0 || pixels > uint64_t(kMaxPixels)) throw DecodeError("its format or its size is not ordinary");
  }

  // Writes the whole picture as RGB, as it is stored. Only a JPEG can be shrunk.
  void decode(int64_t shrink, uint8_t* rgb) const {
    if (shrink > 1 && !is_jpeg_) throw DecodeError("it cannot be shrunk");
    const Window whole = whole_window(shrink);
    with_rows(shrink, whole, [&](auto& rows) {
      const auto band = scratch(kBand * rows.width);
      for (int64_t top = 0; top < whole.bottom; top += kBand) {
        const int64_t count = std::min(kBand, whole.bottom - top);
        rows.read(band.get(), rows.width, count);
        copy_pixels(reinterpret_cast<const uint8_t*>(band.get()), 4, rgb + 3 * top * rows.width, 3, count * rows.width);
      }
    });
  }

  // Paints the targets, with the same pixels as from decoding the picture whole, turning it upright and fitting it. If
  // `fast`, a JPEG with one target is shrunk while it is decoded.
  void fit(Fitting fitting, bool fast, const std::vector<Target>& targets) const {
    if (targets.size() == 1) {
      const Canvas& canvas = targets[0].canvas;
      fitting.resized = targets[0].resized;
      return fit_one(fitting, fast && is_jpeg_ ? fitting.max_shrink(header, canvas.height, canvas.width) : 1, canvas);
    }
    const Upright upright(header, 1);
    with_pixels(upright, 1, whole_window(1), [&](Strided pixels) {
      for (const Target& target : targets) {
        fitting.resized = target.resized;
        Fitter(fitting, upright, target.canvas).fit(pixels);
      }
    });
  }

 private:
  Window whole_window(int64_t shrink) const {
    return {0, Side{header.height, shrink}.pixels(), 0, Side{header.width, shrink}.pixels()};
  }

  // Paints one canvas, and decodes only the window that it needs.
  void fit_one(const Fitting& fitting, int64_t shrink, Canvas canvas) const {
    const Upright upright(header, shrink);
    const Fitter fitter(fitting, upright, canvas);
    auto stored_range = [](const Side& side, const Taps& taps) {
      const int64_t first = side.reversed ? side.pixels() - taps.end : taps.begin;
      return std::pair(first, first + taps.span());
    };
    auto down = stored_range(upright.down, fitter.down), across = stored_range(upright.across, fitter.across);
    if (upright.transposed) std::swap(down, across);
    const Window window{down.first, down.second, across.first, across.second};

    if (header.orientation != 1 || fitter.down_first)
      return with_pixels(upright, shrink, window, [&](Strided pixels) { fitter.fit_part(pixels); });
    with_rows(shrink, window, [&](auto& rows) {  // each band is resized while it is still in the cache
      const int64_t stride = rows.width + fitter.across.size;
      const auto band = scratch(kBand * stride);
      fitter.fit_bands(stride, [&](int64_t count) { return rows.read(band.get(), stride, count), &band[rows.lead]; });
    });
  }

  // Calls `use` with the format's decoder for a window, and then checks the rest of the file. It may do so twice.
  template <class Use>
  void with_rows(int64_t shrink, Window window, Use use) const {
    auto run = [&](auto&& rows) { use(rows), rows.finish(); };
    if (webp_) return run(WebpRows(*decoders_.webp, *webp_, window));
    if (!is_jpeg_) return run(PngRows(*decoders_.png, bytes_, header, window));
    if (huffman::Scan scan; scan.open(bytes_)) {
      try {
        run(JpegRows(*decoders_.jpeg, bytes_, header, shrink, window, &scan));
        if (scan.is_complete()) return;
      } catch (const DecodeError&) {  // the library's own decoder may forgive it, or will say what is wrong
      }
    }
    run(JpegRows(*decoders_.jpeg, bytes_, header, shrink, window, nullptr));
  }

  // Decodes a window into memory, and calls `use` with an upright view of it.
  template <class Use>
  void with_pixels(const Upright& upright, int64_t shrink, Window window, Use use) const {
    Pooled memory;
    Strided view;
    with_rows(shrink, window, [&](auto& rows) {
      memory = Pooled(sizeof(Pixel) * window.height() * rows.width);
      rows.read(static_cast<Pixel*>(memory.get()), rows.width, window.height());
      view = {static_cast<const uint8_t*>(memory.get()) + 4 * rows.lead, 4 * rows.width, 4};
    });
    int64_t height = window.height(), width = window.width();
    if (upright.transposed) view = view.transposed(), std::swap(height, width);
    if (upright.down.reversed) view.data += (height - 1) * view.down, view.down *= -1;
    if (upright.across.reversed) view.data += (width - 1) * view.across, view.across *= -1;
    use(view);
  }

  const Decoders& decoders_;
  const std::string_view bytes_;
  const bool is_jpeg_;
  std::optional<WebpFile> webp_;
};

}  // namespace mmdata
