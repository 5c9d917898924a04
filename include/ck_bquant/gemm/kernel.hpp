// A kernel is Problem x Pipeline x Scheduler x Epilogue.
#pragma once

#include "ck_bquant/gemm/epilogue.hpp"
#include "ck_bquant/gemm/scheduler.hpp"
#include "ck_bquant/gemm/transposed_epilogue.hpp"

namespace ck_bquant {

// The scheduler says which tiles a block computes, the pipeline sums them, and the epilogue finishes them.
template <class Problem, auto policy, template <class, auto, class, class> class Pipeline,
          template <auto, int> class Scheduler, template <class, auto> class Epilogue>
using GemmKernel =
    Pipeline<Problem, policy, Scheduler<policy, policy.tile.n / halves_of_b<Problem>>, Epilogue<Problem, policy>>;

}  // namespace ck_bquant
