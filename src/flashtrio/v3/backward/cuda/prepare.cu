// Before the backward: each query's terms, and zeros for the sums of dQ. A thread block takes BLOCK_Q queries.
#include "low_bits.cuh"
#include "workspace.cuh"

constexpr int THREADS = 256, ROW_LANES = 8, RUNS = OUT_CHANNELS / 8;  // a run is 8 channels

struct Arguments {  // v3/backward/launch.py packs this
  Workspace workspace;
  Sequences sequences;
  LowBits low_bits;                           // its data may be null
  const uint4 *out, *dout;                    // out is contiguous
  const float *lse, *dlse;                    // dlse may be null
  float* deltas;                              // null, or where to leave a copy
  u64 batch_stride, row_stride, head_stride;  // of dout, in runs
  float inverse_unit;
};

// Adds O . dO over one run. `group` has the low bits of two runs, and `second` says which of them this is.
INLINE float dot(uint4 out, uint4 dout, bool has_low_bits, uint4 group, bool second, float sum) {
  const u32 left[4] = {out.x, out.y, out.z, out.w};
  const u32 right[4] = {dout.x, dout.y, dout.z, dout.w};
  const u32 words[4] = {group.x, group.y, group.z, group.w};
  UNROLL for (int i = 0; i < 4; ++i) {
    float x[2], y[2];
    unpack(left[i], x[0], x[1]), unpack(right[i], y[0], y[1]);
    UNROLL for (int side = 0; side < 2; ++side) {
      x[side] = has_low_bits ? LowBits::restored(x[side], words[i] >> 16 * second, side) : x[side];
    }
    sum = fmaf(x[1], y[1], fmaf(x[0], y[0], sum));
  }
  return sum;
}

extern "C" __global__ __launch_bounds__(THREADS) void v3_prepare(const __grid_constant__ Arguments args) {
  constexpr int ROWS_AT_ONCE = THREADS / ROW_LANES, ROUNDS = BLOCK_Q / ROWS_AT_ONCE;
  static_assert(BLOCK_Q % ROWS_AT_ONCE == 0);
  auto row_of = [](int round) { return int(round * ROWS_AT_ONCE + threadIdx.x / ROW_LANES); };
  const Workspace& workspace = args.workspace;
  const Place slot = workspace.place(blockIdx.x), at = args.sequences.locate(QUERIES, slot, BLOCK_Q);
  const Span queries = args.sequences.span(QUERIES, at.batch);
  const u32 index = workspace.index(slot);
  const u64 first_lse = u64(slot.batch * workspace.heads + at.head) * args.sequences.seqlen_q;
  const int first_token = queries.start() + at.rank * BLOCK_Q, rows = min(BLOCK_Q, queries.length - at.rank * BLOCK_Q);

  // All loads come before any store, so that they are in flight together.
  const bool has_low_bits = args.low_bits.data;
  const uint4* low_bits = args.low_bits.of_head(slot.batch, workspace.heads, at.head, args.sequences.seqlen_q);
  float lse[ROUNDS], delta[ROUNDS];
  UNROLL for (int round = 0; round < ROUNDS; ++round) {
    const int token = max(first_token + min(row_of(round), rows - 1), 0);  // a slot may have no rows
    lse[round] = args.lse[first_lse + token];
    delta[round] = args.dlse && threadIdx.x % ROW_LANES == 0 ? -args.dlse[first_lse + token] : 0.f;
    const uint4* out = args.out + ((u64(slot.batch) * args.sequences.seqlen_q + token) * workspace.heads + at.head) * RUNS;
    const uint4* dout = args.dout + slot.batch * args.batch_stride + token * args.row_stride + at.head * args.head_stride;
    UNROLL for (int first = 0; first < RUNS; first += ROW_LANES) {
      const int run = first + threadIdx.x % ROW_LANES;
      if (run < RUNS) {
        const uint4 group = has_low_bits ? low_bits[u64(run / 2) * args.sequences.seqlen_q + token] : uint4{};
        delta[round] = dot(out[run], dout[run], has_low_bits, group, run % 2, delta[round]);
      }
    }
  }

  bool unusual = READS_TERMS;
  UNROLL for (int round = 0; round < ROUNDS; ++round) {
    UNROLL for (int step = 1; step < ROW_LANES; step *= 2) delta[round] += __shfl_xor_sync(~0u, delta[round], step);
    if (row_of(round) >= rows) lse[round] = minus_infinity(), delta[round] = 0.f;
    unusual |= !(fabsf(delta[round]) < 0x1p127f) || !(fabsf(lse[round]) <= HUGE_LSE || lse[round] == minus_infinity());
  }
  unusual = __syncthreads_or(unusual);

  // A row without weights is wholly masked, or lies past the end. Its term must be finite, and outweigh any score.
  Terms& terms = workspace.terms[index];
  if (const int term = threadIdx.x % ROW_LANES; term <= DELTA) UNROLL for (int round = 0; round < ROUNDS; ++round) {
    const bool empty = lse[round] == minus_infinity();
    const float plain = term == DELTA ? delta[round] : empty ? -lse[round] : lse[round];
    const float scaled = term == DELTA ? plain : empty ? 0x1p126f : plain * args.inverse_unit;
    terms.minus[row_of(round)][term] = Split::of(unusual ? 0.f : -scaled);
    if (unusual) workspace.plain_terms[index].of[term][row_of(round)] = plain;
    if (args.deltas && term == DELTA && row_of(round) < rows) args.deltas[first_lse + first_token + row_of(round)] = plain;
  }
  if (threadIdx.x < PIECES) terms.unusual = unusual, workspace.turns[u64(index) * PIECES + threadIdx.x] = 0;
  for (int i = threadIdx.x; i < BLOCK_Q * HEAD_DIM / 4; i += THREADS) workspace.sums_of(index, 0)[i] = {};
}
