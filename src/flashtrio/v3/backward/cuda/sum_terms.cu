// Adds up the dK and the dV of work tiles that have shared a GQA group or a head's queries. Each wrote a term.
//
// A thread takes one run of 8 channels, of dK if it comes before `dk.runs` and of dV otherwise.
#include "base.cuh"

constexpr int THREADS = 256;

// v3/backward/key_tiles.py packs these.
struct Gradient {
  const uint4* terms;  // (rows, num_terms, row_runs)
  uint4* sum;          // (rows, row_runs)
  u64 runs;
  u32 row_runs;
};

struct Arguments {
  Gradient dk, dv;
  u32 num_terms;
};

extern "C" __global__ __launch_bounds__(THREADS) void v3_sum_terms(const __grid_constant__ Arguments args) {
  const u64 thread = u64(blockIdx.x) * THREADS + threadIdx.x;
  const bool of_dk = thread < args.dk.runs;
  const Gradient& gradient = of_dk ? args.dk : args.dv;
  const u64 run = of_dk ? thread : thread - args.dk.runs;
  if (run >= gradient.runs) {
    return;
  }
  const uint4* terms = gradient.terms + run + run / gradient.row_runs * (args.num_terms - 1) * gradient.row_runs;
  float sum[8] = {};
  _Pragma("unroll 4") for (u32 term = 0; term < args.num_terms; ++term) {
    float x[8];
    unpack(terms[term * gradient.row_runs], x);
    UNROLL
    for (int i = 0; i < 8; ++i) {
      sum[i] += x[i];
    }
  }
  gradient.sum[run] = pack_run(sum);
}
