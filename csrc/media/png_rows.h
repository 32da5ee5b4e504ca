// This file decodes a PNG to the pixels that Pillow gives, with transparent parts laid over white.
#pragma once

#include "png_file.h"
#include "png_filters.h"
#include "window.h"

namespace mmdata {
namespace png {

inline constexpr Pixel kWhite = 0xffffff;

// A Pass is a grid of pixels that is stored as a picture of its own. An interlaced PNG has seven, and any other one.
struct Pass {
  int64_t top, left, down, across;  // its first pixel, and the steps to the next ones

  int64_t rows(int64_t height) const { return (height - top + down - 1) / down; }
  int64_t columns(int64_t width) const { return (width - left + across - 1) / across; }
};
inline constexpr Pass kPasses[] = {{0, 0, 8, 8}, {0, 4, 8, 8}, {4, 0, 8, 4}, {0, 2, 4, 4},
                                   {2, 0, 4, 2}, {0, 1, 2, 2}, {1, 0, 2, 1}};

// A Converter turns a row's unfiltered bytes into pixels.
class Converter {
 public:
  explicit Converter(const PngFile& file) : file_(file) {
    const std::string_view alphas = file.transparency.value_or("");
    if (file.colours == PngFile::kPalette) {
      for (size_t index = 0; index < file.palette.size() / 3; ++index) {
        const uint32_t alpha = index < alphas.size() ? uint8_t(alphas[index]) : 255;
        table_[index] = over_white(image::integer(file.palette, 3 * index, 3, true) | alpha << 24);
      }
    } else if (file.colours == PngFile::kGrey && file.depth <= 8) {
      for (int level = 0, top = (1 << file.depth) - 1; level <= top; ++level) table_[level] = grey(level * 255 / top);
      if (file.transparency) table_[uint8_t(alphas[1])] = kWhite;
    } else if (file.transparency) {
      transparent_ = uint8_t(alphas[1]) | uint8_t(alphas[3]) << 8 | uint8_t(alphas[5]) << 16;
    }
  }

  // Writes `count` pixels of a row, from its column `first` on.
  void operator()(const uint8_t* row, int64_t first, int64_t count, Pixel* out) const {
    const int depth = file_.depth, colours = file_.colours;
    if (depth < 8) {
      for (int64_t x = 0, bit = first * depth; x < count; ++x, bit += depth)
        out[x] = table_[uint8_t(row[bit >> 3] << (bit & 7)) >> (8 - depth)];
      return;
    }
    row += first * file_.channels * depth / 8;
    if (depth == 16) return convert_wide(row, count, out);
    if (colours == PngFile::kRgba) return over_white(row, count, out);
    if (colours == PngFile::kRgb) {
      copy_pixels(row, 3, reinterpret_cast<uint8_t*>(out), 4, count);
      if (transparent_)
        for (int64_t x = 0; x < count; ++x) out[x] = (out[x] & kWhite) == *transparent_ ? kWhite : out[x];
    } else if (colours == PngFile::kGreyAlpha) {
      each<2>(row, count, out, [](const uint8_t* in) { return over_white(grey(in[0]) | Pixel(in[1]) << 24); });
    } else {
      for (int64_t x = 0; x < count; ++x) out[x] = table_[row[x]];
    }
  }

 private:
  static Pixel grey(uint32_t level) { return level * 0x010101; }

  // Converts each of `count` pixels that have kStep bytes.
  template <int kStep, class Convert>
  static void each(const uint8_t* row, int64_t count, Pixel* out, Convert convert) {
    vectorised([=] {
      for (int64_t x = 0; x < count; ++x) out[x] = convert(row + kStep * x);
    });
  }

  // Converts pixels of 16 bits a channel. Grey is rounded to 8 bits, and the others lose their low bytes as in Pillow.
  void convert_wide(const uint8_t* row, int64_t count, Pixel* out) const {
    auto rgb = [](const uint8_t* in) -> Pixel { return in[0] | in[2] << 8 | in[4] << 16; };
    if (file_.colours == PngFile::kGrey)
      each<2>(row, count, out, [](const uint8_t* in) { return grey((256u * in[0] + in[1] + 128) / 257); });
    else if (file_.colours == PngFile::kGreyAlpha)
      each<4>(row, count, out, [](const uint8_t* in) { return over_white(grey(in[0]) | Pixel(in[2]) << 24); });
    else if (file_.colours == PngFile::kRgb)
      each<6>(row, count, out, rgb);
    else
      each<8>(row, count, out, [=](const uint8_t* in) { return over_white(rgb(in) | Pixel(in[6]) << 24); });
  }

  const PngFile& file_;
  Pixel table_[256] = {};  // an index past the end of the palette is black
  std::optional<Pixel> transparent_;
};

// Scanlines undoes the filters of the rows of one pass, one after another.
class Scanlines {
 public:
  // Each row of `filtered` is the number of its filter and `size` bytes, of which the first `needed` are wanted.
  Scanlines(const uint8_t* filtered, int64_t size, int64_t needed, int64_t step)
      : next_(filtered), size_(size), needed_(needed), step_(step), row_(needed + kRowSlack), above_(row_) {}

  const uint8_t* next() {
    row_.swap(above_);
    unfilter(next_[0], next_ + 1, above_.data(), step_, needed_, row_.data());
    next_ += 1 + size_;
    return row_.data();
  }

 private:
  const uint8_t* next_;
  int64_t size_, needed_, step_;
  std::vector<uint8_t> row_, above_;
};

}  // namespace png

// A PngRows decodes a window of a PNG. window.h describes its members. The whole file is inflated, but no filter is
// undone below the window or to its right.
class PngRows {
 public:
  const int64_t lead = 0, width;

  PngRows(const libdeflate::Library& library, std::string_view bytes, ImageHeader stored, Window window)
      : width(window.width()), file_(library, bytes), convert_(file_), stored_(stored), window_(window) {
    std::vector<png::Pass> passes;
    for (const png::Pass& pass : png::kPasses)
      if (file_.interlaced && pass.columns(stored.width) > 0) passes.push_back(pass);
    if (!file_.interlaced) passes.push_back({0, 0, 1, 1});
    inflate(library, passes);
    if (file_.interlaced) {
      deinterlace(passes);
    } else {
      scanlines_ = scanlines(filtered(), passes[0]);
      for (int64_t row = 0; row < window.top; ++row) scanlines_->next();
    }
  }

  void read(Pixel* rows, int64_t stride, int64_t count) {
    for (; count > 0; --count, ++next_, rows += stride) {
      if (scanlines_)
        convert_(scanlines_->next(), window_.left, width, rows);
      else
        std::copy_n(deinterlaced() + next_ * window_.right + window_.left, width, rows);
    }
  }

  void finish() {}  // the constructor has checked the whole file

 private:
  // No deflate stream grows by more than this factor.
  static constexpr int64_t kMaxInflation = 1032;

  uint8_t* filtered() const { return static_cast<uint8_t*>(filtered_.get()); }
  Pixel* deinterlaced() const { return static_cast<Pixel*>(deinterlaced_.get()); }
  int64_t bytes_of(int64_t pixels) const { return (pixels * file_.channels * file_.depth + 7) / 8; }

  // Returns the number of bytes from one row of a pass to the next, and that of all its rows.
  int64_t stride_of(const png::Pass& pass) const { return 1 + bytes_of(pass.columns(stored_.width)); }
  int64_t size_of(const png::Pass& pass) const { return pass.rows(stored_.height) * stride_of(pass); }

  png::Scanlines scanlines(const uint8_t* from, const png::Pass& pass) const {
    return {from, stride_of(pass) - 1, bytes_of(pass.columns(window_.right)), bytes_of(1)};
  }

  // Fills `filtered_`, and checks that it has just the rows of the passes, each with a known filter.
  void inflate(const libdeflate::Library& library, const std::vector<png::Pass>& passes) {
    int64_t size = 0, compressed = 0;
    for (const png::Pass& pass : passes) size += size_of(pass);
    for (const std::string_view piece : file_.stream) compressed += piece.size();
    if (size > kMaxInflation * compressed) throw DecodeError("it has too few pixels");

    const Pooled joined(compressed);
    char* end = static_cast<char*>(joined.get());
    for (const std::string_view piece : file_.stream) end = std::copy(piece.begin(), piece.end(), end);
    filtered_ = Pooled(size + png::kRowSlack);
    if (library.inflate({end - compressed, size_t(compressed)}, filtered(), size) != size_t(size))
      throw DecodeError("it has too few pixels");

    const uint8_t* row = filtered();
    for (const png::Pass& pass : passes)
      for (const uint8_t* stop = row + size_of(pass); row < stop; row += stride_of(pass))
        if (*row > png::kPaeth) throw DecodeError("a row has an unknown filter");
  }

  // Fills `deinterlaced_` with the window's rows, from the picture's first column on.
  void deinterlace(const std::vector<png::Pass>& passes) {
    deinterlaced_ = Pooled(sizeof(Pixel) * window_.height() * window_.right);
    const auto pixels = scratch(window_.right);
    const uint8_t* from = filtered();
    for (const png::Pass& pass : passes) {
      png::Scanlines lines = scanlines(from, pass);
      const int64_t count = pass.columns(window_.right);
      for (int64_t y = pass.top; count > 0 && y < window_.bottom; y += pass.down) {
        const uint8_t* row = lines.next();
        if (y < window_.top) continue;
        convert_(row, 0, count, pixels.get());
        Pixel* to = deinterlaced() + (y - window_.top) * window_.right;
        for (int64_t x = 0; x < count; ++x) to[pass.left + x * pass.across] = pixels[x];
      }
      from += size_of(pass);
    }
  }

  const PngFile file_;
  const png::Converter convert_;
  const ImageHeader stored_;
  const Window window_;
  Pooled filtered_, deinterlaced_;
  std::optional<png::Scanlines> scanlines_;
  int64_t next_ = 0;
};

}  // namespace mmdata
