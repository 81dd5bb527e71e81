// A SIMT machine on the CPU: every thread of a block is a fiber.
//
// It is as unkind as a GPU may be. A warp runs alone until a barrier stops it, an asynchronous
// copy spoils its target at once and lands only at its wait, and shared memory starts as NaN.
#pragma once

#include <cstdint>

namespace simt {

struct Index {
  unsigned x, y, z;
};

// Python sets the first and reads the second, as arrays of int64.
struct Device {
  int64_t num_sms, shared_bytes_per_sm, last_warp_first;
};

struct Counters {
  int64_t mmas, copied_bytes, fragment_loads, bank_conflicts;
  int64_t launches, blocks, busy_blocks;  // a busy block ran an MMA
  int64_t grid_x, grid_y, threads, shared_bytes;  // of the first launch
};

extern Index thread_index, block_index, grid_size;
extern char* shared_memory;

// Runs `body(argument)` in every thread. `shared` should be an allocation of its own, so that
// AddressSanitizer guards its ends.
void run_grid(Index grid, unsigned threads, char* shared, int64_t shared_bytes,
              void (*body)(const void*), const void* argument);

[[noreturn]] void fail(const char* message);

void barrier(int id, int threads);  // 0 threads: the whole block
void copy_async(char* target, const char (&bytes)[16], bool valid);
void commit_copies();
void wait_copies(int pending);

// A lane's operands and results in an instruction of the whole warp.
struct Lane {
  uint32_t a[4], b[2];
  float c[4];
  const char* address;
  uint32_t result[4];
};

using Instruction = void (*)(Lane* lanes);

Lane& own_lane();
// Returns once all 32 lanes have come with the same instruction, and it has run.
void execute(Instruction instruction);

}  // namespace simt

extern "C" {
extern simt::Device simt_device;
extern simt::Counters simt_counters;

// instructions.cpp
void simt_shuffle(simt::Lane* lanes);
void simt_any(simt::Lane* lanes);
void simt_load_fragment(simt::Lane* lanes);
void simt_ldmatrix_x4_trans(simt::Lane* lanes);
void simt_mma_f16(simt::Lane* lanes);
void simt_mma_bf16(simt::Lane* lanes);
float simt_to_float(uint16_t bits, bool bf16);
uint16_t simt_round(float value, bool bf16);
}
