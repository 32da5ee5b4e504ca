// This file reads the size and the orientation of a JPEG or a PNG from its first bytes.
#pragma once

#include <cstdint>
#include <string_view>

namespace mmdata {

struct ImageHeader {
  uint32_t height = 0, width = 0;  // the size as stored, or 0 if the bytes do not give it
  uint32_t orientation = 1;        // the EXIF orientation, from 1 to 8
};

namespace image {

// Reads an integer of `size` bytes, big-endian unless `little`. Past the end it returns 0, which makes every caller
// stop.
inline uint32_t integer(std::string_view bytes, uint64_t at, int size, bool little = false) {
  if (at + size > bytes.size()) return 0;
  uint32_t value = 0;
  for (int i = 0; i < size; ++i) value = value << 8 | uint8_t(bytes[at + (little ? size - 1 - i : i)]);
  return value;
}

// Returns the orientation in a block of EXIF, which has the layout of a TIFF file, or 1 if there is none.
inline uint32_t orientation(std::string_view tiff) {
  const bool little = tiff.substr(0, 2) == "II";
  uint64_t at = integer(tiff, 4, 4, little);
  for (uint32_t left = integer(tiff, at, 2, little); left > 0 && at < tiff.size(); --left, at += 12) {
    if (integer(tiff, at + 2, 2, little) != 0x0112) continue;
    const uint32_t value = integer(tiff, at + 10, integer(tiff, at + 4, 2, little) == 4 ? 4 : 2, little);
    return value >= 1 && value <= 8 ? value : 1;
  }
  return 1;
}

// Walks a JPEG's markers up to its start of frame, which has the size.
inline ImageHeader jpeg(std::string_view bytes) {
  uint32_t turned = 0;
  for (uint64_t at = 2; integer(bytes, at, 1) == 0xff;) {
    const uint32_t marker = integer(bytes, at + 1, 1), length = integer(bytes, at + 2, 2);
    if (marker == 0xff) {  // a fill byte
      ++at;
      continue;
    }
    if (marker == 0xda || length < 2 || at + 2 + length > bytes.size()) break;
    const std::string_view segment = bytes.substr(at + 4, length - 2);
    if (marker == 0xe1 && !turned && segment.substr(0, 6) == std::string_view("Exif\0\0", 6))
      turned = orientation(segment.substr(6));
    if (marker >> 4 == 0xc && marker != 0xc4 && marker != 0xc8 && marker != 0xcc)  // a start of frame
      return {integer(segment, 1, 2), integer(segment, 3, 2), turned ? turned : 1};
    at += 2 + length;
  }
  return {};
}

// Walks a PNG's chunks up to its first pixels, since an orientation may come anywhere before those.
inline ImageHeader png(std::string_view bytes) {
  if (bytes.size() < 33 || bytes.substr(12, 4) != "IHDR") return {};
  ImageHeader header = {integer(bytes, 20, 4), integer(bytes, 16, 4), 1};
  for (uint64_t at = 8; at + 8 <= bytes.size(); at += uint64_t(12) + integer(bytes, at, 4)) {
    if (bytes.substr(at + 4, 4) == "IDAT") return header;
    if (bytes.substr(at + 4, 4) == "eXIf")
      header.orientation = orientation(bytes.substr(at + 8, integer(bytes, at, 4)));
  }
  return {};
}

}  // namespace image

// Returns the header of a JPEG or a PNG. Its size is 0 for another format, or if more bytes are needed.
inline ImageHeader read_image_header(std::string_view bytes) {
  if (bytes.substr(0, 3) == "\xff\xd8\xff") return image::jpeg(bytes);
  return bytes.substr(0, 8) == "\x89PNG\r\n\x1a\n" ? image::png(bytes) : ImageHeader{};
}

}  // namespace mmdata
