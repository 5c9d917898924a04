// Only an epilogue, for sums that another GEMM has left in memory. They are A, in fp32, and B is not read.
#pragma once

#include "ck_bquant/gemm/problem.hpp"
#include "ck_bquant/tile/strided_loader.hpp"

namespace ck_bquant {

namespace finish {

struct Policy : WithoutClusters {
  TileShape tile;
  int waves;
  int terms;  // neighbouring rows of sums that belong to one token; see quant/split_rows.hpp
};

}  // namespace finish

template <class Problem, auto policy, class Scheduler, class Epilogue>
class FinishPipeline {
  static constexpr int halves = Epilogue::halves, tokens = policy.tile.m, terms = policy.terms;
  using Pair = Vector<float, 2>;

 public:
  struct Args {
    GemmArgs gemm;
    typename Scheduler::Args schedule;
  };
  static constexpr int threads = policy.waves * arch::wave_size, blocks_per_sm = 1, shared_bytes = 0;
  static_assert(policy.tile.n == 2 * threads * halves);

  static CK_DEVICE void run(const Args& all) {
    const GemmArgs& args = all.gemm;
    arch::let_next_kernel_start();
    arch::wait_for_previous_kernel();
    for (Scheduler scheduler(args, all.schedule); !scheduler.done(); scheduler.advance()) {
      const Work work = scheduler.work();
      const int row = 2 * arch::thread_index();
      const Epilogue epilogue(args, work, row);
      Pair sums[tokens][halves][terms];
      CK_UNROLL
      for (int i = 0; i < tokens * halves * terms; ++i) {
        const int token = i / terms / halves, half = i / terms % halves, start = half * args.n;
        sums[token][half][i % terms] = load_run<float, 2>(
            args.a, {(work.m + token) * terms + i % terms, start + work.n + row}, {work.m_end * terms, start + args.n});
      }
      CK_UNROLL
      for (int token = 0; token < tokens; ++token)
        epilogue.store_token(args, work, token, total(sums[token][0]), total(sums[token][halves - 1]));
    }
  }

 private:
  // Where the first term has met an infinite weight, the second may have the other sign, or be NaN.
  static CK_DEVICE Pair total(const Pair (&parts)[terms]) {
    Pair sum = parts[0];
    CK_UNROLL
    for (int i = 0; i < 2 && terms > 1; ++i) {
      if ((bit_cast<u32>(sum[i]) & fp32_infinity_bits) != fp32_infinity_bits) sum[i] += parts[terms - 1][i];
    }
    return sum;
  }
};

}  // namespace ck_bquant
