// Calls the libjpeg-turbo that Pillow has loaded. So the build needs no header, and the pixels are Pillow's own.
#pragma once

#include <dlfcn.h>

#include <csetjmp>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <utility>

namespace mmdata {

// Any error or warning of the library, in its words.
struct JpegError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

namespace libjpeg {

struct State;

// The library's error manager, and then our way out of its calls.
struct Errors {
  void (*fail)(State*);
  void (*report)(State*, int level);
  void* unused;
  void (*describe)(State*, char* text);
  char rest[256];
  std::jmp_buf escape;
};

// The library's decompression object. These fields lie at the same places in the versions that `find` accepts.
struct State {
  Errors* errors;
  char to_colour_space[56];
  int colour_space;
  unsigned numerator, denominator;
  char to_size[60];
  unsigned width, height;  // of the output
  char rest[512];
};
static_assert(sizeof(void*) != 8 || (offsetof(State, colour_space) == 64 && offsetof(State, width) == 136));

inline constexpr int kRgbx = 7;

struct Library {
  int version;
  size_t state_size;
  void* (*std_error)(Errors*);
  void (*create)(State*, int version, size_t size);
  void (*destroy)(State*);
  void (*mem_src)(State*, const char*, unsigned long);
  int (*read_header)(State*, int needs_picture);
  int (*has_multiple_scans)(State*);
  int (*start)(State*);
  void (*crop)(State*, unsigned* left, unsigned* width);
  unsigned (*skip)(State*, unsigned count);
  unsigned (*read)(State*, void** rows, unsigned count);
  int (*finish)(State*);
};

// One decompression.
class Session {
 public:
  State state{};

  explicit Session(const Library& library) : destroy_(library.destroy) {
    library.std_error(&errors_);
    errors_.fail = [](State* failed) { std::longjmp(failed->errors->escape, 1); };
    errors_.report = [](State* warned, int level) {
      if (level < 0) std::longjmp(warned->errors->escape, 1);
    };
    state.errors = &errors_;
    call(library.create, library.version, library.state_size);
  }
  Session(const Session&) = delete;
  ~Session() { destroy_(&state); }

  // The jump crosses the library's frames alone, and so skips no destructor.
  template <class Result, class... Parameters, class... Arguments>
  Result call(Result (*function)(State*, Parameters...), Arguments... arguments) {
    if (setjmp(errors_.escape)) {
      char text[256];
      errors_.describe(&state, text);
      throw JpegError(text);
    }
    return function(&state, arguments...);
  }

 private:
  Errors errors_{};
  void (*destroy_)(State*);
};

// The one that the shared object at `path` links to, if it is a libjpeg-turbo whose layout we know.
inline std::optional<Library> find(const char* path) {
  void* handle = sizeof(void*) == 8 ? ::dlopen(path, RTLD_LAZY) : nullptr;  // never closed
  auto bind = [&](auto& function, const char* name) {
    return handle && (function = reinterpret_cast<std::decay_t<decltype(function)>>(::dlsym(handle, name)));
  };
  Library library;
  if (!(bind(library.std_error, "jpeg_std_error") && bind(library.create, "jpeg_CreateDecompress") &&
        bind(library.destroy, "jpeg_destroy_decompress") && bind(library.mem_src, "jpeg_mem_src") &&
        bind(library.read_header, "jpeg_read_header") && bind(library.has_multiple_scans, "jpeg_has_multiple_scans") &&
        bind(library.start, "jpeg_start_decompress") && bind(library.crop, "jpeg_crop_scanline") &&
        bind(library.skip, "jpeg_skip_scanlines") && bind(library.read, "jpeg_read_scanlines") &&
        bind(library.finish, "jpeg_finish_decompress")))
    return {};
  // Wheels and Debian have the first; Ubuntu and conda-forge, the second. The library refuses any but its own.
  for (const auto& [version, size] : {std::pair(62, 632), std::pair(80, 656)}) {
    library.version = version, library.state_size = size;
    try {
      Session accepted(library);
      return library;
    } catch (const JpegError&) {
    }
  }
  return {};
}

}  // namespace libjpeg
}  // namespace mmdata
