// The part of the model that is the same for every kernel. It is compiled once, and each kernel links its own copy.
#define RUNTIME
#include "cuda.h"
#include "tensor_cores.h"

#define inline  // kernels call these from outside
#include "ptx.h"
#undef inline

using namespace model;

Index threadIdx, blockIdx, gridDim;
alignas(1024) static char shared_memory[227 * 1024];
char* model::shared_base = shared_memory;

size_t __cvta_generic_to_shared(const void* pointer) { return static_cast<const char*>(pointer) - shared_base + SHARED_START; }

uint64_t model::shuffle(uint64_t value, unsigned source) {
  struct { uint64_t sent, received; unsigned source; } mine{value, 0, source};
  across_warp(mine, [](auto& lanes) { for (auto lane : lanes) lane->received = lanes[lane->source]->sent; });
  return mine.received;
}

unsigned __ballot_sync(unsigned, bool holds) {
  unsigned votes = unsigned(holds) << lane();
  across_warp(votes, [](auto& lanes) {
    unsigned all = 0;
    for (unsigned* lane : lanes) all |= *lane;
    for (unsigned* lane : lanes) *lane = all;
  });
  return votes;
}

void __syncthreads() { ptx::bar_sync(0, threads.size()); }

bool __syncthreads_or(bool holds) {
  static bool any;
  any = false, __syncthreads(), any |= holds, __syncthreads();
  holds = any, __syncthreads();
  return holds;
}

extern "C" [[gnu::visibility("default")]] unsigned last_matrix_wavefronts() { return matrix_wavefronts; }

// Runs the blocks one after another. Returns what went wrong, if anything did.
const char* model::launch(void (*kernel)(), unsigned blocks, unsigned count, unsigned shared_bytes) {
  if (shared_bytes > sizeof(shared_memory)) return "too much shared memory";
  shared_size = shared_bytes, gridDim.x = blocks, matrix_wavefronts = 0, fault.clear();
  for (blockIdx.x = 0; blockIdx.x < blocks && fault.empty(); ++blockIdx.x) {
    std::memset(shared_memory, 0xff, shared_bytes);
    mbarriers.clear(), stores.assign(count, {}), copies.assign(count, {}), matmuls.assign(count, {});
    run_block(count, [kernel] {
      kernel();
      require(stores[threadIdx.x].all_but(0).empty(), "it ended before its stores had left");
    });
  }
  return fault.c_str();
}
