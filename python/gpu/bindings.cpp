// Loads compiled kernels and launches them. Python has decided everything else.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <vector>

#include "driver.hpp"
#include "tensor_map.hpp"

namespace py = pybind11;

namespace ck_bquant {
namespace {

using driver::api;

// Never unloaded: a captured graph may outlive every Python reference to it.
struct Kernel {
  driver::Handle context, function;

  Kernel(const std::string& code, const std::string& name, int device_index, int max_shared_bytes) {
    int device;
    api().get_device(&device, device_index);
    api().retain_primary_context(&context, device);
    const driver::ContextScope on_device(context);
    const driver::RelaxedCaptureScope relaxed;
    driver::Handle module;
    api().load_module(&module, code.data());
    api().get_function(&function, module, name.c_str());
    api().set_function_attribute(function, driver::max_dynamic_shared_bytes_attribute, max_shared_bytes);
  }
};

using MapFields = std::tuple<int, int, int, decltype(TensorMapRecipe::shape), decltype(TensorMapRecipe::pitches),
                             decltype(TensorMapRecipe::box), int>;

// The fields of Launch in ck_bquant/gpu/launch.py.
class Launch {
 public:
  Launch(const Kernel& kernel, unsigned blocks, unsigned threads, unsigned cluster, unsigned shared_bytes,
         bool dependent, std::string arguments, std::vector<int> pointer_offsets,
         const std::vector<MapFields>& map_fields)
      : kernel(kernel),
        config{{blocks, 1, 1}, {threads, 1, 1}, shared_bytes, nullptr, nullptr, 0},
        arguments(std::move(arguments)),
        pointer_offsets(std::move(pointer_offsets)) {
    if (this->arguments.size() > max_argument_bytes) throw std::length_error("the kernel's arguments are too long");
    if (cluster > 1) attributes.push_back({driver::LaunchAttribute::cluster_dimension, {cluster, 1, 1}});
    if (dependent) attributes.push_back({driver::LaunchAttribute::programmatic_stream_serialization, {1}});
    for (const auto& fields : map_fields) maps.push_back(std::make_from_tuple<TensorMapRecipe>(fields));
  }

  void start(std::uintptr_t stream, const std::vector<std::uintptr_t>& pointers) {
    const driver::ContextScope on_device(kernel.context);
    alignas(64) char filled[max_argument_bytes];
    std::memcpy(filled, arguments.data(), arguments.size());
    for (std::size_t i = 0; i < pointer_offsets.size(); ++i) {
      std::memcpy(filled + pointer_offsets[i], &pointers.at(i), sizeof(void*));
    }
    for (const auto& map : maps) map.encode(filled + map.offset, reinterpret_cast<void*>(pointers.at(map.pointer)));

    driver::LaunchConfig launch = config;
    launch.stream = reinterpret_cast<driver::Handle>(stream);
    launch.attributes = attributes.data();
    launch.attribute_count = attributes.size();
    void* parameters[] = {filled};
    api().launch(&launch, kernel.function, parameters, nullptr);
  }

 private:
  static constexpr std::size_t max_argument_bytes = 2048;
  Kernel kernel;
  driver::LaunchConfig config;
  std::string arguments;
  std::vector<int> pointer_offsets;
  std::vector<driver::LaunchAttribute> attributes;
  std::vector<TensorMapRecipe> maps;
};

}  // namespace

void bind_gpu(py::module_ module) {
  using namespace py::literals;
  py::class_<Kernel>(module, "Kernel").def(py::init<const std::string&, const std::string&, int, int>());
  py::class_<Launch>(module, "Launch")
      .def(py::init<const Kernel&, unsigned, unsigned, unsigned, unsigned, bool, std::string, std::vector<int>,
                    const std::vector<MapFields>&>(),
           "kernel"_a, "blocks"_a, "threads"_a, "cluster"_a, "shared_bytes"_a, "dependent"_a, "arguments"_a,
           "pointer_offsets"_a, "maps"_a)
      .def("start", &Launch::start, py::call_guard<py::gil_scoped_release>());
}

}  // namespace ck_bquant
