// Makes two groups of waves take turns at the tensor cores.
//
// Left alone they fall into step: their wgmmas finish together, and then both scale and decode while nothing
// multiplies. Turns pay where one group's wgmmas last as long as the other's arithmetic, which FP8 ones do not.
#pragma once

#include "ck_bquant/gemm/hopper/ring.hpp"

namespace ck_bquant::hopper {

// Both groups call begin(), then wait() and pass() in turn equally often, and then end().
template <class Problem, Policy policy>
class Turns {
  using Ring = hopper::Ring<Problem, policy>;
  static constexpr int first_barrier = 8;  // past those of the writers
  static constexpr bool are_taken = Ring::scaling == Scaling::partial_sums && !Ring::is_fp8 &&
                                    policy.waves == 2 * group_waves && policy.tile.m * policy.tile.n >= 128 * 128;

 public:
  static CK_DEVICE void begin() {
    if (group() == 1) pass();
  }
  static CK_DEVICE void wait() {
    if constexpr (are_taken) arch::sync_group(first_barrier + group(), 2 * group_threads);
  }
  static CK_DEVICE void pass() {
    if constexpr (are_taken) arch::arrive_at_group(first_barrier + 1 - group(), 2 * group_threads);
  }
  static CK_DEVICE void end() {
    if (group() == 0) wait();
  }

 private:
  static CK_DEVICE int group() { return arch::wave_index() / group_waves; }
};

}  // namespace ck_bquant::hopper
