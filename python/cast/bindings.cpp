// Casts contiguous arrays on the CPU's threads.
#include <pybind11/pybind11.h>

#include "ck_bquant/cpu/threads.hpp"
#include "loops.hpp"

namespace py = pybind11;

namespace ck_bquant {
namespace {

constexpr i64 run_size = 2048;  // floats that stay in L1 between the two loops
constexpr i64 values_worth_a_thread = 16 * run_size;

void cast_array(const std::string& from_type, const std::string& to_type, const std::string& rule, std::uintptr_t from,
                std::uintptr_t to, i64 count, int threads, bool borrows_openmp) {
  const cpu::Widen widen = cpu::find_widen(from_type);
  const cpu::Narrow narrow = cpu::find_narrow(to_type, rule);
  if (!widen || !narrow) throw std::invalid_argument("no cast from " + from_type + " to " + to_type + " by " + rule);
  const cpu::Team team{int(max<i64>(min<i64>(threads, count / values_worth_a_thread), 1)), borrows_openmp};
  cpu::Tasks runs(ceil_div(count, run_size), team.size);
  team.run([&](int member) {
    float values[run_size];
    runs.work(member, [&](i64 run) {
      const i64 first = run * run_size;
      const int length = int(min(run_size, count - first));
      widen(reinterpret_cast<const void*>(from), first, length, values);
      narrow(values, first, length, reinterpret_cast<void*>(to));
    });
  });
}

}  // namespace

void bind_cast(py::module_ module) { module.def("run", cast_array, py::call_guard<py::gil_scoped_release>()); }

}  // namespace ck_bquant
