// Copies rows of A into the order and the type that the multiplier reads.
#pragma once

#include <algorithm>

#include "ck_bquant/cpu/decode.hpp"
#include "ck_bquant/cpu/dense.hpp"

namespace ck_bquant::cpu {

// The rows of one task, as [tile along K][row][step], padded with zeros to whole tiles.
template <class Isa>
class PackedRows {
 public:
  static i64 words_per_row(i64 k) { return ceil_div<i64>(k, tile_k) * tile_steps<Isa>; }

  PackedRows(u32* words, float* factors, int count) : words_(words), factors_(factors), count_(count) {}

  int count() const { return count_; }
  u32* tile(i64 k, int row = 0) const { return words_ + (k / tile_k * count_ + row) * tile_steps<Isa>; }
  // What the sums of a row must be multiplied by.
  float factor(int row) const { return factors_[row]; }

  // One value from a row of a tile.
  static float value(const u32* steps, int position) {
    if constexpr (Isa::has_bf16_dot) return to_float(bf16{u16(steps[position / 2] >> position % 2 * 16)});
    return bit_cast<float>(steps[position]);
  }

  void pack(const Problem& problem, i64 source_row, int row) const {
    const int shift = exponent_shift(pack_scaled(problem, source_row, row, 1.f));
    if (shift != 0) pack_scaled(problem, source_row, row, power_of_two(shift));
    factors_[row] = power_of_two(-shift);
  }

 private:
  // Partial sums meet their scale late, so an extreme row could overflow or vanish on the way to an ordinary
  // result. It is moved by a power of two, which is exact, to where no codes or scale can do that.
  static int exponent_shift(u32 largest_magnitude) {
    const int exponent = int(largest_magnitude >> 23) - 127;
    return largest_magnitude == 0 ? 0 : std::clamp(exponent, -40, 80) - exponent;
  }

  // Returns the bits of the largest magnitude.
  u32 pack_scaled(const Problem& problem, i64 source_row, int row, float multiplier) const {
    u32 largest = 0;
    for (i64 k = 0; k < problem.k; k += tile_k) {
      alignas(64) float values[tile_k];
      const int count = min<i64>(tile_k, problem.k - k);
      Dense<Isa>::read(problem.a, source_row, k, count, values);
      std::fill(values + count, values + tile_k, 0.f);
      for (float& value : values) {
        largest = max(largest, bit_cast<u32>(value) & 0x7fffffff);
        value *= multiplier;
      }
      (bits_of(problem.b.element) == 4 ? reorder<8> : reorder<4>)(values, tile(k, row));
    }
    return largest;
  }

  template <int codes_per_word>
  static void reorder(const float* __restrict values, u32* __restrict steps) {
    for (int word = 0; word < tile_k; word += codes_per_word) {
      CK_CPU_UNROLL
      for (int i = 0; i < codes_per_word; i += k_per_step<Isa>) {
        const auto bits = [&](int position) { return bit_cast<u32>(values[word + code_at(position, codes_per_word)]); };
        steps[(word + i) / k_per_step<Isa>] = Isa::has_bf16_dot ? bits(i) >> 16 | (bits(i + 1) & 0xffff0000) : bits(i);
      }
    }
  }

  u32* words_;
  float* factors_;
  int count_;
};

}  // namespace ck_bquant::cpu
