// How the decode pipeline's lanes take weights and tokens from shared memory, 32 of K at a time.
//
// A matrix instruction needs only that its two operands agree on which k each register holds.
#pragma once

#include "ck_bquant/tile/weight_tile.hpp"

namespace ck_bquant::decode {

// Plain codes: lane t of a quad takes k = 8t to 8t + 7, which lie together in both operands.
template <class Element, Layout layout, int rows, int k>
struct Reader {
  using Weights = WeightTile<Element, layout, rows, k>;

  template <int steps>
  static CK_DEVICE void load_codes(WeightFragment (&codes)[steps], const u8* tile, u32 slab, int first_step) {
    using Tile = typename Weights::Tile;
    using Words = Vector<u32, bytes_of<Element>(8) / 4>;
    const u32 own = Tile::offset(Weights::even_row(0), index_in_quad() * sizeof(Words));
    CK_UNROLL
    for (int i = 0; i < steps; ++i) {
      const int step = i / 2 * 2, row = i % 2;
      const u32 place = Tile::offset(row, bytes_of<Element>((first_step + step) * step_k));
      const auto words = view_as<Words>(tile + Tile::sum(own, place) + Tile::offset(slab * slab_rows, 0));
      CK_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        u32& to = codes[step + pair / 2][pair % 2 * 2 + row];
        if constexpr (!shares_bytes<Element>) {
          to = words[pair / 2] >> pair % 2 * 16;
        } else {
          to = pair_in_byte<Element>(words[0], pair, row);
        }
      }
    }
  }

  // The fine scales of the codes that the lane has for each step.
  template <int steps>
  static CK_DEVICE Vector<u32, steps> load_fine_scales(auto& scales, u32 even_row, int first_step) {
    Vector<u32, steps> own;
    CK_UNROLL
    for (int i = 0; i < steps; ++i) own[i] = (&scales.at(even_row, first_step + i / 2 * 2))[index_in_quad() / 2];
    return own;
  }

  // A tile of under eight tokens repeats them; the extra sums are never stored.
  template <class Tile>
  static CK_DEVICE Vector<u32, 4> load_tokens(const u8* tile, int fragment, int step) {
    const u32 own = Tile::offset(quad_index() % Tile::rows, index_in_quad() * 16);
    return view_as<Vector<u32, 4>>(tile + Tile::sum(own, Tile::offset(fragment * fragment_tokens, step * 32)));
  }
};

// Shuffled codes are in the instruction's own order.
template <class Element, int rows, int k>
struct Reader<Element, Layout::shuffled, rows, k> {
  template <int steps>
  static CK_DEVICE void load_codes(WeightFragment (&codes)[steps], const u8* tile, u32 slab, int first_step) {
    WeightTile<Element, Layout::shuffled, rows, k>::load(codes, tile, slab, first_step);
  }

  template <int steps>
  static CK_DEVICE Vector<u32, steps> load_fine_scales(auto& scales, u32 even_row, int first_step) {
    return scales.template load<steps>(even_row, first_step);
  }

  template <class Tile>
  static CK_DEVICE Vector<u32, 4> load_tokens(const u8* tile, int fragment, int step) {
    const u32 lane = arch::lane_index(), own = Tile::offset(lane % 8 % Tile::rows, lane / 8 * 16);
    return arch::load_matrices(tile + Tile::sum(own, Tile::offset(fragment * fragment_tokens, step * 32)));
  }
};

}  // namespace ck_bquant::decode
