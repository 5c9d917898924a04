// The kernels for int8 activations, for the instruction set that the build names in CK_CPU_ISA.
#include CK_CPU_ISA_HEADER
#include "ck_bquant/cpu/gemm.hpp"
#include "ck_bquant/cpu/integer_pipeline.hpp"
#include "ck_bquant/cpu/quantize.hpp"
#include "instances.hpp"

namespace ck_bquant::cpu {

template <>
void run_integer_gemm<CK_CPU_ISA>(const Problem& problem, const Policy& policy, const Team& team) {
  Gemm<CK_CPU_ISA, IntegerRows, IntegerPipeline>::run(problem, policy, team);
}

template <>
void round_to_int8<CK_CPU_ISA>(const Rounding& job, const Team& team) {
  Int8Quantizer<CK_CPU_ISA>::run(job, team);
}

}  // namespace ck_bquant::cpu
