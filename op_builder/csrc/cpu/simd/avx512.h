// AVX-512, with its bf16 instructions if the builder found them.
#pragma once

#include <immintrin.h>

#define MOE_LANES 16
#include "vector.h"

// g++ 9 has no flag for these instructions, and the cache key cannot depend on the compiler. So they are written as
// assembly, which needs no flag, and left out where the assembler may be too old as well.
#if defined(MOE_AVX512_BF16) && (__GNUC__ >= 10 || defined(__clang__))
#define MOE_PAIRS
#endif

namespace moe {

#ifdef MOE_PAIRS
constexpr const char* kInstructionSet = "avx512_bf16";
#else
constexpr const char* kInstructionSet = "avx512";
#endif
constexpr int kRegisters = 32;

MOE_INLINE Vec splat(float value) { return _mm512_set1_ps(value); }
MOE_INLINE float sum(Vec value) { return _mm512_reduce_add_ps(value); }

// Writes the sum of each of four vectors.
MOE_INLINE void store_sums(float* to, Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const Vec cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const Vec all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  _mm_storeu_ps(to, _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1));
}

MOE_INLINE void transpose(Vec (&rows)[kLanes]) {
  Vec mixed[kLanes];
  MOE_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const Vec low01 = _mm512_unpacklo_ps(rows[i], rows[i + 1]), low23 = _mm512_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const Vec high01 = _mm512_unpackhi_ps(rows[i], rows[i + 1]), high23 = _mm512_unpackhi_ps(rows[i + 2], rows[i + 3]);
    mixed[i] = _mm512_shuffle_ps(low01, low23, 0x44);
    mixed[i + 1] = _mm512_shuffle_ps(low01, low23, 0xee);
    mixed[i + 2] = _mm512_shuffle_ps(high01, high23, 0x44);
    mixed[i + 3] = _mm512_shuffle_ps(high01, high23, 0xee);
  }
  MOE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Vec even01 = _mm512_shuffle_f32x4(mixed[i], mixed[i + 4], 0x88);
    const Vec odd01 = _mm512_shuffle_f32x4(mixed[i], mixed[i + 4], 0xdd);
    const Vec even23 = _mm512_shuffle_f32x4(mixed[i + 8], mixed[i + 12], 0x88);
    const Vec odd23 = _mm512_shuffle_f32x4(mixed[i + 8], mixed[i + 12], 0xdd);
    rows[i] = _mm512_shuffle_f32x4(even01, even23, 0x88);
    rows[i + 4] = _mm512_shuffle_f32x4(odd01, odd23, 0x88);
    rows[i + 8] = _mm512_shuffle_f32x4(even01, even23, 0xdd);
    rows[i + 12] = _mm512_shuffle_f32x4(odd01, odd23, 0xdd);
  }
}

MOE_INLINE Vec widen(__m256i halves, Bf16) { return (Vec)((Bits)_mm512_cvtepu16_epi32(halves) << 16); }
MOE_INLINE Vec widen(__m256i halves, Fp16) { return _mm512_cvtph_ps(halves); }
MOE_INLINE __m256i narrow(Vec value, Fp16) { return _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
MOE_INLINE __m256i narrow(Vec value, Bf16) {
#ifdef MOE_PAIRS
  __m256i halves;
  asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(value));
  return halves;
#else
  return _mm512_cvtepi32_epi16((__m512i)round_to_bf16(value));
#endif
}

MOE_INLINE uint32_t first_lanes(int64_t count) { return (uint64_t{1} << count) - 1; }

template <typename Half>
MOE_INLINE Vec load_all(const Half* from) {
  return widen(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)), Half{});
}
template <typename Half>
MOE_INLINE void store_all(Half* to, Vec value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), narrow(value, Half{}));
}
template <typename Half>
MOE_INLINE Vec load_some(const Half* from, int64_t count) {
  return widen(_mm256_maskz_loadu_epi16(first_lanes(count), from), Half{});
}
template <typename Half>
MOE_INLINE void store_some(Half* to, Vec value, int64_t count) {
  _mm256_mask_storeu_epi16(to, first_lanes(count), narrow(value, Half{}));
}
MOE_INLINE Vec load_some(const float* from, int64_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
MOE_INLINE void store_some(float* to, Vec value, int64_t count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), value);
}

#define MOE_STREAMS
template <typename Half>
MOE_INLINE void stream(Half* to, Vec value) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), narrow(value, Half{}));
}
MOE_INLINE void stream(float* to, Vec value) { _mm512_stream_ps(to, value); }
MOE_INLINE void finish_streams() { _mm_sfence(); }

#ifdef MOE_PAIRS
MOE_INLINE Vec dot_pairs(Vec total, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
}

MOE_INLINE Vec load_pairs(const Bf16* from, int64_t count) {
  return (Vec)(count >= 2 * kLanes ? _mm512_loadu_si512(from) : _mm512_maskz_loadu_epi16(first_lanes(count), from));
}

MOE_INLINE Vec interleave(const Bf16* first, const Bf16* second, int64_t count) {
  const auto spread = [count](const Bf16* from) {
    return (Bits)_mm512_cvtepu16_epi32(count >= kLanes ? _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))
                                                       : _mm256_maskz_loadu_epi16(first_lanes(count), from));
  };
  return (Vec)(second ? spread(first) | spread(second) << 16 : spread(first));
}
#endif

}  // namespace moe
