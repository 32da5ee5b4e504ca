// This file tokenizes DNA or RNA into codons, which are groups of three bases.
#pragma once

#include <cstdint>
#include <vector>

#include "simd.h"

namespace mmdata {

// The 64 codons have the ids from kFirstCodon on. A codon with any other letter gets the id kCodonUnknown.
inline constexpr uint8_t kCodonUnknown = 2, kFirstCodon = 5;

namespace codon {

inline constexpr uint8_t kOther = 64, kSkipped = 128;

// Returns 0 to 3 for A, C, G and `fourth` (T or U) in either case, and kOther for any other letter. It returns kSkipped
// for white space and for the continuation bytes of UTF-8, which would shift the reading frame if they counted.
inline uint8_t classify(uint8_t byte, uint8_t fourth) {
  const uint8_t upper = byte & 0xdf;
  uint8_t code = kOther;
  code = upper == 'A' ? 0 : code;
  code = upper == 'C' ? 1 : code;
  code = upper == 'G' ? 2 : code;
  code = upper == fourth ? 3 : code;
  return (byte <= ' ') | ((byte & 0xc0) == 0x80) ? kSkipped : code;
}

// Writes the ids of one string, and returns their number. Bases after the last whole codon are dropped. `bases` is
// scratch space of `size` bytes.
inline int64_t encode(const uint8_t* __restrict text, int64_t size, uint8_t fourth, uint8_t* __restrict bases,
                      uint8_t* __restrict ids) {
  uint8_t seen = 0;
  for (int64_t i = 0; i < size; ++i) seen |= bases[i] = classify(text[i], fourth);
  if (seen & kSkipped) size = std::remove(bases, bases + size, kSkipped) - bases;
  const int64_t count = size / 3;
  for (int64_t i = 0; i < count; ++i) {
    const uint8_t a = bases[3 * i], b = bases[3 * i + 1], c = bases[3 * i + 2];
    ids[i] = (a | b | c) & kOther ? kCodonUnknown : uint8_t(kFirstCodon + 16 * a + 4 * b + c);
  }
  return count;
}

}  // namespace codon

// Encodes the strings text[offsets[i], offsets[i + 1]) one after another into `ids`. It writes each string's number of
// ids to `lengths`, and returns the total.
inline int64_t encode_codons(const uint8_t* text, const int64_t* offsets, int64_t strings, uint8_t fourth,
                             uint8_t* ids, int64_t* lengths) {
  int64_t longest = 0, total = 0;
  for (int64_t i = 0; i < strings; ++i) longest = std::max(longest, offsets[i + 1] - offsets[i]);
  std::vector<uint8_t> bases(longest);
  vectorised([&] {
    for (int64_t i = 0; i < strings; ++i)
      total += lengths[i] =
          codon::encode(text + offsets[i], offsets[i + 1] - offsets[i], fourth, bases.data(), ids + total);
  });
  return total;
}

}  // namespace mmdata
