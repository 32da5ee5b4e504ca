// This file defines the module megatron_mmdata._native, which _native.pyi documents for Python. The module does not
// link against torch, so one build works with any version of it.
#include <nanobind/stl/pair.h>

#include "../codon.h"
#include "../content_hash.h"
#include "../plan/shard.h"
#include "../random.h"
#include "arrays.h"

using namespace mmdata;

namespace {

// Turns our C++ exceptions into the package's Python errors. nanobind translates all others.
void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const DataError& error) {
    const nb::object message = nb::steal(PyUnicode_DecodeFSDefault(error.what()));
    PyErr_SetObject(nb::module_::import_("megatron_mmdata.errors").attr("DataError").ptr(), message.ptr());
  } catch (const std::length_error& error) {
    PyErr_SetString(nb::module_::import_("megatron_mmdata.errors").attr("PastLimit").ptr(), error.what());
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

// Returns a file's bytes as an array, which keeps the file mapped for as long as it lives.
Array<const uint8_t> map_file(nb::bytes path) {
  const std::string name = path.c_str();
  MappedFile::Pin* pin;
  {
    nb::gil_scoped_release released;
    pin = new MappedFile::Pin(name);
  }
  nb::capsule owner(pin, [](void* freed) noexcept { delete static_cast<MappedFile::Pin*>(freed); });
  return {reinterpret_cast<const uint8_t*>(pin->file->data), {pin->file->size}, owner};
}

void expect_random_reads(In<uint8_t> mapped) {
  if (const auto file = MappedFile::holding(mapped.data())) file->expect_random_reads(mapped.data(), mapped.size());
}

// Returns the codon ids of all the strings, one after another, and the number of ids for each string.
std::pair<Array<uint8_t>, Array<int64_t>> codons(In<uint8_t> text, In<int64_t> offsets, bool rna) {
  check_offsets(offsets, text.size());
  const int64_t *first = offsets.data(), *end = first + offsets.size();
  std::vector<uint8_t> ids((end[-1] - *first) / 3);
  std::vector<int64_t> lengths(offsets.size() - 1);
  {
    nb::gil_scoped_release released;
    ids.resize(encode_codons(text.data(), first, lengths.size(), rna ? 'U' : 'T', ids.data(), lengths.data()));
  }
  return {to_array(std::move(ids)), to_array(std::move(lengths))};
}

// Returns `hash(start, size)` for each stretch between two offsets.
template <class Hash>
Array<uint32_t> hash_each(In<int64_t> offsets, size_t size, Hash hash) {
  check_offsets(offsets, size);
  std::vector<uint32_t> hashes(offsets.size() - 1);
  {
    nb::gil_scoped_release released;
    vectorised([&, bounds = offsets.data()] {
      for (size_t i = 0; i < hashes.size(); ++i) hashes[i] = hash(bounds[i], bounds[i + 1] - bounds[i]);
    });
  }
  return to_array(std::move(hashes));
}

Array<uint32_t> hash_texts(In<uint8_t> text, In<int64_t> offsets, int64_t max_bytes) {
  std::string scratch;
  return hash_each(offsets, text.size(), [&](int64_t start, int64_t size) {
    return hash_of_text({reinterpret_cast<const char*>(text.data()) + start, size_t(std::min(size, max_bytes))}, scratch);
  });
}

template <class Id>
Array<uint32_t> hash_ids(In<Id> ids, In<int64_t> offsets) {
  return hash_each(offsets, ids.size(),
                   [&](int64_t start, int64_t count) { return hash_of_ids(ids.data() + start, uint32_t(count)); });
}

// Returns the random numbers below `bound` for `count` consecutive counters.
Array<uint32_t> draws(uint64_t key, uint32_t first, uint32_t count, uint32_t bound) {
  std::vector<uint32_t> values(count);
  {
    nb::gil_scoped_release released;
    vectorised([=, out = values.data()] {
      for (uint32_t i = 0; i < count; ++i) out[i] = below(draw(key, first + i), bound);
    });
  }
  return to_array(std::move(values));
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a training script rightly holds its loader until it exits
  nb::register_exception_translator(translate);
  module.attr("simd") = kSimdNames[int(simd())];
  module.def("map_file", map_file, "path"_a);
  module.def("is_open", [](nb::bytes path) { return MappedFile::is_open(path.c_str()); }, "path"_a);
  module.def("expect_random_reads", expect_random_reads, "mapped"_a.noconvert());
  module.def("encode_codons", codons, "text"_a.noconvert(), "offsets"_a.noconvert(), "rna"_a);
  module.def("hash_texts", hash_texts, "text"_a.noconvert(), "offsets"_a.noconvert(), "max_bytes"_a = INT64_MAX);
  module.def("hash_ids", hash_ids<uint8_t>, "ids"_a.noconvert(), "offsets"_a.noconvert());
  module.def("hash_ids", hash_ids<uint16_t>, "ids"_a.noconvert(), "offsets"_a.noconvert());
  module.def("hash_ids", hash_ids<uint32_t>, "ids"_a.noconvert(), "offsets"_a.noconvert());
  module.def("hash_ids", hash_ids<uint64_t>, "ids"_a.noconvert(), "offsets"_a.noconvert());
  module.def("derive", derive, "key"_a, "counter"_a);
  module.def("draws", draws, "key"_a, "first"_a, "count"_a, "bound"_a);
  bind_parse(module);
  bind_plan(module);
  bind_batch(module);
  bind_media(module);
  bind_tokenize(module);
}
