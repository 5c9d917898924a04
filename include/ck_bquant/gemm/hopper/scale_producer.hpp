// The waves of the Hopper pipeline that gather scales.
//
// Scales have any dtype, strides and block, which tensor copies cannot follow. These waves read them where they lie,
// and hand the consumers fp32 scales for each run of K.
#pragma once

#include "ck_bquant/gemm/hopper/ring.hpp"
#include "ck_bquant/tile/scale_stream.hpp"

namespace ck_bquant::hopper {

template <class Problem, Policy policy, class Scheduler>
class ScaleProducer {
  using Ring = hopper::Ring<Problem, policy>;
  using B = typename Problem::B;
  using A = conditional<Ring::is_fp8, typename Problem::A, B>;
  static constexpr int threads = scale_waves * arch::wave_size;

  // Each thread takes some rows, or all the bands, and some tokens.
  static constexpr int rows = Ring::has_bands ? Ring::bands : policy.tile.n / threads;
  static constexpr int token_scales_per_run = policy.tile.m / Ring::band_tokens;
  static constexpr int tokens = Ring::is_fp8 ? ceil_div(token_scales_per_run, threads) : 0;

  // A batch of stages is loaded at once, as one memory latency for each stage would starve the ring.
  static constexpr int streams = rows * (B::has_zeros ? 2 : 1) + tokens;
  static constexpr int bookkeeping_registers = 14, most_in_flight = 24;
  static constexpr int free_registers =
      policy.loader_registers ? min(policy.loader_registers - bookkeeping_registers - 2 * streams, most_in_flight)
                              : most_in_flight;
  // Whole fours where they fit, for ScaleStream's wide loads. Short of that, filling every register measured slower.
  static constexpr int affordable = free_registers / (streams * Ring::scale_runs);
  static constexpr int batch = affordable >= 8 ? 8 : affordable >= 4 ? 4 : max(1, affordable - 1 - Ring::is_fp8);
  using RowStream = ScaleStream<B, rows, batch * Ring::scale_runs, Ring::scale_k>;
  using TokenStream = ScaleStream<A, tokens, batch * Ring::scale_runs, Ring::scale_k>;

 public:
  static CK_DEVICE void run(const GemmArgs& args, typename Ring::Control& control, u32 thread) {
    typename Ring::Cursor cursor;
    for (Scheduler scheduler(args); !scheduler.done(); scheduler.advance()) {
      const Work work = scheduler.work();
      RowStream row_stream([&](int r) {
        const u32 first = r * (Ring::has_bands ? Ring::band_rows : threads);
        const u32 row = first % Ring::half_rows + (Ring::has_bands ? 0 : thread);
        return WorkWeights<B>{args, work}.scale_cursor(first / Ring::half_rows, row, work.k);
      });
      TokenStream token_stream([&](int t) {
        return ScaleCursor<A>(args.a_scales, {},
                              {int(work.m + (t * threads + thread) % token_scales_per_run * Ring::band_tokens), work.k},
                              {work.m_end, work.k_end});
      });
      if constexpr (!Scheduler::is_grouped) row_stream.prefetch(args.prefetch_k);
      arch::wait_for_previous_kernel();

      for (int k = work.k; k < work.k_end;) {
        typename RowStream::Batch row_scales;
        typename TokenStream::Batch token_scales;
        row_stream.load(row_scales);
        token_stream.load(token_scales);
        CK_UNROLL
        for (int s = 0; s < batch; ++s, k += policy.tile.k, cursor.advance()) {
          if (k >= work.k_end) break;
          control.wait_until_empty(cursor);
          CK_UNROLL
          for (int run = 0; run < Ring::scale_runs; ++run) {
            publish(control.scales[cursor.slot][run], row_scales, token_scales, s * Ring::scale_runs + run, thread);
          }
          arch::sync_wave();
          control.full[cursor.slot].arrive_if(arch::lane_index() == 0);
        }
      }
    }
  }

 private:
  static CK_DEVICE void publish(typename Ring::Scales& scales, const typename RowStream::Batch& row_scales,
                                const typename TokenStream::Batch& token_scales, int run, u32 thread) {
    const auto row_scale = [&](int r) {
      auto block = row_scales.at(run, r);
      if constexpr (Ring::is_fp8) block.scale *= fp8_factor<typename B::Element>;
      return block;
    };
    CK_UNROLL
    for (int r = 0; r < rows && !Ring::has_bands; ++r) scales.row(r * threads + thread) = row_scale(r);
    CK_UNROLL
    for (int t = 0; t < tokens; ++t) {
      if (token_scales_per_run % threads != 0 && t * threads + thread >= token_scales_per_run) break;
      CK_UNROLL
      for (int band = 0; band < Ring::bands; ++band) {
        scales.token(band, t * threads + thread % threads) =
            token_scales.at(run, t).scale * (Ring::has_bands ? row_scale(band).scale : 1);
      }
    }
  }
};

}  // namespace ck_bquant::hopper
