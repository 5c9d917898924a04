// The wave of the Hopper pipeline that issues tensor copies.
#pragma once

#include "ck_bquant/gemm/hopper/ring.hpp"

namespace ck_bquant::hopper {

template <class Problem, Policy policy>
class TileProducer {
  using Ring = hopper::Ring<Problem, policy>;
  using Weights = typename Ring::Weights;
  using WeightTile = typename Weights::Tile;
  using TokenTile = typename Ring::TokenTile;

 public:
  static CK_DEVICE void prefetch(const Args& args) {
    arch::prefetch_map(args.a_map);
    arch::prefetch_map(args.b_map);
    if constexpr (policy.staged_out && is_same<typename Problem::OutQuant, void>) arch::prefetch_map(args.out_map);
  }

  template <class Scheduler>
  static CK_DEVICE void run(const Args& args, Scheduler scheduler, typename Ring::Tiles& tiles,
                            typename Ring::Control& control) {
    if (!Scheduler::is_grouped && !scheduler.done() && arch::elect_lane()) {
      const Work work = scheduler.work();
      for (int k = work.k; k < work.k_end && k - work.k < args.gemm.prefetch_k; k += policy.tile.k) {
        if constexpr (Problem::is_swapped) {
          for_each_token_box(work, k, [&](u32, int x, int y) { arch::prefetch_box(args.a_map, x, y); });
        } else {
          for_each_weight_box(args.gemm, work, k, [&](u32, int x, int y) { arch::prefetch_box(args.b_map, x, y); });
        }
      }
    }

    typename Ring::Cursor cursor;
    for (; !scheduler.done(); scheduler.advance()) {
      Work work = scheduler.work();
      // The scheduler's divisions can be done while the previous kernel runs.
      arch::pin(work.m), arch::pin(work.n), arch::pin(work.k), arch::pin(work.k_end);
      arch::wait_for_previous_kernel();
      CK_UNROLL_BY(1)
      for (int k = work.k; k < work.k_end; k += policy.tile.k, cursor.advance()) {
        control.wait_until_empty(cursor);
        if (!arch::elect_lane()) continue;
        arch::Barrier& full = control[cursor.slot].full;
        full.arrive_expecting(Ring::halves * WeightTile::bytes + TokenTile::bytes);
        for_each_weight_box(args.gemm, work, k, [&](u32 offset, int x, int y) {
          load<1>(tiles[cursor.slot].weights[0] + offset, args.b_map, x, y, work.group, full);
        });
        for_each_token_box(work, k, [&](u32 offset, int x, int y) {
          load<policy.multicast>(tiles[cursor.slot].tokens + offset, args.a_map, x, y, 0, full);
        });
      }
    }

    // The peers' consumers still arrive on this block's barriers, which must outlive that.
    for (int s = 0; s < policy.stages && policy.multicast > 1; ++s, cursor.advance()) control.wait_until_empty(cursor);
  }

 private:
  template <class Visit>
  static CK_DEVICE void for_each_token_box(const Work& work, int k, Visit visit) {
    const int x = Ring::tokens_across_k ? work.m : k, y = Ring::tokens_across_k ? k : work.m;
    for_each_box<TokenTile, sizeof(typename Ring::Token), policy.multicast>(x, y, visit);
  }

  template <class Visit>
  static CK_DEVICE void for_each_weight_box(const GemmArgs& args, const Work& work, int k, Visit visit) {
    constexpr bool across_k = Problem::layouts.b == Layout::across_k;
    // A box is at most 256 elements wide, so the long rows of shuffled codes are described as 8-byte elements.
    constexpr int element_bytes = Problem::layouts.b == Layout::shuffled ? 8 : 1;
    CK_UNROLL
    for (int half = 0; half < Ring::halves; ++half) {
      const int n = WorkWeights<typename Problem::B>{args, work}.first_row(half);
      const int x = int(Weights::byte(across_k ? n : k) / element_bytes), y = Weights::tile_row(across_k ? k : n);
      for_each_box<WeightTile, element_bytes, 1>(
          x, y, [&](u32 offset, int box_x, int box_y) { visit(half * WeightTile::bytes + offset, box_x, box_y); });
    }
  }

  // Visits each panel of a tile at (x, y), or this block's share of its rows where several blocks load it together.
  template <class Tile, int element_bytes, int shares, class Visit>
  static CK_DEVICE void for_each_box(int x, int y, Visit visit) {
    const int first_row = shares == 1 ? 0 : arch::cluster_rank() * (Tile::rows / shares);
    CK_UNROLL
    for (int byte = 0; byte < Tile::row_bytes; byte += Tile::panel_width) {
      visit(Tile::offset(0, byte) + first_row * Tile::panel_width, x + byte / element_bytes, y + first_row);
    }
  }

  template <int shares>
  static CK_DEVICE void load(u8* box, const arch::TensorMap& map, int x, int y, int group, arch::Barrier& full) {
    if constexpr (shares == 1) {
      arch::load_box(box, map, x, y, group, full);
    } else {
      arch::multicast_box(box, map, x, y, full, (1 << shares) - 1);
    }
  }
};

}  // namespace ck_bquant::hopper
