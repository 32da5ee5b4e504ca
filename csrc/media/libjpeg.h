// This file calls the libjpeg-turbo that Pillow has loaded. So we link nothing, and our pixels are Pillow's own.
#pragma once

#include <csetjmp>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <optional>
#include <utility>

#include "shared_object.h"

#if __has_include(<jconfig.h>) && __has_include(<jpeglib.h>)
#include <jconfig.h>
#endif
#if LIBJPEG_TURBO_VERSION_NUMBER >= 2000000
#include <jpeglib.h>
#else
#include "jpeglib_fallback.h"
#endif

namespace mmdata {
namespace libjpeg {

// These are the versions of the library's interface, each with its size of jpeg_decompress_struct. Wheels and Debian
// have the first, and Ubuntu and conda-forge have the second. We may be compiled with the header of either, because
// they differ only after the fields that we use.
inline constexpr std::pair<int, size_t> kVersions[] = {{62, 632}, {80, 656}};

// A Library has the functions of one loaded libjpeg-turbo.
struct Library {
  int version;
  size_t state_size;
  decltype(&jpeg_std_error) std_error;
  decltype(&jpeg_CreateDecompress) create;
  decltype(&jpeg_destroy_decompress) destroy;
  decltype(&jpeg_mem_src) mem_src;
  decltype(&jpeg_read_header) read_header;
  decltype(&jpeg_has_multiple_scans) has_multiple_scans;
  decltype(&jpeg_start_decompress) start;
  decltype(&jpeg_crop_scanline) crop;
  decltype(&jpeg_skip_scanlines) skip;
  decltype(&jpeg_read_scanlines) read;
  decltype(&jpeg_finish_decompress) finish;
};

// Errors is the library's error manager, with the place to which we jump when a call fails.
struct Errors : jpeg_error_mgr {
  std::jmp_buf escape;
};

// This is the start of the library's jpeg_entropy_decoder, the module that turns a scan's bits into coefficients.
// jpegint.h has declared it in this way since libjpeg 6.
struct EntropyModule {
  void (*start_pass)(j_decompress_ptr);
  int (*decode_mcu)(j_decompress_ptr, int16_t (**blocks)[64]);
};
// In both versions, the pointer to that module lies this many bytes before the end of jpeg_decompress_struct.
inline constexpr size_t kEntropyFromEnd = 40;

// A Decompressor owns the state of one decompression. It treats warnings as errors, so damage is never ignored.
class Decompressor {
 public:
  union {
    std::byte storage[kVersions[1].second]{};  // room for either version
    jpeg_decompress_struct state;
  };

  explicit Decompressor(const Library& library) : library_(library) {
    state.err = library.std_error(&errors_);
    errors_.error_exit = [](j_common_ptr failed) { std::longjmp(static_cast<Errors*>(failed->err)->escape, 1); };
    errors_.emit_message = [](j_common_ptr warned, int level) {
      if (level < 0) warned->err->error_exit(warned);
    };
    call(library.create, library.version, library.state_size);
  }
  Decompressor(const Decompressor&) = delete;
  ~Decompressor() { library_.destroy(&state); }

  // Returns the entropy module, which exists once the decompression has been started.
  EntropyModule& entropy() const {
    EntropyModule* module;
    std::memcpy(&module, storage + library_.state_size - kEntropyFromEnd, sizeof module);
    return *module;
  }

  // Calls a function of the library, and throws DecodeError if that fails. The longjmp crosses only the library's own
  // frames, so it skips no destructor.
  template <class Result, class... Parameters, class... Arguments>
  Result call(Result (*function)(j_decompress_ptr, Parameters...), Arguments... arguments) {
    if (setjmp(errors_.escape)) {
      char text[JMSG_LENGTH_MAX];
      errors_.format_message(reinterpret_cast<j_common_ptr>(&state), text);
      throw DecodeError(text);
    }
    return function(&state, arguments...);
  }

 private:
  Errors errors_{};
  const Library& library_;
};

// Returns the library that the shared object at `path` links to, if it is a libjpeg-turbo whose layout we know.
inline std::optional<Library> find(const char* path) {
  const SharedObject bind(path);
  Library library;
  if (!(bind(library.std_error, "jpeg_std_error") && bind(library.create, "jpeg_CreateDecompress") &&
        bind(library.destroy, "jpeg_destroy_decompress") && bind(library.mem_src, "jpeg_mem_src") &&
        bind(library.read_header, "jpeg_read_header") && bind(library.has_multiple_scans, "jpeg_has_multiple_scans") &&
        bind(library.start, "jpeg_start_decompress") && bind(library.crop, "jpeg_crop_scanline") &&
        bind(library.skip, "jpeg_skip_scanlines") && bind(library.read, "jpeg_read_scanlines") &&
        bind(library.finish, "jpeg_finish_decompress")))
    return {};
  for (const auto& [version, size] : kVersions) {  // the library refuses any version but its own
    library.version = version, library.state_size = size;
    try {
      Decompressor accepted(library);
      return library;
    } catch (const DecodeError&) {
    }
  }
  return {};
}

}  // namespace libjpeg
}  // namespace mmdata
