// One thread's way through a tile of integer B, for an int8 A.
//
// A run is at most a tile, so its sum stays below 2^22: exact in int32, and in the fp32 that it is then scaled in.
#pragma once

#include <span>

#include "ck_bquant/arch/cpu/integers.hpp"
#include "ck_bquant/cpu/codes.hpp"
#include "ck_bquant/cpu/integer_rows.hpp"
#include "ck_bquant/cpu/passes.hpp"
#include "ck_bquant/cpu/tile_scales.hpp"

namespace ck_bquant::cpu {

template <class Isa>
class IntegerPipeline {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Ints = typename Isa::Ints;
  using Halves = typename Isa::Halves;

 public:
  IntegerPipeline(const Problem& problem, const Policy&) : codes_(problem), scales_(problem), problem_(problem) {
    constexpr std::make_integer_sequence<int, max_rows> heights;
    if (problem.b.packing.shares_bytes()) {
      problem.b.zeros.data ? select<8, true>(heights) : select<8, false>(heights);
    } else {
      problem.b.zeros.data ? select<4, true>(heights) : select<4, false>(heights);
    }
  }

  // sums[row][column] += a[row][k : k + tile_k] x b[k : k + tile_k][n + column]
  void accumulate(const IntegerRows<Isa>& a, i64 k, i64 n, float* sums) {
    const std::size_t count = scales_.read(k, n, segments_);
    const Tile tile{
        codes_.tile(k, n), {segments_, count}, problem_.run_k, problem_.b.element == Element::int8 ? 0x80808080 : 0};
    for_each_pass<max_rows>(
        a.count(), [&](int row, int rows) { kernels_[rows - 1](a.tile(k) + row, tile, sums + row * panel_n); });
  }

 private:
  static constexpr int max_rows = Dot<Isa>::rows;

  struct Tile {
    Codes codes;
    std::span<const Segment> segments;
    int run_k;
    u32 sign_bits;  // flipping them makes bytes unsigned
  };

  template <int per_word, bool has_zeros, int... index>
  void select(std::integer_sequence<int, index...>) {
    ((kernels_[index] = multiply<per_word, has_zeros, index + 1>), ...);
  }

  template <int per_word, bool has_zeros, int rows>
  static void multiply(const IntegerRow* a, const Tile& tile, float* sums) {
    constexpr int vectors = rows <= max_rows / 2 ? 4 : Dot<Isa>::vectors;
    const Codes codes = tile.codes;
    const Words sign_bits = Words{} + tile.sign_bits;
    const int run_words = tile.run_k / per_word;

    for (int first = 0; first < panel_n; first += vectors * Isa::lanes) {
      i64 word = 0, run = 0;
      for (const Segment& segment : tile.segments) {
        // The rows of a last word that lie beyond K meet zeros in A.
        for (const i64 segment_end = ceil_div(segment.end, per_word); word < segment_end; ++run) {
          Ints partial[rows][vectors];
          for_each<rows, vectors>([&](int row, int v) __attribute__((always_inline)) {
            partial[row][v] = Ints{} + a[row].runs[run].offset;
            if constexpr (has_zeros) {
              // Both factors fit in the low half of a lane.
              const Ints zeros = convert_lanes<Ints>(load<Floats>(segment.zeros + first + v * Isa::lanes));
              partial[row][v] = half_pair_sums(Halves(zeros), Halves(partial[row][v]));
            }
          });

          const i64 end = min(word + run_words, segment_end);
          do {
            Words b[vectors];
            CK_CPU_UNROLL
            for (int v = 0; v < vectors; ++v) {
              const i64 offset = (word * panel_n + first + v * Isa::lanes) * 4;
              if (v * Isa::lanes % 16 == 0) prefetch(codes.words, codes.upcoming + offset);
              b[v] = load<Words>(codes.words + offset);
            }
            for_each<rows, vectors>([&](int row, int v) __attribute__((always_inline)) {
              const u32* steps = a[row].words + word * (per_word / 4);
              if constexpr (per_word == 8) {
                partial[row][v] = Dot<Isa>::of_nibbles(b[v] & 0x0f0f0f0f, Words{} + steps[0], b[v] >> 4 & 0x0f0f0f0f,
                                                       Words{} + steps[1], partial[row][v]);
              } else {
                partial[row][v] = Dot<Isa>::of_bytes(b[v] ^ sign_bits, Words{} + steps[0], partial[row][v]);
              }
            });
          } while (++word < end);

          // GCC would keep copies of the sums from run to run, for which there are no registers.
          if constexpr (rows > 2) asm volatile("" ::: "memory");

          // The product of the two scales alone could overflow or vanish on the way to an ordinary result.
          float a_scales[rows];
          CK_CPU_UNROLL
          for (int row = 0; row < rows; ++row) a_scales[row] = a[row].runs[run].scale;
          Floats b_scales[vectors];
          CK_CPU_UNROLL
          for (int v = 0; v < vectors; ++v) b_scales[v] = load<Floats>(segment.scales + first + v * Isa::lanes);
          for_each<rows, vectors>([&](int row, int v) __attribute__((always_inline)) {
            float* sum = sums + row * panel_n + first + v * Isa::lanes;
            store(sum,
                  Isa::fma(convert_lanes<Floats>(partial[row][v]) * a_scales[row], b_scales[v], load<Floats>(sum)));
          });
        }
      }
    }
  }

  template <int rows, int vectors>
  static CK_CPU_INLINE void for_each(auto visit) {
    CK_CPU_UNROLL
    for (int row = 0; row < rows; ++row) {
      CK_CPU_UNROLL
      for (int v = 0; v < vectors; ++v) visit(row, v);
    }
  }

  Segment segments_[tile_k / shortest_run_k];
  CodeLoader<Isa> codes_;
  TileScales<Isa> scales_;
  const Problem& problem_;
  void (*kernels_[max_rows])(const IntegerRow* a, const Tile&, float* sums);  // for 1, 2, 3... rows
};

}  // namespace ck_bquant::cpu
