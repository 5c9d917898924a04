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

  // Calls `body(member)` on at most `size` threads, this one included, and waits for them.
  void run(auto body) const {
    std::atomic<int> members = 0;
    auto join = [&] {
      [[maybe_unused]] const DefaultFloatMode mode;
      body(members++);
    };
    start([](void* function) { (*static_cast<decltype(join)*>(function))(); }, &join);
  }

  void start(void (*body)(void*), void* argument) const {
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
};

// Hands out the indices below a count. Each member of a team works through a range of its own, so that what one
// task prefetches serves the next, and then helps with the other ranges.
class Tasks {
 public:
  Tasks(i64 count, int members) : ranges_(members), unfinished_(count) {
    for (int i = 0; i < members; ++i) {
      ranges_[i].next = count * i / members;
      ranges_[i].end = count * (i + 1) / members;
    }
  }

  // Calls `task(index)` until none is left to start.
  void work(int member, auto task) {
    i64 finished = 0;
    for (std::size_t i = 0; i < ranges_.size(); ++i) {
      Range& range = ranges_[(member + i) % ranges_.size()];
      for (i64 index; range.next < range.end && (index = range.next++) < range.end; ++finished) task(index);
    }
    unfinished_ -= finished;
  }

  // Unlike a barrier, this does not wait for members that are late or never started.
  void wait() const {
    for (int spins = 0; unfinished_ != 0; spins += spins < patience) {
      if (spins == patience) std::this_thread::yield();
    }
  }

 private:
  // Some tens of microseconds. A longer wait means that a member has lost its core, and may need this one.
  static constexpr int patience = 1 << 16;

  struct alignas(64) Range {
    std::atomic<i64> next;
    i64 end;
  };

  std::vector<Range> ranges_;
  std::atomic<i64> unfinished_;
};

}  // namespace ck_bquant::cpu
