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
    const u32 lane = arch::lane_index(), lane_row = lane / pieces_per_row % rows, at_k = lane % pieces_per_row * piece;
    const bool is_spare_lane = pieces < arch::wave_size && lane >= pieces;
    CK_UNROLL
    for (u32 first_row = 0; first_row < rows; first_row += arch::wave_size / pieces_per_row) {
      const u32 row = first_row + lane_row;
      const u8* source = stored + StoredTile::sum(StoredTile::offset(lane_row, at_k * sizeof(Stored)),
                                                  StoredTile::offset(first_row, 0));
      Vector<u32, 4> values;
      if constexpr (has_stored_scales) {
        values = to_fp16<Stored>(view_as<Vector<u32, 2>>(source));
      } else {
        const auto quantized =
            quantize_piece<typename A::Scheme, Stored, piece>(Vector<u32, 4>(view_as<Vector<u32, 4>>(source)));
        values = to_fp16<typename A::Scheme::Element>(quantized.codes);
        if (at_k % scale_k == 0 && !is_spare_lane) widened.scales[at_k / scale_k][row] = to_float(quantized.scale);
      }
      if (!is_spare_lane)
        view_as<Vector<u32, 4>>(
            widened.tile + Tile::sum(Tile::offset(lane_row, at_k * sizeof(T)), Tile::offset(first_row, 0))) = values;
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
