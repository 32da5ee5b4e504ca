// This file calls libdeflate, which the `deflate` package brings. It inflates PNGs several times as fast as zlib.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "shared_object.h"

namespace mmdata::libdeflate {

struct Decompressor;

// A Library has the functions of one loaded libdeflate.
struct Library {
  Decompressor* (*create)();
  void (*destroy)(Decompressor*);
  int (*decompress)(Decompressor*, const void* in, size_t in_size, void* out, size_t room, size_t* out_size);
  uint32_t (*crc32)(uint32_t before, const void* bytes, size_t size);

  // Inflates a zlib stream and returns its size. It throws if the stream is damaged or needs more than `room` bytes.
  size_t inflate(std::string_view stream, void* out, size_t room) const {
    const std::unique_ptr<Decompressor, decltype(destroy)> decompressor(create(), destroy);
    if (!decompressor) throw std::bad_alloc();
    size_t size;
    if (decompress(decompressor.get(), stream.data(), stream.size(), out, room, &size) != 0)
      throw DecodeError("it cannot be inflated");
    return size;
  }
};

// Returns the libdeflate that the shared object at `path` has or links to.
inline std::optional<Library> find(const char* path) {
  const SharedObject bind(path);
  Library library;
  if (!(bind(library.create, "libdeflate_alloc_decompressor") &&
        bind(library.destroy, "libdeflate_free_decompressor") &&
        bind(library.decompress, "libdeflate_zlib_decompress") && bind(library.crc32, "libdeflate_crc32")))
    return {};
  return library;
}

}  // namespace mmdata::libdeflate
