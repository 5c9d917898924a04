// Reads codes from shared memory, in the layout that they have in global memory, into weight fragments.
//
// Each WeightTile has:
//   Tile                   its SharedTile
//   tile_row(n), byte(k)   where weight (n, k) lies in the byte matrix; the layouts across K swap the arguments
//   even_row(slab)         the first of the lane's two rows
//   load(codes, ...)       code pairs for an even number of steps
#pragma once

#include "ck_bquant/numeric/packed.hpp"
#include "ck_bquant/tile/shared_tile.hpp"
#include "ck_bquant/tile/shuffle.hpp"

namespace ck_bquant {

template <class Element, Layout layout, int rows, int k>
struct WeightTile;

struct AdjacentSlabs {
  static CK_DEVICE u32 even_row(u32 slab) { return slab * slab_rows + 2 * quad_index(); }
};

template <class Element, int rows, int k>
struct WeightTile<Element, Layout::shuffled, rows, k> : AdjacentSlabs {
  static_assert(shares_bytes<Element> && k % shuffle::unit_k == 0);
  using Tile = SharedTile<rows / slab_rows, bytes_of<Element>(slab_rows* k), false>;

  static CK_DEVICE int tile_row(int n) { return ceil_div<u32>(n, slab_rows); }
  static CK_DEVICE i64 byte(int at_k) { return shuffle::unit_offset<Element>(ceil_div<u32>(at_k, shuffle::unit_k), 0); }

  template <int steps>
  static CK_DEVICE void load(WeightFragment (&codes)[steps], const u8* tile, u32 slab, int first_step) {
    const u8* row = tile + slab * Tile::row_bytes;
    if constexpr (is_squeezed<Element>) {
      const u32 offset = shuffle::unit_offset<Element>(first_step / shuffle::unit_steps, lane_in_slab());
      const auto unit = view_as<shuffle::Unit<Element>>(row + offset);
      CK_UNROLL
      for (int i = 0; i < steps * 4; ++i)
        codes[i / 4][i % 4] = shuffle::squeezed_pair<Element>(unit, first_step % shuffle::unit_steps + i / 4, i % 4);
    } else {
      const auto words = view_as<Vector<u32, steps>>(row + u32(shuffle::word_offset(first_step, lane_in_slab())));
      CK_UNROLL
      for (int i = 0; i < steps * 4; ++i) codes[i / 4][i % 4] = words[i / 4] >> i % 4 / 2 * 8;
    }
  }
};

template <class Element>
struct PlainBytes {
  static CK_DEVICE int tile_row(int index) { return index; }
  static CK_DEVICE i64 byte(int index) { return ceil_div<u32>(index, codes_per_byte<Element>); }
};

// The code pair of the lane's `row` that one byte of a word of plain four-bit codes holds.
template <class Element>
CK_DEVICE u32 pair_in_byte(u32 word, u32 byte, int row) {
  constexpr u32 source_of_each_half = Element::high_nibble_first ? 0x004 : 0x400;
  return arch::permute_bytes(row ? word << 4 : word, row ? word : word >> 4, source_of_each_half + 0x101 * byte);
}

// A shuffled weight read transposed: a stored slab is one step, and a byte holds a code pair. A word has four rows,
// which two quads share.
template <class Element, int rows, int k>
struct WeightTile<Element, Layout::shuffled_across, rows, k> : AdjacentSlabs {
  using Stored = WeightTile<Element, Layout::shuffled, k, rows>;
  using Tile = typename Stored::Tile;

  static CK_DEVICE int tile_row(int at_k) { return Stored::tile_row(at_k); }
  static CK_DEVICE i64 byte(int n) { return Stored::byte(n); }

  template <int steps>
  static CK_DEVICE void load(WeightFragment (&codes)[steps], const u8* tile, u32 slab, int first_step) {
    constexpr bool has_nibbles = shares_bytes<FieldOf<Element>>;
    const u32 lane = 4 * index_in_quad() + quad_index() % 4, half = quad_index() / 4, step = slab % shuffle::unit_steps;
    const u8* own = tile + u32(shuffle::unit_offset<Element>(slab / shuffle::unit_steps, lane));
    CK_UNROLL
    for (int i = 0; i < 2 * steps; ++i) {
      const u8* unit = own + (first_step + i / 2) * Tile::row_bytes + shuffle::unit_offset<Element>(0, i % 2 * 16);
      const u32 word = word_of(unit, has_nibbles ? step : 2 * step + half);
      CK_UNROLL
      for (int row = 0; row < 2; ++row) {
        codes[i / 2][i % 2 * 2 + row] = has_nibbles ? pair_in_byte<int4>(word, half + 2 * row, row)
                                                    : arch::permute_bytes(word, 0, row ? 0x302 : 0x100);
      }
    }
  }

 private:
  static CK_DEVICE u32 word_of(const u8* unit, int index) {
    const auto at = [&](u32 stored) { return view_as<u32>(unit + 4 * stored); };
    if constexpr (is_squeezed<Element>) {
      return unsqueezed<Element>(at, index);
    } else {
      return at(index);
    }
  }
};

// A quad's lanes all read the same 16 bytes, which costs one broadcast, and each picks out its own pairs.
template <class Element, int rows, int k>
struct WeightTile<Element, Layout::along_k, rows, k> : AdjacentSlabs, PlainBytes<Element> {
  using Tile = SharedTile<rows, bytes_of<Element>(k)>;

  template <int steps>
  static CK_DEVICE void load(WeightFragment (&codes)[steps], const u8* tile, u32 slab, int first_step) {
    constexpr int steps_per_chunk = codes_per_byte<Element>;
    CK_UNROLL
    for (int step = 0; step < steps; step += steps_per_chunk) {
      CK_UNROLL
      for (int row = 0; row < 2; ++row) {
        const u64 offset =
            Tile::sum(Tile::offset(even_row(0), 0), Tile::offset(row, (first_step + step) / steps_per_chunk * 16)) +
            Tile::offset(slab * slab_rows, 0);
        const auto chunk = view_as<Vector<u32, 4>>(tile + offset);
        CK_UNROLL
        for (int i = 0; i < 2 * steps_per_chunk; ++i) codes[step + i / 2][i % 2 * 2 + row] = pair_from(chunk, i, row);
      }
    }
  }

 private:
  // The lane's pair among codes 8i to 8i + 7 of the chunk.
  static CK_DEVICE u32 pair_from(const Vector<u32, 4>& chunk, int i, int row) {
    if constexpr (!shares_bytes<Element>) {
      return arch::permute_bytes(chunk[2 * i], chunk[2 * i + 1], 0x10 + 0x22 * index_in_quad());
    } else {
      return pair_in_byte<Element>(chunk[i], index_in_quad(), row);
    }
  }
};

// A transposing matrix load gives a lane 16 bits of rows at k = 2t, and the same rows at 2t + 1. That is two rows of
// bytes, or four of nibbles, which two slabs then share.
template <class Element, int rows, int k>
struct WeightTile<Element, Layout::across_k, rows, k> : PlainBytes<Element> {
  using Tile = SharedTile<k, bytes_of<Element>(rows)>;
  static constexpr u32 slabs_per_chunk = codes_per_byte<Element>;

  static CK_DEVICE u32 even_row(u32 slab) {
    return (slab / slabs_per_chunk * slab_rows + 2 * quad_index()) * slabs_per_chunk + slab % slabs_per_chunk * 2;
  }

  template <int steps>
  static CK_DEVICE void load(WeightFragment (&codes)[steps], const u8* tile, u32 slab, int first_step) {
    CK_UNROLL
    for (int step = 0; step < steps; step += 2) {
      const u32 offset = Tile::offset(arch::lane_index(), slab / slabs_per_chunk * 16);
      const auto words = arch::load_matrices<true>(tile + offset + (first_step + step) * step_k * Tile::panel_width);
      CK_UNROLL
      for (int i = 0; i < 8; ++i) codes[step + i / 4][i % 4] = pair_from(words[i / 2], slab, i % 2);
    }
  }

 private:
  static CK_DEVICE u32 pair_from(u32 word, u32 slab, int row) {
    if constexpr (!shares_bytes<Element>) {
      return arch::permute_bytes(word, 0, row ? 0x31 : 0x20);
    } else {
      const u32 both_rows = word >> slab % 2 * 8;
      return !Element::high_nibble_first ? both_rows : row ? both_rows << 4 : both_rows >> 4;
    }
  }
};

}  // namespace ck_bquant
