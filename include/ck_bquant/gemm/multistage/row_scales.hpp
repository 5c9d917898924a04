// A thread's share of B's scales, on their way into the ring. They have any strides and dtype, so they travel through
// registers, and have only one stage's time to arrive. From memory, that takes a long stage.
#pragma once

#include "ck_bquant/gemm/multistage/tiling.hpp"
#include "ck_bquant/tile/scale_stream.hpp"

namespace ck_bquant::multistage {

// How far ahead L2 is asked for them, if at all.
template <Policy policy>
inline constexpr int prefetched_stages = policy.tile.m * policy.tile.n * policy.tile.k < (1 << 21) ? 2 : 0;

// A row to a thread.
template <class Problem, Policy policy, Try way>
class RowScales {
  using L = Tiling<Problem, policy>;
  using B = typename L::B;
  static constexpr int rows = L::rings_row_scales ? ceil_div(policy.tile.n, L::threads) : 0;
  using Stream = ScaleStream<B, rows, L::scale_runs, L::scale_k>;

 public:
  using Batch = typename Stream::Batch;

  CK_DEVICE RowScales(const GemmArgs& args, const Work& work, u32 thread)
      : thread(thread), stream([&](int r) {
          const u32 row = min<u32>(r * L::threads + thread, policy.tile.n - 1);
          return WorkWeights<B>{args, work}.scale_cursor(row / L::half_rows, row % L::half_rows, work.k);
        }) {}

  CK_DEVICE void load(Batch& batch) {
    stream.load(batch);
    if constexpr (prefetched_stages<policy> > 0) stream.prefetch(thread, prefetched_stages<policy>);
  }

  CK_DEVICE void store(const Batch& batch, typename L::Stage& stage) {
    CK_UNROLL
    for (int i = 0; i < L::scale_runs * rows; ++i) {
      const int run = i % L::scale_runs, r = i / L::scale_runs;
      auto block = batch.at(run, r);
      if constexpr (way.takes_shortcut) {
        refusals |= !L::Quick::allows(block.scale);
        block.scale = bit_cast<float>(L::Quick::prepared(block.scale));
      } else if constexpr (way.scaling == Scaling::weights && arch::has_bf16_pairs) {
        block.scale = spread_scale<typename B::Scale>(block.scale);
      }
      const u32 row = r * L::threads + thread;
      if ((r + 1) * L::threads <= policy.tile.n || row < policy.tile.n) stage.row_scales[run][row] = block;
    }
  }

  // Whether the shortcut did not allow one of them.
  u32 refusals = 0;

 private:
  u32 thread;
  Stream stream;
};

template <class Problem, Policy policy, Try way>
  requires has_fine_scales<typename Problem::B>
class RowScales<Problem, policy, way> {
  using L = Tiling<Problem, policy>;
  // A thread takes four rows of a step.
  static constexpr int threads = [] {
    int count = L::half_rows / 4 * (policy.tile.k / step_k);
    while (count > L::threads) count /= 2;
    return count;
  }();
  using Stream = FineScaleStream<typename L::B, L::halves, L::half_rows, policy.tile.k, threads, L::half_rows>;

 public:
  using Batch = typename Stream::Batch;
  static constexpr u32 refusals = 0;

  CK_DEVICE RowScales(const GemmArgs& args, const Work& work, u32 thread)
      : thread(thread), stream(args, work, work.k, thread % threads) {}

  CK_DEVICE void load(Batch& batch) {
    stream.load(batch, policy.tile.k);
    if constexpr (prefetched_stages<policy> > 0) stream.prefetch(prefetched_stages<policy> * policy.tile.k);
  }

  CK_DEVICE void store(const Batch& batch, typename L::Stage& stage) const {
    if (threads == L::threads || thread < threads)
      Stream::template store<typename L::Decoded>(batch, stage.row_scales, thread);
  }

 private:
  u32 thread;
  Stream stream;
};

template <class Problem, Policy policy, Try way>
  requires(policy.scaling == Scaling::pairs)
class RowScales<Problem, policy, way> {
  using L = Tiling<Problem, policy>;
  using Loader = PairScaleLoader<typename L::B, L::bands, L::band_rows, policy.tile.k, L::threads>;

 public:
  using Batch = typename Loader::template Batch<1>;
  static constexpr u32 refusals = 0;

  CK_DEVICE RowScales(const GemmArgs& args, const Work& work, u32 thread)
      : args(args), work(work), thread(thread), k(work.k) {}

  CK_DEVICE void load(Batch& batch) {
    Loader::load(batch, args, work, k, only_now(thread));
    k += policy.tile.k;
    if constexpr (prefetched_stages<policy> > 0) Loader::prefetch(args, work, k + policy.tile.k, 1, thread);
  }

  CK_DEVICE void store(const Batch& batch, typename L::Stage& stage) const {
    Loader::store(batch, 0, stage.row_scales, thread);
  }

 private:
  const GemmArgs& args;
  const Work work;
  u32 thread;
  int k;
};

}  // namespace ck_bquant::multistage
