// The decode pipeline, for small M, where the time goes into reading the weights.
//
// A block owns a few slabs for all of K, so no block waits for another. Its waves take turns along K, each through a
// ring of its own, and meet only once, to add up. Scales multiply fp32 partial sums.
#pragma once

#include "ck_bquant/gemm/scheduler.hpp"
#include "ck_bquant/tile/tile_window.hpp"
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
  static constexpr int scale_runs = tile.k / scale_k;
  static constexpr int rows_per_lane = ceil_div(tile.n, arch::wave_size);
  static constexpr int chunk_steps = min(scale_k / step_k, 4);
  static constexpr int turn_k = policy.waves * tile.k;
  static_assert(Problem::layouts.a == Layout::along_k && scale_k % (2 * step_k) == 0);
  static_assert(slabs * fragments <= policy.waves, "each wave finishes at most one fragment");

  using Sums = SumFragment[slabs][fragments];
  // Scales have any strides and dtype, so they travel through registers, a row to a lane.
  using LaneScales = StoredScale<B>[scale_runs][rows_per_lane];
  using RowPairScales = Vector<BlockScale<B::has_zeros>, 2>;

  struct Stage {
    alignas(128) u8 weights[Weights::Tile::bytes];
    alignas(128) u8 tokens[TokenTile::bytes];
  };
  struct WaveMemory {
    union {
      Stage ring[policy.stages];
      SumFragment sums[slabs * fragments][arch::wave_size];
    };
    RowPairScales scales[scale_runs][rows_per_lane * arch::wave_size / 2];
  };

 public:
  using Args = GemmArgs;
  static constexpr int threads = policy.waves * arch::wave_size;
  static constexpr int blocks_per_sm = policy.blocks_per_sm;
  static constexpr int shared_bytes = sizeof(WaveMemory) * policy.waves;

  static CK_DEVICE void run(const Args& args) {
    const int wave = arch::wave_index(), lane = arch::lane_index();
    auto* memory = reinterpret_cast<WaveMemory*>(arch::shared_memory());
    WaveMemory& own = memory[wave];
    const Work work = Scheduler(args).work();
    Source source(args, work, wave);
    arch::wait_for_previous_kernel();
    arch::let_next_kernel_start();

    LaneScales scales[policy.stages];
    CK_UNROLL
    for (int s = 0; s < policy.stages; ++s) source.fetch_next(own.ring[s], scales[s]);
    const Epilogue epilogue(args, work, Weights::even_row(wave / fragments));

    Sums sums = {};
    for (int k = wave * tile.k; k < args.k;) {
      // Unrolled, so that each stage's scales stay in registers of their own.
      CK_UNROLL
      for (int s = 0; s < policy.stages; ++s, k += turn_k) {
        if (k >= args.k) break;
        share(scales[s], own);
        arch::wait_for_copies<policy.stages - 1>();
        arch::sync_wave();
        multiply(sums, own.ring[s], own);
        arch::sync_wave();
        source.fetch_next(own.ring[s], scales[s]);
      }
    }

    CK_UNROLL
    for (int i = 0; i < slabs * fragments; ++i) own.sums[i][lane] = sums[i / fragments][i % fragments];
    arch::sync_block();
    if (wave >= slabs * fragments || 2 * index_in_quad() >= tile.m) return;
    SumFragment total = {};
    CK_UNROLL
    for (int other = 0; other < policy.waves; ++other) add(total, SumFragment(memory[other].sums[wave][lane]));
    epilogue.store(args, work, wave % fragments, total);
  }

 private:
  // One wave's turns through the block's operands in global memory.
  class Source {
   public:
    // Reads nothing, but asks L2 for the first weights and scales.
    CK_DEVICE Source(const Args& args, const Work& work, int wave)
        : weights(weight_matrix(args, work), wave), tokens(token_matrix(args, work), wave) {
      const ByteMatrix matrix = weight_matrix(args, work);
      const int bytes = int(Weights::byte(min(args.prefetch_k, args.k))) / 16 * 16;
      if (arch::thread_index() < matrix.rows && bytes > 0) {
        arch::prefetch_range_to_l2(matrix.first + arch::thread_index() * matrix.pitch, bytes);
      }
      CK_UNROLL
      for (int r = 0; r < rows_per_lane; ++r) {
        const int row = work.n + r * arch::wave_size + arch::lane_index();
        cursors[r] = {args.scales, args.zeros, {row, wave * tile.k}, {work.n_end, args.k}};
        cursors[r].template prefetch<turn_k>(args.prefetch_k);
      }
    }

    CK_DEVICE void fetch_next(Stage& stage, LaneScales& scales) {
      if (!cursors[0].done()) {
        weights.copy_async(stage.weights);
        tokens.copy_async(stage.tokens);
        weights.slide(policy.waves);
        tokens.slide(policy.waves);
        CK_UNROLL
        for (int r = 0; r < rows_per_lane; ++r) {
          CK_UNROLL
          for (int run = 0; run < scale_runs; ++run) {
            scales[run][r] = cursors[r].load();
            cursors[r].template advance<scale_k>();
          }
          cursors[r].template advance<turn_k - tile.k>();
        }
      }
      arch::commit_copies();
    }

   private:
    static CK_DEVICE ByteMatrix weight_matrix(const Args& args, const Work& work) {
      return {args.b.at<const u8>(Weights::tile_row(work.n), 0), args.b.row_stride,
              Weights::tile_row(work.n_end - work.n), Weights::byte(args.k)};
    }
    static CK_DEVICE ByteMatrix token_matrix(const Args& args, const Work& work) {
      constexpr i64 item = sizeof(A);
      return {reinterpret_cast<const u8*>(args.a.at<const A>(work.m, 0)), args.a.row_stride * item, work.m_end - work.m,
              args.k * item};
    }

    TileWindow<typename Weights::Tile> weights;
    TileWindow<TokenTile> tokens;
    ScaleCursor<B> cursors[rows_per_lane];
  };

  static CK_DEVICE void share(const LaneScales& scales, WaveMemory& memory) {
    CK_UNROLL
    for (int i = 0; i < scale_runs * rows_per_lane; ++i) {
      const u32 run = i / rows_per_lane, r = i % rows_per_lane, row = r * arch::wave_size + arch::lane_index();
      memory.scales[run][row / 2][row % 2] = scales[run][r].widened();
    }
  }

  static CK_DEVICE void multiply(Sums& sums, const Stage& stage, const WaveMemory& memory) {
    CK_UNROLL
    for (int run = 0; run < scale_runs; ++run) {
      RowPairScales blocks[slabs];
      CK_UNROLL
      for (int s = 0; s < slabs; ++s) blocks[s] = memory.scales[run][Weights::even_row(s) / 2];
      Sums partial = {};
      CK_UNROLL
      for (int step = 0; step < scale_k / step_k; step += chunk_steps) {
        multiply_chunk(partial, stage, blocks, run * scale_k / step_k + step);
      }
      CK_UNROLL
      for (int i = 0; i < slabs * fragments; ++i) {
        const int s = i / fragments, f = i % fragments;
        add_scaled(sums[s][f], partial[s][f], blocks[s][0].scale, blocks[s][1].scale);
      }
    }
  }

  static CK_DEVICE void multiply_chunk(Sums& partial, const Stage& stage, const RowPairScales (&blocks)[slabs],
                                       int first_step) {
    WeightFragment codes[slabs][chunk_steps];
    CK_UNROLL
    for (int s = 0; s < slabs; ++s) Weights::load(codes[s], stage.weights, s, first_step);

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
        WeightFragment weights;
        CK_UNROLL
        for (int r = 0; r < 4; ++r)
          weights[r] = decode_pair<A, typename B::Element>(codes[s][step][r], blocks[s][r % 2].zero);
        CK_UNROLL
        for (int f = 0; f < fragments; ++f)
          arch::mma<A>(partial[s][f], weights, tokens[f][step % 2 * 2], tokens[f][step % 2 * 2 + 1]);
      }
    }
  }
};

}  // namespace ck_bquant
