// This file binds the code in ../tokenize, which is the fast tokenizing engine. It reads the records of
// tokenize/rules.py and tokenize/patterns.py by the names of their fields.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "../tokenize/encoder.h"
#include "arrays.h"

namespace mmdata {
namespace {

using namespace tokenize;

template <class T>
T field(nb::handle record, const char* name) {
  return nb::cast<T>(record.attr(name));
}

template <class T>
std::vector<T> to_vector(In<T> array) {
  return {array.data(), array.data() + array.size()};
}

std::string_view view(In<uint8_t> bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

Split read_split(nb::handle step) {
  const nb::object pattern = step.attr("pattern");
  Split split{{},
              field<uint32_t>(pattern, "start"),
              Split::Behavior(field<int>(step, "behavior")),
              field<bool>(step, "inverts")};
  for (const nb::handle node : pattern.attr("nodes")) {
    split.nodes.push_back({Node::Kind(field<uint32_t>(node, "kind")), field<uint32_t>(node, "next"),
                           field<uint32_t>(node, "other"), field<uint32_t>(node, "min"), field<uint32_t>(node, "max"),
                           field<Traits>(node, "set"), field<Traits>(node, "first")});
  }
  return split;
}

std::vector<Step> read_steps(nb::handle records) {
  std::vector<Step> steps;
  for (const nb::handle step : records) {
    if (nb::hasattr(step, "pattern")) {
      steps.push_back(read_split(step));
    } else if (nb::hasattr(step, "prefix")) {
      steps.push_back(Prefix{field<std::string>(step, "prefix"), field<bool>(step, "unless_present"),
                             field<bool>(step, "only_at_start")});
    } else {
      std::vector<std::string> strings;
      for (const nb::bytes& each : field<std::vector<nb::bytes>>(step, "strings"))
        strings.emplace_back(each.c_str(), each.size());
      steps.push_back(Translate(strings));
    }
  }
  return steps;
}

AddedTokens read_tokens(nb::handle records) {
  std::vector<AddedToken> tokens;
  for (const nb::handle token : records) {
    tokens.push_back({field<std::string>(token, "string"), field<Id>(token, "id"), field<bool>(token, "is_text"),
                      field<bool>(token, "strips_left"), field<bool>(token, "strips_right"),
                      field<bool>(token, "is_single_word")});
  }
  return AddedTokens(std::move(tokens));
}

void make_rules(Rules* self, nb::handle raw_tokens, nb::handle normalizer, nb::handle normalized_tokens,
                nb::handle pre_tokenizer) {
  new (self)
      Rules{read_tokens(raw_tokens), read_steps(normalizer), read_tokens(normalized_tokens), read_steps(pre_tokenizer)};
}

void make_model(Model* self, In<uint8_t> spellings, In<int64_t> offsets, In<uint32_t> merges, In<uint32_t> byte_ids,
                bool is_byte_level, bool ignores_merges) {
  if (byte_ids.size() != 0 && byte_ids.size() != 256) throw std::invalid_argument("each byte needs an id");
  nb::gil_scoped_release released;
  const auto* first = reinterpret_cast<const Bpe::Merge*>(merges.data());
  new (self) Model(std::string(view(spellings)), to_vector(offsets), std::vector(first, first + merges.size() / 4),
                   Bpe::Settings{is_byte_level, ignores_merges, to_vector(byte_ids)});
}

void set_traits(Alphabet& alphabet, In<uint32_t> codes, In<uint64_t> traits) {
  if (codes.size() != traits.size()) throw std::invalid_argument("each character needs its traits");
  alphabet.set(codes.data(), traits.data(), codes.size());
}

Array<uint32_t> untested(const Alphabet& alphabet, In<uint8_t> text) {
  return to_array(without_gil([&] { return alphabet.untested(view(text)); }));
}

std::pair<Array<Id>, Array<int64_t>> encode(const Rules& rules, In<uint8_t> text, In<int64_t> offsets,
                                            const Alphabet& alphabet, Model* model, nb::handle normalize) {
  check_offsets(offsets, text.size());
  const auto ask_library = [normalize](const std::vector<std::string>& clusters) {
    nb::gil_scoped_acquire acquired;
    return nb::cast<std::vector<std::string>>(normalize(clusters));
  };
  Encoded encoded = without_gil([&] {
    return Encoding(rules, alphabet, model, ask_library).run(view(text).data(), offsets.data(), offsets.size() - 1);
  });
  return {to_array(std::move(encoded.ids)), to_array(std::move(encoded.counts))};
}

}  // namespace

void bind_tokenize(nb::module_& module) {
  nb::class_<Alphabet>(module, "Alphabet")
      .def(nb::init<>())
      .def("set", set_traits, "codes"_a.noconvert(), "traits"_a.noconvert())
      .def("untested", untested, "text"_a.noconvert());
  nb::class_<Model>(module, "BpeModel")
      .def("__init__", make_model, "spellings"_a.noconvert(), "offsets"_a.noconvert(), "merges"_a.noconvert(),
           "byte_ids"_a.noconvert(), "is_byte_level"_a, "ignores_merges"_a);
  nb::class_<Rules>(module, "TextRules")
      .def("__init__", make_rules, "raw_tokens"_a, "normalizer"_a, "normalized_tokens"_a, "pre_tokenizer"_a)
      .def("encode", encode, "text"_a.noconvert(), "offsets"_a.noconvert(), "alphabet"_a, "model"_a.none(),
           "normalize"_a.none());
}

}  // namespace mmdata
