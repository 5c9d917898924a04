// The way into the host wave model, whichever machine it stands for.
#pragma once

#include "ck_bquant/core.hpp"

// The entry point runs a whole grid. It returns null, or a message that says what the kernel did wrong.
#define CK_DEFINE_KERNEL(name, Kernel)                                                                              \
  extern "C" const char* name(const ::ck_bquant::model::Grid* grid) {                                               \
    return ::ck_bquant::model::run(*grid, Kernel::threads, sizeof(Kernel::Args),                                    \
                                   [](const void* args) { Kernel::run(*static_cast<const Kernel::Args*>(args)); }); \
  }

namespace ck_bquant::model {

struct Grid {
  int blocks;
  int threads;
  int cluster;
  int shared_bytes;
  int argument_bytes;
  const u8* arguments;
};

const char* run(const Grid& grid, int kernel_threads, int kernel_argument_bytes, void (*kernel)(const void*));

}  // namespace ck_bquant::model
