// This file calls the libwebp and libwebpdemux that Pillow has loaded, so our pixels are Pillow's own. Pillow's wheel
// has no headers, so the structs are declared here. The libraries refuse a call if they lay them out in another way.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "shared_object.h"

namespace mmdata::libwebp {

// These are the versions of the two interfaces that the structs follow.
inline constexpr int kDecoderVersion = 0x0209, kDemuxVersion = 0x0107;
inline constexpr int kOk = 0, kModeRgba = 1;

// This is WebPData.
struct Data {
  const char* bytes;
  size_t size;

  std::string_view view() const { return {bytes, size}; }
};

// This is WebPBitstreamFeatures.
struct Features {
  int width, height, has_alpha, has_animation;
  std::byte unused[24];
};

// This is WebPDecoderConfig.
struct Config {
  Features input;
  struct {
    int mode, width, height, is_external_memory;
    uint8_t* rgba;
    int stride;
    size_t size;
    std::byte unused[80];
  } output;
  struct {
    int bypass_filtering, no_fancy_upsampling, use_cropping, crop_left, crop_top, crop_width, crop_height;
    std::byte unused[48];
  } options;
};

// This is WebPIterator.
struct Frame {
  std::byte unused_geometry[40];
  Data fragment;
  std::byte unused[24];
};

// This is WebPChunkIterator.
struct Chunk {
  std::byte unused_numbers[8];
  Data chunk;
  std::byte unused[32];
};

struct Demuxer;

// A Library has the functions of one loaded libwebp and its libwebpdemux.
struct Library {
  int (*init_config)(Config*, int version);
  int (*get_features)(const char* bytes, size_t size, Features*, int version);
  int (*decode)(const char* bytes, size_t size, Config*);
  Demuxer* (*demux)(const Data*, int allow_partial, int* state, int version);
  void (*destroy)(Demuxer*);
  int (*get_frame)(const Demuxer*, int number, Frame*);
  int (*get_chunk)(const Demuxer*, const char* name, int number, Chunk*);
};

// Returns the library that the shared object at `path` links to, if it is one whose layout we know.
inline std::optional<Library> find(const char* path) {
  const SharedObject bind(path);
  Library library;
  Config config;
  if (!(bind(library.init_config, "WebPInitDecoderConfigInternal") &&
        bind(library.get_features, "WebPGetFeaturesInternal") && bind(library.decode, "WebPDecode") &&
        bind(library.demux, "WebPDemuxInternal") && bind(library.destroy, "WebPDemuxDelete") &&
        bind(library.get_frame, "WebPDemuxGetFrame") && bind(library.get_chunk, "WebPDemuxGetChunk") &&
        library.init_config(&config, kDecoderVersion)))
    return {};
  return library;
}

}  // namespace mmdata::libwebp
