// The Hopper pipeline's loading side: one thread issues tensor copies, and two waves gather scales.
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
    Scheduler scheduler(args.gemm);
    Work work = scheduler.work();
    arch::prefetch_map(args.a_map);
    arch::prefetch_map(args.b_map);
    for (int k = work.k; k < work.k_end && k - work.k < args.gemm.prefetch_k; k += policy.tile.k) {
      for_each_weight_box(work.n, k, [&](int, int x, int y) { arch::prefetch_box(args.b_map, x, y); });
    }
    arch::wait_for_previous_kernel();

    typename Ring::Cursor cursor;
    for (; !scheduler.done(); scheduler.advance(), work = scheduler.work()) {
      for (int k = work.k; k < work.k_end; k += policy.tile.k, cursor.advance()) {
        control.wait_until_empty(cursor);
        arch::Barrier& full = control.full[cursor.slot];
        full.arrive_expecting(WeightTile::bytes + TokenTile::bytes);
        for_each_weight_box(work.n, k, [&](int offset, int x, int y) {
          arch::load_box(tiles.weights[cursor.slot] + offset, args.b_map, x, y, full);
        });
        load_tokens(tiles.tokens[cursor.slot], args.a_map, work.m, k, full);
      }
    }

    // The peers' consumers still arrive on this block's barriers, which must outlive that.
    for (int s = 0; s < policy.stages && policy.multicast > 1; ++s, cursor.advance()) control.wait_until_empty(cursor);
  }

 private:
  template <class Visit>
  static CK_DEVICE void for_each_weight_box(int n, int k, Visit visit) {
    constexpr bool across_k = Problem::layouts.b == Layout::across_k;
    // A box is at most 256 elements wide, so the long rows of shuffled codes are described as 8-byte elements.
    constexpr int element_bytes = Problem::layouts.b == Layout::shuffled ? 8 : 1;
    const int x = int(Weights::byte(across_k ? n : k) / element_bytes), y = Weights::tile_row(across_k ? k : n);
    CK_UNROLL
    for (int byte = 0; byte < WeightTile::row_bytes; byte += WeightTile::panel_width) {
      visit(WeightTile::offset(0, byte), x + byte / element_bytes, y);
    }
  }

  // Under multicast each block loads its share of the rows for all.
  static CK_DEVICE void load_tokens(u8* tile, const arch::TensorMap& map, int m, int k, arch::Barrier& full) {
    const int first_row = policy.multicast == 1 ? 0 : arch::cluster_rank() * (TokenTile::rows / policy.multicast);
    const int y = (Ring::tokens_across_k ? k : m) + first_row;
    CK_UNROLL
    for (int byte = 0; byte < TokenTile::row_bytes; byte += TokenTile::panel_width) {
      u8* box = tile + TokenTile::offset(0, byte) + first_row * TokenTile::panel_width;
      const int x = (Ring::tokens_across_k ? m : k) + byte / int(sizeof(typename Problem::A));
      if constexpr (policy.multicast == 1) {
        arch::load_box(box, map, x, y, full);
      } else {
        arch::multicast_box(box, map, x, y, full, (1 << policy.multicast) - 1);
      }
    }
  }
};

// Scales have any dtype, strides and block, which tensor copies cannot follow. These waves read them where they
// lie and hand the consumers one fp32 scale for each row and run of K.
template <class Problem, Policy policy, class Scheduler>
class ScaleProducer {
  using Ring = hopper::Ring<Problem, policy>;
  using B = typename Problem::B;
  static constexpr int threads = scale_waves * arch::wave_size;
  static constexpr int rows = policy.tile.n / threads;

  // A batch of stages is loaded at once, as one memory latency for each stage would starve the ring.
  static constexpr int loads_in_flight = 16;
  static constexpr int batch = max(1, loads_in_flight / (rows * Ring::scale_runs * (B::has_zeros ? 2 : 1)));

 public:
  static CK_DEVICE void run(const GemmArgs& args, typename Ring::Control& control, u32 thread) {
    typename Ring::Cursor cursor;
    for (Scheduler scheduler(args); !scheduler.done(); scheduler.advance()) {
      const Work work = scheduler.work();
      ScaleCursor<B> sources[rows];
      CK_UNROLL
      for (int r = 0; r < rows; ++r) {
        sources[r] = {args.scales, args.zeros, {int(work.n + r * threads + thread), work.k}, {work.n_end, work.k_end}};
        sources[r].template prefetch<Ring::scale_k>(args.prefetch_k);
      }
      arch::wait_for_previous_kernel();

      for (int k = work.k; k < work.k_end;) {
        StoredScale<B> stored[batch * Ring::scale_runs][rows];
        CK_UNROLL
        for (int i = 0; i < batch * Ring::scale_runs * rows; ++i) {
          stored[i / rows][i % rows] = sources[i % rows].load();
          sources[i % rows].template advance<Ring::scale_k>();
        }
        CK_UNROLL
        for (int s = 0; s < batch; ++s, k += policy.tile.k, cursor.advance()) {
          if (k >= work.k_end) break;
          control.wait_until_empty(cursor);
          CK_UNROLL
          for (int i = 0; i < Ring::scale_runs * rows; ++i) {
            const u32 run = i / rows, r = i % rows, row = r * threads + thread;
            control.scales[cursor.slot][run][row / 2][row % 2] = stored[s * Ring::scale_runs + run][r].widened();
          }
          arch::sync_wave();
          if (arch::lane_index() == 0) control.full[cursor.slot].arrive();
        }
      }
    }
  }
};

}  // namespace ck_bquant::hopper
