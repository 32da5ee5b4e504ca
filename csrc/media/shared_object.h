// This file finds the functions of decoding libraries that Python has already loaded, so that we link none of them.
#pragma once

#include <dlfcn.h>

#include <stdexcept>

namespace mmdata {

// A DecodeError says that native code cannot decode a picture, or cannot be sure of Pillow's pixels. Python then gives
// the picture to Pillow.
struct DecodeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A SharedObject looks up functions in a shared object, and in those that it links to. It is never closed.
class SharedObject {
 public:
  // We know the layouts of the libraries' structs only for 64 bits. An empty path would open the program itself.
  explicit SharedObject(const char* path)
      : handle_(sizeof(void*) == 8 && *path ? ::dlopen(path, RTLD_LAZY) : nullptr) {}

  // Points `function` at the symbol `name`, and returns whether there is one.
  template <class Function>
  bool operator()(Function*& function, const char* name) const {
    return handle_ && (function = reinterpret_cast<Function*>(::dlsym(handle_, name)));
  }

 private:
  void* handle_;
};

}  // namespace mmdata
