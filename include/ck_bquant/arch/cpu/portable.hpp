// Four lanes and no intrinsics: SSE2 on x86-64, NEON on Arm, and scalar code where there is nothing better.
#pragma once

#include "ck_bquant/arch/cpu/vectors.hpp"

namespace ck_bquant::cpu {

struct Portable : Vectors<4> {
  static constexpr int accumulators = 8;

  static CK_CPU_INLINE Floats fma(Floats a, Floats b, Floats sum) { return a * b + sum; }
  static CK_CPU_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
  static CK_CPU_INLINE Floats multiply_add(u32 a, Words b, Floats sum) {
    return fma(Floats(Words{} + a), Floats(b), sum);
  }

  // table[index % 16] in each lane.
  static CK_CPU_INLINE Floats lookup_floats(const float (&table)[16], Words index) {
    Floats values;
    for (int lane = 0; lane < lanes; ++lane) values[lane] = table[index[lane] % 16];
    return values;
  }
};

}  // namespace ck_bquant::cpu
