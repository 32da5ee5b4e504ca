#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../media/jpeg_batch.h"
#include "../media/normalise.h"
#include "../media/placeholders.h"
#include "arrays.h"

namespace mmdata {
namespace {

using Header = std::array<uint32_t, 3>;
using Size = std::pair<uint32_t, uint32_t>;
using Bytes = nb::ndarray<nb::numpy, uint8_t>;
template <class... Order>
using Rgb = nb::ndarray<const uint8_t, nb::shape<-1, -1, 3>, nb::device::cpu, Order...>;

std::string_view view(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

ImageHeader checked(Header header, int64_t shrink) {
  require(header[0] && header[1] && shrink > 0, "the picture is empty");
  return {header[0], header[1], header[2]};
}

Bytes fit(const Fitting& fitting, Rgb<> pixels, Header stored, int64_t shrink, Size size) {
  const Upright picture(checked(stored, shrink), shrink);
  require(int64_t(pixels.shape(0)) == picture.down.pixels() && int64_t(pixels.shape(1)) == picture.across.pixels() &&
              pixels.stride(2) == 1 && size.first && size.second,
          "the pixels are not those of the header");
  Bytes fitted = pooled<uint8_t>({size.first, size.second, 3});
  nb::gil_scoped_release released;
  const Fitter fitter(fitting, picture, {fitted.data(), size.first, size.second});
  const int64_t down = pixels.stride(0), across = pixels.stride(1);
  fitter.fit({pixels.data() + fitter.down.begin * down + fitter.across.begin * across, down, across});
  return fitted;
}

Bytes decode(const libjpeg::Library& library, nb::bytes data, Header header, int64_t shrink) {
  const ImageHeader stored = checked(header, shrink);
  const size_t height = Side{stored.height, shrink}.pixels(), width = Side{stored.width, shrink}.pixels();
  const std::string_view bytes = view(data);
  Bytes pixels = pooled<uint8_t>({height, width, 3});
  try {
    nb::gil_scoped_release released;
    JpegRows jpeg(library, bytes, stored, shrink, 0, 0, width);
    const auto row = scratch(width);
    for (size_t y = 0; y < height; ++y) {
      jpeg.read(row.get(), 0, 1);
      copy_pixels(reinterpret_cast<const uint8_t*>(row.get()), 4, pixels.data() + 3 * y * width, 3, width);
    }
    jpeg.finish();
  } catch (const JpegError& error) {
    throw std::invalid_argument(error.what());
  }
  return pixels;
}

// A tuple cannot change, so holding `sources` keeps the bytes in it alive.
void make_batch(JpegBatch* self, const libjpeg::Library& library, const Fitting& fitting, bool fast, nb::tuple sources,
                const std::vector<Size>& sizes, Size patches, nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu> out) {
  require(sources.size() == sizes.size(), "each picture needs a size");
  const auto [patch, merge] = patches;
  std::vector<JpegBatch::Job> jobs(sizes.size());
  size_t used = 0;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const auto [height, width] = sizes[i];
    const uint32_t unit = patch ? patch * merge : 1;
    require(height && width && unit && height % unit == 0 && width % unit == 0, "a size is not of whole patches");
    jobs[i].canvas = {out.data() + used, height, width, patch, merge};
    used += size_t(3) * height * width;
    if (nb::isinstance<nb::bytes>(sources[i])) {
      jobs[i].bytes = view(nb::borrow<nb::bytes>(sources[i]));
    } else {
      const auto [path, offset, size, status] =
          nb::cast<std::tuple<nb::bytes, int64_t, int64_t, decltype(FileRange::status)>>(sources[i]);
      jobs[i].range = {std::string(view(path)), offset, size, status};
    }
  }
  require(used == out.size(), "the pictures do not fill the array");
  new (self) JpegBatch(library, fitting, fast, std::move(jobs));
}

nb::ndarray<nb::numpy, float> normalised(Rgb<nb::c_contig> rgb, size_t repeats, std::array<float, 3> centre,
                                         std::array<float, 3> scale) {
  auto planes = pooled<float>({rgb.shape(0), 3, repeats, rgb.shape(1)});
  nb::gil_scoped_release released;
  normalise(rgb.data(), rgb.shape(0), rgb.shape(1), repeats, centre, scale, planes.data());
  return planes;
}

}  // namespace

void bind_media(nb::module_& module) {
  module.attr("MOST_PIXELS") = kMostPixels;
  nb::enum_<Resize>(module, "Resize")
      .value("crop", Resize::crop)
      .value("pad", Resize::pad)
      .value("stretch", Resize::stretch);
  nb::enum_<Filter>(module, "Filter").value("bilinear", Filter::bilinear).value("bicubic", Filter::bicubic);
  nb::class_<Fitting>(module, "Fitting")
      .def(nb::init<Resize, int64_t, Filter, std::array<uint8_t, 3>>(), "resize"_a, "short_side"_a, "filter"_a,
           "padding"_a)
      .def("fit", fit, "pixels"_a.noconvert(), "stored"_a, "shrink"_a, "size"_a)
      .def(
          "most_shrink",
          [](const Fitting& fitting, Header stored, Size size) {
            require(size.first && size.second, "the size is empty");
            return fitting.most_shrink(checked(stored, 1), size.first, size.second);
          },
          "stored"_a, "size"_a);
  nb::class_<libjpeg::Library>(module, "Libjpeg").def("decode", decode, "data"_a, "stored"_a, "shrink"_a);
  module.def("find_libjpeg", [](nb::bytes path) { return libjpeg::find(path.c_str()); }, "path"_a);
  nb::class_<JpegBatch>(module, "JpegBatch")
      .def("__init__", make_batch, "library"_a, "fitting"_a, "fast"_a, "sources"_a, "sizes"_a, "patches"_a,
           "out"_a.noconvert(), nb::keep_alive<1, 5>(), nb::keep_alive<1, 8>())
      .def("work", &JpegBatch::work, "seconds"_a, WithoutGil())
      .def("reading", &JpegBatch::reading)
      .def_ro("left_over", &JpegBatch::left_over);
  module.def("recycled_bytes", [](size_t count) { return pooled<uint8_t>({count}); }, "count"_a);
  module.def("normalise", normalised, "rgb"_a.noconvert(), "repeats"_a, "centre"_a, "scale"_a);

  // These two keep the GIL: they take less time than getting it back can.
  module.def(
      "number_placeholders",
      [](const std::vector<std::array<int64_t, 2>>& runs, size_t slots) {
        auto numbers = pooled<int32_t>({slots});
        number_placeholders(runs, slots, numbers.data());
        return numbers;
      },
      "runs"_a, "slots"_a);
  module.def(
      "grid_positions",
      [](const std::vector<int64_t>& ends, const std::vector<std::array<int64_t, 4>>& grids) {
        require(!ends.empty() && ends.front() >= 0 && std::is_sorted(ends.begin(), ends.end()),
                "the ends are not in order");
        auto positions = pooled<int32_t>({3, size_t(ends.back())});
        grid_positions(ends, grids, positions.data());
        return positions;
      },
      "ends"_a, "grids"_a);
}

}  // namespace mmdata
