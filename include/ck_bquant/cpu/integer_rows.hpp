// Copies rows of an int8 A into the order that the integer multiplier reads.
#pragma once

#include <cstring>

#include "ck_bquant/cpu/activations.hpp"

namespace ck_bquant::cpu {

// One row of a tile. A run is `Problem::run_k` codes, within which neither operand changes its scale.
struct IntegerRow {
  struct Run {
    float scale;
    // Minus the sum of its codes. Unless B has a grid of zeros, that is already times B's one zero.
    int offset;
  };

  // Where B has nibbles, each eight are ordered as a word's low nibbles and then its high ones.
  u32 words[tile_k / 4];
  Run runs[tile_k / shortest_run_k];
};

// The rows of one task, as [tile along K][row], padded with zeros to whole tiles.
template <class Isa>
class IntegerRows {
 public:
  static i64 words_per_row(i64 k) {
    return ceil_div<i64>(ceil_div<i64>(k, tile_k) * sizeof(IntegerRow) / 4, panel_n) * panel_n;
  }

  IntegerRows(u32* words, u32* ranges, int count)
      : rows_(reinterpret_cast<IntegerRow*>(words)), ranges_(ranges), count_(count) {}

  int count() const { return count_; }
  IntegerRow* tile(i64 k) const { return rows_ + k / tile_k * count_; }
  // Whether the row of A has scales in an extreme range.
  bool reaches(int row, Range range) const { return ranges_[row] & u32(range); }

  // Scales outside `range` become zeros.
  void pack(const Problem& problem, i64 source_row, int row, Range range) const {
    const int run_k = problem.run_k, zero = problem.b.zeros.data ? 1 : zero_of(problem.b);
    u32 reached = 0;
    i64 block = 0;
    for (i64 k = 0; k < problem.k; k += tile_k) {
      const int count = min<i64>(tile_k, problem.k - k);
      alignas(64) signed char codes[tile_k];
      read_codes(problem.a, source_row, k, count, codes);
      IntegerRow& packed = tile(k)[row];
      problem.b.packing.shares_bytes() ? split_nibbles(codes, packed) : void(std::memcpy(packed.words, codes, tile_k));

      for (int first = 0, run = 0; first < count; first += run_k, ++run) {
        block += k + first >= (block + 1) * problem.a_block_k;
        float scale;
        Dense<Isa>::read(problem.a_scales, source_row, block, 1, &scale);
        reached |= u32(range_of(scale));
        packed.runs[run] = {(range_of(scale) == range ? scale : 0.f) * multiplier_of(range),
                            -zero * sum_of(codes + first, run_k)};
      }
    }
    ranges_[row] = reached;
  }

 private:
  // The multiplier makes int8 unsigned by adding 128.
  static int zero_of(const Weight& b) {
    return b.implied_zero ? b.implied_zero : b.packing.shares_bytes() ? int4::default_zero : uint8::default_zero;
  }

  static void read_codes(const Matrix& a, i64 row, i64 k, int count, signed char* codes) {
    const u8* first = a.data + row * a.row_stride + k * a.column_stride;
    if (count == tile_k && a.column_stride == 1) return void(std::memcpy(codes, first, tile_k));
    for (int i = 0; i < tile_k; ++i) codes[i] = i < count ? first[i * a.column_stride] : 0;
  }

  static void split_nibbles(const signed char* codes, IntegerRow& packed) {
    using Bytes = typename Isa::Bytes;
    for (int i = 0; i < tile_k; i += sizeof(Bytes)) {
      const Bytes bytes = load<Bytes>(codes + i);
      store(packed.words + i / 4, shuffle(bytes, bytes, [](int at) { return at / 8 * 8 + at % 4 * 2 + at / 4 % 2; }));
    }
  }

  static int sum_of(const signed char* codes, int count) {
    short sum = 0;
    for (int i = 0; i < count; ++i) sum += codes[i];
    return sum;
  }

  IntegerRow* rows_;
  u32* ranges_;
  int count_;
};

}  // namespace ck_bquant::cpu
