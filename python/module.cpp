// The native module. It takes pointers and strides, so it links neither libtorch nor a GPU driver.
#include <pybind11/pybind11.h>

namespace ck_bquant {
void bind_cast(pybind11::module_ module);
void bind_cpu(pybind11::module_ module);
void bind_gpu(pybind11::module_ module);
}  // namespace ck_bquant

PYBIND11_MODULE(_native, module) {
  ck_bquant::bind_cast(module.def_submodule("cast", "Conversions on the CPU"));
  ck_bquant::bind_cpu(module.def_submodule("cpu", "CPU kernels"));
  ck_bquant::bind_gpu(module.def_submodule("gpu", "The GPU kernel launcher"));
}
