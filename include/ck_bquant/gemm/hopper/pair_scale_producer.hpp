// Takes the place of ScaleProducer for the scales of tile/pair_scales.hpp.
#pragma once

#include "ck_bquant/gemm/hopper/ring.hpp"

namespace ck_bquant::hopper {

template <class Problem, Policy policy>
class PairScaleProducer {
  using Ring = hopper::Ring<Problem, policy>;
  using Loader = PairScaleLoader<typename Problem::B, policy.tile.n / policy.band_rows, policy.band_rows, policy.tile.k,
                                 scale_waves * arch::wave_size>;
  // A batch of stages is loaded at once, as one memory latency for each stage would starve the ring.
  static constexpr int free_registers = policy.loader_registers == 40 ? 8 : 16;
  static constexpr int batch = max(1, min(8, free_registers / Loader::registers));

 public:
  template <class Scheduler>
  static CK_DEVICE void run(const GemmArgs& args, Scheduler scheduler, typename Ring::Control& control, u32 thread) {
    typename Ring::Cursor cursor;
    for (; !scheduler.done(); scheduler.advance()) {
      const Work work = scheduler.work();
      if constexpr (!Scheduler::is_grouped) Loader::prefetch(args, work, work.k, batch, thread);
      arch::wait_for_previous_kernel();
      for (int k = work.k; k < work.k_end;) {
        typename Loader::template Batch<batch> scales;
        arch::pin(thread);  // or each band's address would be kept in a register
        Loader::load(scales, args, work, k, thread);
        Loader::prefetch(args, work, k + batch * policy.tile.k, 2 * batch, thread);
        CK_UNROLL
        for (int s = 0; s < batch; ++s, k += policy.tile.k, cursor.advance()) {
          if (k >= work.k_end) break;
          control.wait_until_empty(cursor);
          Loader::store(scales, s, control[cursor.slot].pair_scales, thread);
          control[cursor.slot].full.arrive_if(true);
        }
      }
    }
  }
};

}  // namespace ck_bquant::hopper
