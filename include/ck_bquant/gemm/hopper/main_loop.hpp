// The Hopper pipeline's main loop: decode one chunk of weights into registers while wgmma multiplies the one before.
#pragma once

#include "ck_bquant/gemm/hopper/ring.hpp"

namespace ck_bquant::hopper {

// Where a block's scale enters the product.
enum class Scaling {
  weights,       // needs no second set of sums, so the widest tiles fit; only bf16 has the range for it
  partial_sums,  // after each run of K
  final_sums,    // the block spans K
};

template <class Problem, Policy policy>
class MainLoop {
  static constexpr TileShape tile = policy.tile;
  using Ring = hopper::Ring<Problem, policy>;
  using Weights = typename Ring::Weights;
  using TokenTile = typename Ring::TokenTile;
  using A = typename Problem::A;
  using B = typename Problem::B;

  static constexpr Scaling scaling = B::block.k == whole_axis                                  ? Scaling::final_sums
                                     : is_same<A, bf16> && tile.m > policy.widest_partial_sums ? Scaling::weights
                                                                                               : Scaling::partial_sums;
  // Two or more chunks to a stage let the two chunks in flight keep their own registers.
  static constexpr int chunk_k = min(min(tile.k / 2, 64), scaling == Scaling::partial_sums ? Ring::scale_k : 64);
  static constexpr int chunk_steps = chunk_k / step_k;

 public:
  static constexpr int slabs = tile.n / slab_rows / policy.waves;
  static constexpr int fragments = tile.m / fragment_tokens;
  using Sums = SumFragment[slabs][fragments];

  CK_DEVICE MainLoop(const typename Ring::Tiles& tiles, typename Ring::Control& control, int wave)
      : tiles(tiles), control(control), first_slab(wave * slabs) {}

  CK_DEVICE int even_row(int slab) const { return Weights::even_row(first_slab + slab); }

  // `sums` starts at zero.
  CK_DEVICE void accumulate(Sums& sums, const Work& work) {
    Sums partial = {};
    Sums& products = scaling == Scaling::weights ? sums : partial;
    typename Ring::RowPairScales pending[slabs] = {};
    u32 previous_slot = 0;

    for (int k = work.k; k < work.k_end; k += tile.k) {
      control.wait_until_full(cursor);
      CK_UNROLL
      for (int chunk = 0; chunk < tile.k; chunk += chunk_k) {
        WeightFragment weights[slabs][chunk_steps];
        CK_UNROLL
        for (int s = 0; s < slabs; ++s) decode(weights[s], s, chunk);

        const bool starts_run = chunk % Ring::scale_k == 0;
        const bool restarts_sums = starts_run && scaling == Scaling::partial_sums;
        if (restarts_sums) finish_run(sums, partial, pending);
        CK_UNROLL
        for (int s = 0; s < slabs && starts_run; ++s) pending[s] = scales(s, chunk);

        multiply(products, weights, chunk, restarts_sums);
        arch::wait_for_wgmmas<1>();
        if (chunk == 0 && k != work.k) control.release(previous_slot);
      }
      previous_slot = cursor.slot;
      cursor.advance();
    }

    if constexpr (scaling == Scaling::weights) {
      wait_for(sums);
    } else {
      finish_run(sums, partial, pending);
    }
    if (work.k < work.k_end) control.release(previous_slot);
  }

 private:
  CK_DEVICE typename Ring::RowPairScales scales(int slab, int k) const {
    return control.scales[cursor.slot][k / Ring::scale_k][even_row(slab) / 2];
  }

  CK_DEVICE void decode(WeightFragment (&weights)[chunk_steps], int slab, int chunk) const {
    Weights::load(weights, tiles.weights[cursor.slot], first_slab + slab, chunk / step_k);
    typename Ring::RowPairScales blocks;
    CK_UNROLL
    for (int step = 0; step < chunk_steps; ++step) {
      if (step * step_k % Ring::scale_k == 0) blocks = scales(slab, chunk + step * step_k);
      CK_UNROLL
      for (int r = 0; r < 4; ++r) {
        u32& pair = weights[step][r];
        if constexpr (scaling == Scaling::weights) {
          pair =
              decode_scaled_pair<typename B::Element, typename B::Scale>(pair, blocks[r % 2].zero, blocks[r % 2].scale);
        } else {
          pair = decode_pair<A, typename B::Element>(pair, blocks[r % 2].zero);
        }
      }
    }
  }

  CK_DEVICE void multiply(Sums& sums, WeightFragment (&weights)[slabs][chunk_steps], int chunk, bool restart) const {
    CK_UNROLL
    for (int i = 0; i < slabs * chunk_steps * 4; ++i)
      arch::pin(weights[i / 4 / chunk_steps][i / 4 % chunk_steps][i % 4]);
    arch::begin_wgmmas();
    CK_UNROLL
    for (int step = 0; step < chunk_steps; ++step) {
      const u64 tokens = token_descriptor(chunk + step * step_k);
      CK_UNROLL
      for (int s = 0; s < slabs; ++s) {
        arch::wgmma<A, tile.m, Ring::tokens_across_k>(sums[s], weights[s][step], tokens, !restart || step > 0);
      }
    }
    arch::commit_wgmmas();
  }

  // PTX's matrix descriptor for one step of the stage's tokens. Its fields count 16 bytes.
  CK_DEVICE u64 token_descriptor(int k) const {
    constexpr u32 width = TokenTile::panel_width;
    constexpr u32 swizzle_mode = width == 128 ? 1 : width == 64 ? 2 : 3;
    constexpr u32 next_panel = TokenTile::rows * width / 16, next_eight_rows = 8 * width / 16;
    const u32 offset = Ring::tokens_across_k ? TokenTile::offset(k, 0) : TokenTile::offset(0, k * sizeof(A));
    // In a cluster the address's upper bits hold the block's rank.
    const u32 first = arch::shared_address(tiles.tokens) / 16 % (1 << 14) | next_panel << 16;
    return u64(swizzle_mode << 30 | next_eight_rows) << 32 |
           (first + cursor.slot * (TokenTile::bytes / 16) + offset / 16);
  }

  static CK_DEVICE void wait_for(Sums& sums) {
    arch::wait_for_wgmmas<0>();
    CK_UNROLL
    for (int i = 0; i < slabs * fragments * 4; ++i) arch::pin(sums[i / 4 / fragments][i / 4 % fragments][i % 4]);
  }

  static CK_DEVICE void finish_run(Sums& sums, Sums& partial, const typename Ring::RowPairScales (&blocks)[slabs]) {
    wait_for(partial);
    CK_UNROLL
    for (int i = 0; i < slabs * fragments; ++i) {
      const int s = i / fragments, f = i % fragments;
      add_scaled(sums[s][f], partial[s][f], blocks[s][0].scale, blocks[s][1].scale);
    }
  }

  const typename Ring::Tiles& tiles;
  typename Ring::Control& control;
  int first_slab;
  typename Ring::Cursor cursor;
};

}  // namespace ck_bquant::hopper
