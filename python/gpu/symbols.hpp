// Driver functions are looked up at run time, so that importing needs no GPU.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

// The driver's function of this name and declaration, found on first use.
#define CK_DRIVER(name)                                                 \
  ([]() -> const auto& {                                                \
    static const ::ck_bquant::driver::Call<decltype(name)> call(#name); \
    return call;                                                        \
  }())

namespace ck_bquant::driver {

// From cuda.hpp or hip.hpp.
inline void* library();
inline std::string describe(int status);

inline void* symbol(const char* name) {
  void* const handle = library();
  void* address = handle ? dlsym(handle, name) : nullptr;
  if (!address) throw std::runtime_error(std::string("no GPU driver with ") + name + " was found");
  return address;
}

template <class Function>
class Call;

// A driver function that throws where the driver returns an error.
template <class Result, class... Parameters>
class Call<Result(Parameters...)> {
 public:
  explicit Call(const char* name) : name(name), function(reinterpret_cast<Result (*)(Parameters...)>(symbol(name))) {}

  Result status_of(Parameters... arguments) const noexcept { return function(arguments...); }

  void operator()(Parameters... arguments) const {
    if (const int status = status_of(arguments...)) throw std::runtime_error(name + (" failed: " + describe(status)));
  }

 private:
  const char* name;
  Result (*function)(Parameters...);
};

}  // namespace ck_bquant::driver
