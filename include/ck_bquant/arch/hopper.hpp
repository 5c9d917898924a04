// What the Hopper pipeline needs beyond arch.hpp, on the GPU or on the host wave model.
#pragma once

#include "ck_bquant/arch/arch.hpp"

#if defined(__CUDACC__)
#include "ck_bquant/arch/sm90.hpp"
#include "ck_bquant/arch/wgmma.hpp"
#else
#include "ck_bquant/arch/model/sm90.hpp"
#endif
