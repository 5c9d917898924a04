// The wave of the Hopper pipeline that issues tensor copies.
#pragma once

#include "ck_bquant/gemm/hopper/ring.hpp"

namespace ck_bquant::hopper {

template <class Problem, Policy policy, class Scheduler>
class TileProducer {
  using Ring = hopper::Ring<Problem, policy>;
  using Weights = typename Ring::Weights;
  using WeightTile = typename Weights::Tile;
  using TokenTile = typename Ring::TokenTile;

 public:
  static CK_DEVICE void run(const Args& args, typename Ring::Tiles& tiles, typename Ring::Control& control) {
    arch::prefetch_map(args.a_map);
    arch::prefetch_map(args.b_map);
    Scheduler scheduler(args.gemm);
    Work work = scheduler.work();
    if (!Scheduler::reads_memory && arch::elect_lane()) {
      for (int k = work.k; k < work.k_end && k - work.k < args.gemm.prefetch_k; k += policy.tile.k) {
        for_each_weight_box(args.gemm, work, k, [&](int, int x, int y) { arch::prefetch_box(args.b_map, x, y); });
      }
    }
    arch::wait_for_previous_kernel();

    typename Ring::Cursor cursor;
    for (; !scheduler.done(); scheduler.advance(), work = scheduler.work()) {
      for (int k = work.k; k < work.k_end; k += policy.tile.k, cursor.advance()) {
        control.wait_until_empty(cursor);
        if (!arch::elect_lane()) continue;
        arch::Barrier& full = control.full[cursor.slot];
        full.arrive_expecting(Ring::halves * WeightTile::bytes + TokenTile::bytes);
        for_each_weight_box(args.gemm, work, k, [&](int offset, int x, int y) {
          arch::load_box(tiles.weights[cursor.slot][0] + offset, args.b_map, x, y, work.group, full);
        });
        load_tokens(tiles.tokens[cursor.slot], args.a_map, work.m, k, full);
      }
    }

    // The peers' consumers still arrive on this block's barriers, which must outlive that.
    for (int s = 0; s < policy.stages && policy.multicast > 1; ++s, cursor.advance()) control.wait_until_empty(cursor);
  }

 private:
  template <class Visit>
  static CK_DEVICE void for_each_weight_box(const GemmArgs& args, const Work& work, int k, Visit visit) {
    constexpr bool across_k = Problem::layouts.b == Layout::across_k;
    // A box is at most 256 elements wide, so the long rows of shuffled codes are described as 8-byte elements.
    constexpr int element_bytes = Problem::layouts.b == Layout::shuffled ? 8 : 1;
    CK_UNROLL
    for (int half = 0; half < Ring::halves; ++half) {
      const int n = WorkWeights<typename Problem::B>{args, work}.first_row(half);
      const int x = int(Weights::byte(across_k ? n : k) / element_bytes), y = Weights::tile_row(across_k ? k : n);
      CK_UNROLL
      for (int byte = 0; byte < WeightTile::row_bytes; byte += WeightTile::panel_width) {
        visit(half * WeightTile::bytes + WeightTile::offset(0, byte), x + byte / element_bytes, y);
      }
    }
  }

  // Under multicast each block loads its share of the rows for all.
  static CK_DEVICE void load_tokens(u8* tile, const arch::TensorMap& map, int m, int k, arch::Barrier& full) {
    const int first_row = policy.multicast == 1 ? 0 : arch::cluster_rank() * (TokenTile::rows / policy.multicast);
    const int y = (Ring::tokens_across_k ? k : m) + first_row;
    CK_UNROLL
    for (int byte = 0; byte < TokenTile::row_bytes; byte += TokenTile::panel_width) {
      u8* box = tile + TokenTile::offset(0, byte) + first_row * TokenTile::panel_width;
      const int x = (Ring::tokens_across_k ? m : k) + byte / int(sizeof(typename Ring::Token));
      if constexpr (policy.multicast == 1) {
        arch::load_box(box, map, x, y, 0, full);
      } else {
        arch::multicast_box(box, map, x, y, full, (1 << policy.multicast) - 1);
      }
    }
  }
};

}  // namespace ck_bquant::hopper
