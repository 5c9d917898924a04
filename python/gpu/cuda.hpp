// What the launcher needs of NVIDIA's driver. It is declared here, so that building needs no toolkit.
#pragma once

#include "symbols.hpp"

using CUresult = int;
using CUdevice = int;
using CUcontext = void*;
using CUmodule = void*;
using CUfunction = void*;
using CUstream = void*;

CUresult cuGetErrorString(CUresult, const char**);
CUresult cuDeviceGet(CUdevice*, int);
CUresult cuDevicePrimaryCtxRetain(CUcontext*, CUdevice);
CUresult cuCtxGetCurrent(CUcontext*);
CUresult cuCtxSetCurrent(CUcontext);
CUresult cuThreadExchangeStreamCaptureMode(int*);
CUresult cuModuleLoadData(CUmodule*, const void*);
CUresult cuModuleGetFunction(CUfunction*, CUmodule, const char*);
CUresult cuFuncSetAttribute(CUfunction, int, int);
CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream,
                        void**, void**);

namespace ck_bquant::driver {

inline void* library() { return dlopen("libcuda.so.1", RTLD_NOW); }

inline std::string describe(int status) {
  const char* message = nullptr;
  CK_DRIVER(cuGetErrorString).status_of(status, &message);
  return message ? message : std::to_string(status);
}

using Device = CUcontext;

inline Device device_at(int index) {
  CUdevice device;
  CUcontext context;
  CK_DRIVER(cuDeviceGet)(&device, index);
  CK_DRIVER(cuDevicePrimaryCtxRetain)(&context, device);
  return context;
}
inline const auto& get_device() { return CK_DRIVER(cuCtxGetCurrent); }
inline const auto& set_device() { return CK_DRIVER(cuCtxSetCurrent); }

inline constexpr int relaxed_capture_mode = 2;
inline const auto& exchange_capture_mode() { return CK_DRIVER(cuThreadExchangeStreamCaptureMode); }

inline void allow_shared_bytes(CUfunction function, int bytes) {
  constexpr int max_dynamic_shared_bytes_attribute = 8;
  CK_DRIVER(cuFuncSetAttribute)(function, max_dynamic_shared_bytes_attribute, bytes);
}

}  // namespace ck_bquant::driver
