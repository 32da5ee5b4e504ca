// This file has the helpers that pass arrays between C++ and Python, and declares the parts of the module.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "../memory.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace mmdata {

// `In` is a one-dimensional argument. Bind it with noconvert(), because a silent copy would hide a wrong type.
template <class T>
using In = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using Array = nb::ndarray<nb::numpy, T, nb::ndim<1>>;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Returns the result of `work()`, which runs with the GIL released.
template <class Work>
auto without_gil(Work work) {
  nb::gil_scoped_release released;
  return work();
}

// An array of this kind reaches Python as a DLPack capsule, which torch takes faster than a NumPy array.
using ForTorch = nb::device::cpu;

// Wraps a buffer of the pool in an array, which gives the buffer back when Python frees it.
template <class T, class Kind = nb::numpy>
nb::ndarray<Kind, T> adopt(void* data, std::initializer_list<size_t> shape) {
  return {data, shape, nb::capsule(data, [](void* freed) noexcept { Pool::instance().give_back(freed); })};
}

// Returns an uninitialised array whose memory comes from the pool.
template <class T, class Kind = nb::numpy>
nb::ndarray<Kind, T> pooled(std::initializer_list<size_t> shape) {
  size_t bytes = sizeof(T);
  for (const size_t extent : shape) bytes *= extent;
  return adopt<T, Kind>(Pool::instance().take(bytes), shape);
}

// Returns the Python string for a string literal, which is made only once. The caller must hold the GIL.
inline nb::handle interned(const char* literal) {
  static auto* made = new std::unordered_map<const char*, PyObject*>;
  PyObject*& found = (*made)[literal];
  return found = found ? found : PyUnicode_InternFromString(literal);
}

// Moves a vector into a NumPy array without copying it.
template <class T>
Array<T> to_array(std::vector<T> values) {
  auto* owned = new std::vector<T>(std::move(values));
  nb::capsule owner(owned, [](void* freed) noexcept { delete static_cast<std::vector<T>*>(freed); });
  return {owned->data(), {owned->size()}, owner};
}

// Throws unless `offsets` are the bounds of consecutive stretches of `size` items.
inline void check_offsets(In<int64_t> offsets, size_t size) {
  const int64_t *first = offsets.data(), *end = first + offsets.size();
  if (first == end || *first < 0 || end[-1] > int64_t(size) || !std::is_sorted(first, end))
    throw std::invalid_argument("the offsets do not fit the data");
}

void bind_parse(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_batch(nb::module_& module);
void bind_media(nb::module_& module);
void bind_tokenize(nb::module_& module);

}  // namespace mmdata
