// Stands in for HIP's runtime, or with no platform named for NVIDIA's driver, and prints what it is asked.
#include <cstdint>
#include <cstdio>
#include <utility>

#if defined(__HIP_PLATFORM_AMD__)
#include <hip/hip_runtime_api.h>
#define EITHER(hip, cuda) hip
#else
#define EITHER(hip, cuda) cuda
#endif

using Status = EITHER(hipError_t, int);
using Device = EITHER(int, std::intptr_t);
using Mode = EITHER(hipStreamCaptureMode, int);
using Module = EITHER(hipModule_t, void*);
using Function = EITHER(hipFunction_t, void*);
using Stream = EITHER(hipStream_t, void*);

static Device current_device;
static Mode current_mode;

template <class... Values>
static Status say(const char* format, Values... values) {
  std::printf(format, values...);
  std::printf(" on device %d in mode %d\n", int(current_device), int(current_mode));
  std::fflush(stdout);
  return {};
}

extern "C" {

Status EITHER(hipGetDevice, cuCtxGetCurrent)(Device* device) { return *device = current_device, Status{}; }
Status EITHER(hipSetDevice, cuCtxSetCurrent)(Device device) { return current_device = device, Status{}; }
Status EITHER(hipThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode)(Mode* mode) {
  return std::swap(*mode, current_mode), Status{};
}
Status EITHER(hipModuleLoadData, cuModuleLoadData)(Module*, const void* image) { return say("load %s", image); }
Status EITHER(hipModuleGetFunction, cuModuleGetFunction)(Function*, Module, const char* name) {
  return *name ? say("find %s", name) : Status(500);
}
Status EITHER(hipModuleLaunchKernel, cuLaunchKernel)(Function, unsigned x, unsigned y, unsigned z, unsigned thread_x,
                                                     unsigned thread_y, unsigned thread_z, unsigned shared,
                                                     Stream stream, void** parameters, void**) {
  const long* arguments = static_cast<long*>(parameters[0]);
  return say("launch %ux%ux%u of %ux%ux%u, %u shared, stream %p, arguments %ld %ld", x, y, z, thread_x, thread_y,
             thread_z, shared, stream, arguments[0], arguments[1]);
}
void report() { say("end"); }

#if defined(__HIP_PLATFORM_AMD__)
const char* hipGetErrorString(Status) { return "not found"; }
#else
Status cuGetErrorString(Status, const char** message) { return *message = "not found", 0; }
Status cuDeviceGet(int* device, int index) { return *device = index, 0; }
Status cuDevicePrimaryCtxRetain(Device* context, int device) { return *context = device, 0; }
Status cuFuncSetAttribute(Function, int, int) { return 0; }

struct Config {
  unsigned grid[3], block[3], shared;
  Stream stream;
  const unsigned (*attributes)[18];
  unsigned count;
};
Status cuLaunchKernelEx(const Config* c, Function function, void** parameters, void** extra) {
  for (unsigned i = 0; i < c->count; ++i) say("attribute %u is %u", c->attributes[i][0], c->attributes[i][2]);
  return cuLaunchKernel(function, c->grid[0], c->grid[1], c->grid[2], c->block[0], c->block[1], c->block[2], c->shared,
                        c->stream, parameters, extra);
}
Status cuTensorMapEncodeTiled(void*, int type, unsigned, void* data, const std::uint64_t* shape) {
  return say("map of type %d at %p, %lu wide", type, data, shape[0]);
}
#endif
}
