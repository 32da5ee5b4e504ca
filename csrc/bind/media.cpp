// This file binds the code in ../media, which decodes, resizes and normalises pictures. A Header is a picture's stored
// height, width and EXIF orientation, and a Size is a height and a width.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "../media/normalise.h"
#include "../media/picture_batch.h"
#include "../media/positions.h"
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

// Returns upright pixels at the given size. They were decoded from a picture with the header `stored`, and shrunk by
// `shrink` while they were decoded.
Bytes fit(const Fitting& fitting, Rgb<> pixels, Header stored, int64_t shrink, Size size) {
  const Upright picture(checked(stored, shrink), shrink);
  require(int64_t(pixels.shape(0)) == picture.down.pixels() && int64_t(pixels.shape(1)) == picture.across.pixels() &&
              pixels.stride(2) == 1 && size.first && size.second,
          "the pixels are not those of the header");
  Bytes fitted = pooled<uint8_t>({size.first, size.second, 3});
  nb::gil_scoped_release released;
  const Fitter fitter(fitting, picture, {fitted.data(), size.first, size.second});
  fitter.fit({pixels.data(), pixels.stride(0), pixels.stride(1)});
  return fitted;
}

// Returns a contiguous copy of pixels that have any strides.
Bytes packed(Rgb<> pixels) {
  const size_t height = pixels.shape(0), width = pixels.shape(1);
  require(pixels.stride(2) == 1 && height && width, "the picture is empty");
  Bytes rgb = pooled<uint8_t>({height, width, 3});
  nb::gil_scoped_release released;
  for (int64_t y = 0; y < int64_t(height); ++y)
    copy_pixels(pixels.data() + y * pixels.stride(0), pixels.stride(1), rgb.data() + 3 * y * width, 3, width);
  return rgb;
}

using Out = nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>;

// Returns the canvas for a picture of this size. `patches` is the side of a patch, or 0, and the merge size.
Canvas canvas_at(uint8_t* data, Size size, Size patches) {
  const auto [height, width] = size;
  const uint32_t unit = patches.first ? patches.first * patches.second : 1;
  require(height && width && unit && height % unit == 0 && width % unit == 0, "a size is not of whole patches");
  return {data, height, width, patches.first, patches.second};
}

// Resizes upright pixels to `resized`, crops or pads that to `size`, and writes the result to `out`.
void paint(Fitting fitting, Rgb<> pixels, Size resized, Size size, Size patches, Out out) {
  require(pixels.stride(2) == 1 && resized.first && resized.second, "the picture is empty");
  require(out.size() == size_t(3) * size.first * size.second, "the picture does not fill the array");
  const Upright picture(checked({uint32_t(pixels.shape(0)), uint32_t(pixels.shape(1)), 1}, 1), 1);
  const Canvas canvas = canvas_at(out.data(), size, patches);
  fitting.resized = resized;
  nb::gil_scoped_release released;
  const Fitter fitter(fitting, picture, canvas);
  fitter.fit({pixels.data(), pixels.stride(0), pixels.stride(1)});
}

std::tuple<uint32_t, uint32_t, uint32_t> webp_header(const Decoders& decoders, nb::bytes head, uint64_t size) {
  const ImageHeader header = decoders.webp ? read_webp_header(*decoders.webp, view(head), size) : ImageHeader{};
  return {header.height, header.width, header.orientation};
}

// Decodes a whole picture to RGB, as it is stored, and returns that with its orientation.
std::pair<Bytes, uint32_t> decode(const Decoders& decoders, nb::bytes data, int64_t shrink) {
  require(shrink > 0, "the picture is empty");
  const std::string_view bytes = view(data);
  Pooled rgb;
  ImageHeader stored;
  size_t height, width;
  try {
    nb::gil_scoped_release released;
    const Picture picture(decoders, bytes);
    stored = picture.header;
    height = Side{stored.height, shrink}.pixels(), width = Side{stored.width, shrink}.pixels();
    rgb = Pooled(3 * height * width);
    picture.decode(shrink, static_cast<uint8_t*>(rgb.get()));
  } catch (const DecodeError& error) {
    throw std::invalid_argument(error.what());
  }
  return {adopt<uint8_t>(rgb.release(), {height, width, 3}), stored.orientation};
}

// A Layout has the upright size that a picture must have, or zeros, and its canvases. Each of those has the size to
// resize to, or zeros for the fitting's own rule, and the size to which that is cropped or padded.
using Layout = std::pair<Size, std::vector<std::pair<Size, Size>>>;

// Constructs a PictureBatch whose canvases fill `out` one after another. Each source is either bytes or a file range. A
// tuple cannot change, so keeping `sources` alive keeps the bytes in it alive too.
void make_batch(PictureBatch* self, const Decoders& decoders, const Fitting& fitting, bool fast, nb::tuple sources,
                const std::vector<Layout>& layouts, Size patches, Out out) {
  require(sources.size() == layouts.size(), "each picture needs a layout");
  std::vector<PictureBatch::Job> jobs(layouts.size());
  size_t used = 0;
  for (size_t i = 0; i < jobs.size(); ++i) {
    std::tie(jobs[i].height, jobs[i].width) = layouts[i].first;
    for (const auto& [resized, size] : layouts[i].second) {
      require(!resized.first == !resized.second, "a size is empty");
      jobs[i].targets.push_back({resized, canvas_at(out.data() + used, size, patches)});
      used += size_t(3) * size.first * size.second;
    }
    if (nb::isinstance<nb::bytes>(sources[i])) {
      jobs[i].bytes = view(nb::borrow<nb::bytes>(sources[i]));
    } else {
      const auto [path, offset, size, status] =
          nb::cast<std::tuple<nb::bytes, int64_t, int64_t, decltype(FileRange::status)>>(sources[i]);
      jobs[i].range = {std::string(view(path)), offset, size, status};
    }
  }
  require(used == out.size(), "the pictures do not fill the array");
  new (self) PictureBatch(decoders, fitting, fast, std::move(jobs));
}

// Normalises [pictures, pixels, 3] into [pictures, 3, repeats, pixels]. If `counts` is given, the pictures come in
// groups of those sizes, and each group is padded with zeros to the size of the largest.
nb::ndarray<nb::numpy, float> normalised(Rgb<nb::c_contig> rgb, size_t repeats, std::array<float, 3> centre,
                                         std::array<float, 3> scale, bool divide, std::vector<size_t> counts) {
  if (counts.empty()) counts = {rgb.shape(0)};
  require(std::accumulate(counts.begin(), counts.end(), size_t(0)) == rgb.shape(0), "the counts are of other pictures");
  const size_t largest = *std::max_element(counts.begin(), counts.end());
  const size_t pixels = rgb.shape(1), each = 3 * repeats * pixels;
  auto planes = pooled<float>({counts.size() * largest, 3, repeats, pixels});
  nb::gil_scoped_release released;
  const uint8_t* from = rgb.data();
  float* to = planes.data();
  for (const size_t count : counts) {
    (divide ? normalise<true> : normalise<false>)(from, count, pixels, repeats, centre, scale, to);
    std::fill(to + count * each, to + largest * each, 0.0f);
    from += 3 * count * pixels, to += largest * each;
  }
  return planes;
}

}  // namespace

void bind_media(nb::module_& module) {
  module.attr("MAX_PIXELS") = kMaxPixels;
  nb::enum_<Resize>(module, "Resize")
      .value("crop", Resize::crop)
      .value("pad", Resize::pad)
      .value("stretch", Resize::stretch);
  nb::enum_<Filter>(module, "Filter")
      .value("bilinear", Filter::bilinear)
      .value("bicubic", Filter::bicubic)
      .value("lanczos", Filter::lanczos);
  nb::enum_<Like>(module, "Like").value("pillow", Like::pillow).value("torch", Like::torch);
  nb::class_<Fitting>(module, "Fitting")
      .def(nb::init<Resize, int64_t, Filter, std::array<uint8_t, 3>, Like>(), "resize"_a, "short_side"_a, "filter"_a,
           "padding"_a, "like"_a = Like::pillow)
      .def("paint", paint, "pixels"_a.noconvert(), "resized"_a, "size"_a, "patches"_a, "out"_a.noconvert())
      .def("fit", fit, "pixels"_a.noconvert(), "stored"_a, "shrink"_a, "size"_a)
      .def(
          "max_shrink",
          [](const Fitting& fitting, Header stored, Size size) {
            require(size.first && size.second, "the size is empty");
            return fitting.max_shrink(checked(stored, 1), size.first, size.second);
          },
          "stored"_a, "size"_a);
  nb::class_<Decoders>(module, "Decoders")
      .def(
          "__init__",
          [](Decoders* self, nb::bytes jpeg, nb::bytes png, nb::bytes webp) {
            new (self) Decoders{libjpeg::find(jpeg.c_str()), libdeflate::find(png.c_str()),
                                libwebp::find(webp.c_str())};
          },
          "jpeg"_a, "png"_a, "webp"_a)
      .def_prop_ro("has_jpeg", [](const Decoders& decoders) { return bool(decoders.jpeg); })
      .def_prop_ro("has_png", [](const Decoders& decoders) { return bool(decoders.png); })
      .def_prop_ro("has_webp", [](const Decoders& decoders) { return bool(decoders.webp); })
      .def("webp_header", webp_header, "head"_a, "size"_a)
      .def("decode", decode, "data"_a, "shrink"_a);
  nb::class_<PictureBatch>(module, "PictureBatch")
      .def("__init__", make_batch, "decoders"_a, "fitting"_a, "fast"_a, "sources"_a, "layouts"_a, "patches"_a,
           "out"_a.noconvert(), nb::keep_alive<1, 5>(), nb::keep_alive<1, 8>())
      .def("work", &PictureBatch::work, "seconds"_a, WithoutGil())
      .def("reading", &PictureBatch::reading)
      .def_ro("left_over", &PictureBatch::left_over);
  module.def("packed", packed, "pixels"_a.noconvert());
  module.def("recycled_bytes", [](size_t count) { return pooled<uint8_t>({count}); }, "count"_a);
  module.def("normalise", normalised, "rgb"_a.noconvert(), "repeats"_a, "centre"_a, "scale"_a, "divide"_a = false,
             "counts"_a = std::vector<size_t>());

  // This function keeps the GIL, because it takes less time than getting the GIL back can.
  module.def(
      "grid_positions",
      [](const std::vector<int64_t>& ends, const std::vector<Grid>& grids) {
        require(!ends.empty() && ends.front() >= 0 && std::is_sorted(ends.begin(), ends.end()),
                "the ends are not in order");
        auto positions = pooled<int32_t>({3, size_t(ends.back())});
        grid_positions(ends, grids, positions.data());
        return positions;
      },
      "ends"_a, "grids"_a);
}

}  // namespace mmdata
