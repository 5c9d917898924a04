// The kernels around the GEMMs of the `shift` route; see args.hpp.
#pragma once

#include "ck_bquant/quant/piece.hpp"
#include "ck_bquant/shift/rows.hpp"

namespace ck_bquant::shift {

template <class A>
struct ShiftKernel : Grid {
  static CK_DEVICE void run(const Args& args) {
    quant::take_turn();
    // The larger operand goes first, as L2 can keep only the last.
    Squares a{}, b{};
    if (args.n > args.m) shift_b(args, b);
    shift_a(args, a);
    if (args.n <= args.m) shift_b(args, b);
    a = {sum_over_block(a.kept), sum_over_block(a.lost)};
    b = {sum_over_block(b.kept), sum_over_block(b.lost)};
    if (arch::thread_index() == 0) args.a_squares[arch::block_index()] = a, args.b_squares[arch::block_index()] = b;
  }

 private:
  static constexpr int run_k = 128;
  static constexpr int longest_shift = 20;  // which leaves nothing of the largest code
  // Within this of 2^0, the GEMM's sums keep their range while they wait for the other operand's exponent.
  static constexpr int safe_exponent = 64;

  static CK_DEVICE void shift_a(const Args& args, Squares& squares) {
    A::read_a(args, [&](int row, int k, const auto& piece) {
      const u32 exponent = largest_of<run_k / piece_k>(piece.scale.code);
      if (k >= args.k) return;
      view_as<Words<e4m3, piece_k>>(args.a_codes + i64(row) * args.k + k) = shifted(piece, exponent, squares);
      if (k % run_k == 0) args.a_exponents[i64(row) * ceil_div(args.k, run_k) + k / run_k] = exponent;
    });
  }

  static CK_DEVICE void shift_b(const Args& args, Squares& squares) {
    using B = Rows<e4m3>;
    for (int row = first_unit(); row < args.n; row += unit_step()) {
      u32 exponent = 0;
      CK_UNROLL_BY(4)
      for (int block = arch::lane_index(); block < args.k / block_k; block += arch::wave_size)
        exponent = max<u32>(exponent, *args.b_scales.at<const u8>(row, block));
      exponent = largest_of<arch::wave_size>(exponent);
      if (arch::lane_index() == 0) args.b_exponents[row] = exponent;
      for (int first_k = 0; first_k < args.k; first_k += B::span_k) {
        B::read(args.b, args.b_scales, row, first_k, args.k, [&](int k, const auto& piece) {
          if (k < args.k)
            view_as<Words<e4m3, piece_k>>(args.b_codes + i64(row) * args.k + k) = shifted(piece, exponent, squares);
        });
      }
    }
  }

  template <int lanes>
  static CK_DEVICE u32 largest_of(u32 exponent) {
    return bit_cast<u32>(reduce_lanes<lanes>(bit_cast<float>(exponent), LargerMagnitude{}));
  }

  // NaN, as a code or as an exponent, reaches the sums and so fails the verdict.
  static CK_DEVICE Words<e4m3, piece_k> shifted(const auto& piece, int exponent, Squares& squares) {
    const int distance = min(exponent - piece.scale.code, longest_shift);
    const auto values = widen_words<e4m3, piece_k>(piece.codes);
    Vector<float, piece_k> smaller;
    CK_UNROLL
    for (int i = 0; i < piece_k; ++i) smaller[i] = values[i] * power_of_two(-distance);
    const auto codes = encode_words<e4m3>(smaller);

    const auto rounded = widen_words<e4m3, piece_k>(codes);
    float kept = 0, lost = 0;
    CK_UNROLL
    for (int i = 0; i < piece_k; ++i) {
      const float rest = smaller[i] - rounded[i];
      kept += rounded[i] * rounded[i], lost += rest * rest;
    }
    const bool is_safe = exponent >= 127 - safe_exponent && exponent <= 127 + safe_exponent;
    if (!is_safe && kept != 0) lost = bit_cast<float>(fp32_infinity_bits);
    const double unit = double(to_float(piece.scale)) * power_of_two(distance);
    squares.kept += kept * (unit * unit), squares.lost += lost * (unit * unit);
    return codes;
  }
};

// Any part of the result gives a lower bound of its norm. This one has an eighth of every row and column.
struct MeasureKernel : Grid {
  static CK_DEVICE void run(const Args& args) {
    constexpr u32 piece = 8, span = piece * arch::wave_size, share = 8;
    const u32 spans = ceil_div<u32>(args.n, share * span);
    quant::take_turn();
    double squares = 0;
    for (u32 unit = first_unit(); unit < args.m * spans; unit += unit_step()) {
      const u32 row = unit / spans, column = (unit % spans * share + row % share) * span + arch::lane_index() * piece;
      if (column >= u32(args.n)) continue;
      const auto values =
          widen_words<bf16, piece>(view_as<Words<bf16, piece>>(args.out.at<const bf16>(row, 0) + column));
      CK_UNROLL
      for (const double value : values.values) squares += value * value;
    }
    squares = sum_over_block(squares);
    if (arch::thread_index() == 0) args.out_squares[arch::block_index()] = squares;
  }
};

// Every block comes to the same verdict for itself.
template <class A>
struct VerdictKernel : Grid {
  static CK_DEVICE void run(const Args& args) {
    quant::take_turn();
    const bool is_close = error_bound(args) <= tolerance;  // false for NaN
    if (arch::block_index() == 0 && arch::thread_index() == 0) *args.is_inexact = !is_close;
    if (is_close) return;
    A::read_a(args, [&](int row, int k, const auto& piece) {
      auto values = widen_words<e4m3, piece_k>(piece.codes);
      CK_UNROLL
      for (float& value : values.values) value *= to_float(piece.scale);
      if (k < args.k) view_as<Words<bf16, piece_k>>(args.wide_a + i64(row) * args.k + k) = narrow_words<bf16>(values);
    });
  }

 private:
  // Rounding the result to bf16 takes about 1.7e-3 of the promised 4e-3.
  static constexpr float tolerance = 2e-3f;

  // With A = A' + a and B = B' + b, the error is a B' + A' b + a b, and no product's norm exceeds its factors'.
  static CK_DEVICE float error_bound(const Args& args) {
    Squares a{}, b{};
    double out = 0;
    for (int i = arch::thread_index(); i < arch::block_count(); i += threads) {
      a.kept += args.a_squares[i].kept, a.lost += args.a_squares[i].lost;
      b.kept += args.b_squares[i].kept, b.lost += args.b_squares[i].lost;
      out += args.out_squares[i];
    }
    a = {sum_over_block(a.kept), sum_over_block(a.lost)};
    b = {sum_over_block(b.kept), sum_over_block(b.lost)};
    out = sum_over_block(out);
    const auto relative = [&](double squares) {
      const float ratio = float(squares / out);
      return ratio == 0 ? 0 : ratio * arch::fast_reciprocal_sqrt(ratio);
    };
    // An infinite result says nothing about the norm of the true one.
    return float(out - out) + relative(a.lost * b.kept) + relative(a.kept * b.lost) + relative(a.lost * b.lost);
  }
};

}  // namespace ck_bquant::shift
