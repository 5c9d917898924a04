// The counterpart of cuda.hpp, for what hipify cannot translate or would translate to a deprecated call.
#pragma once

#include <hip/hip_runtime_api.h>

#include "symbols.hpp"

namespace ck_bquant::driver {

// Streams and pointers belong to the copy of HIP that torch has loaded, which need not be the system's. A look-up in
// torch's library goes on into those that it depends on.
inline void* library() { return dlopen("libc10_hip.so", RTLD_NOW | RTLD_NOLOAD); }

inline std::string describe(int status) { return CK_DRIVER(hipGetErrorString).status_of(hipError_t(status)); }

using Device = int;

inline Device device_at(int index) { return index; }
inline const auto& get_device() { return CK_DRIVER(hipGetDevice); }
inline const auto& set_device() { return CK_DRIVER(hipSetDevice); }

inline constexpr hipStreamCaptureMode relaxed_capture_mode = hipStreamCaptureModeRelaxed;
inline const auto& exchange_capture_mode() { return CK_DRIVER(hipThreadExchangeStreamCaptureMode); }

// A block may take all of LDS without asking.
inline void allow_shared_bytes(hipFunction_t, int) {}

}  // namespace ck_bquant::driver
