// A libFuzzer harness for the decoders in csrc/media. run.sh builds and runs it, and names Pillow's libraries.
#include <cstdlib>

#include "media/picture.h"

using namespace mmdata;

namespace {

void check(bool condition) {
  if (!condition) std::abort();
}

// Random bytes never have the right checksums or length, so this stands in for libdeflate. It repeats a stream's bytes
// as often as they fit, and finds every checksum right.
const libdeflate::Library kForgiving = {
    [] { return reinterpret_cast<libdeflate::Decompressor*>(new char); },
    [](libdeflate::Decompressor* made) { delete reinterpret_cast<char*>(made); },
    [](libdeflate::Decompressor*, const void* in, size_t size, void* out, size_t room, size_t* written) {
      *written = std::min<size_t>(room, 1032 * size);
      for (size_t at = 0; at < *written; at += size)
        std::memcpy(static_cast<char*>(out) + at, in, std::min(size, *written - at));
      return 0;
    },
    [](uint32_t, const void* bytes, size_t size) {
      return image::integer({static_cast<const char*>(bytes) + size, 4}, 0, 4);
    }};

// Returns the whole picture as it is stored, or nothing if it is refused.
std::vector<uint8_t> decoded(const Picture& picture) {
  std::vector<uint8_t> rgb(3 * picture.header.height * picture.header.width);
  try {
    picture.decode(1, rgb.data());
    return rgb;
  } catch (const DecodeError&) {
    return {};
  }
}

void run(const Decoders& decoders, std::string_view input) {
  const ImageHeader start = read_webp_header(*decoders.webp, input.substr(0, 40), input.size());
  const Picture picture(decoders, input);
  check(!start.height || (start.height == picture.header.height && start.width == picture.header.width));
  if (picture.header.height * picture.header.width > 1 << 14) return;
  const std::vector<uint8_t> whole = decoded(picture);

  // A fill byte leaves a JPEG to the library's own Huffman decoder, which must give the same pixels.
  if (input[0] == '\xff' && !whole.empty()) {
    const std::string filled = "\xff\xd8\xff" + std::string(input.substr(2));
    const std::vector<uint8_t> expected = decoded(Picture(decoders, filled));
    check(expected.empty() || expected == whole);
  }

  // One target is painted from a window of the picture, and two are painted from the whole of it.
  const int64_t height = 1 + input.size() % 13, width = 1 + input.size() % 17;
  const Fitting fitting{Resize(input.size() % 3), 0, Filter::bicubic, {}, Like(input.size() % 2)};
  std::vector<uint8_t> from_window(3 * height * width), from_whole(from_window);
  const Target target{{}, {from_whole.data(), height, width}};
  picture.fit(fitting, false, {{{}, {from_window.data(), height, width}}});
  picture.fit(fitting, false, {target, target});
  check(from_window == from_whole);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static const Decoders decoders{libjpeg::find(std::getenv("MMDATA_JPEG")), kForgiving,
                                 libwebp::find(std::getenv("MMDATA_WEBP"))};
  check(decoders.jpeg && decoders.webp);
  try {
    run(decoders, {data, size});
  } catch (const DecodeError&) {  // a clear refusal
  }
  return 0;
}
