// Runs a grid: clusters one after another, and the lanes of a cluster as fibers.
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <string>

#include "ck_bquant/arch/model/machine.hpp"

namespace ck_bquant::model {

Cluster cluster;
Lane* self;

namespace {

constexpr int max_threads = 1024;
constexpr int max_cluster = 8;
constexpr int max_shared_bytes = (wave_size == 64 ? 160 : 227) << 10;
constexpr int max_argument_bytes = 4096;
constexpr int stack_bytes = 256 << 10;
constexpr int guard_bytes = 256 << 10;

void (*running_kernel)(const void*);
jmp_buf scheduler_context, failure_context;
std::string failure;
u32 round_number;

// Memory between two ranges that fault. It is kept for later grids.
u8* allocate_guarded(int bytes) {
  void* mapping = mmap(nullptr, bytes + 2 * guard_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) fail("the host is out of memory");
  u8* memory = static_cast<u8*>(mapping) + guard_bytes;
  if (mprotect(memory, bytes, PROT_READ | PROT_WRITE) != 0) fail("the host is out of memory");
  return memory;
}

// _setjmp saves no signal mask, so unlike swapcontext it makes no system call.
[[gnu::noinline]] void switch_context(jmp_buf from, jmp_buf to) {
  if (_setjmp(from) == 0) _longjmp(to, 1);
}

// A fiber runs one thread of each cluster in turn, and outlives the grid unless that fails.
struct Fiber {
  u8* stack = nullptr;
  bool idle = false;
  jmp_buf context;
};
Fiber fibers[max_cluster * max_threads];
Fiber* starting_fiber;

void fiber_main() {
  Fiber& fiber = *starting_fiber;
  while (true) {
    fiber.idle = true;
    switch_context(fiber.context, scheduler_context);
    fiber.idle = false;
    running_kernel(cluster.grid.arguments);
    exit_thread();
  }
}

[[gnu::noinline]] void start(Fiber& fiber) {
  if (!fiber.stack) fiber.stack = allocate_guarded(stack_bytes);
  ucontext_t context;
  getcontext(&context);
  // Stacks that all start on a page boundary would compete for the same cache sets.
  const int stagger = (&fiber - fibers) % 61 * 320;
  context.uc_stack = {.ss_sp = fiber.stack, .ss_flags = 0, .ss_size = size_t(stack_bytes - stagger)};
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  starting_fiber = &fiber;
  if (_setjmp(scheduler_context) == 0) setcontext(&context);
}

// Shared memory ends as close to a guard as its alignment allows.
u8* poisoned_shared_memory(int rank) {
  constexpr int capacity = 256 << 10;
  static u8* memories[max_cluster];
  if (!memories[rank]) memories[rank] = allocate_guarded(capacity);
  const int bytes = ceil_div(cluster.grid.shared_bytes, 1024) * 1024;
  return static_cast<u8*>(std::memset(memories[rank] + capacity - bytes, poison, bytes));
}

void set_up_cluster(const Grid& grid, int first_block) {
  cluster = {.grid = grid, .live_threads = grid.cluster * grid.threads};
  cluster.blocks.resize(grid.cluster);
  for (int rank = 0; rank < grid.cluster; ++rank) {
    Block& block = cluster.blocks[rank];
    block = {.index = first_block + rank, .rank = rank, .live_threads = grid.threads};
    block.shared = poisoned_shared_memory(rank);
    block.waves.resize(grid.threads / wave_size);
    for (int thread = 0; thread < grid.threads; ++thread) {
      Fiber& fiber = fibers[rank * grid.threads + thread];
      if (!fiber.idle) start(fiber);
      Wave& wave = block.waves[thread / wave_size];
      wave.lanes[thread % wave_size] = {.block = &block, .wave = &wave, .thread = thread, .context = &fiber.context};
    }
  }
}

bool can_run(const Lane& lane) {
  return !lane.exited && (!lane.sleep.word || (*lane.sleep.word & lane.sleep.mask) != lane.sleep.value);
}

// Runs a wave until all its lanes are stuck, and tells whether any moved.
bool run_wave(Wave& wave, bool backwards) {
  for (bool moved_before = false;; moved_before = true) {
    bool moved = false;
    for (int i = 0; i < wave_size; ++i) {
      Lane& lane = wave.lanes[backwards ? wave_size - 1 - i : i];
      if (!can_run(lane)) continue;
      self = &lane;
      switch_context(scheduler_context, *lane.context);
      self = nullptr;
      moved = true;
    }
    if (!moved) return moved_before;
  }
}

std::string describe_sleep(const Lane& lane) {
  if (lane.exited) return "exited";
  std::string text = lane.sleep.reason;
  for (const auto& [address, barrier] : lane.block->mbarriers) {
    if (lane.sleep.word != &barrier.phase) continue;
    text += " at " + std::to_string(address) + ", whose phase " + std::to_string(barrier.phase) + " lacks " +
            std::to_string(barrier.missing_arrivals) + " arrivals and " + std::to_string(barrier.missing_bytes) +
            " bytes";
  }
  return text;
}

[[noreturn]] void report_deadlock() {
  std::string report;
  for (const Block& block : cluster.blocks) {
    std::string previous;
    for (const Wave& wave : block.waves) {
      for (const Lane& lane : wave.lanes) {
        const std::string state = describe_sleep(lane);
        if (state == previous) continue;
        report += "\n  block " + std::to_string(block.index) + ", from thread " + std::to_string(lane.thread) + ": ";
        report += previous = state;
      }
    }
  }
  fail("deadlock%s", report.c_str());
}

// A race shows in only one of the two orders, so clusters take turns.
void run_cluster(bool backwards) {
  std::vector<Wave*> waves;
  for (Block& block : cluster.blocks) {
    for (Wave& wave : block.waves) waves.push_back(&wave);
  }
  if (backwards) std::reverse(waves.begin(), waves.end());
  while (cluster.live_threads > 0) {
    bool moved = false;
    ++round_number;
    for (Wave* wave : waves) moved |= run_wave(*wave, backwards);
    if (!moved && !land_awaited_transfers()) report_deadlock();
  }
}

void check_grid(const Grid& grid, int kernel_threads, int kernel_argument_bytes) {
  if (grid.threads != kernel_threads || grid.threads % wave_size != 0 || grid.threads > max_threads) {
    fail("a launch of %d threads, for a kernel of %d", grid.threads, kernel_threads);
  }
  if (grid.cluster < 1 || grid.cluster > max_cluster || grid.blocks < 1 || grid.blocks % grid.cluster != 0) {
    fail("a launch of %d blocks in clusters of %d", grid.blocks, grid.cluster);
  }
  if (grid.shared_bytes > max_shared_bytes) fail("a launch with %d bytes of shared memory", grid.shared_bytes);
  if (grid.argument_bytes != kernel_argument_bytes || grid.argument_bytes > max_argument_bytes) {
    fail("a launch with %d bytes of arguments, for a kernel that takes %d", grid.argument_bytes, kernel_argument_bytes);
  }
}

// While it lives, a kernel's faults fail the run and not the process.
class FaultHandlers {
 public:
  FaultHandlers() {
    static u8 memory[64 << 10];
    const stack_t stack{.ss_sp = memory, .ss_flags = 0, .ss_size = sizeof(memory)};
    sigaltstack(&stack, &previous_stack_);
    struct sigaction action{};
    action.sa_sigaction = handle;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP}) sigaction(number, &action, &previous_[number]);
  }
  ~FaultHandlers() {
    for (const auto& [number, action] : previous_) sigaction(number, &action, nullptr);
    sigaltstack(&previous_stack_, nullptr);
  }

 private:
  static void handle(int number, siginfo_t* info, void*) {
    if (number == SIGFPE) fail("integer division by zero");
    // Instances are built with the compiler's alignment checks, which trap.
    if (number == SIGILL || number == SIGTRAP) fail("a misaligned load or store");
    fail("an access outside any buffer, at %p", info->si_addr);
  }

  stack_t previous_stack_;
  std::map<int, struct sigaction> previous_;
};

[[gnu::noinline]] void run_grid(Grid grid) {
  alignas(128) static u8 arguments[max_argument_bytes];
  grid.arguments = static_cast<u8*>(std::memcpy(arguments, grid.arguments, grid.argument_bytes));
  for (int index = 0; index < grid.blocks / grid.cluster; ++index) {
    set_up_cluster(grid, index * grid.cluster);
    run_cluster(index % 2 == 1);
  }
}

}  // namespace

void fail(const char* format, ...) {
  static char message[8192];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof(message), format, arguments);
  va_end(arguments);
  failure = message;
  if (self)
    failure += " (block " + std::to_string(self->block->index) + ", thread " + std::to_string(self->thread) + ")";
  self = nullptr;
  _longjmp(failure_context, 1);
}

void sleep_while(const Sleep& sleep) {
  self->sleep = sleep;
  if (!can_run(*self)) switch_context(*self->context, scheduler_context);
  self->sleep = {};
}

void give_way() {
  // The rest of this round reaches only the waves after this one.
  for (int i = 0; i < 2; ++i) sleep_while({"giving way", &round_number, ~0u, round_number});
}

const char* run(const Grid& grid, int kernel_threads, int kernel_argument_bytes, void (*kernel)(const void*)) {
  const FaultHandlers handlers;
  if (_setjmp(failure_context) != 0) return failure.c_str();
  check_grid(grid, kernel_threads, kernel_argument_bytes);
  running_kernel = kernel;
  run_grid(grid);
  return nullptr;
}

}  // namespace ck_bquant::model
