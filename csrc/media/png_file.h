// This file reads the chunks of a PNG. It accepts only what Pillow reads in one way in all its versions, and throws
// DecodeError for the rest: damage, animation, chunks out of order, and a few rare kinds of transparency.
#pragma once

#include <vector>

#include "../memory.h"
#include "../parse/image.h"
#include "libdeflate.h"

namespace mmdata {

// A PngFile has the chunks of a PNG that decide its pixels.
class PngFile {
 public:
  enum Colours { kGrey = 0, kRgb = 2, kPalette = 3, kGreyAlpha = 4, kRgba = 6 };

  int colours, depth, channels;  // `depth` is the number of bits in a channel
  bool interlaced;
  std::string_view palette;
  std::optional<std::string_view> transparency;
  std::vector<std::string_view> stream;  // the pieces of the compressed pixels

  PngFile(const libdeflate::Library& library, std::string_view bytes) : library_(library) {
    std::string_view previous;
    for (uint64_t at = 8; previous != "IEND";) {
      const uint64_t size = image::integer(bytes, at, 4);
      require(at + 12 + size <= bytes.size(), "it is cut short");
      const std::string_view type = bytes.substr(at + 4, 4), body = bytes.substr(at + 8, size);
      require((type == "IHDR") == previous.empty(), "it needs one header, at its start");
      if (type == "IDAT") {
        require(stream.empty() || previous == type, "its pixels are interrupted");
        stream.push_back(body);
      } else {
        // Pillow verifies the checksums only of the chunks before the pixels.
        require(!stream.empty() || library.crc32(0, type.data(), 4 + size) == image::integer(bytes, at + 8 + size, 4),
                "a checksum is wrong");
        read_chunk(type, body);
      }
      previous = type, at += 12 + size;
    }
    require(colours != kPalette || !palette.empty(), "it has no palette");
  }

 private:
  // Pillow refuses a picture with more text than this in one compressed chunk, or in all of them.
  static constexpr size_t kMaxInflatedText = 1 << 20, kMaxText = 64 << 20;

  static void require(bool holds, const char* otherwise) {
    if (!holds) throw DecodeError(otherwise);
  }

  void read_chunk(std::string_view type, std::string_view body) {
    for (const char letter : type) require((letter | 32) >= 'a' && (letter | 32) <= 'z', "a chunk has no name");
    if (type == "IHDR") {
      read_header(body);
    } else if (type == "PLTE") {
      require(stream.empty() && body.size() % 3 == 0 && body.size() <= 3 * 256, "its palette is damaged");
      palette = body;
    } else if (type == "tRNS") {
      read_transparency(body);
    } else if (type == "tEXt" || type == "zTXt" || type == "iTXt" || type == "iCCP") {
      check_text(type, body);
    } else {
      require(type != "acTL" && type != "fcTL" && type != "fdAT" && type != "DDAT", "it is animated");
      const size_t expected = type == "gAMA" ? 4 : type == "cHRM" ? 32 : type == "sRGB" ? 1 : type == "pHYs" ? 9 : 0;
      require(!expected || body.size() == expected, "a chunk has the wrong size");
    }
  }

  void read_header(std::string_view body) {
    require(body.size() == 13 && body[10] == 0 && body[11] == 0 && uint8_t(body[12]) <= 1, "its header is damaged");
    depth = uint8_t(body[8]), colours = uint8_t(body[9]), interlaced = body[12];
    const bool has_one_channel = colours == kGrey || colours == kPalette;
    channels = has_one_channel ? 1 : colours == kGreyAlpha ? 2 : colours == kRgb ? 3 : colours == kRgba ? 4 : 0;
    const bool is_packed = depth == 1 || depth == 2 || depth == 4;
    require(channels && (depth == 8 || (is_packed && has_one_channel) || (depth == 16 && colours != kPalette)),
            "its kind of pixel is unknown");
  }

  void read_transparency(std::string_view body) {
    require(stream.empty() && !transparency, "its transparency is out of order");
    if (colours == kGreyAlpha || colours == kRgba) return;  // Pillow ignores it
    if (colours == kPalette) {
      require(body.size() <= palette.size() / 3, "its transparency does not match its palette");
    } else {
      // The chunk names one transparent colour. At other depths Pillow compares it with levels that it has scaled.
      require(depth == 8 && body.size() == size_t(2 * channels), "its transparent colour is of a rare kind");
      for (int channel = 0; channel < channels; ++channel) require(body[2 * channel] == 0, "a level is above 255");
    }
    transparency = body;
  }

  // Checks a chunk of text or a colour profile. Neither changes the pixels, but Pillow refuses some.
  void check_text(std::string_view type, std::string_view body) {
    const std::string_view key = take_string(body);
    // Pillow keeps the texts in one dictionary with these settings of its own.
    require(key != "transparency" && key != "interlace" && key != "bbox", "a text has a reserved key");
    bool is_compressed = type != "tEXt";
    if (type == "iTXt") {
      require(body.size() >= 2, "a text is cut short");
      is_compressed = body[0];
      body.remove_prefix(2);
      take_string(body), take_string(body);  // the language and the translated key
    } else if (is_compressed) {
      require(!body.empty() && body[0] == 0, "a text has an unknown compression");
      body.remove_prefix(1);
    }
    // A compressed chunk counts as much as its limit, which also bounds the time that all of them take.
    text_ += is_compressed ? kMaxInflatedText : body.size();
    require(text_ <= kMaxText, "it has too much text");
    if (is_compressed) library_.inflate(body, Pooled(kMaxInflatedText).get(), kMaxInflatedText - 1);
  }

  // Removes a string and the zero that ends it from the start of `body`, and returns the string.
  static std::string_view take_string(std::string_view& body) {
    const std::string_view text = body.substr(0, body.find('\0'));
    body.remove_prefix(std::min(text.size() + 1, body.size()));
    return text;
  }

  const libdeflate::Library& library_;
  size_t text_ = 0;
};

}  // namespace mmdata
