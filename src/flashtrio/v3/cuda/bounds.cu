// Turns the caller's cu_seqlens into the table of bounds that Varlen in flashtrio/params.py defines.
//
// One thread block writes the bounds of the queries, and another those of the keys.
#include "seqlen_info.cuh"

constexpr int THREADS = 256;

// v3/arguments.py packs this.
struct Arguments {
  const int* cu_seqlens[2];
  int* bounds;
  int tokens[2];
  int num_sequences;
};

struct Shared {
  int largest[THREADS];
};

extern "C" __global__ __launch_bounds__(THREADS) void v3_bounds(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  const int side = blockIdx.x;
  const int tokens = args.tokens[side];
  const int per_thread = args.num_sequences / THREADS + 1;
  const int begin = threadIdx.x * per_thread;
  const int end = min(begin + per_thread, args.num_sequences + 1);
  auto entry = [&](int i) {
    if (i <= (side == KEYS)) {
      return 0;
    }
    if (i >= args.num_sequences - (side == QUERIES)) {
      return tokens;
    }
    return min(args.cu_seqlens[side][min(max(i - LEADING, 0), args.num_sequences - 2 * LEADING)], tokens);
  };

  // The bounds must never fall, so each is a running maximum. First take the maximum of each thread's entries.
  int largest = 0;
  for (int i = begin; i < end; ++i) {
    largest = max(largest, entry(i));
  }
  memory->largest[threadIdx.x] = largest;
  __syncthreads();
  if (begin >= end) {
    return;
  }

  // Then go through the entries again, starting from the maximum of all earlier threads.
  largest = 0;
  for (int thread = 0; thread < threadIdx.x; ++thread) {
    largest = max(largest, memory->largest[thread]);
  }
  for (int i = begin; i < end; ++i) {
    largest = max(largest, entry(i));
    args.bounds[side * (args.num_sequences + 1) + i] = largest;
  }
}
