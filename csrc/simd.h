// This file chooses vector instructions at run time, so that one binary runs on any x86-64 or aarch64 CPU.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace mmdata {

// `baseline` is SSE2 on x86-64 and NEON on aarch64, which every such CPU has.
enum class Simd { baseline, avx2, avx512 };
inline constexpr const char* kSimdNames[] = {"baseline", "avx2", "avx512"};

// Returns the widest instruction set that this CPU has.
inline Simd best_simd() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2")) return Simd::baseline;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return wide ? Simd::avx512 : Simd::avx2;
#else
  return Simd::baseline;
#endif
}

// Returns the instruction set to use. It is the CPU's best, unless MMDATA_SIMD asks for a narrower one.
inline Simd simd() {
  static const Simd chosen = [] {
    const char* cap = std::getenv("MMDATA_SIMD");
    if (!cap || !*cap) return best_simd();
    for (int level = 0; level < 3; ++level)
      if (std::string(cap) == kSimdNames[level]) return std::min(Simd(level), best_simd());
    throw std::invalid_argument("MMDATA_SIMD is '" + std::string(cap) + "'. Use baseline, avx2 or avx512.");
  }();
  return chosen;
}

#ifdef __x86_64__
// `flatten` inlines the whole body here, where it is compiled for the wider registers.
template <class Body>
__attribute__((target("avx2"), flatten)) void with_avx2(Body& body) {
  body();
}
template <class Body>
__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"), flatten)) void with_avx512(Body& body) {
  body();
}
#endif

// Runs `body` with the chosen instruction set. The compiler has vectorised its loops once for each set.
template <class Body>
void vectorised(Body body) {
#ifdef __x86_64__
  if (simd() == Simd::avx512) return with_avx512(body);
  if (simd() == Simd::avx2) return with_avx2(body);
#endif
  body();
}

// Calls `body(i)` for each i below `count`, in blocks of kBlock. The last block steps back so as to be whole, so some
// calls happen twice, and the calls must not depend on each other. Segments are short and of any length, and the usual
// loops for a remainder would cost more in mispredicted branches than the work itself.
template <int kBlock = 16, class Body>
void in_blocks(int count, Body body) {
  if (count < kBlock) {
    for (int i = 0; i < count; ++i) body(i);
    return;
  }
  for (int next = 0; next < count; next += kBlock) {
    const int first = std::min(next, count - kBlock);
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
    for (int i = 0; i < kBlock; ++i) body(first + i);
  }
}

}  // namespace mmdata
