// Tensors cross as addresses, and a CUDA stream as (device, stream): the Python side owns and checks them.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../batch/expand.h"
#include "../batch/gather.h"
#include "../cuda/device.h"
#include "arrays.h"

namespace mmdata {
namespace {

using Queue = std::optional<std::pair<int, uintptr_t>>;

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

void make_masking(Masking* self, std::array<uint32_t, 3> thresholds, int32_t mask_id, int32_t unknown_id,
                  int32_t vocab_size, const std::vector<int32_t>& sorted_special_ids) {
  Masking masking{thresholds[0], thresholds[1], thresholds[2], mask_id, unknown_id, uint32_t(vocab_size), 0, {}};
  int32_t previous = -2;
  for (const int32_t id : sorted_special_ids) {
    if (id != previous + 1) {
      if (masking.range_count == Masking::kMostRanges)
        throw std::invalid_argument("the special ids form more than 128 separate ranges");
      masking.special[masking.range_count++] = {id, 0};
    }
    ++masking.special[masking.range_count - 1].count;
    masking.ordinary_count -= id < vocab_size;
    previous = id;
  }
  if (masking.ordinary_count == 0) throw std::invalid_argument("every id of the vocabulary is special");
  new (self) Masking(masking);
}

void make_layout(Layout* self, uint32_t seq_length, uint32_t align, uint32_t multiple, bool flat, bool tight,
                 uint32_t id_limit, std::vector<uint32_t> closers) {
  if (!align || !multiple) throw std::invalid_argument("align and multiple must be positive");
  new (self) Layout{seq_length, align, multiple, flat, tight, id_limit, std::move(closers)};
}

nb::tuple gather(const Layout& layout, const std::vector<RowRun>& runs, uint32_t fillers) {
  std::optional<Gather> batch;
  void* data;
  {
    nb::gil_scoped_release released;
    batch.emplace(layout, runs, fillers);
    data = Pool::instance().take(4 * batch->words());
    try {
      batch->write(static_cast<uint32_t*>(data));
    } catch (...) {
      Pool::instance().give_back(data);
      throw;
    }
  }
  return nb::make_tuple(adopt<int32_t>(data, {batch->words()}), batch->spans.size(), batch->token_count, batch->slots,
                        batch->width, batch->max_seqlen, batch->has_gaps, batch->spoilt);
}

void expand(uintptr_t words, std::array<int32_t, 4> sizes, Objective objective, const Masking* masking, int32_t pad_id,
            std::pair<int32_t, int32_t> cp, std::array<uintptr_t, 7> out, Queue queue) {
  static const Masking unused{};
  const auto [span_count, token_count, slots, width] = sizes;
  const uint32_t* tokens = at<uint32_t>(words) + int64_t(span_count) * kSpanWords;
  const Expansion job{at<Span>(words),     tokens,              tokens + token_count, span_count,
                      slots,               width,               cp.first,             cp.second,
                      pad_id,              objective,           at<int32_t>(out[0]),  at<int32_t>(out[1]),
                      at<int64_t>(out[2]), at<bool>(out[3]),    at<int64_t>(out[4]),  at<int64_t>(out[5]),
                      at<float>(out[6])};
  if (queue)
    device::expand({queue->first, queue->second}, job, masking ? *masking : unused);
  else
    host::expand(job, masking ? *masking : unused);
}

void running_sum(uintptr_t lengths, bool wide, int64_t count, uintptr_t sums, Queue queue) {
  auto run = [&](const auto* typed) {
    if (queue)
      device::running_sum({queue->first, queue->second}, typed, count, at<int32_t>(sums));
    else
      host::running_sum(typed, count, at<int32_t>(sums));
  };
  wide ? run(at<int64_t>(lengths)) : run(at<int32_t>(lengths));
}

void mask_ids(const Masking& masking, uint64_t key, uintptr_t ids, int64_t count, uintptr_t masked, uintptr_t labels,
              Queue queue) {
  if (queue)
    device::mask_ids({queue->first, queue->second}, masking, key, at<int64_t>(ids), count, at<int64_t>(masked),
                     at<int64_t>(labels));
  else
    host::mask_ids(masking, key, at<int64_t>(ids), count, at<int64_t>(masked), at<int64_t>(labels));
}

// The outputs of `expand` on the host, and their addresses; None and 0 for those that are not wanted.
nb::tuple host_outputs(size_t boundaries, size_t height, size_t width, bool attention_mask, bool tokens) {
  nb::list arrays, addresses;
  auto add = [&](auto type, std::initializer_list<size_t> shape, bool wanted) {
    if (!wanted) return addresses.append(0), arrays.append(nb::none());
    auto array = pooled<decltype(type)>(shape);
    addresses.append(reinterpret_cast<uintptr_t>(array.data()));
    arrays.append(std::move(array));
  };
  add(int32_t(), {boundaries}, true);
  add(int32_t(), {boundaries}, true);
  add(int64_t(), {height, width}, true);
  add(bool(), {height, width}, attention_mask);
  add(int64_t(), {height, width}, tokens);
  add(int64_t(), {height, width}, tokens);
  add(float(), {height, width}, tokens);
  return nb::make_tuple(arrays, addresses);
}

}  // namespace

void bind_batch(nb::module_& module) {
  nb::enum_<Objective>(module, "Objective")
      .value("causal", Objective::causal)
      .value("mlm", Objective::mlm)
      .value("given", Objective::given);
  nb::class_<Masking>(module, "Masking")
      .def("__init__", make_masking, "thresholds"_a, "mask_id"_a, "unknown_id"_a, "vocab_size"_a, "special_ids"_a);
  nb::class_<Layout>(module, "Layout")
      .def("__init__", make_layout, "seq_length"_a, "align"_a, "multiple"_a, "flat"_a, "tight"_a, "id_limit"_a,
           "closers"_a);

  module.attr("SPAN_WORDS") = kSpanWords;
  module.attr("has_cuda") = device::built();
  module.def("cuda_obstacle", device::obstacle, "device"_a);
  module.def("gather", gather, "layout"_a, "runs"_a, "fillers"_a);
  module.def("host_outputs", host_outputs, "boundaries"_a, "height"_a, "width"_a, "attention_mask"_a, "tokens"_a);
  module.def("expand", expand, "words"_a, "sizes"_a, "objective"_a, "masking"_a.none(), "pad_id"_a, "cp"_a, "out"_a,
             "queue"_a.none(), WithoutGil());
  module.def("running_sum", running_sum, "lengths"_a, "wide"_a, "count"_a, "sums"_a, "queue"_a.none(), WithoutGil());
  module.def("mask_ids", mask_ids, "masking"_a, "key"_a, "ids"_a, "count"_a, "masked"_a, "labels"_a, "queue"_a.none(),
             WithoutGil());
}

}  // namespace mmdata
