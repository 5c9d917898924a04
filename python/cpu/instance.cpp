// The GEMM for the instruction set that the build names in CK_CPU_ISA and CK_CPU_ISA_HEADER.
#include CK_CPU_ISA_HEADER
#include "ck_bquant/cpu/gemm.hpp"
#include "ck_bquant/cpu/pipeline.hpp"
#include "instances.hpp"

namespace ck_bquant::cpu {

template <>
void run_gemm<CK_CPU_ISA>(const Problem& problem, const Policy& policy, const Team& team) {
  Gemm<CK_CPU_ISA, PackedRows, Pipeline>::run(problem, policy, team);
}

}  // namespace ck_bquant::cpu
