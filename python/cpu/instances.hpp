// The kernels of each instruction set. Their sources are compiled once for each, with that set's flags.
#pragma once

#include "ck_bquant/cpu/problem.hpp"
#include "ck_bquant/cpu/threads.hpp"

namespace ck_bquant::cpu {

struct Portable;
struct Avx2;
struct Avx512;
struct Avx512Vnni;
struct Avx512Bf16;

template <class Isa>
void run_gemm(const Problem& problem, const Policy& policy, const Team& team);

template <class Isa>
void run_integer_gemm(const Problem& problem, const Policy& policy, const Team& team);

template <class Isa>
void round_to_int8(const Rounding& job, const Team& team);

}  // namespace ck_bquant::cpu
