// The one interface to the instruction set. Each header below supplies, for a vector `Vec` of kLanes floats:
//
//   kInstructionSet, kRegisters        its name, and how many vector registers it has
//   splat, sum, store_sums, transpose  the operations that cross lanes
//   load_all, store_all                for Bf16 and Fp16, rounding to nearest even
//   load_some, store_some              the same for the first lanes only, and for float
//
// One that multiplies pairs of bf16 also defines MOE_PAIRS, dot_pairs, load_pairs and interleave.
// One that can store past the caches also defines MOE_STREAMS, stream and finish_streams.
// Arithmetic is written with the compiler's vector operators.
#pragma once

#include <cstring>
#include <type_traits>

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__AVX512DQ__)
#include "avx512.h"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include "avx2.h"
#else
#include "generic.h"
#endif

namespace moe {

// `count` is how many elements remain. Nothing past them is touched, and the other lanes are loaded as 0.
template <typename T>
MOE_INLINE Vec load(const T* from, int64_t count = kLanes) {
  return count >= kLanes ? load_all(from) : load_some(from, count);
}

template <typename T>
MOE_INLINE void store(T* to, Vec value, int64_t count = kLanes) {
  count >= kLanes ? store_all(to, value) : store_some(to, value, count);
}

// `stream` stores an aligned vector without fetching its cache line. Other threads see it after `finish_streams`.
#ifdef MOE_STREAMS
constexpr bool kStreams = true;
#else
constexpr bool kStreams = false;
template <typename T>
MOE_INLINE void stream(T* to, Vec value) {
  store_all(to, value);
}
MOE_INLINE void finish_streams() {}
#endif

// Products work on 32-bit *words*: two consecutive bf16 where the processor multiplies pairs, otherwise one float.
template <typename T>
inline constexpr int kPerWord = 1;
#ifdef MOE_PAIRS
template <>
inline constexpr int kPerWord<Bf16> = 2;
#endif

// kLanes words along one line, of which `count` elements remain.
template <typename T>
MOE_INLINE Vec load_words(const T* from, int64_t count = kLanes * kPerWord<T>) {
  if constexpr (kPerWord<T> == 2) {
    return load_pairs(from, count);
  } else {
    return load(from, count);
  }
}

// kLanes words across lines. `second` is read only for pairs, and may be null for zeros.
template <typename T>
MOE_INLINE Vec load_words_across(const T* first, const T* second, int64_t count) {
  if constexpr (kPerWord<T> == 2) {
    return interleave(first, second, count);
  } else {
    return load(first, count);
  }
}

template <int PerWord>
MOE_INLINE Vec multiply_add(Vec total, Vec a, Vec b) {
#ifdef MOE_PAIRS
  if constexpr (PerWord == 2) return dot_pairs(total, a, b);
#endif
  return total + a * b;
}

constexpr int64_t kCacheLine = 64;

// Asks for a line in the L2 cache. That takes none of the L1 cache's few buffers for misses, so many more lines can be
// on their way. Never faults.
MOE_INLINE void prefetch_line(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

// The same for memory that is about to be used.
template <typename T>
MOE_INLINE void prefetch(const T* from, int64_t count) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(from), end = start + count * sizeof(T);
  for (uintptr_t line = start & -kCacheLine; line < end; line += kCacheLine) prefetch_line(line);
}

}  // namespace moe
