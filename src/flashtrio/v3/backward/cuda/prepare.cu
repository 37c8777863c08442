// Before the backward: each query's row terms, and zeros for the sums of dQ. A thread block takes BLOCK_Q queries.
#include "workspace.cuh"

constexpr int THREADS = 256, ROW_LANES = 8, RUNS = HEAD_DIM / 8;  // a run is 8 channels

struct Arguments {  // v3/backward/launch.py packs this
  Workspace workspace;
  const uint4 *out, *dout;                    // out is contiguous
  const float *lse, *dlse;                    // dlse may be null
  u64 batch_stride, row_stride, head_stride;  // of dout, in runs
  int seqlen_q;
};

INLINE float dot(uint4 a, uint4 b, float sum) {
  const u32 left[4] = {a.x, a.y, a.z, a.w}, right[4] = {b.x, b.y, b.z, b.w};
  UNROLL for (int i = 0; i < 4; ++i) {
    float x[2], y[2];
    unpack(left[i], x[0], x[1]), unpack(right[i], y[0], y[1]);
    sum = fmaf(x[1], y[1], fmaf(x[0], y[0], sum));
  }
  return sum;
}

extern "C" __global__ __launch_bounds__(THREADS) void v3_prepare(const __grid_constant__ Arguments args) {
  constexpr int ROWS_AT_ONCE = THREADS / ROW_LANES, ROUNDS = (BLOCK_Q + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
  const Workspace& workspace = args.workspace;
  const Corner at = workspace.corner(blockIdx.x);
  const u32 index = workspace.index(at);
  const u64 first_lse = u64(at.batch * workspace.heads + at.head) * args.seqlen_q + at.row;
  const int rows = min(BLOCK_Q, args.seqlen_q - at.row);

  // All loads come before any store, so that they are in flight together.
  const float lse = threadIdx.x < rows ? args.lse[first_lse + threadIdx.x] : minus_infinity();
  float delta[ROUNDS] = {};
  UNROLL for (int round = 0; round < ROUNDS; ++round) {
    const int row = round * ROWS_AT_ONCE + threadIdx.x / ROW_LANES, token = at.row + min(row, rows - 1);
    const uint4* out = args.out + ((u64(at.batch) * args.seqlen_q + token) * workspace.heads + at.head) * RUNS;
    const uint4* dout = args.dout + at.batch * args.batch_stride + token * args.row_stride + at.head * args.head_stride;
    UNROLL for (int first = 0; first < RUNS; first += ROW_LANES) {
      const int run = first + threadIdx.x % ROW_LANES;
      if (run < RUNS) delta[round] = dot(out[run], dout[run], delta[round]);
    }
  }

  RowTerms& terms = workspace.terms[index];
  UNROLL for (int round = 0; round < ROUNDS; ++round) {
    const int row = round * ROWS_AT_ONCE + threadIdx.x / ROW_LANES;
    UNROLL for (int step = 1; step < ROW_LANES; step *= 2) delta[round] += __shfl_xor_sync(~0u, delta[round], step);
    if (threadIdx.x % ROW_LANES == 0 && row < BLOCK_Q)
      terms.delta[RowTerms::place(row)] = row >= rows ? 0.f : delta[round] - (args.dlse ? args.dlse[first_lse + row] : 0.f);
  }

  const bool empty = lse == minus_infinity(), huge = __syncthreads_or(!empty && fabsf(lse) > HUGE_LSE);
  if (threadIdx.x < BLOCK_Q) {
    const int place = RowTerms::place(threadIdx.x);
    terms.lse[place] = empty ? -lse : lse;
    terms.shift[place] = huge ? 0.f : (empty ? -lse : lse) * LOG2_E;
  }
  if (threadIdx.x < PIECES) terms.huge = huge, workspace.turns[u64(index) * PIECES + threadIdx.x] = 0;
  for (int i = threadIdx.x; i < BLOCK_Q * HEAD_DIM / 4; i += THREADS) workspace.sums_of(index, 0)[i] = {};
}
