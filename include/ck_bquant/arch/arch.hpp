// Selects the machine that kernels are built for. Each one provides the same names in ck_bquant::arch.
#pragma once

// The generation of AMD's CDNA. A build for the wave model sets it itself.
#if defined(__gfx942__)
#define CK_CDNA 3
#elif defined(__gfx950__)
#define CK_CDNA 4
#elif defined(__HIP__)
#error "expected gfx942 or gfx950"
#endif

#if defined(CK_CDNA)
#include "ck_bquant/arch/cdna.hpp"
#elif defined(__CUDACC__)
#include "ck_bquant/arch/sm80.hpp"
#else
#include "ck_bquant/arch/model/sm80.hpp"
#endif
