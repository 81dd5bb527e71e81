// The fibers and their scheduler. Built without sanitizers, which do not follow stack switches.
#include "simt.h"

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

simt::Device simt_device;
simt::Counters simt_counters;

namespace simt {

Index thread_index, block_index, grid_size;
char* shared_memory;

namespace {

constexpr int kMaxThreads = 256, kStackBytes = 128 << 10;

// Saved by __builtin_setjmp, which, unlike swapcontext, makes no system call.
using Context = void* [5];

enum class State { kReady, kAtInstruction, kAtBarrier, kDone };

struct Copy {
  char* target;
  char bytes[16];
  int64_t group;
};

struct Fiber {
  Context context;
  bool started;
  State state;
  Instruction instruction;
  int barrier_id, barrier_threads;
  std::deque<Copy> copies;
  int64_t groups;  // committed so far
};

Fiber fibers[kMaxThreads];
Lane lanes[kMaxThreads];
Context scheduler;
unsigned block_threads;
int64_t block_shared_bytes;
void (*kernel_body)(const void*);
const void* kernel_argument;

Fiber& own_fiber() { return fibers[thread_index.x]; }

[[gnu::noipa]] void jump(Context& to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void switch_to(Context& from, Context& to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void stop(State state) {
  own_fiber().state = state;
  switch_to(own_fiber().context, scheduler);
}

void fiber_main() {
  for (;;) {
    kernel_body(kernel_argument);
    if (!own_fiber().copies.empty()) fail("a thread ended with copies in flight");
    stop(State::kDone);
  }
}

[[gnu::noipa]] void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  own_fiber().started = true;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Until all its lanes are at a barrier or done.
void run_warp(unsigned first) {
  for (;;) {
    for (unsigned lane = 0; lane < 32; ++lane) {
      thread_index.x = first + (simt_device.last_warp_first ? 31 - lane : lane);
      if (own_fiber().state != State::kReady) continue;
      own_fiber().started ? switch_to(scheduler, own_fiber().context) : start_fiber();
    }
    const Fiber& leader = fibers[first];
    for (unsigned thread = first; thread < first + 32; ++thread) {
      const Fiber& fiber = fibers[thread];
      if (fiber.state != leader.state ||
          (leader.state == State::kAtInstruction && fiber.instruction != leader.instruction) ||
          (leader.state == State::kAtBarrier && fiber.barrier_id != leader.barrier_id)) {
        fail("the lanes of a warp diverged at an instruction or barrier that needs them all");
      }
    }
    if (leader.state != State::kAtInstruction) return;
    leader.instruction(lanes + first);
    for (unsigned lane = 0; lane < 32; ++lane) fibers[first + lane].state = State::kReady;
  }
}

void release_if_full(int id, int expected) {
  const auto waits = [&](const Fiber& fiber) {
    return fiber.state == State::kAtBarrier && fiber.barrier_id == id;
  };
  int arrived = 0;
  for (unsigned thread = 0; thread < block_threads; ++thread) arrived += waits(fibers[thread]);
  if (arrived < expected) return;
  for (Fiber& fiber : fibers) {
    if (waits(fiber)) fiber.state = State::kReady;
  }
}

// Always runs the first warp that can move, so it gets as far ahead as the barriers allow.
void run_block() {
  for (unsigned thread = 0; thread < block_threads; ++thread) fibers[thread].state = State::kReady;
  for (unsigned rank = 0; rank < block_threads;) {
    const unsigned first = simt_device.last_warp_first ? block_threads - 32 - rank : rank;
    const Fiber& leader = fibers[first];
    if (leader.state != State::kReady) {
      rank += 32;
      continue;
    }
    run_warp(first);
    if (leader.state == State::kAtBarrier) {
      release_if_full(leader.barrier_id, leader.barrier_threads);
    }
    rank = 0;
  }
  for (unsigned thread = 0; thread < block_threads; ++thread) {
    if (fibers[thread].state != State::kDone) fail("deadlock: not every thread reached a barrier");
  }
}

}  // namespace

void fail(const char* message) {
  fprintf(stderr, "SIMT fault in block (%u, %u), thread %u: %s\n", block_index.x, block_index.y,
          thread_index.x, message);
  _Exit(1);
}

void run_grid(Index grid, unsigned threads, char* shared, int64_t shared_bytes,
              void (*body)(const void*), const void* argument) {
  if (threads % 32 || threads > kMaxThreads) fail("unsupported block size");
  grid_size = grid, block_threads = threads, kernel_body = body, kernel_argument = argument;
  shared_memory = shared, block_shared_bytes = shared_bytes;
  Counters& counters = simt_counters;
  if (counters.launches++ == 0) {
    counters.grid_x = grid.x, counters.grid_y = grid.y;
    counters.threads = threads, counters.shared_bytes = shared_bytes;
  }
  for (block_index.y = 0; block_index.y < grid.y; ++block_index.y) {
    for (block_index.x = 0; block_index.x < grid.x; ++block_index.x) {
      memset(shared, 0xff, shared_bytes);
      const int64_t mmas = counters.mmas;
      run_block();
      ++counters.blocks;
      counters.busy_blocks += counters.mmas > mmas;
    }
  }
}

void barrier(int id, int threads) {
  if (id < 0 || id > 15) fail("a block has 16 barriers");
  own_fiber().barrier_id = id;
  own_fiber().barrier_threads = threads ? threads : block_threads;
  stop(State::kAtBarrier);
}

void copy_async(char* target, const char (&bytes)[16], bool valid) {
  const int64_t offset = target - shared_memory;
  if (offset < 0 || offset + 16 > block_shared_bytes || offset % 16) {
    fail("an asynchronous copy is misaligned or outside shared memory");
  }
  Copy& copy = own_fiber().copies.emplace_back(Copy{target, {}, own_fiber().groups});
  if (valid) memcpy(copy.bytes, bytes, 16);
  memset(target, 0xff, 16);
  simt_counters.copied_bytes += valid ? 16 : 0;
}

void commit_copies() { ++own_fiber().groups; }

void wait_copies(int pending) {
  std::deque<Copy>& copies = own_fiber().copies;
  while (!copies.empty() && copies.front().group < own_fiber().groups - pending) {
    memcpy(copies.front().target, copies.front().bytes, 16);
    copies.pop_front();
  }
}

Lane& own_lane() { return lanes[thread_index.x]; }

void execute(Instruction instruction) {
  own_fiber().instruction = instruction;
  stop(State::kAtInstruction);
}

}  // namespace simt
