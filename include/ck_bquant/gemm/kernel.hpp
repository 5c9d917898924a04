// A kernel is Problem x Pipeline x Scheduler x Epilogue.
#pragma once

#include "ck_bquant/gemm/problem.hpp"

namespace ck_bquant {

// The scheduler says which tiles a block computes, the pipeline sums them, and the epilogue writes them.
template <class Problem, Policy policy, template <class, Policy, class, class> class Pipeline,
          template <Policy> class Scheduler, template <class, Policy> class Epilogue>
using GemmKernel = Pipeline<Problem, policy, Scheduler<policy>, Epilogue<Problem, policy>>;

}  // namespace ck_bquant
