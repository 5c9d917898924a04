#include <pybind11/pybind11.h>

namespace ck_bquant {
void bind_cpu(pybind11::module_) {}
}  // namespace ck_bquant
