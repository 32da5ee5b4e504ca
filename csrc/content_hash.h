// This file hashes the content of a record, from which its split is drawn. These functions decide which documents are
// held out, so they must never change. Each hash is a sum over words, which the compiler can vectorise.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "random.h"

namespace mmdata {

inline uint32_t hash_of_word(uint32_t word, uint32_t place) { return mix32(word + (place + 1) * 0x9e3779b9u); }

// Turns the ASCII capitals among four bytes into small letters.
inline uint32_t lower_case(uint32_t word) {
  const uint32_t low = word & 0x7f7f7f7fu;
  const uint32_t from_a = low + 0x3f3f3f3fu, past_z = low + 0x25252525u;
  return word | (from_a & ~past_z & ~word & 0x80808080u) >> 2;
}

// Hashes a text without what file formats change: white space at its ends, carriage returns, and the case of ASCII
// letters, which the reader of FASTA folds for some tokenizers. `scratch` is a buffer to reuse.
inline uint32_t hash_of_text(std::string_view text, std::string& scratch) {
  constexpr std::string_view kSpace(" \t\n\r\f\v\0", 7);  // zeros pad a column of fixed width
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  text = text.substr(0, text.find_last_not_of(kSpace) + 1);
  if (text.find('\r') != text.npos) {
    scratch.clear();
    for (size_t at; (at = text.find('\r')) != text.npos; text.remove_prefix(at + 1)) scratch += text.substr(0, at);
    text = scratch += text;
  }
  const uint32_t words = uint32_t(text.size() / 4);
  uint32_t sum = 0;
  for (uint32_t place = 0; place < words; ++place) {
    uint32_t word;
    std::memcpy(&word, text.data() + 4 * size_t(place), 4);
    sum += hash_of_word(lower_case(word), place);
  }
  uint32_t rest = 0;
  for (size_t at = text.size(); at > 4 * size_t(words); --at) rest = rest << 8 | uint8_t(text[at - 1]);
  return mix32(sum + hash_of_word(lower_case(rest), words));
}

// Hashes token ids, whatever their type. The top bit of a 32-bit id, which says that it is no label, does not count.
template <class Id>
uint32_t hash_of_ids(const Id* ids, uint32_t count) {
  uint32_t sum = 0;
  for (uint32_t place = 0; place < count; ++place) sum += hash_of_word(uint32_t(ids[place]) & 0x7fffffffu, place);
  return mix32(sum);
}

}  // namespace mmdata
