// A in the decode pipeline. There are few tokens, so FP8 ones are widened to fp16, which is exact, and then multiply
// like any others.
#pragma once

#include "ck_bquant/gemm/problem.hpp"
#include "ck_bquant/tile/shared_tile.hpp"

namespace ck_bquant::decode {

template <class A, int rows, int k, int scale_k>
struct Tokens {
  using Stored = typename TokenTraits<A>::Stored;
  static constexpr bool is_scaled = TokenTraits<A>::is_scaled;
  static constexpr bool has_stored_scales = sizeof(Stored) == 1;
  using T = conditional<is_scaled, fp16, A>;
  using StoredTile = SharedTile<rows, k * sizeof(Stored)>;
  using Tile = SharedTile<rows, k * sizeof(T)>;

  // One stage of scaled tokens, ready to multiply.
  struct Widened {
    u8 tile[Tile::bytes];
    float scales[k / scale_k][arch::wave_size];
  };

  // The whole wave calls this. It fills in the scales only if it quantizes.
  static CK_DEVICE void widen(const u8* stored, Widened& widened) {
    constexpr u32 piece = 8, pieces_per_row = k / piece, pieces = rows * pieces_per_row;
    CK_UNROLL
    for (u32 first = 0; first < pieces; first += arch::wave_size) {
      const u32 index = first + arch::lane_index(), row = index / pieces_per_row % rows,
                at_k = index % pieces_per_row * piece;
      const bool is_spare_lane = pieces < arch::wave_size && index >= pieces;
      const u8* source = stored + StoredTile::offset(row, at_k * sizeof(Stored));
      Vector<u32, 4> values;
      if constexpr (has_stored_scales) {
        values = to_fp16<Stored>(view_as<Vector<u32, 2>>(source));
      } else {
        const auto quantized =
            quantize_piece<typename A::Scheme, Stored, piece>(Vector<u32, 4>(view_as<Vector<u32, 4>>(source)));
        values = to_fp16<typename A::Scheme::Element>(quantized.codes);
        if (at_k % scale_k == 0 && !is_spare_lane) widened.scales[at_k / scale_k][row] = to_float(quantized.scale);
      }
      if (!is_spare_lane) view_as<Vector<u32, 4>>(widened.tile + Tile::offset(row, at_k * sizeof(T))) = values;
    }
  }

 private:
  template <class Element>
  static CK_DEVICE Vector<u32, 4> to_fp16(Vector<u32, 2> codes) {
    Vector<u32, 4> pairs;
    CK_UNROLL
    for (int i = 0; i < 4; ++i) pairs[i] = bytes_to_fp16_pair<Element>(codes[i / 2] >> i % 2 * 16);
    return pairs;
  }
};

}  // namespace ck_bquant::decode
