// The x86 instruction sets with their dot products of bytes. A weight's codes are unsigned and A's are signed.
#pragma once

#include "ck_bquant/arch/cpu/avx2.hpp"
#if defined(__AVX512F__)
#include "ck_bquant/arch/cpu/avx512.hpp"
#endif

namespace ck_bquant::cpu {

// Sums of two neighbouring products, in lanes of twice the width. Those of bytes saturate.
CK_CPU_INLINE Avx2::Halves byte_pair_sums(Avx2::Words codes, Avx2::Words a) {
  return Avx2::Halves(_mm256_maddubs_epi16(__m256i(codes), __m256i(a)));
}
CK_CPU_INLINE Avx2::Ints half_pair_sums(Avx2::Halves first, Avx2::Halves second) {
  return Avx2::Ints(_mm256_madd_epi16(__m256i(first), __m256i(second)));
}

#if defined(__AVX512F__)
CK_CPU_INLINE Avx512::Halves byte_pair_sums(Avx512::Words codes, Avx512::Words a) {
  return Avx512::Halves(_mm512_maddubs_epi16(__m512i(codes), __m512i(a)));
}
CK_CPU_INLINE Avx512::Ints half_pair_sums(Avx512::Halves first, Avx512::Halves second) {
  return Avx512::Ints(_mm512_madd_epi16(__m512i(first), __m512i(second)));
}
#endif

// Each adds to a lane of `sum` the exact products of that lane's bytes.
template <class Isa>
struct Dot {
  using Words = typename Isa::Words;
  using Ints = typename Isa::Ints;
  using Halves = typename Isa::Halves;
  // The registers that are left for sums.
  static constexpr int rows = 4, vectors = Isa::lanes / 4;

  // Whole bytes would saturate in pairs, so they are widened first.
  static CK_CPU_INLINE Ints of_bytes(Words codes, Words a, Ints sum) {
    typedef short Signed __attribute__((vector_size(sizeof(Words))));
    return sum + half_pair_sums(Halves(codes) & 0xff, Halves(Signed(Halves(a) << 8) >> 8)) +
           half_pair_sums(Halves(codes) >> 8, Halves(Signed(a) >> 8));
  }

  // Four products of a nibble and a byte fit in 16 bits.
  static CK_CPU_INLINE Ints of_nibbles(Words low, Words a_low, Words high, Words a_high, Ints sum) {
    return sum + half_pair_sums(byte_pair_sums(low, a_low) + byte_pair_sums(high, a_high), Halves{} + 1);
  }
};

#if defined(__AVX512VNNI__)
struct Avx512Vnni : Avx512 {};

template <>
struct Dot<Avx512Vnni> {
  using Words = Avx512::Words;
  using Ints = Avx512::Ints;
  static constexpr int rows = 4, vectors = 4;

  // With the intrinsic, GCC copies each sum to another register and back.
  static CK_CPU_INLINE Ints of_bytes(Words codes, Words a, Ints sum) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(a));
    return sum;
  }

  static CK_CPU_INLINE Ints of_nibbles(Words low, Words a_low, Words high, Words a_high, Ints sum) {
    return of_bytes(high, a_high, of_bytes(low, a_low, sum));
  }
};
#endif

}  // namespace ck_bquant::cpu
