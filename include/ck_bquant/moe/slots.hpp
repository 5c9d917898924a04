// Schedulers that let the decode pipeline run a layer of few tokens without sorting them, as two kernels in all.
//
// Each slot is a GEMM of one row, and the matrix between the two kernels has a row for each slot, in their order.
#pragma once

#include "ck_bquant/gemm/scheduler.hpp"
#include "ck_bquant/moe/expert_map.hpp"

namespace ck_bquant::moe {

// ck_bquant/gpu/moe/slots.py mirrors this struct.
struct SlotArgs {
  TensorView ids, weights;  // [tokens, top_k]
  int experts;
  ExpertMap map;
};

// `MapEntry` is as for ExpertMap.
template <class Id, class Weight, int top_k, class MapEntry, bool weights_on_input>
struct Slots {
  // For gate and up: a block takes one tile of one slot.
  template <auto policy, int width>
  class Apart : public OneWorkAtATime {
   public:
    using Args = SlotArgs;
    static constexpr bool is_grouped = true;

    CK_DEVICE Apart(const GemmArgs& gemm, const Args& args) {
      // Neighbouring blocks take the same tile, so slots that name the same expert meet in L2.
      const u32 slots = gemm.m * top_k, slot = u32(arch::block_index()) % slots;
      const int n = u32(arch::block_index()) / slots * width;
      arch::wait_for_previous_kernel();
      found = work_of(gemm, args, slot / top_k, slot % top_k, n, width);
      found.m = slot, found.m_end = slot + 1, found.a_shift = slot / top_k - slot;
      if constexpr (weights_on_input) stored_weight = *args.weights.at<const Weight>(slot / top_k, slot % top_k);
    }

    // Nothing reads the row of a slot that names no expert.
    CK_DEVICE bool done() const { return found.group == Work::no_group; }
    CK_DEVICE Work work() const { return found; }
    CK_DEVICE float token_factor() const
      requires weights_on_input
    {
      return widen(stored_weight);
    }

   private:
    Work found;
    Weight stored_weight;
  };

  // For down: a block takes one tile of a token, with a team of waves on each slot, and so combines as it adds up.
  // The routing is read ahead of the wait. It was complete before the first kernel let this one start.
  template <auto policy, int width>
  class Combined {
   public:
    using Args = SlotArgs;
    static constexpr bool is_grouped = false, combines = true;
    static constexpr int team_waves = policy.waves / top_k;
    static_assert(team_waves * top_k == policy.waves);

    CK_DEVICE Combined(const GemmArgs& gemm, const Args& args) {
      const int token = u32(arch::block_index()) % gemm.m, choice = u32(arch::wave_index()) / team_waves;
      arch::drop_stale_reads();
      stored_weight = *args.weights.at<const Weight>(token, choice);
      found = work_of(gemm, args, token, choice, u32(arch::block_index()) / gemm.m * width, width);
      found.a_shift = token * (top_k - 1) + choice;
    }

    CK_DEVICE bool done() const { return false; }
    CK_DEVICE Work work() const { return found; }
    CK_DEVICE float weight() const {
      return found.group == Work::no_group ? 0 : weights_on_input ? 1 : widen(stored_weight);
    }

   private:
    Work found;
    Weight stored_weight;
  };

 private:
  static CK_DEVICE Work work_of(const GemmArgs& gemm, const SlotArgs& args, int token, int choice, int n, int width) {
    const auto id = args.map.local<MapEntry>(*args.ids.at<const Id>(token, choice));
    const bool is_expert = id >= 0 && id < args.experts;
    return {.m = token,
            .m_end = token + 1,
            .n = n,
            .n_end = min(gemm.n, n + width),
            .k = 0,
            .k_end = is_expert ? gemm.k : 0,
            .group = is_expert ? int(id) : Work::no_group};
  }
};

}  // namespace ck_bquant::moe
