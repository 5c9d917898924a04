// The decode pipeline, for small M, where the time goes into reading the weights.
//
// A block owns a few slabs for all of K, so no block waits for another. Its waves take turns along K, each through a
// ring of its own, and meet only once, to add up. Scales multiply fp32 partial sums.
#pragma once

#include "ck_bquant/gemm/scheduler.hpp"
#include "ck_bquant/tile/weight_tile.hpp"

namespace ck_bquant {

template <class Problem, Policy policy, class Scheduler, class Epilogue>
class DecodePipeline {
  static constexpr TileShape tile = policy.tile;
  using A = typename Problem::A;
  using B = typename Problem::B;
  using Weights = WeightTile<typename B::Element, Problem::layouts.b, tile.n, tile.k>;
  using TokenTile = SharedTile<tile.m, tile.k * sizeof(A)>;

  static constexpr int slabs = tile.n / slab_rows;
  static constexpr int fragments = ceil_div(tile.m, fragment_tokens);
  static constexpr int scale_k = B::scale_run(tile.k);
  static constexpr int chunk_steps = min(scale_k / step_k, 4);
  static constexpr int turn_k = policy.waves * tile.k;
  static_assert(Problem::layouts.a == Layout::along_k && scale_k % (2 * step_k) == 0);
  static_assert(slabs * fragments <= policy.waves, "each wave finishes at most one fragment");

  using Sums = SumFragment[slabs][fragments];
  using ScaleRows = ScaleRow<B>[slabs][2];
  using StageScales = StoredScale<B>[tile.k / scale_k][slabs][2];

  struct Stage {
    alignas(128) u8 weights[Weights::Tile::bytes];
    alignas(128) u8 tokens[TokenTile::bytes];
  };
  union WaveMemory {
    Stage ring[policy.stages];
    SumFragment sums[slabs * fragments][arch::wave_size];
  };

 public:
  using Args = GemmArgs;
  static constexpr int threads = policy.waves * arch::wave_size;
  static constexpr int blocks_per_sm = policy.blocks_per_sm;
  static constexpr int shared_bytes = sizeof(WaveMemory) * policy.waves;

  static CK_DEVICE void run(const Args& args) {
    const int wave = arch::wave_index();
    auto* memory = reinterpret_cast<WaveMemory*>(arch::shared_memory());
    const Work work = Scheduler(args).work();
    const Source source(args, work);
    source.prefetch(args.prefetch_k, wave);
    arch::wait_for_previous_kernel();
    arch::let_next_kernel_start();

    const int first_k = work.k + wave * tile.k;
    Stage* ring = memory[wave].ring;
    StageScales scales[policy.stages];
    CK_UNROLL
    for (int s = 0; s < policy.stages; ++s) source.fetch(ring[s], scales[s], first_k + s * turn_k);
    const Epilogue epilogue(args, work, Weights::even_row(wave / fragments));

    Sums sums = {};
    for (int k = first_k; k < work.k_end;) {
      // Unrolled, so that each stage's scales stay in registers of their own.
      CK_UNROLL
      for (int s = 0; s < policy.stages; ++s, k += turn_k) {
        if (k >= work.k_end) break;
        arch::wait_for_copies<policy.stages - 1>();
        arch::sync_wave();
        multiply(sums, ring[s], scales[s]);
        arch::sync_wave();
        source.fetch(ring[s], scales[s], k + policy.stages * turn_k);
      }
    }

    const int lane = arch::lane_index();
    CK_UNROLL
    for (int i = 0; i < slabs * fragments; ++i) memory[wave].sums[i][lane] = sums[i / fragments][i % fragments];
    arch::sync_block();
    if (wave >= slabs * fragments || 2 * index_in_quad() >= tile.m) return;
    SumFragment total = {};
    CK_UNROLL
    for (int other = 0; other < policy.waves; ++other) add(total, SumFragment(memory[other].sums[wave][lane]));
    epilogue.store(args, work, wave % fragments, total);
  }

 private:
  // The block's operands in global memory.
  class Source {
   public:
    CK_DEVICE Source(const Args& args, const Work& work)
        : weights{args.b.at<const u8>(Weights::tile_row(work.n), 0), args.b.row_stride,
                  Weights::tile_row(work.n_end - work.n), Weights::byte(work.k_end)},
          tokens{reinterpret_cast<const u8*>(args.a.at<const A>(work.m, 0)), args.a.row_stride * i64(sizeof(A)),
                 work.m_end - work.m, work.k_end * i64(sizeof(A))},
          k_end(work.k_end) {
      CK_UNROLL
      for (int i = 0; i < 2 * slabs; ++i) {
        scale_rows[i / 2][i % 2] = {args.scales, args.zeros, work.n + int(Weights::even_row(i / 2)) + i % 2, args.n};
      }
    }

    CK_DEVICE void prefetch(int depth, int wave) const {
      const int end = min(depth, k_end), bytes = int(Weights::byte(end)) / 16 * 16;
      if (arch::thread_index() < weights.rows && bytes > 0) {
        arch::prefetch_range_to_l2(weights.first + arch::thread_index() * weights.pitch, bytes);
      }
      CK_UNROLL
      for (int s = 0; s < slabs; ++s) scale_rows[s][0].prefetch(wave * tile.k + index_in_quad() * turn_k, end);
    }

    CK_DEVICE void fetch(Stage& stage, StageScales& scales, int k) const {
      if (k < k_end) {
        copy_tile_async<typename Weights::Tile>(stage.weights, weights,
                                                i64(u32(k) / tile.k) * Weights::Tile::row_bytes);
        copy_tile_async<TokenTile>(stage.tokens, tokens, k * i64(sizeof(A)));
        CK_UNROLL
        for (int run = 0; run < tile.k / scale_k; ++run) {
          CK_UNROLL
          for (int i = 0; i < 2 * slabs; ++i)
            scales[run][i / 2][i % 2] = scale_rows[i / 2][i % 2].load(k + run * scale_k, k_end);
        }
      }
      arch::commit_copies();
    }

   private:
    TileWindow weights, tokens;
    ScaleRows scale_rows;
    int k_end;
  };

  static CK_DEVICE void multiply(Sums& sums, const Stage& stage, const StageScales& scales) {
    CK_UNROLL
    for (int run = 0; run < tile.k / scale_k; ++run) {
      Sums partial = {};
      CK_UNROLL
      for (int step = 0; step < scale_k / step_k; step += chunk_steps) {
        multiply_chunk(partial, stage, scales[run], run * scale_k / step_k + step);
      }
      CK_UNROLL
      for (int i = 0; i < slabs * fragments; ++i) {
        const int s = i / fragments, f = i % fragments;
        add_scaled(sums[s][f], partial[s][f], scales[run][s][0].widened().scale, scales[run][s][1].widened().scale);
      }
    }
  }

  static CK_DEVICE void multiply_chunk(Sums& partial, const Stage& stage, const StoredScale<B> (&scales)[slabs][2],
                                       int first_step) {
    WeightFragment weights[slabs][chunk_steps];
    CK_UNROLL
    for (int s = 0; s < slabs; ++s) Weights::load(weights[s], stage.weights, s, first_step);

    const u32 lane = arch::lane_index();
    Vector<u32, 4> tokens[fragments];
    CK_UNROLL
    for (int step = 0; step < chunk_steps; ++step) {
      CK_UNROLL
      for (int f = 0; f < fragments && step % 2 == 0; ++f) {
        // A tile of under eight tokens repeats them; the extra sums are never stored.
        const u32 token = (f * fragment_tokens + lane % 8) % tile.m;
        tokens[f] =
            arch::load_matrices(stage.tokens + TokenTile::offset(token, (first_step + step) * 32 + lane / 8 * 16));
      }
      CK_UNROLL
      for (int s = 0; s < slabs; ++s) {
        WeightFragment values;
        CK_UNROLL
        for (int r = 0; r < 4; ++r) {
          values[r] = decode_pair<A, typename B::Element>(weights[s][step][r], scales[s][r % 2].widened().zero);
        }
        CK_UNROLL
        for (int f = 0; f < fragments; ++f)
          arch::mma<A>(partial[s][f], values, tokens[f][step % 2 * 2], tokens[f][step % 2 * 2 + 1]);
      }
    }
  }
};

}  // namespace ck_bquant
