#include <nanobind/stl/tuple.h>

#include "../parse/image.h"
#include "../parse/tar.h"
#include "arrays.h"

namespace mmdata {
namespace {

std::string_view view(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::list scan(TarScanner& scanner, nb::bytes piece) {
  std::vector<TarScanner::Member> members;
  {
    const std::string_view bytes = view(piece);
    nb::gil_scoped_release released;
    members = scanner.scan(bytes);
  }
  nb::list found;
  for (const auto& [name, offset, size] : members)
    found.append(nb::make_tuple(nb::steal(PyUnicode_DecodeUTF8(name.data(), name.size(), "backslashreplace")), offset, size));
  return found;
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
      .def("scan", scan, "piece"_a);
  module.def("image_header", image_header, "head"_a);
}

}  // namespace mmdata
