// The waves of the Hopper pipeline that gather scales, where B has fine ones.
#pragma once

#include "ck_bquant/gemm/hopper/ring.hpp"

namespace ck_bquant::hopper {

template <class Problem, Policy policy>
class FineScaleProducer {
  using Ring = hopper::Ring<Problem, policy>;
  static constexpr int threads = scale_waves * arch::wave_size, tile_k = policy.tile.k;
  using Stream = FineScaleStream<typename Problem::B, Ring::halves, Ring::half_rows, tile_k, threads, threads>;
  // The stages that are on their way in registers. As many again are on their way to L2.
  static constexpr int ahead = Stream::words <= 2 ? 4 : Stream::words <= 8 ? 2 : 1;

 public:
  template <class Scheduler>
  static CK_DEVICE void run(const GemmArgs& args, Scheduler scheduler, typename Ring::Control& control, u32 thread) {
    typename Ring::Cursor cursor;
    for (; !scheduler.done(); scheduler.advance()) {
      const Work work = scheduler.work();
      Stream stream(args, work, work.k, thread);
      CK_UNROLL_BY(1)
      for (int s = 0; s < 2 * ahead; ++s) stream.prefetch(s * tile_k);
      arch::wait_for_previous_kernel();

      typename Stream::Batch batches[ahead];
      CK_UNROLL
      for (int s = 0; s < ahead; ++s) stream.load(batches[s], tile_k);
      for (int k = work.k; k < work.k_end;) {
        CK_UNROLL
        for (int s = 0; s < ahead; ++s, k += tile_k, cursor.advance()) {
          if (k >= work.k_end) break;
          control.wait_until_empty(cursor);
          Stream::template store<typename Ring::Token>(batches[s], control[cursor.slot].fine_scales(), thread);
          control[cursor.slot].full.arrive_if(true);
          stream.prefetch(ahead * tile_k);
          stream.load(batches[s], tile_k);
        }
      }
    }
  }
};

}  // namespace ck_bquant::hopper
