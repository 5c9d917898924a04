// The portable pipeline: any strides, alignment and block shape, on any machine with a wave-level matrix instruction.
#pragma once

#include "ck_bquant/gemm/problem.hpp"
#include "ck_bquant/tile/strided_loader.hpp"

namespace ck_bquant {

template <class Problem, Policy policy, class Scheduler, class Epilogue>
class PortablePipeline {
  static constexpr TileShape tile = policy.tile;
  static constexpr int halves = Epilogue::halves;

 public:
  using Args = GemmArgs;
  static constexpr int threads = policy.waves * arch::wave_size;
  static constexpr int blocks_per_sm = policy.blocks_per_sm;

 private:
  // A block may be a single element, so weights are scaled before the product. fp16 lacks the range for that, and
  // multiplies as tf32, which has its precision.
  using T = conditional<is_same<typename Problem::A, bf16>, bf16, fp32>;
  using Tokens = StridedLoader<DenseRun, typename Problem::A, Problem::layouts.a, T, tile.m, tile.k, threads>;
  using Weights =
      StridedLoader<QuantizedRun, typename Problem::B, Problem::layouts.b, T, tile.n / halves, tile.k, threads>;

  static constexpr int waves_along_n = min(policy.waves, 4);
  static constexpr int slabs = tile.n / slab_rows / waves_along_n;
  static constexpr int fragments = tile.m / fragment_tokens / (policy.waves / waves_along_n);
  // A wave's slabs alternate between the halves.
  using Sums = SumFragment[slabs][fragments];
  static_assert(slabs % halves == 0);

 public:
  static constexpr int shared_bytes = Tokens::Tile::bytes + halves * Weights::Tile::bytes;

  static CK_DEVICE void run(const Args& args) {
    const int wave = arch::wave_index();
    const int first_slab = wave % waves_along_n * (slabs / halves), first_fragment = wave / waves_along_n * fragments;
    arch::wait_for_previous_kernel();
    arch::let_next_kernel_start();

    for (Scheduler scheduler(args); !scheduler.done(); scheduler.advance()) {
      const Work work = scheduler.work();
      Sums sums = {};
      accumulate(sums, args, work, first_slab, first_fragment);
      CK_UNROLL
      for (int s = 0; s < slabs; s += halves) {
        const Epilogue epilogue(args, work, (first_slab + s / halves) * slab_rows + 2 * quad_index());
        CK_UNROLL
        for (int f = 0; f < fragments; ++f)
          epilogue.store(args, work, first_fragment + f, sums[s][f], sums[s + halves - 1][f]);
      }
    }
  }

 private:
  static CK_DEVICE void accumulate(Sums& sums, const Args& args, const Work& work, int first_slab, int first_fragment) {
    u8* token_tile = arch::shared_memory();
    u8* weight_tile = token_tile + Tokens::Tile::bytes;
    Tokens tokens;
    Weights weights[halves];
    const WorkWeights<typename Problem::B> b{args, work};
    // Each pass loads one tile of K while it multiplies the one before.
    for (int k = work.k;; k += tile.k) {
      if (k < work.k_end) {
        tokens.fetch({work.m, k}, {work.m_end, work.k_end}, args.a);
        CK_UNROLL
        for (int h = 0; h < halves; ++h)
          weights[h].fetch({b.first_row(h), k}, {b.end_row(h), work.k_end}, b.codes(), b.scales(), b.zeros());
      }
      if (k > work.k) multiply(sums, token_tile, weight_tile, first_slab, first_fragment);
      if (k >= work.k_end) break;
      arch::sync_block();
      tokens.store(token_tile);
      CK_UNROLL
      for (int h = 0; h < halves; ++h) weights[h].store(weight_tile + h * Weights::Tile::bytes);
      arch::sync_block();
    }
  }

  static CK_DEVICE void multiply(Sums& sums, const u8* token_tile, const u8* weight_tile, int first_slab,
                                 int first_fragment) {
    static_assert(fragments % 2 == 0, "one matrix load feeds two fragments");
    const u32 matrix = arch::lane_index() / 8, row = arch::lane_index() % 8;
    CK_UNROLL
    for (int byte = 0; byte < Tokens::Tile::row_bytes; byte += 32) {
      WeightFragment weights[slabs];
      CK_UNROLL
      for (int s = 0; s < slabs; ++s) {
        const u32 weight_row = (first_slab + s / halves) * slab_rows + 2 * row + matrix % 2;
        weights[s] = arch::load_matrices(weight_tile + s % halves * Weights::Tile::bytes +
                                         Weights::Tile::offset(weight_row, byte + matrix / 2 * 16));
      }
      CK_UNROLL
      for (int f = 0; f < fragments; f += 2) {
        const u32 token = (first_fragment + f + matrix / 2) * fragment_tokens + row;
        const auto tokens = arch::load_matrices(token_tile + Tokens::Tile::offset(token, byte + matrix % 2 * 16));
        CK_UNROLL
        for (int s = 0; s < slabs; ++s) {
          arch::mma<T>(sums[s][f], weights[s], tokens[0], tokens[1]);
          arch::mma<T>(sums[s][f + 1], weights[s], tokens[2], tokens[3]);
        }
      }
    }
  }
};

}  // namespace ck_bquant
