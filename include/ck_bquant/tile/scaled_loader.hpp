// Loads a tile of codes, and beside it in shared memory one scale for each row and run of K.
#pragma once

#include "ck_bquant/tile/strided_loader.hpp"

namespace ck_bquant {

// `Codes` is a StridedLoader of `Operand`. `Kept` is float for a scale's value, or u32 for its code.
template <class Codes, class Operand, class Kept, int k, int run_k, int threads>
class ScaledLoader {
 public:
  using Tile = typename Codes::Tile;

 private:
  static constexpr u32 rows = Tile::rows, count = rows * (k / run_k), per_thread = ceil_div<u32>(count, threads);

 public:
  static constexpr int bytes = Codes::bytes + count * sizeof(Kept);

  CK_DEVICE void fetch(Coordinate first, Coordinate size, const TensorView& code_view, const TensorView& scale_grid,
                       const TensorView& zero_grid) {
    codes.fetch(first, size, code_view, scale_grid, zero_grid);
    for_each_scale([&](int i, u32 index) {
      const Coordinate at{int(first.row + index % rows), int(first.k + index / rows * run_k)};
      scales[i] = ScaleCursor<Operand>(scale_grid, zero_grid, at, size).load().scale;
    });
  }

  CK_DEVICE void store(u8* tile) const {
    codes.store(tile);
    for_each_scale([&](int i, u32 index) {
      Kept& kept = view_as<Kept>(tile + Codes::bytes + index * sizeof(Kept));
      if constexpr (is_same<Kept, float>) {
        kept = widen(scales[i]);
      } else {
        kept = scales[i].code;
      }
    });
  }

  static CK_DEVICE Kept scale_at(const u8* tile, u32 row, u32 at_k) {
    return view_as<Kept>(tile + Codes::bytes + (at_k / run_k * rows + row) * sizeof(Kept));
  }

 private:
  static CK_DEVICE void for_each_scale(auto visit) {
    CK_UNROLL
    for (u32 i = 0; i < per_thread; ++i) {
      const u32 index = i * threads + arch::thread_index();
      if (count % threads == 0 || index < count) visit(i, index);
    }
  }

  Codes codes;
  typename Operand::Scale scales[per_thread];
};

}  // namespace ck_bquant
