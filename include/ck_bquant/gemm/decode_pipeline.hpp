// The decode pipeline, for small M, where the time goes into reading the weights.
//
// A block owns a few slabs for all of K, so no block waits for another. Its waves take turns along K, each through a
// ring of its own, and meet only once, to add up. Scales multiply fp32 partial sums, unless the weights can take
// them exactly.
#pragma once

#include "ck_bquant/gemm/decode/gathering.hpp"
#include "ck_bquant/gemm/decode/products.hpp"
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
  using Converter = decode::Converter<typename Problem::A, Tokens, team_waves>;
  using Products = decode::Products<B, Tokens, typename Source::Reader>;
  using RowShare = typename Source::RowShare;
  using TokenShare = typename Source::TokenShare;

  static constexpr bool measures_tokens = decode::CodesOf<typename Problem::A>::are_made_by_row;
  static constexpr int halves = Epilogue::halves;
  static constexpr int slabs = tile.n / slab_rows;  // they alternate between the halves of B
  static constexpr int fragments = ceil_div(tile.m, fragment_tokens);
  static constexpr int run_steps = Source::scale_k / step_k;
  // Steps multiply two at a time, unless each is a run. Plain codes and quantized tokens mix the K of the two.
  static constexpr int steps_together = has_fine_scales<B> ? 2 : min(run_steps, 2);
  static_assert(Problem::layouts.a == Layout::along_k && (run_steps > 1 || !Tokens::is_scaled) &&
                (steps_together == 2 || Problem::layouts.b == Layout::shuffled));
  // Waves take turns to finish the fragments of outputs.
  static constexpr int outputs = slabs / halves * fragments, outputs_per_wave = ceil_div(outputs, policy.waves);

  using Sums = Accumulator[slabs][fragments];
  using Partials = Vector<typename Products::Sum, 4>[slabs][fragments];
  using RowPairScales = Vector<typename B::Widened, 2>;

  static constexpr int padded_rows = RowShare::lane_rows * arch::wave_size;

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
    typename Tokens::Scales token_scales;
  };
  struct ConvertingWaveMemory : ScaledWaveMemory {
    float largest[arch::wave_size];
    u8 converted[Tokens::Tile::bytes];
  };
  using Memory = conditional<Tokens::is_converted, ConvertingWaveMemory,
                             conditional<Tokens::is_scaled, ScaledWaveMemory, WaveMemory>>;

 public:
  struct Args {
    GemmArgs gemm;
    typename Scheduler::Args schedule;
  };
  static constexpr int threads = policy.waves * arch::wave_size;
  static constexpr int blocks_per_sm = policy.blocks_per_sm;
  static constexpr int shared_bytes = sizeof(Memory) * policy.waves + Products::shared_bytes + Gatherer::shared_bytes;

  static CK_DEVICE void run(const Args& all) {
    const GemmArgs& args = all.gemm;
    const int wave = arch::wave_index(), turn = Scheduler::combines ? u32(wave) % team_waves : wave;
    Memory* memory = shared_memory(0);
    Memory& own = *shared_memory(wave);
    u8* table = reinterpret_cast<u8*>(memory + policy.waves);
    const Scheduler scheduler(args, all.schedule);
    if (scheduler.done()) return;
    const Work work = scheduler.work();
    Source source(args, work, turn);
    Gatherer gatherer(args, all.schedule, table + Products::shared_bytes, turn);
    if constexpr (!Scheduler::is_grouped) source.prefetch(args, work, turn * arch::wave_size + arch::lane_index());
    Products products;
    products.template prepare<threads>(table);
    arch::wait_for_previous_kernel();

    typename Source::LaneScales scales[policy.stages];
    const auto fetch_next = [&](int s) {
      source.template fetch_next<Gatherer::shared_bytes == 0>(own.ring[s], scales[s]);
      gatherer.fetch_next(s);
    };
    Converter converter;
    const ByteMatrix whole_tokens = token_matrix<typename Tokens::Stored>(args, work);
    if constexpr (measures_tokens) converter.start_measuring(whole_tokens, turn);
    gatherer.fetch_token();
    CK_UNROLL
    for (int s = 0; s < policy.stages; ++s) fetch_next(s);
    const auto final_token_scales = source.fetch_final_token_scales();
    arch::let_next_kernel_start();  // only now, as starting it would hold up those loads
    Epilogue epilogues[outputs_per_wave];
    CK_UNROLL
    for (int i = 0; i < outputs_per_wave; ++i) {
      const u32 slab = u32(wave + i * policy.waves) / fragments;
      epilogues[i] = {args, with_bias_if(!Scheduler::combines, work), int(Weights::even_row(slab))};
    }

    gatherer.await_token();
    if constexpr (measures_tokens) {
      const auto largest_of_wave = [&](int i) { return memory[wave - turn + i].largest; };
      converter.measure(whole_tokens, turn, largest_of_wave, own.token_scales);
    }

    Sums sums = {};
    for (int k = turn * tile.k; k < work.k_end;) {
      // Unrolled, so that each stage's scales stay in registers of their own.
      CK_UNROLL
      for (int s = 0; s < policy.stages; ++s, k += Source::turn_k) {
        if (k >= work.k_end) break;
        const bool folds = share(scales[s], own);
        gatherer.fill(s, own.ring[s].tokens);
        arch::wait_for_copies<policy.stages - 1>();
        arch::sync_wave();
        const u8* tokens = tokens_of(own.ring[s], converter, own);
        if (folds) {
          multiply<Products::can_fold>(sums, products, own.ring[s], tokens, own);
        } else {
          multiply<has_fine_scales<B>>(sums, products, own.ring[s], tokens, own);
        }
        arch::sync_wave();
        fetch_next(s);
      }
    }
    CK_UNROLL
    for (int i = 0; i < slabs * fragments * 4; ++i)
      sums[i / 4 / fragments][i / 4 % fragments][i % 4] *= Products::factor(i % 4 / 2);
    if constexpr (Tokens::is_scaled_at_the_end) scale_by_token(sums, final_token_scales, own);
    if constexpr (requires { scheduler.token_factor(); }) {
      CK_UNROLL
      for (int i = 0; i < slabs * 4; ++i) sums[i / 4][0][i % 4] *= scheduler.token_factor();
    }
    if constexpr (Scheduler::combines) weigh(sums, args, work, turn == 0, scheduler.weight());
    add_up_and_store(args, work, epilogues, sums, own, memory, wave);
  }

 private:
  // The exchange keeps the assembler from asking for the address again at each use, which takes long.
  static CK_DEVICE Memory* shared_memory(int wave) {
    const u32 address = arch::shared_address(arch::shared_memory()) + wave * sizeof(Memory);
    return reinterpret_cast<Memory*>(arch::shared_pointer(arch::value_of_lane(address, 0)));
  }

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

  // The lane's even row of a slab, counting through the first half of B and then the second.
  static CK_DEVICE u32 tile_row(int slab) {
    return slab % halves * Source::half_rows + Weights::even_row(slab / halves);
  }

  // Returns whether the weights can take these scales exactly, as they are decoded.
  static CK_DEVICE bool share(const typename Source::LaneScales& scales, Memory& memory) {
    if constexpr (Tokens::is_scaled_by_run) share(scales.tokens, memory);
    if constexpr (has_fine_scales<B>) {
      Source::FineStream::template store<typename Tokens::T>(scales.rows, memory.row_scales, arch::lane_index());
      return true;
    } else {
      constexpr int lane_rows = RowShare::lane_rows, count = RowShare::lane_runs * lane_rows;
      typename B::Widened blocks[count];
      CK_UNROLL
      for (int i = 0; i < count; ++i) blocks[i] = scales.rows.at(i / lane_rows, i % lane_rows);
      const bool folds = Products::prepare_to_fold(blocks);
      CK_UNROLL
      for (int i = 0; i < count; ++i) {
        auto* of_run = reinterpret_cast<typename B::Widened*>(memory.row_scales[RowShare::run(i / lane_rows)]);
        of_run[RowShare::row(i % lane_rows)] = blocks[i];
      }
      return folds;
    }
  }

  static CK_DEVICE void share(const typename Source::TokenScales& scales, Memory& memory) {
    CK_UNROLL
    for (int run = 0; run < TokenShare::lane_runs && Tokens::has_stored_scales; ++run)
      memory.token_scales[TokenShare::run(run)][TokenShare::row(0)] = scales.at(run, 0).scale;
  }

  static CK_DEVICE Vector<float, 2> token_scales(const Memory& memory, int run, int fragment) {
    return view_as<Vector<float, 2>>(&memory.token_scales[run][fragment * fragment_tokens + 2 * index_in_quad()]);
  }

  static CK_DEVICE void scale_by_token(Sums& sums, const typename Source::TokenScales& stored, Memory& memory) {
    share(stored, memory);
    arch::sync_wave();
    CK_UNROLL
    for (int i = 0; i < slabs * fragments * 4; ++i)
      sums[i / 4 / fragments][i / 4 % fragments][i % 4] *= token_scales(memory, 0, i / 4 % fragments)[i % 2];
  }

  static CK_DEVICE const u8* tokens_of(const Stage& stage, const Converter& converter, Memory& memory) {
    if constexpr (Tokens::is_converted) {
      converter.convert(stage.tokens, memory.converted, memory.token_scales);
      arch::sync_wave();
      return memory.converted;
    } else {
      return stage.tokens;
    }
  }

  template <bool folds>
  static CK_DEVICE void multiply(Sums& sums, const Products& products, const Stage& stage, const u8* token_tile,
                                 Memory& memory) {
    typename Products::Codes codes[slabs];
    Vector<u32, 4> tokens[fragments];
    conditional<has_fine_scales<B>, Vector<u32, decode::chunk_steps>, RowPairScales> scales[slabs];
    Partials partials = {};
    CK_UNROLL
    for (int step = 0; step < tile.k / step_k; step += steps_together) {
      const int chunk = step / decode::chunk_steps, in_chunk = step % decode::chunk_steps;
      CK_UNROLL
      for (int s = 0; s < slabs; ++s) {
        if (in_chunk == 0) Products::load(codes[s], stage.weights[s % halves], s / halves, chunk);
        if constexpr (has_fine_scales<B>) {
          if (in_chunk == 0) scales[s] = Source::Reader::load_fine_scales(memory.row_scales, tile_row(s), chunk);
        } else {
          if (step % run_steps == 0) scales[s] = memory.row_scales[step / run_steps][tile_row(s) / 2];
        }
      }
      CK_UNROLL
      for (int f = 0; f < fragments && step % 2 == 0; ++f) Products::load_tokens(tokens[f], token_tile, f, step);
      CK_UNROLL
      for (int s = 0; s < slabs; ++s) {
        if constexpr (folds) {
          products.template multiply<true, steps_together>(sums[s], codes[s], tokens, in_chunk, scales[s]);
        } else {
          products.template multiply<false, steps_together>(partials[s], codes[s], tokens, in_chunk, scales[s]);
        }
      }
      if constexpr (!folds) {
        if ((step + steps_together) % run_steps == 0) promote(sums, partials, scales, memory, step / run_steps);
      }
    }
  }

  // Moves a run's partial sums into the totals.
  static CK_DEVICE void promote(Sums& sums, Partials& partials, const RowPairScales (&rows)[slabs],
                                const Memory& memory, int run) {
    CK_UNROLL
    for (int i = 0; i < slabs * fragments; ++i) {
      const int s = i / fragments, f = i % fragments;
      const auto& own = partials[s][f];
      const Accumulator partial{float(own[0]), float(own[1]), float(own[2]), float(own[3])};
      if constexpr (Tokens::is_scaled_by_run) {
        add_scaled(sums[s][f], partial, rows[s][0].scale, rows[s][1].scale, token_scales(memory, run, f));
      } else {
        add_scaled(sums[s][f], partial, rows[s][0].scale, rows[s][1].scale);
      }
      partials[s][f] = {};
    }
  }

  static CK_DEVICE void add_up_and_store(const GemmArgs& args, const Work& work,
                                         const Epilogue (&epilogues)[outputs_per_wave], const Sums& sums, Memory& own,
                                         const Memory* memory, u32 wave) {
    const int lane = arch::lane_index();
    CK_UNROLL
    for (int i = 0; i < slabs * fragments; ++i)
      own.sums[i / fragments][i % fragments][lane] = sums[i / fragments][i % fragments];
    arch::sync_block();
    CK_UNROLL
    for (int turn = 0; turn < outputs_per_wave; ++turn) {
      const u32 output = wave + turn * policy.waves, first_slab = output / fragments * halves;
      if (output >= outputs || 2 * index_in_quad() >= tile.m) return;
      Accumulator totals[halves] = {};
      CK_UNROLL
      for (int i = 0; i < policy.waves * halves; ++i)
        add(totals[i % halves],
            Accumulator(memory[i / halves].sums[first_slab + i % halves][output % fragments][lane]));
      epilogues[turn].store(args, work, output % fragments, totals[0], totals[halves - 1]);
    }
  }
};

}  // namespace ck_bquant
