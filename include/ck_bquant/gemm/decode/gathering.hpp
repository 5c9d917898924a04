// Act-order for one token, inside the decode pipeline: column k of A is column `order[k]` of the token in memory.
//
// The block keeps the whole token in shared memory, and each wave fills its own stages from there.
#pragma once

#include "ck_bquant/gemm/scheduler.hpp"

namespace ck_bquant::decode {

// K is at most `most_columns`.
template <int most_columns>
struct Gathering {
  template <auto policy, int width>
  class Scheduler : public BalancedScheduler<policy, width> {
   public:
    static constexpr int gathered_columns = most_columns;

    // ck_bquant/gpu/gemm/gathering.py mirrors this struct.
    struct Args {
      typename BalancedScheduler<policy, width>::Args pieces;
      const u32* order;  // contiguous, and on 16 bytes
    };

    CK_DEVICE Scheduler(const GemmArgs& gemm, const Args& args) : BalancedScheduler<policy, width>(gemm, args.pieces) {}
  };
};

// For any other scheduler, the pipeline copies its tokens itself.
template <auto policy, class Scheduler>
struct Gatherer {
  static constexpr int shared_bytes = 0;

  CK_DEVICE Gatherer(const GemmArgs&, const typename Scheduler::Args&, u8*, int) {}
  CK_DEVICE void fetch_token() const {}
  CK_DEVICE void await_token() const {}
  CK_DEVICE void fetch_next(int) {}
  CK_DEVICE void fill(int, u8*) const {}
};

template <auto policy, class Scheduler>
  requires(Scheduler::gathered_columns > 0)
class Gatherer<policy, Scheduler> {
  static constexpr int per_lane = policy.tile.k / arch::wave_size, threads = policy.waves * arch::wave_size;
  static constexpr int turn_k = policy.waves * policy.tile.k, chunk = 8, line = 32;
  using Columns = Vector<u32, per_lane>;
  static_assert(policy.tile.m == 1);

 public:
  // A chunk of zeros follows the token, and stands for every column that is past its end.
  static constexpr int shared_bytes = (Scheduler::gathered_columns + chunk) * sizeof(u16);

  CK_DEVICE Gatherer(const GemmArgs& gemm, const typename Scheduler::Args& args, u8* memory, int wave)
      : gemm(gemm),
        order(args.order),
        token(reinterpret_cast<u16*>(memory)),
        next_k(wave * policy.tile.k + arch::lane_index() * per_lane) {
    const int first = (arch::block_index() * threads + arch::thread_index()) * line;
    if (first < gemm.k) arch::prefetch_to_l2(order + first);
  }

  // Before the stages' first copies.
  CK_DEVICE void fetch_token() const {
    for (int k = arch::thread_index() * chunk; k <= gemm.k; k += threads * chunk)
      arch::copy_async(token + k, gemm.a.at<const u16>(0, 0) + k, k < gemm.k);
    arch::commit_copies();
  }
  CK_DEVICE void await_token() const {
    arch::wait_for_copies<policy.stages>();
    arch::sync_block();
  }

  CK_DEVICE void fetch_next(int stage) {
    CK_UNROLL
    for (u32& column : columns[stage].values) column = gemm.k;
    if (next_k < gemm.k) columns[stage] = view_as<Columns>(order + next_k);
    next_k += turn_k;
  }

  CK_DEVICE void fill(int stage, u8* tile) const {
    Vector<u32, per_lane / 2> pairs;
    const auto value = [&](int i) -> u32 { return token[min<u32>(columns[stage][i], gemm.k)]; };
    CK_UNROLL
    for (int i = 0; i < per_lane; i += 2) pairs[i / 2] = arch::permute_bytes(value(i), value(i + 1), 0x5410);
    view_as<decltype(pairs)>(tile + arch::lane_index() * sizeof(pairs)) = pairs;
  }

 private:
  const GemmArgs& gemm;
  const u32* order;
  u16* token;
  int next_k;
  Columns columns[policy.stages];
};

}  // namespace ck_bquant::decode
