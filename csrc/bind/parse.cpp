#include <nanobind/stl/tuple.h>

#include "../parse/fasta.h"
#include "../parse/idx.h"
#include "../parse/image.h"
#include "../parse/tar.h"
#include "arrays.h"

namespace mmdata {
namespace {

std::string_view view(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::object text(const std::string& bytes) {
  return nb::steal(PyUnicode_DecodeUTF8(bytes.data(), bytes.size(), "backslashreplace"));
}

template <class Scanner>
auto scan_without_gil(Scanner& scanner, const nb::bytes& piece) {
  const std::string_view bytes = view(piece);
  nb::gil_scoped_release released;
  return scanner.scan(bytes);
}

nb::list scan_tar(TarScanner& scanner, nb::bytes piece) {
  nb::list found;
  for (const auto& [name, offset, size] : scan_without_gil(scanner, piece))
    found.append(nb::make_tuple(text(name), offset, size));
  return found;
}

nb::list scan_fasta(FastaScanner& scanner, nb::bytes piece) {
  nb::list found;
  for (const auto& [header, sequence] : scan_without_gil(scanner, piece))
    found.append(nb::make_tuple(text(header), nb::bytes(sequence.data(), sequence.size())));
  return found;
}

void make_index(MegatronIndex* self, In<uint8_t> idx, uint64_t bin_size) {
  new (self) MegatronIndex({reinterpret_cast<const char*>(idx.data()), idx.size()}, bin_size);
}

std::tuple<uint32_t, uint32_t, uint32_t> image_header(nb::bytes head) {
  const ImageHeader header = read_image_header(view(head));
  return {header.height, header.width, header.orientation};
}

}  // namespace

void bind_parse(nb::module_& module) {
  nb::class_<TarScanner>(module, "TarScanner")
      .def(nb::init<>())
      .def_ro("position", &TarScanner::position)
      .def_ro("wanted", &TarScanner::wanted)
      .def_ro("ended", &TarScanner::ended)
      .def("scan", scan_tar, "piece"_a);
  nb::class_<FastaScanner>(module, "FastaScanner")
      .def(nb::init<size_t>(), "most_bytes"_a)
      .def("scan", scan_fasta, "piece"_a);
  nb::class_<MegatronIndex>(module, "MegatronIndex")
      .def("__init__", make_index, "idx"_a.noconvert(), "bin_size"_a, nb::keep_alive<1, 2>())
      .def_ro("token_bytes", &MegatronIndex::token_bytes)
      .def_ro("documents", &MegatronIndex::documents)
      .def("lengths", [](const MegatronIndex& index, uint64_t first, uint64_t count) {
        return to_array(index.lengths(first, count));
      });
  module.def("image_header", image_header, "head"_a);
}

}  // namespace mmdata
