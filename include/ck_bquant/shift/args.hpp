// The `shift` route, which runs MXFP8 x MXFP8 on the FP8 instruction without stopping it every 32 of K.
//
// 1. ShiftKernel gives each 128 of a token, and each whole row of weights, the largest exponent of its blocks.
//    Codes that become subnormal may lose bits, so it also sums the squares of what was kept and of what was lost.
// 2. An FP8 GEMM multiplies the shifted operands.
// 3. MeasureKernel sums the squares of a part of the result.
// 4. VerdictKernel bounds the error from these sums. If the bound is too high, it widens A to bf16.
// 5. In that case only, a second GEMM computes the result again, exactly.
#pragma once

#include "ck_bquant/quant/reduce.hpp"
#include "ck_bquant/tile/tensor_view.hpp"

namespace ck_bquant::shift {

// Sums of squares. Doubles hold them for any exponent.
struct Squares {
  double kept, lost;
};

// ck_bquant/gpu/shifted.py mirrors this struct. The three kernels have the same grid, and a sum for each block.
struct Args {
  TensorView a, a_scales;  // [M, K]
  TensorView b, b_scales;  // [N, K]
  TensorView out;
  u8 *a_codes, *a_exponents, *b_codes, *b_exponents;  // shifted, and row-major
  bf16* wide_a;
  Squares *a_squares, *b_squares;
  double* out_squares;
  int* is_inexact;
  int m, n, k;
};

// What the kernels have in common. Each wave takes every n-th unit of work.
struct Grid {
  using Args = shift::Args;
  static constexpr int threads = 512, blocks_per_sm = 2, waves = threads / arch::wave_size;
  static constexpr int shared_bytes = waves * sizeof(double);

  static CK_DEVICE int first_unit() { return arch::block_index() * waves + arch::wave_index(); }
  static CK_DEVICE int unit_step() { return arch::block_count() * waves; }

  // All threads of the block call this together, and get the same bits.
  static CK_DEVICE double sum_over_block(double value) {
    CK_UNROLL
    for (int mask = 1; mask < arch::wave_size; mask *= 2) {
      const auto words = bit_cast<Vector<u32, 2>>(value);
      value += bit_cast<double>(
          Vector<u32, 2>{arch::value_of_xor_lane(words[0], mask), arch::value_of_xor_lane(words[1], mask)});
    }
    auto& of_waves = view_as<Vector<double, waves>>(arch::shared_memory());
    arch::sync_block();
    if (arch::lane_index() == 0) of_waves[arch::thread_index() / arch::wave_size] = value;
    arch::sync_block();
    double total = 0;
    CK_UNROLL
    for (const double each : of_waves.values) total += each;
    return total;
  }
};

}  // namespace ck_bquant::shift
