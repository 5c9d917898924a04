// Selects the machine that kernels are built for. Each one provides the same names in ck_bquant::arch.
#pragma once

#if defined(__CUDACC__)
#include "ck_bquant/arch/sm80.hpp"
#else
#include "ck_bquant/arch/model/sm80.hpp"
#endif
