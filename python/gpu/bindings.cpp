// Loads compiled kernels and launches them. Python has decided everything else.
//
// This is written in CUDA's names. For ROCm, the build passes it through hipify.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <vector>

#if defined(__HIP_PLATFORM_AMD__)
#include "hip.hpp"
#else
#include "hopper.hpp"
#endif

namespace py = pybind11;

namespace ck_bquant {
namespace {

// Lets a call run on its tensors' device, whichever device the thread has chosen.
class DeviceScope {
 public:
  explicit DeviceScope(driver::Device device) : device(device) {
    driver::get_device()(&previous);
    if (previous != device) driver::set_device()(device);
  }
  ~DeviceScope() {
    if (previous != device) (void)driver::set_device().status_of(previous);
  }
  DeviceScope(const DeviceScope&) = delete;

 private:
  driver::Device device, previous;
};

// Lets a kernel load while a graph is being captured.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { driver::exchange_capture_mode()(&mode); }
  ~RelaxedCaptureScope() { (void)driver::exchange_capture_mode().status_of(&mode); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;

 private:
  std::remove_const_t<decltype(driver::relaxed_capture_mode)> mode = driver::relaxed_capture_mode;
};

// Never unloaded: a captured graph may outlive every Python reference to it.
struct Kernel {
  driver::Device device;
  CUfunction function;

  Kernel(const std::string& code, const std::string& name, int device_index, int max_shared_bytes)
      : device(driver::device_at(device_index)) {
    const DeviceScope on_device(device);
    const RelaxedCaptureScope relaxed;
    // No documentation of HIP's says that it is done with the image once the module has loaded.
    const auto* image = new std::string(code);
    CUmodule module;
    CK_DRIVER(cuModuleLoadData)(&module, image->data());
    CK_DRIVER(cuModuleGetFunction)(&function, module, name.c_str());
    driver::allow_shared_bytes(function, max_shared_bytes);
  }
};

#if defined(__HIP_PLATFORM_AMD__)
using MapFields = py::tuple;

struct HopperLaunch {
  HopperLaunch(unsigned cluster, bool dependent, const std::vector<MapFields>& maps) {
    if (cluster > 1 || dependent || !maps.empty()) throw std::invalid_argument("this launch needs an NVIDIA GPU");
  }
};
#endif

// The fields of Launch in ck_bquant/gpu/launch.py.
class Launch {
 public:
  Launch(const Kernel& kernel, unsigned blocks, unsigned threads, unsigned cluster, unsigned shared_bytes,
         bool dependent, std::string arguments, std::vector<int> pointer_offsets,
         const std::vector<MapFields>& map_fields)
      : kernel(kernel),
        blocks(blocks),
        threads(threads),
        shared_bytes(shared_bytes),
        arguments(std::move(arguments)),
        pointer_offsets(std::move(pointer_offsets)),
        hopper(cluster, dependent, map_fields) {
    if (this->arguments.size() > max_argument_bytes) throw std::length_error("the kernel's arguments are too long");
  }

  void start(std::uintptr_t stream_address, const std::vector<std::uintptr_t>& pointers) const {
    const DeviceScope on_device(kernel.device);
    alignas(64) char filled[max_argument_bytes];
    std::memcpy(filled, arguments.data(), arguments.size());
    for (std::size_t i = 0; i < pointer_offsets.size(); ++i) {
      std::memcpy(filled + pointer_offsets[i], &pointers.at(i), sizeof(void*));
    }
    const auto stream = reinterpret_cast<CUstream>(stream_address);
#if !defined(__HIP_PLATFORM_AMD__)
    if (hopper.is_needed())
      return hopper.start(kernel.function, blocks, threads, shared_bytes, stream, filled, pointers);
#endif
    void* parameters[] = {filled};
    CK_DRIVER(cuLaunchKernel)(kernel.function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, parameters, nullptr);
  }

 private:
  static constexpr std::size_t max_argument_bytes = 2048;
  Kernel kernel;
  unsigned blocks, threads, shared_bytes;
  std::string arguments;
  std::vector<int> pointer_offsets;
  HopperLaunch hopper;
};

}  // namespace

void bind_gpu(py::module_ module) {
  using namespace py::literals;
  // Local, as one process may load both variants.
  py::class_<Kernel>(module, "Kernel", py::module_local())
      .def(py::init<const std::string&, const std::string&, int, int>());
  py::class_<Launch>(module, "Launch", py::module_local())
      .def(py::init<const Kernel&, unsigned, unsigned, unsigned, unsigned, bool, std::string, std::vector<int>,
                    const std::vector<MapFields>&>(),
           "kernel"_a, "blocks"_a, "threads"_a, "cluster"_a, "shared_bytes"_a, "dependent"_a, "arguments"_a,
           "pointer_offsets"_a, "maps"_a)
      .def("start", &Launch::start, py::call_guard<py::gil_scoped_release>());
}

}  // namespace ck_bquant

#if defined(__HIP_PLATFORM_AMD__)
PYBIND11_MODULE(_hip, module) { ck_bquant::bind_gpu(module); }
#endif
