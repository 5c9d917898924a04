// Runs a function on several threads.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

#include "ck_bquant/arch/cpu/processor.hpp"
#include "ck_bquant/core.hpp"

namespace ck_bquant::cpu {

struct Team {
  int size;
  // Use the process's OpenMP runtime, if it has one. torch's workers spin between its operators, so
  // threads of our own would have to fight them for the cores.
  bool borrows_openmp;

  // Calls `body(argument)` on at most `size` threads, this one included, and waits for them.
  void run(void (*body)(void*), void* argument) const {
    // The entry point that GCC emits for `omp parallel`; LLVM's and Intel's runtimes have it too.
    using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
    if (size == 1) return body(argument);
    static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    if (borrows_openmp && parallel) return parallel(body, argument, size, 0);

    std::vector<std::thread> helpers;
    helpers.reserve(size - 1);
    try {
      for (int i = 1; i < size; ++i) helpers.emplace_back(body, argument);
    } catch (const std::system_error&) {
      // The threads that did start take all the tasks.
    }
    body(argument);
    for (std::thread& helper : helpers) helper.join();
  }

  // Calls `task(member, index)` for each index below `count`; `member` tells the threads apart.
  template <class Task>
  void for_each(i64 count, const Task& task) const {
    std::atomic<int> members = 0;
    std::atomic<i64> next = 0;
    auto work = [&] {
      [[maybe_unused]] const DefaultFloatMode mode;
      const int member = members++;
      for (i64 index = next++; index < count; index = next++) task(member, index);
    };
    if (count == 1) return work();
    run([](void* function) { (*static_cast<decltype(work)*>(function))(); }, &work);
  }
};

}  // namespace ck_bquant::cpu
