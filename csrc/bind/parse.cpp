// This file binds the code in ../parse, which reads tar, FASTA, JSON Lines, Megatron's .idx and the headers of
// pictures.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "../parse/fasta.h"
#include "../parse/idx.h"
#include "../parse/image.h"
#include "../parse/json_lines.h"
#include "../parse/samples.h"
#include "arrays.h"

namespace mmdata {
namespace {

std::string_view view(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// Decodes UTF-8 for Python. Invalid bytes become escapes, so that any name can be shown.
nb::object text(const std::string& bytes) {
  return nb::steal(PyUnicode_DecodeUTF8(bytes.data(), bytes.size(), "backslashreplace"));
}

template <class Scanner>
auto scan_without_gil(Scanner& scanner, const nb::bytes& piece) {
  const std::string_view bytes = view(piece);
  nb::gil_scoped_release released;
  return scanner.scan(bytes);
}

// Returns the members of a SampleColumns as Python objects, in their order.
nb::tuple to_tuple(SampleColumns&& batch) {
  nb::list keys, fields;
  for (const std::string& key : batch.keys) keys.append(text(key));
  for (const std::string& field : batch.fields) fields.append(text(field));
  return nb::make_tuple(keys, to_array(std::move(batch.firsts)), fields, to_array(std::move(batch.members)),
                        to_array(std::move(batch.heads)), to_array(std::move(batch.head_starts)));
}

nb::list to_list(std::vector<SampleColumns>&& batches) {
  nb::list list;
  for (SampleColumns& batch : batches) list.append(to_tuple(std::move(batch)));
  return list;
}

nb::list scan_samples(SampleScanner& scanner, nb::bytes piece) { return to_list(scan_without_gil(scanner, piece)); }

// Feeds the scanner from an open file, until it completes a batch, has come `distance` bytes further or is at its end.
nb::list scan_file(SampleScanner& scanner, int file, int64_t file_bytes, int64_t distance, int64_t min_read,
                   int64_t max_read) {
  std::vector<SampleColumns> full;
  const int failure = without_gil([&] {
    std::string piece;
    for (int64_t length = min_read, stop = scanner.position() + distance; full.empty() && !scanner.is_past_end();) {
      const int64_t start = scanner.position(), asked = std::max(length, scanner.wanted());
      if (start >= stop || start + scanner.wanted() > file_bytes) break;
      if (int64_t(piece.size()) < asked) piece.resize(asked);
      const int64_t given = ::pread(file, piece.data(), asked, start);
      if (given < 0 && errno == EINTR) continue;
      if (given < 0) return errno;
      if (given < scanner.wanted()) throw std::invalid_argument("it shrank while it was being read");
      full = scanner.scan({piece.data(), size_t(given)});
      // Where members are small, long reads cost less than seeking.
      length = scanner.position() - start - given < min_read ? std::min(2 * length, max_read) : min_read;
    }
    return 0;
  });
  if (failure) {
    errno = failure;
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  return to_list(std::move(full));
}

nb::tuple last_member(const SampleScanner& scanner) {
  const TarScanner::Member& member = scanner.last();
  return nb::make_tuple(text(member.name), member.offset, member.size);
}

void select_samples(SampleScanner& scanner, int64_t start, int64_t end, std::tuple<int64_t, int64_t> from) {
  scanner.select(start, end, {std::get<0>(from), std::get<1>(from)});
}

std::tuple<int64_t, int64_t> place_of(const SampleScanner& scanner) {
  return {scanner.place().header, scanner.place().archive};
}

nb::list scan_fasta(FastaScanner& scanner, nb::bytes piece) {
  nb::list found;
  for (const auto& [header, sequence] : scan_without_gil(scanner, piece))
    found.append(nb::make_tuple(text(header), nb::bytes(sequence.data(), sequence.size())));
  return found;
}

nb::object json_strings(nb::bytes lines, nb::bytes field) {
  const std::string_view bytes = view(lines), name = view(field);
  auto found = without_gil([&] { return JsonScanner::strings(bytes, name); });
  if (!found) return nb::none();
  nb::list names;
  for (const std::string_view each : found->names) names.append(nb::str(each.data(), each.size()));
  return nb::make_tuple(to_array(std::move(found->text)), to_array(std::move(found->offsets)), names);
}

void make_index(MegatronIndex* self, In<uint8_t> idx, uint64_t bin_size) {
  new (self) MegatronIndex({reinterpret_cast<const char*>(idx.data()), idx.size()}, bin_size);
}

std::tuple<uint32_t, uint32_t, uint32_t> image_header(nb::bytes head) {
  const ImageHeader header = read_image_header(view(head));
  return {header.height, header.width, header.orientation};
}

// Returns the height, width and orientation of each picture, whose first bytes lie between two of `starts`.
Array<uint32_t> image_headers(In<uint8_t> heads, In<int64_t> starts) {
  const std::string_view bytes(reinterpret_cast<const char*>(heads.data()), heads.size());
  std::vector<uint32_t> found;
  for (size_t i = 0; i + 1 < starts.size(); ++i) {
    const ImageHeader header = read_image_header(bytes.substr(starts(i), starts(i + 1) - starts(i)));
    found.insert(found.end(), {header.height, header.width, header.orientation});
  }
  return to_array(std::move(found));
}

}  // namespace

void bind_parse(nb::module_& module) {
  nb::class_<SampleScanner>(module, "SampleScanner")
      .def(nb::init<int64_t, size_t, size_t>(), "head_bytes"_a, "batch_bytes"_a, "batch_samples"_a)
      .def_prop_ro("position", &SampleScanner::position)
      .def_prop_ro("wanted", &SampleScanner::wanted)
      .def_prop_ro("ended", &SampleScanner::ended)
      .def_prop_ro("last", last_member)
      .def_prop_ro("place", place_of)
      .def_prop_ro("is_past_end", &SampleScanner::is_past_end)
      .def("select", select_samples, "start"_a, "end"_a, "place"_a)
      .def("skip_bodies", &SampleScanner::skip_bodies, "suffixes"_a, "min_size"_a, "head_bytes"_a)
      .def("finish", &SampleScanner::finish)
      .def("scan", scan_samples, "piece"_a)
      .def("scan_file", scan_file, "file"_a, "file_bytes"_a, "distance"_a, "min_read"_a, "max_read"_a)
      .def("take", [](SampleScanner& scanner) { return to_tuple(scanner.take()); });
  nb::class_<FastaScanner>(module, "FastaScanner")
      .def(nb::init<size_t, bool>(), "max_bytes"_a, "keep_case"_a = false)
      .def("scan", scan_fasta, "piece"_a);
  nb::class_<MegatronIndex>(module, "MegatronIndex")
      .def("__init__", make_index, "idx"_a.noconvert(), "bin_size"_a, nb::keep_alive<1, 2>())
      .def_ro("token_bytes", &MegatronIndex::token_bytes)
      .def_ro("documents", &MegatronIndex::documents)
      .def("documents_before", &MegatronIndex::documents_before, "byte"_a)
      .def("start_of", &MegatronIndex::start_of, "document"_a)
      .def("lengths", [](const MegatronIndex& index, uint64_t first, uint64_t count) {
        return to_array(index.lengths(first, count));
      });
  module.def("json_strings", json_strings, "lines"_a, "field"_a);
  module.def("image_header", image_header, "head"_a);
  module.def("image_headers", image_headers, "heads"_a.noconvert(), "starts"_a.noconvert());
}

}  // namespace mmdata
