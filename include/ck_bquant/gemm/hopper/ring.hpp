// The ring of shared-memory stages between the Hopper pipeline's producers and consumers.
#pragma once

#include "ck_bquant/arch/hopper.hpp"
#include "ck_bquant/gemm/scheduler.hpp"
#include "ck_bquant/tile/weight_tile.hpp"

namespace ck_bquant::hopper {

inline constexpr int group_waves = 4;  // that issue a wgmma together
inline constexpr int group_threads = group_waves * arch::wave_size;
inline constexpr int scale_waves = 2;

// ck_bquant/gpu/arguments.py mirrors this struct. A map's box is one panel of its SharedTile.
struct Args {
  arch::TensorMap a_map, b_map, out_map;
  GemmArgs gemm;
};

template <class Problem, Policy policy>
struct Ring {
  static constexpr TileShape tile = policy.tile;
  using A = typename Problem::A;
  using B = typename Problem::B;
  static constexpr bool tokens_across_k = Problem::layouts.a == Layout::across_k;
  using TokenTile =
      conditional<tokens_across_k, SharedTile<tile.k, tile.m * sizeof(A)>, SharedTile<tile.m, tile.k * sizeof(A)>>;
  using Weights = WeightTile<typename B::Element, Problem::layouts.b, tile.n, tile.k>;
  using RowPairScales = Vector<BlockScale<B::has_zeros>, 2>;

  static constexpr int scale_k = B::scale_run(tile.k);
  static constexpr int scale_runs = tile.k / scale_k;

  // A place in the endless sequence of stages.
  struct Cursor {
    u32 slot = 0, parity = 0;

    CK_DEVICE void advance() {
      if (++slot == policy.stages) slot = 0, parity ^= 1;
    }
  };

  // The tiles come first: their swizzle follows address bits, so they start on 1024 bytes.
  struct Tiles {
    u8 tokens[policy.stages][TokenTile::bytes];
    u8 weights[policy.stages][Weights::Tile::bytes];
  };
  static_assert(TokenTile::bytes % 1024 == 0 && Weights::Tile::bytes % 1024 == 0);

  struct Control {
    RowPairScales scales[policy.stages][scale_runs][tile.n / 2];
    arch::Barrier full[policy.stages], empty[policy.stages];

    CK_DEVICE void init(int slot) {
      full[slot].init(1 + scale_waves);
      // A multicast overwrites the slot in every block, so each block waits for the consumers of all.
      empty[slot].init(policy.waves * policy.multicast);
    }
    CK_DEVICE void wait_until_full(Cursor at) { full[at.slot].wait(at.parity); }
    CK_DEVICE void wait_until_empty(Cursor at) { empty[at.slot].wait(at.parity ^ 1); }

    // Each consumer wave calls this once it has finished with a stage.
    CK_DEVICE void release(u32 slot) {
      if (arch::lane_index() >= policy.multicast) return;
      if constexpr (policy.multicast == 1) {
        empty[slot].arrive();
      } else {
        empty[slot].arrive_at_peer(arch::lane_index());
      }
    }
  };
};

}  // namespace ck_bquant::hopper
