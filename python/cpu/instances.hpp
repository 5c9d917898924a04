// The GEMM of each instruction set. instance.cpp is compiled once for each, with that set's flags.
#pragma once

#include "ck_bquant/cpu/problem.hpp"
#include "ck_bquant/cpu/threads.hpp"

namespace ck_bquant::cpu {

struct Portable;
struct Avx2;
struct Avx512;
struct Avx512Bf16;

template <class Isa>
void run_gemm(const Problem& problem, const Policy& policy, const Team& team);

}  // namespace ck_bquant::cpu
