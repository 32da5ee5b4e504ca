// This file decodes a still WebP to the pixels that Pillow gives, with transparent parts laid over white.
#pragma once

#include "../memory.h"
#include "libwebp.h"
#include "window.h"

namespace mmdata {
namespace webp {

// Returns the orientation in a block of EXIF, if it has one. Pillow makes what it can of a damaged block, so this
// throws unless the block is sound.
inline std::optional<uint32_t> exif_orientation(std::string_view exif) {
  using namespace std::literals;
  constexpr int kShort = 3, kLong = 4, kTypeSizes[] = {0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4};
  if (exif.substr(0, 6) == "Exif\0\0"sv) exif.remove_prefix(6);
  if (exif.empty()) return {};
  const bool little = exif.substr(0, 4) == "II*\0"sv;
  auto integer = [&](uint64_t at, int size) -> uint64_t { return image::integer(exif, at, size, little); };
  const uint64_t first = integer(4, 4) + 2, end = first + 12 * integer(first - 2, 2);
  bool is_sound = (little || exif.substr(0, 4) == "MM\0*"sv) && end <= exif.size();
  std::optional<uint32_t> orientation;
  for (uint64_t at = first, outside = 0; is_sound && at < end; at += 12) {
    const uint64_t type = integer(at + 2, 2), count = integer(at + 4, 4);
    const uint64_t size = type < std::size(kTypeSizes) ? count * kTypeSizes[type] : 0;
    if (size > 4) outside += size;  // the value lies outside its entry
    is_sound = size > 4 ? std::max(integer(at + 8, 4) + size, outside) <= exif.size() : size > 0 || count == 0;
    if (integer(at, 2) != 0x0112) continue;
    is_sound = is_sound && !orientation && count == 1 && (type == kShort || type == kLong);
    if (is_sound) orientation = integer(at + 8, size);
  }
  if (!is_sound) throw DecodeError("its EXIF is damaged");
  return orientation;
}

// Returns the orientation in a block of XMP, if it has one.
inline std::optional<uint32_t> xmp_orientation(std::string_view xmp) {
  constexpr std::string_view kKey = "tiff:Orientation";
  for (size_t at; (at = xmp.find(kKey)) != xmp.npos;) {
    xmp.remove_prefix(at + kKey.size());
    const size_t digit = xmp.substr(0, 2) == "=\"" ? 2 : xmp.substr(0, 1) == ">" ? 1 : xmp.size();
    if (digit < xmp.size() && xmp[digit] >= '0' && xmp[digit] <= '9') return xmp[digit] - '0';
  }
  return {};
}

// Returns whether a file starts as a WebP.
inline bool is_webp(std::string_view bytes) {
  return bytes.size() > 20 && bytes.substr(0, 4) == "RIFF" && bytes.substr(8, 7) == "WEBPVP8" &&
         (bytes[15] == ' ' || bytes[15] == 'L' || bytes[15] == 'X');
}

}  // namespace webp

// A WebpFile is what the container of a still WebP says. Its parts are found by the same calls as in Pillow.
struct WebpFile {
  ImageHeader header;
  bool has_alpha;
  std::string_view frame;

  WebpFile(const libwebp::Library& library, std::string_view bytes) {
    libwebp::Features features;
    if (library.get_features(bytes.data(), bytes.size(), &features, libwebp::kDecoderVersion) != libwebp::kOk)
      throw DecodeError("its header is damaged");
    if (features.has_animation) throw DecodeError("it is animated");
    const libwebp::Data data{bytes.data(), bytes.size()};
    const std::unique_ptr<libwebp::Demuxer, decltype(library.destroy)> demuxer(
        library.demux(&data, false, nullptr, libwebp::kDemuxVersion), library.destroy);
    libwebp::Frame first;
    if (!demuxer || !library.get_frame(demuxer.get(), 1, &first)) throw DecodeError("its container is damaged");

    auto chunk = [&](const char* name) {
      libwebp::Chunk found;
      return library.get_chunk(demuxer.get(), name, 1, &found) ? found.chunk.view() : std::string_view();
    };
    const std::optional<uint32_t> turn = webp::exif_orientation(chunk("EXIF"));
    // Only newer versions of Pillow fall back on XMP.
    if (!turn && webp::xmp_orientation(chunk("XMP ")) > 1u) throw DecodeError("only its XMP turns it");
    header = {uint32_t(features.height), uint32_t(features.width), turn >= 1u && turn <= 8u ? *turn : 1};
    has_alpha = features.has_alpha, frame = first.fragment.view();
  }
};

// Returns the header of a WebP of `size` bytes that starts with `head`. Its size is 0 if it is no sound, still WebP, or
// if more bytes are needed. The start is enough only for a file of one chunk, since an orientation comes last.
inline ImageHeader read_webp_header(const libwebp::Library& library, std::string_view head, uint64_t size) {
  if (!webp::is_webp(head)) return {};
  const uint64_t end = uint64_t(8) + image::integer(head, 4, 4, true), chunk = image::integer(head, 16, 4, true);
  if (head[15] != 'X' && end == 20 + chunk + chunk % 2 && end <= size) {
    libwebp::Features features;
    if (library.get_features(head.data(), head.size(), &features, libwebp::kDecoderVersion) != libwebp::kOk) return {};
    return {uint32_t(features.height), uint32_t(features.width), 1};
  }
  try {
    return WebpFile(library, head).header;  // the demuxer refuses a part of a file
  } catch (const DecodeError&) {
    return {};
  }
}

// A WebpRows decodes a window of a WebP. window.h describes its members.
class WebpRows {
 public:
  const int64_t lead = 0, width;

  WebpRows(const libwebp::Library& library, const WebpFile& file, Window window)
      : width(window.width()), has_alpha_(file.has_alpha) {
    // The crop starts at an even pixel, as the colours do. It goes down to the last row, so that damage is noticed.
    const int64_t top = std::max<int64_t>(window.top - kMargin, 0) / 2 * 2, height = file.header.height - top;
    const int64_t left = std::max<int64_t>(window.left - kMargin, 0) / 2 * 2;
    const int64_t columns = std::min<int64_t>(window.right + kMargin, file.header.width) - left;
    stride_ = 4 * columns;
    rgba_ = Pooled(height * stride_);

    libwebp::Config config;
    library.init_config(&config, libwebp::kDecoderVersion);
    config.output.mode = libwebp::kModeRgba, config.output.is_external_memory = true;
    config.output.rgba = static_cast<uint8_t*>(rgba_.get());
    config.output.stride = stride_, config.output.size = height * stride_;
    config.options.use_cropping = true;
    config.options.crop_top = top, config.options.crop_height = height;
    config.options.crop_left = left, config.options.crop_width = columns;
    if (library.decode(file.frame.data(), file.frame.size(), &config) != libwebp::kOk)
      throw DecodeError("its pixels are damaged");
    corner_ = config.output.rgba + (window.top - top) * stride_ + 4 * (window.left - left);
  }

  void read(Pixel* rows, int64_t stride, int64_t count) {
    for (int64_t row = 0; row < count; ++row, ++done_) {
      if (has_alpha_)
        over_white(corner_ + done_ * stride_, width, rows + row * stride);
      else
        std::memcpy(rows + row * stride, corner_ + done_ * stride_, 4 * width);
    }
  }

  void finish() {}  // the constructor has checked the whole file

 private:
  // A crop gets this many extra pixels, because colours are interpolated and come out wrong at its edge.
  static constexpr int64_t kMargin = 2;

  const bool has_alpha_;
  Pooled rgba_;
  const uint8_t* corner_;  // the first pixel of the window
  int64_t stride_, done_ = 0;
};

}  // namespace mmdata
