// The few CUDA driver calls that the launcher makes. They are looked up at run time, so that building needs no
// toolkit and importing needs no GPU.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace ck_bquant::driver {

using Handle = void*;  // a context, module, function or stream

struct LaunchAttribute {
  enum Id : int { cluster_dimension = 4, programmatic_stream_serialization = 6 };
  Id id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

inline constexpr int max_dynamic_shared_bytes_attribute = 8;
inline constexpr int relaxed_capture_mode = 2;

inline void* symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* address = library ? dlsym(library, name) : nullptr;
  if (!address) throw std::runtime_error(std::string("no NVIDIA driver with ") + name + " was found");
  return address;
}

// A driver function that throws where the driver returns an error.
template <class... Parameters>
class Call {
 public:
  explicit Call(const char* name) : name(name), function(reinterpret_cast<int (*)(Parameters...)>(symbol(name))) {}

  int status_of(Parameters... arguments) const noexcept { return function(arguments...); }

  void operator()(Parameters... arguments) const {
    const int status = status_of(arguments...);
    if (status == 0) return;
    const char* message = nullptr;
    reinterpret_cast<int (*)(int, const char**)>(symbol("cuGetErrorString"))(status, &message);
    throw std::runtime_error(std::string(name) + " failed: " + (message ? message : std::to_string(status)));
  }

 private:
  const char* name;
  int (*function)(Parameters...);
};

struct Api {
  Call<int*, int> get_device{"cuDeviceGet"};
  Call<Handle*, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  Call<Handle*> get_context{"cuCtxGetCurrent"};
  Call<Handle> set_context{"cuCtxSetCurrent"};
  Call<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Call<Handle*, const void*> load_module{"cuModuleLoadData"};
  Call<Handle*, Handle, const char*> get_function{"cuModuleGetFunction"};
  Call<Handle, int, int> set_function_attribute{"cuFuncSetAttribute"};
  Call<const LaunchConfig*, Handle, void**, void**> launch{"cuLaunchKernelEx"};
};

inline const Api& api() {
  static const Api instance;
  return instance;
}

// Makes a context current, so that a call runs on its tensors' device whichever device the thread has chosen.
class ContextScope {
 public:
  explicit ContextScope(Handle context) : context(context) {
    api().get_context(&previous);
    if (previous != context) api().set_context(context);
  }
  ~ContextScope() {
    if (previous != context) api().set_context.status_of(previous);
  }
  ContextScope(const ContextScope&) = delete;

 private:
  Handle context, previous;
};

// Lets a kernel load while a graph is being captured.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { api().exchange_capture_mode(&mode); }
  ~RelaxedCaptureScope() { api().exchange_capture_mode.status_of(&mode); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;

 private:
  int mode = relaxed_capture_mode;
};

}  // namespace ck_bquant::driver
