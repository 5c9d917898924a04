// The decode pipeline, for small M, where the time goes into reading the weights.
//
// A block owns a few slabs for all of K, so no block waits for another. Its waves take turns along K, each through a
// ring of its own, and meet only once, to add up. Scales multiply fp32 partial sums, unless they are fine ones.
#pragma once

#include "ck_bquant/gemm/decode/gathering.hpp"
#include "ck_bquant/gemm/decode/readers.hpp"
#include "ck_bquant/gemm/decode/source.hpp"
#include "ck_bquant/gemm/epilogue.hpp"

namespace ck_bquant {

template <class Problem, auto policy, class Scheduler, class Epilogue>
class DecodePipeline {
  static constexpr TileShape tile = policy.tile;
  using B = typename Problem::B;
  static constexpr int team_waves = [] {
    if constexpr (Scheduler::combines) return Scheduler::team_waves;
    return policy.waves;
  }();
  using Source = decode::Source<Problem, policy, team_waves>;
  using Stage = typename Source::Stage;
  using Weights = typename Source::Weights;
  using Tokens = typename Source::Tokens;
  using Gatherer = decode::Gatherer<policy, Scheduler>;
  using Reader = decode::Reader<typename B::Element, Problem::layouts.b, Source::half_rows, tile.k>;

  static constexpr int halves = Epilogue::halves;
  static constexpr int slabs = tile.n / slab_rows;  // they alternate between the halves of B
  static constexpr int fragments = ceil_div(tile.m, fragment_tokens);
  static constexpr int run_steps = Source::scale_k / step_k;
  static constexpr int chunk_steps = has_fine_scales<B> ? 4 : min(run_steps, 4);
  static_assert(Problem::layouts.a == Layout::along_k && chunk_steps % 2 == 0);
  static_assert(slabs / halves * fragments <= policy.waves, "each wave finishes at most one fragment");

  using Sums = Accumulator[slabs][fragments];
  using RowPairScales = Vector<typename B::Widened, 2>;

  static constexpr int padded_rows = Source::rows_per_lane * arch::wave_size;

  struct WaveMemory {
    union {
      Stage ring[policy.stages];
      Accumulator sums[slabs][fragments][arch::wave_size];
    };
    conditional<has_fine_scales<B>, FineScaleTile<padded_rows, tile.k>,
                RowPairScales[Source::scale_runs][padded_rows / 2]>
        row_scales;
  };
  struct ScaledWaveMemory : WaveMemory {
    typename Tokens::Widened widened;
  };
  using Memory = conditional<Tokens::is_scaled, ScaledWaveMemory, WaveMemory>;

 public:
  struct Args {
    GemmArgs gemm;
    typename Scheduler::Args schedule;
  };
  static constexpr int threads = policy.waves * arch::wave_size;
  static constexpr int blocks_per_sm = policy.blocks_per_sm;
  static constexpr int shared_bytes = sizeof(Memory) * policy.waves + Gatherer::shared_bytes;

  static CK_DEVICE void run(const Args& all) {
    const GemmArgs& args = all.gemm;
    const int wave = arch::wave_index(), turn = Scheduler::combines ? u32(wave) % team_waves : wave;
    auto* memory = reinterpret_cast<Memory*>(arch::shared_memory());
    Memory& own = memory[wave];
    const Scheduler scheduler(args, all.schedule);
    if (scheduler.done()) return;
    const Work work = scheduler.work();
    Source source(args, work, turn);
    Gatherer gatherer(args, all.schedule, reinterpret_cast<u8*>(memory + policy.waves), turn);
    if constexpr (!Scheduler::is_grouped) source.prefetch(args, work, turn * arch::wave_size + arch::lane_index());
    arch::wait_for_previous_kernel();

    typename Source::LaneScales scales[policy.stages];
    const auto fetch_next = [&](int s) {
      source.template fetch_next<Gatherer::shared_bytes == 0>(own.ring[s], scales[s]);
      gatherer.fetch_next(s);
    };
    gatherer.fetch_token();
    CK_UNROLL
    for (int s = 0; s < policy.stages; ++s) fetch_next(s);
    arch::let_next_kernel_start();  // only now, as starting it would hold up those loads
    const Epilogue epilogue(args, with_bias_if(!Scheduler::combines, work), Weights::even_row(wave / fragments));

    gatherer.await_token();

    Sums sums = {};
    for (int k = turn * tile.k; k < work.k_end;) {
      // Unrolled, so that each stage's scales stay in registers of their own.
      CK_UNROLL
      for (int s = 0; s < policy.stages; ++s, k += Source::turn_k) {
        if (k >= work.k_end) break;
        share(scales[s], own);
        gatherer.fill(s, own.ring[s].tokens);
        arch::wait_for_copies<policy.stages - 1>();
        arch::sync_wave();
        multiply(sums, own.ring[s], own);
        arch::sync_wave();
        fetch_next(s);
      }
    }
    CK_UNROLL
    for (int i = 0; i < slabs * fragments * 2; ++i)
      sums[i / 2 / fragments][i / 2 % fragments][2 + i % 2] *= odd_row_factor<typename Tokens::T, typename B::Element>;
    CK_UNROLL
    for (int i = 0; i < slabs * fragments * 4 && has_fine_scales<B>; ++i)
      sums[i / 4 / fragments][i / 4 % fragments][i % 4] *= exact_scale_factor;
    if constexpr (requires { scheduler.token_factor(); }) {
      CK_UNROLL
      for (int i = 0; i < slabs * 4; ++i) sums[i / 4][0][i % 4] *= scheduler.token_factor();
    }
    if constexpr (Scheduler::combines) weigh(sums, args, work, turn == 0, scheduler.weight());
    add_up_and_store(args, work, epilogue, sums, memory, wave);
  }

 private:
  static CK_DEVICE Work with_bias_if(bool condition, Work work) {
    if (!condition) work.group = Work::no_group;
    return work;
  }

  // Each team has a group of its own, so its outer scales, bias and weight enter before the waves add up.
  static CK_DEVICE void weigh(Sums& sums, const GemmArgs& args, const Work& work, bool adds_bias, float weight) {
    static_assert(!Scheduler::combines || (fragments == 1 && halves == 1));
    CK_UNROLL
    for (int s = 0; s < slabs; ++s) {
      const OuterScalesOf<Problem> outer(args, work, work.n + Weights::even_row(s));
      const Epilogue epilogue(args, with_bias_if(adds_bias, work), Weights::even_row(s));
      CK_UNROLL
      for (int e = 0; e < 4; ++e)
        sums[s][0][e] = (outer.scaled(sums[s][0][e], 0, e / 2) + epilogue.bias_of(0, e / 2)) * weight;
    }
  }

  static CK_DEVICE void share(const typename Source::LaneScales& scales, Memory& memory)
    requires has_fine_scales<B>
  {
    Source::FineStream::template store<typename Tokens::T>(scales.rows, memory.row_scales, arch::lane_index());
  }

  static CK_DEVICE void multiply(Sums& sums, const Stage& stage, Memory& memory)
    requires has_fine_scales<B>
  {
    static_assert(!Tokens::is_scaled);
    CK_UNROLL
    for (int first = 0; first < tile.k / step_k; first += chunk_steps) {
      Vector<u32, chunk_steps> scales[slabs];
      CK_UNROLL
      for (int s = 0; s < slabs; ++s)
        scales[s] = Reader::template load_fine_scales<chunk_steps>(memory.row_scales, tile_row(s), first);
      multiply_chunk(sums, stage, stage.tokens, first, [&](u32 codes, int s, int step, int row) {
        return decode_exactly_scaled_pair<typename Tokens::T, typename B::Element>(codes, row, scales[s][step]);
      });
    }
  }

  // The lane's even row of a slab, counting through the first half of B and then the second.
  static CK_DEVICE u32 tile_row(int slab) {
    return slab % halves * Source::half_rows + Weights::even_row(slab / halves);
  }

  static CK_DEVICE void share(const typename Source::LaneScales& scales, Memory& memory) {
    const u32 lane = arch::lane_index();
    CK_UNROLL
    for (int run = 0; run < Source::scale_runs; ++run) {
      CK_UNROLL
      for (int r = 0; r < Source::rows_per_lane; ++r) {
        memory.row_scales[run][(r * arch::wave_size + lane) / 2][lane % 2] = scales.rows.at(run, r);
      }
      if constexpr (Tokens::has_stored_scales) memory.widened.scales[run][lane] = scales.tokens.at(run, 0).scale;
    }
  }

  static CK_DEVICE void multiply(Sums& sums, const Stage& stage, Memory& memory) {
    const u8* token_tile = stage.tokens;
    if constexpr (Tokens::is_scaled) {
      Tokens::widen(stage.tokens, memory.widened);
      arch::sync_wave();
      token_tile = memory.widened.tile;
    }
    CK_UNROLL
    for (int run = 0; run < Source::scale_runs; ++run) {
      RowPairScales blocks[slabs];
      CK_UNROLL
      for (int s = 0; s < slabs; ++s) blocks[s] = memory.row_scales[run][tile_row(s) / 2];
      Sums partial = {};
      CK_UNROLL
      for (int step = 0; step < run_steps; step += chunk_steps) {
        multiply_chunk(partial, stage, token_tile, run * run_steps + step, [&](u32 codes, int s, int, int row) {
          return decode_pair<typename Tokens::T, typename B::Element>(codes, row, blocks[s][row].zero);
        });
      }
      CK_UNROLL
      for (int i = 0; i < slabs * fragments; ++i) {
        const int s = i / fragments, f = i % fragments;
        if constexpr (Tokens::is_scaled) {
          const auto tokens =
              view_as<Vector<float, 2>>(&memory.widened.scales[run][f * fragment_tokens + 2 * index_in_quad()]);
          add_scaled(sums[s][f], partial[s][f], blocks[s][0].scale, blocks[s][1].scale, tokens);
        } else {
          add_scaled(sums[s][f], partial[s][f], blocks[s][0].scale, blocks[s][1].scale);
        }
      }
    }
  }

  static CK_DEVICE void multiply_chunk(Sums& partial, const Stage& stage, const u8* token_tile, int first_step,
                                       auto decoded) {
    using T = typename Tokens::T;
    WeightFragment codes[slabs][chunk_steps];
    CK_UNROLL
    for (int s = 0; s < slabs; ++s) Reader::load_codes(codes[s], stage.weights[s % halves], s / halves, first_step);

    Vector<u32, 4> tokens[fragments];
    CK_UNROLL
    for (int step = 0; step < chunk_steps; ++step) {
      CK_UNROLL
      for (int f = 0; f < fragments && step % 2 == 0; ++f)
        tokens[f] = Reader::template load_tokens<typename Tokens::Tile>(token_tile, f, first_step + step);
      CK_UNROLL
      for (int s = 0; s < slabs; ++s) {
        WeightFragment weights;
        CK_UNROLL
        for (int r = 0; r < 4; ++r) weights[r] = decoded(codes[s][step][r], s, step, r % 2);
        CK_UNROLL
        for (int f = 0; f < fragments; ++f)
          arch::mma<T>(partial[s][f], weights, tokens[f][step % 2 * 2], tokens[f][step % 2 * 2 + 1]);
      }
    }
  }

  static CK_DEVICE void add_up_and_store(const GemmArgs& args, const Work& work, const Epilogue& epilogue,
                                         const Sums& sums, Memory* memory, int wave) {
    const int lane = arch::lane_index(), first_slab = wave / fragments * halves, fragment = wave % fragments;
    CK_UNROLL
    for (int i = 0; i < slabs * fragments; ++i)
      memory[wave].sums[i / fragments][i % fragments][lane] = sums[i / fragments][i % fragments];
    arch::sync_block();
    if (first_slab >= slabs || 2 * index_in_quad() >= tile.m) return;
    Accumulator totals[halves] = {};
    CK_UNROLL
    for (int i = 0; i < policy.waves * halves; ++i)
      add(totals[i % halves], Accumulator(memory[i / halves].sums[first_slab + i % halves][fragment][lane]));
    epilogue.store(args, work, fragment, totals[0], totals[halves - 1]);
  }
};

}  // namespace ck_bquant
