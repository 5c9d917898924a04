// ck_bquant._native.cpu. It trusts its caller: ck_bquant.cpu hands it validated problems only.
#include <pybind11/pybind11.h>

#include <cstdint>
#include <string>
#include <vector>

#include "instances.hpp"

namespace py = pybind11;

namespace ck_bquant::cpu {
namespace {

struct Instance {
  std::string name;
  void (*run)(const Problem&, const Policy&, const Team&);
};

// Best first.
std::vector<Instance> supported_instances() {
  std::vector<Instance> instances;
#if defined(__x86_64__)
  if (supports_avx512_bf16()) instances.push_back({"avx512_bf16", run_gemm<Avx512Bf16>});
  if (supports_avx512()) instances.push_back({"avx512", run_gemm<Avx512>});
  if (supports_avx2()) instances.push_back({"avx2", run_gemm<Avx2>});
#endif
  instances.push_back({"portable", run_gemm<Portable>});
  return instances;
}

// A planned GEMM that lacks only its addresses.
struct Kernel {
  Instance instance;
  Problem planned;
  Policy policy;

  using Address = std::uintptr_t;
  void run(Address a, Address codes, Address scales, Address zeros, Address outer_scales, Address bias, Address out,
           int threads, bool borrows_openmp) const {
    Problem problem = planned;
    problem.a.data = reinterpret_cast<u8*>(a);
    problem.b.codes.data = reinterpret_cast<u8*>(codes);
    problem.b.scales.data = reinterpret_cast<u8*>(scales);
    problem.b.zeros.data = reinterpret_cast<u8*>(zeros);
    problem.b.outer_scales.data = reinterpret_cast<u8*>(outer_scales);
    problem.bias.data = reinterpret_cast<u8*>(bias);
    problem.out.data = reinterpret_cast<u8*>(out);
    instance.run(problem, policy, {threads, borrows_openmp});
  }
};

// The enumerator whose name is `name`, given all names in order.
template <class Enum>
Enum named(const std::string& name, std::initializer_list<const char*> names) {
  int value = 0;
  for (const char* candidate : names) {
    if (name == candidate) return Enum(value);
    ++value;
  }
  throw py::value_error("the CPU kernels do not know " + name);
}

template <class T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

Matrix matrix(py::handle plan, const char* name) {
  const py::object operand = plan.attr(name);
  return {
      named<Dtype>(field<std::string>(operand, "dtype"), {"bf16", "fp16", "fp32", "e4m3", "e5m2", "e8m0", "uint8"}),
      field<i64>(operand, "row_stride"),
      field<i64>(operand, "column_stride"),
  };
}

Weight weight(py::handle plan) {
#define CK_NAME(name) #name,
  const auto element = named<Element>(field<std::string>(plan, "element"), {CK_FOR_EACH_ELEMENT(CK_NAME)});
#undef CK_NAME
  return {
      element,
      visit_element(element,
                    []<class Code>(Code) { return packing_of<conditional<is_squeezed<Code>, FieldOf<Code>, Code>>; }),
      visit_element(element, []<class Code>(Code) { return implied_zero_of<Code>; }),
      named<CodeLayout>(field<std::string>(plan, "layout"),
                        {"packed_along_k", "packed_along_n", "panels", "transposed_panels"}),
      field<i64>(plan, "block_k"),
      field<i64>(plan, "block_n"),
      matrix(plan, "codes"),
      matrix(plan, "scales"),
      matrix(plan, "zeros"),
      matrix(plan, "outer_scales"),
  };
}

Kernel make_kernel(py::handle plan) {
  const auto name = field<std::string>(plan, "instruction_set");
  for (const Instance& instance : supported_instances()) {
    if (instance.name != name) continue;
    return {
        instance,
        {field<i64>(plan, "m"), field<i64>(plan, "n"), field<i64>(plan, "k"), matrix(plan, "a"), weight(plan),
         matrix(plan, "bias"), matrix(plan, "out")},
        {field<bool>(plan, "folds_scales"), field<int>(plan, "max_fused_rows"), field<int>(plan, "task_rows"),
         field<int>(plan, "task_panels"), field<i64>(plan, "chunk_rows")},
    };
  }
  throw py::value_error("this CPU cannot run " + name);
}

}  // namespace
}  // namespace ck_bquant::cpu

namespace ck_bquant {

void bind_cpu(py::module_ module) {
  module.attr("PANEL_N") = cpu::panel_n;
  module.attr("SEGMENT_K") = cpu::segment_k;
  module.def("instruction_sets", [] {
    py::list names;
    for (const cpu::Instance& instance : cpu::supported_instances()) names.append(instance.name);
    return names;
  });
  py::class_<cpu::Kernel>(module, "Kernel")
      .def(py::init(&cpu::make_kernel), py::arg("plan"))
      .def("run", &cpu::Kernel::run, py::call_guard<py::gil_scoped_release>());
}

}  // namespace ck_bquant
