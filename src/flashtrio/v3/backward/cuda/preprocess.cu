// The backward's preprocess writes each query's LSE and delta into the workspace, and zeroes any sums of dQ.
//
// A thread block takes one m_block. ROW_LANES threads share a query, and each reads runs of 8 channels.
#include "low_bits.cuh"
#include "workspace.cuh"

constexpr int THREADS = 256;
constexpr int ROW_LANES = 8;
constexpr int RUNS = OUT_CHANNELS / 8;

// v3/backward/workspace.py packs this.
struct Arguments {
  Workspace workspace;
  Seqlens seqlens;
  LowBits low_bits;  // Its data may be null.
  const uint4* out;  // contiguous
  const uint4* dout;
  const float* lse;
  const float* dlse;                          // It may be null.
  float* deltas;                              // null, or where to leave a copy of delta
  u64 batch_stride, row_stride, head_stride;  // of dout, in runs
  float inverse_unit;
};

// Returns `sum` plus O . dO over one run. The arguments between are those of LowBits::unpack_run().
INLINE float dot(uint4 out, uint4 dout, bool has_low_bits, uint4 group, bool second, float sum) {
  float x[8], y[8];
  LowBits::unpack_run(out, has_low_bits, group, second, x);
  LowBits::unpack_run(dout, false, {}, false, y);
  UNROLL
  for (int i = 0; i < 8; ++i) {
    sum = fmaf(x[i], y[i], sum);
  }
  return sum;
}

extern "C" __global__ __launch_bounds__(THREADS) void v3_preprocess(const __grid_constant__ Arguments args) {
  constexpr int ROWS_AT_ONCE = THREADS / ROW_LANES;
  constexpr int ROUNDS = BLOCK_Q / ROWS_AT_ONCE;
  static_assert(BLOCK_Q % ROWS_AT_ONCE == 0);
  auto row_of = [](int round) { return int(round * ROWS_AT_ONCE + threadIdx.x / ROW_LANES); };
  const Workspace& workspace = args.workspace;
  // Neighbouring thread blocks take neighbouring heads, which usually lie side by side.
  const u32 rank = blockIdx.x / workspace.num_heads;
  const BlockCoord slot = {int(rank / workspace.num_m_blocks), int(blockIdx.x % workspace.num_heads),
                           int(rank % workspace.num_m_blocks)};
  const BlockCoord at = args.seqlens.locate(QUERIES, slot, BLOCK_Q);
  const Span queries = args.seqlens.span(QUERIES, at.batch);
  const u32 index = workspace.index(slot);
  const u64 first_lse = u64(slot.batch * workspace.num_heads + at.head) * args.seqlens.seqlen_q;
  const int first_token = queries.start() + at.block * BLOCK_Q;
  const int rows = min(BLOCK_Q, queries.length - at.block * BLOCK_Q);

  // Load the LSE, and sum this thread's share of delta. All loads come before any store, to be in flight together.
  const bool has_low_bits = args.low_bits.data;
  const uint4* low_bits = args.low_bits.of_head(slot.batch, workspace.num_heads, at.head, args.seqlens.seqlen_q);
  float lse[ROUNDS];
  float delta[ROUNDS];
  UNROLL
  for (int round = 0; round < ROUNDS; ++round) {
    const int token = max(first_token + min(row_of(round), rows - 1), 0);  // A slot may have no rows.
    lse[round] = args.lse[first_lse + token];
    delta[round] = args.dlse && threadIdx.x % ROW_LANES == 0 ? -args.dlse[first_lse + token] : 0.f;
    const uint4* out =
        args.out + ((u64(slot.batch) * args.seqlens.seqlen_q + token) * workspace.num_heads + at.head) * RUNS;
    const uint4* dout =
        args.dout + slot.batch * args.batch_stride + token * args.row_stride + at.head * args.head_stride;
    UNROLL
    for (int first = 0; first < RUNS; first += ROW_LANES) {
      const int run = first + threadIdx.x % ROW_LANES;
      if (run < RUNS) {
        const uint4 group = has_low_bits ? low_bits[u64(run / 2) * args.seqlens.seqlen_q + token] : uint4{};
        delta[round] = dot(out[run], dout[run], has_low_bits, group, run % 2, delta[round]);
      }
    }
  }

  // Sum delta over the row's threads, and decide whether the block needs the float32 fallback of lse_delta.cuh.
  bool fallback = THREADS_SUBTRACT;
  UNROLL
  for (int round = 0; round < ROUNDS; ++round) {
    UNROLL
    for (int step = 1; step < ROW_LANES; step *= 2) {
      delta[round] += __shfl_xor_sync(~0u, delta[round], step);
    }
    if (row_of(round) >= rows) {
      lse[round] = minus_infinity();
      delta[round] = 0.f;
    }
    fallback |= !(fabsf(delta[round]) < 0x1p127f) || !(fabsf(lse[round]) <= HUGE_LSE || lse[round] == minus_infinity());
  }
  fallback = __syncthreads_or(fallback);

  // One thread of each row writes the LSE, and another delta. A row without weights is wholly masked, or lies past the
  // end. In the operand its LSE must be finite, and larger than any score.
  LseDeltaOperand& operand = workspace.lse_delta_operand[index];
  const int which = threadIdx.x % ROW_LANES;
  if (which <= DELTA) {
    UNROLL
    for (int round = 0; round < ROUNDS; ++round) {
      const bool is_empty = lse[round] == minus_infinity();
      const float value = which == DELTA ? delta[round] : is_empty ? -lse[round] : lse[round];
      const float scaled = which == DELTA ? value : is_empty ? 0x1p126f : value * args.inverse_unit;
      operand.minus[row_of(round)][which] = Bfloat16x3::of(fallback ? 0.f : -scaled);
      if (fallback) {
        workspace.lse_delta_float32[index].of[which][row_of(round)] = value;
      }
      if (args.deltas && which == DELTA && row_of(round) < rows) {
        args.deltas[first_lse + first_token + row_of(round)] = value;
      }
    }
  }

  // Write the flag, and zero the semaphores and the sums.
  if (threadIdx.x < PIECES) {
    operand.fallback = fallback;
    workspace.dq_semaphores[u64(index) * PIECES + threadIdx.x] = 0;
  }
  if (threadIdx.x == 0) {
    workspace.progress[index] = {};
  }
  const u32 first_to_zero = gridDim.x - workspace.num_sums;
  if (index >= first_to_zero && has_sums(args.seqlens.info(at.batch), at.block)) {
    for (int i = threadIdx.x; i < BLOCK_Q * HEAD_DIM / 4; i += THREADS) {
      workspace.dq_accum_of(index - first_to_zero, 0)[i] = {};
    }
  }
}
