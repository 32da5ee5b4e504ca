// This file has the Alphabet, which is all that the fast tokenizing engine knows about Unicode, and UTF-8's helpers.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace mmdata::tokenize {

// Any part of the engine throws this to leave the current text to the tokenizer's own library.
struct Declined {};

// ZeroPages is an array of zeros that takes memory only where it is written.
template <class T>
class ZeroPages {
 public:
  // A table that is read at random, and all of it, is faster with `huge_pages`.
  ZeroPages(size_t count, bool huge_pages) : bytes_(count * sizeof(T)) {
    void* mapped = ::mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    if (huge_pages) ::madvise(mapped, bytes_, MADV_HUGEPAGE);
#endif
    items_ = static_cast<T*>(mapped);
  }
  ZeroPages(const ZeroPages&) = delete;
  ~ZeroPages() { ::munmap(items_, bytes_); }

  T& operator[](size_t index) const { return items_[index]; }

 private:
  size_t bytes_;
  T* items_;
};

constexpr uint32_t kCodePoints = 0x110000;

// So many bytes after the end of a piece of text must be readable. They are read as little-endian numbers.
constexpr size_t kPadding = 16;
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

struct Character {
  uint32_t code;
  uint32_t bytes;
};

inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

// Returns the character at `at`, which must be valid UTF-8.
inline Character character_at(const char* at) {
  const auto byte = [at](int index) { return uint32_t(uint8_t(at[index])); };
  const auto low = [&](int index) { return byte(index) & 0x3F; };
  if (__builtin_expect(byte(0) < 0x80, true)) return {byte(0), 1};
  if (byte(0) < 0xE0) return {(byte(0) & 0x1F) << 6 | low(1), 2};
  if (byte(0) < 0xF0) return {(byte(0) & 0x0F) << 12 | low(1) << 6 | low(2), 3};
  return {(byte(0) & 0x07) << 18 | low(1) << 12 | low(2) << 6 | low(3), 4};
}

// Returns the start of the character that ends at `at`.
inline const char* previous_character(const char* at) {
  do --at;
  while (is_continuation(*at));
  return at;
}

inline bool are_eight_ascii(const char* at) {
  uint64_t eight;
  std::memcpy(&eight, at, sizeof eight);
  return !(eight & 0x8080808080808080);
}

// Calls `visit(code)` for each character outside ASCII. Returns false if the text is not valid UTF-8.
template <class Visit>
bool for_each_non_ascii(std::string_view text, Visit visit) {
  constexpr uint32_t kLowestCode[] = {0, 0, 0x80, 0x800, 0x10000};
  const char *at = text.data(), *end = at + text.size();
  while (at < end) {
    while (end - at > 8 && are_eight_ascii(at)) at += 8;
    const uint8_t lead = *at;
    if (lead < 0x80) {
      ++at;
      continue;
    }
    const int bytes = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    if (lead < 0xC0 || lead > 0xF4 || end - at < bytes || !std::all_of(at + 1, at + bytes, is_continuation))
      return false;
    const uint32_t code = character_at(at).code;
    if (code < kLowestCode[bytes] || code >= kCodePoints || (code >= 0xD800 && code < 0xE000)) return false;
    visit(code);
    at += bytes;
  }
  return true;
}

// The Traits of a character have one bit for each set of characters in the tokenizer's rules, and the flags below.
// tokenize/patterns.py and tokenize/evidence.py have the same flags.
using Traits = uint64_t;

constexpr Traits kClassified = Traits(1) << 63;  // The bits of the sets are filled in.
constexpr Traits kTested = Traits(1) << 62;      // The character has been compared with the library.
constexpr Traits kDiffers = Traits(1) << 61;     // The library splits around it in another way.
constexpr Traits kUnstable = Traits(1) << 60;    // Normalizing may change it, or join it to what comes before.

using Bytes16 = uint8_t __attribute__((vector_size(16)));

// AsciiRanges are the two longest ranges of ASCII in a set, such as A to Z and a to z. Each number fills a vector.
struct AsciiRanges {
  Bytes16 first[2], size[2];
};

// The Alphabet holds the Traits of the characters that have been met. It has no tables of its own: Python asks the
// tokenizer's library about each new character. One thread may add characters while others read.
class Alphabet {
 public:
  Traits operator[](uint32_t code) const { return traits_[code].load(std::memory_order_relaxed); }

  // `set` has one bit.
  const AsciiRanges& ascii_ranges(Traits set) const { return ascii_ranges_[__builtin_ctzll(set)]; }

  // The characters of ASCII must be set before any other thread reads.
  void set(const uint32_t* codes, const Traits* traits, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      if (codes[i] >= kCodePoints) throw std::invalid_argument("no such code point");
      traits_[codes[i]].store(traits[i], std::memory_order_relaxed);
    }
    if (std::none_of(codes, codes + count, [](uint32_t code) { return code < 0x80; })) return;
    for (int bit = 0; bit < 64; ++bit) ascii_ranges_[bit] = find_ranges(Traits(1) << bit);
  }

  // Returns the characters outside ASCII that are not yet tested, in order and each once.
  std::vector<uint32_t> untested(std::string_view text) const {
    std::vector<uint32_t> codes;
    std::vector<bool> is_listed;
    for_each_non_ascii(text, [&](uint32_t code) {
      if ((*this)[code] & kTested) return;
      is_listed.resize(kCodePoints);
      if (!is_listed[code]) codes.push_back(code);
      is_listed[code] = true;
    });
    std::sort(codes.begin(), codes.end());
    return codes;
  }

  // Declines a text that is not UTF-8 or has a character that the engine must not split. Returns whether some
  // character is unstable.
  bool check(std::string_view text) const {
    Traits in_any = 0, in_all = kClassified;
    const bool is_valid = for_each_non_ascii(text, [&](uint32_t code) {
      in_any |= (*this)[code];
      in_all &= (*this)[code];
    });
    if (!is_valid || !in_all || (in_any & kDiffers)) throw Declined();
    return in_any & kUnstable;
  }

 private:
  AsciiRanges find_ranges(Traits set) const {
    std::vector<std::pair<uint8_t, uint8_t>> sizes_and_firsts(2);
    for (uint8_t first = 0, end = 0; first < 0x80; first = ++end) {
      while (end < 0x80 && ((*this)[end] & set)) ++end;
      sizes_and_firsts.emplace_back(end - first, first);
    }
    std::sort(sizes_and_firsts.rbegin(), sizes_and_firsts.rend());
    AsciiRanges ranges{};
    for (int i = 0; i < 2; ++i) {
      ranges.size[i] += sizes_and_firsts[i].first;
      ranges.first[i] += sizes_and_firsts[i].second;
    }
    return ranges;
  }

  ZeroPages<std::atomic<Traits>> traits_{kCodePoints, false};
  AsciiRanges ascii_ranges_[64] = {};
};

}  // namespace mmdata::tokenize
