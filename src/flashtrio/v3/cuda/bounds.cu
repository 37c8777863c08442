// From the caller's cu_seqlens to the table of bounds that flashtrio/sequences.py defines. A thread block takes a side.
#include "sequences.cuh"

constexpr int THREADS = 256;

struct Arguments {  // v3/arguments.py packs this
  const int* cu_seqlens[2];
  int* bounds;
  int tokens[2], rows;
};

struct Shared { int largest[THREADS]; };

extern "C" __global__ __launch_bounds__(THREADS) void v3_bounds(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  const int side = blockIdx.x, tokens = args.tokens[side], each = args.rows / THREADS + 1;
  const int begin = threadIdx.x * each, end = min(begin + each, args.rows + 1);
  auto entry = [&](int i) {
    if (i <= (side == KEYS)) return 0;
    if (i >= args.rows - (side == QUERIES)) return tokens;
    return min(args.cu_seqlens[side][min(max(i - LEADING, 0), args.rows - 2 * LEADING)], tokens);
  };

  // A running maximum: of each thread's entries, then of the threads before it.
  int largest = 0;
  for (int i = begin; i < end; ++i) largest = max(largest, entry(i));
  memory->largest[threadIdx.x] = largest;
  __syncthreads();
  if (begin >= end) return;
  largest = 0;
  for (int thread = 0; thread < threadIdx.x; ++thread) largest = max(largest, memory->largest[thread]);
  for (int i = begin; i < end; ++i) args.bounds[side * (args.rows + 1) + i] = largest = max(largest, entry(i));
}
