// The Hopper pipeline: tensor copies, wgmma, and waves that either load or multiply.
#pragma once

#include "ck_bquant/gemm/hopper/scale_producer.hpp"
#include "ck_bquant/gemm/hopper/tile_producer.hpp"
#include "ck_bquant/gemm/hopper/writers.hpp"

namespace ck_bquant {

template <class Problem, Policy policy, class Scheduler, class Epilogue>
class HopperPipeline {
  using Ring = hopper::Ring<Problem, policy>;
  template <int width>
  using Loop = hopper::MainLoop<Problem, policy, width>;
  template <class AnyLoop>
  using WriterOf =
      conditional<(policy.split_k > 1), hopper::SplitWriter<AnyLoop, policy, Epilogue>,
                  conditional<policy.staged_out, hopper::StagedWriter<AnyLoop, policy, Epilogue, Scheduler::is_grouped>,
                              hopper::DirectWriter<AnyLoop, policy, Epilogue>>>;
  using Writer = WriterOf<Loop<policy.tile.m>>;
  static constexpr bool is_clustered = policy.cluster() > 1;

  struct Shared {
    typename Ring::Tiles tiles;
    u8 writer_buffer[max(Writer::buffer_bytes, 16)];
    typename Ring::Control control;
    arch::Barrier writer_barriers[policy.waves];
  };

 public:
  using Args = hopper::Args;
  static constexpr int threads = (policy.waves + hopper::group_waves) * arch::wave_size;
  static constexpr int blocks_per_sm = policy.blocks_per_sm;
  static constexpr int shared_bytes = sizeof(Shared);

  static CK_DEVICE void run(const Args& args) {
    Shared& shared = view_as<Shared>(arch::shared_memory());
    const int thread = arch::thread_index(), wave = arch::wave_index();
    if (thread < policy.stages) shared.control.init(thread);
    if (thread < policy.waves) Writer::init(shared.writer_barriers[thread], thread);
    arch::publish_barriers();
    arch::sync_block();
    if constexpr (is_clustered) arch::sync_cluster();

    if (wave < policy.waves) {
      if constexpr (moves_registers) arch::grow_registers<policy.multiplier_registers>();
      consume(args, shared, wave);
    } else {
      if constexpr (moves_registers) arch::shrink_registers<policy.loader_registers>();
      constexpr int first_scale_wave = policy.waves + hopper::group_waves - hopper::scale_waves;
      if (wave == policy.waves) {
        hopper::TileProducer<Problem, policy, Scheduler>::run(args, shared.tiles, shared.control);
      } else if (wave >= first_scale_wave) {
        hopper::ScaleProducer<Problem, policy, Scheduler>::run(args.gemm, shared.control,
                                                               thread - first_scale_wave * arch::wave_size);
      }
    }
  }

 private:
  static constexpr bool moves_registers = policy.multiplier_registers != 0;

  static CK_DEVICE void consume(const Args& args, Shared& shared, int wave) {
    typename Ring::Cursor cursor;
    arch::wait_for_previous_kernel();
    arch::let_next_kernel_start();
    for (Scheduler scheduler(args.gemm); !scheduler.done(); scheduler.advance()) {
      const Work work = scheduler.work();
      Epilogue::prefetch(args.gemm, work);
      // Groups seldom fill their tiles, so they get a narrower loop too. With a third the assembler serializes them.
      constexpr int narrower = Loop<policy.tile.m>::next_narrower_width;
      if constexpr (Scheduler::is_grouped && narrower >= 32) {
        if (work.m_end - work.m <= narrower) {
          compute_tile<narrower>(args, work, shared, cursor, wave);
          continue;
        }
      }
      compute_tile<policy.tile.m>(args, work, shared, cursor, wave);
    }
    Writer::finish();
  }

  template <int width>
  static CK_DEVICE void compute_tile(const Args& args, const Work& work, Shared& shared, typename Ring::Cursor& cursor,
                                     int wave) {
    Loop<width> loop(shared.tiles, shared.control, cursor, wave);
    hopper::WaveResult<Loop<width>, Epilogue> result{};
    loop.accumulate(result.sums, work);
    CK_UNROLL
    for (int unit = 0; unit < result.units; ++unit)
      result.epilogues[unit] = {args.gemm, work, loop.even_row(unit * result.halves)};
    WriterOf<Loop<width>>::write(args, work, loop, result, shared.writer_buffer, shared.writer_barriers[wave], wave);
  }
};

}  // namespace ck_bquant
