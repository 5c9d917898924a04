// AVX-512 (F, BW, DQ and VL), with and without its bf16 dot product.
#pragma once

#include <immintrin.h>

#include "ck_bquant/arch/cpu/vectors.hpp"

namespace ck_bquant::cpu {

struct Avx512 : Vectors<16> {
  static constexpr int accumulators = 24;
  static constexpr bool has_lookup = true;

  static CK_CPU_INLINE Floats fma(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
  static CK_CPU_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
  static CK_CPU_INLINE Floats multiply_add(u32 a, Words b, Floats sum) {
    return fma(Floats(Words{} + a), Floats(b), sum);
  }

  // table[index % 32] in each 16-bit lane.
  static CK_CPU_INLINE Halves lookup_32(Halves table, Halves index) {
    return Halves(_mm512_permutexvar_epi16(__m512i(index), __m512i(table)));
  }

  // table[index % 128] in each 16-bit lane.
  static CK_CPU_INLINE Halves lookup_128(const Halves (&table)[4], Halves index) {
    const __m512i lower = _mm512_permutex2var_epi16(__m512i(table[0]), __m512i(index), __m512i(table[1]));
    const __m512i upper = _mm512_permutex2var_epi16(__m512i(table[2]), __m512i(index), __m512i(table[3]));
    return Halves(_mm512_mask_blend_epi16(_mm512_test_epi16_mask(__m512i(index), _mm512_set1_epi16(64)), lower, upper));
  }
};

#if defined(__AVX512BF16__)
struct Avx512Bf16 : Avx512 {
  static constexpr bool has_bf16_dot = true;

  // Subnormal inputs and sums count as zero, whatever the floating-point mode.
  static CK_CPU_INLINE Floats multiply_add(u32 a, Words b, Floats sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(b), __m512bh(Words{} + a));
  }
};
#endif

}  // namespace ck_bquant::cpu
