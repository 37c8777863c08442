// The backward's preprocess writes each query's LSE and delta into the workspace, and zeroes any sums of dQ.
//
// A team of threads takes one m_block at a time. ROW_LANES threads share a query, and each reads runs of 8 channels.
//
// While all SMs run this kernel, they wait for HBM. A few SMs alone get three times the bandwidth each. So in a large
// call it prepares only the heads that the main kernel starts with. Its LATE variant then prepares the others on a few
// SMs, while the main kernel runs on the rest, and counts the m_blocks that it has finished in the workspace's
// Progress.
#include "bulk.cuh"
#include "low_bits.cuh"
#include "workspace.cuh"

constexpr int THREADS = LATE ? 768 : 256;
constexpr int TEAM = LATE ? 32 : THREADS;  // Warps that never meet keep the most loads in flight.
constexpr int ROW_LANES = 8;
constexpr int RUNS = OUT_CHANNELS / 8;
constexpr int LANE_RUNS = (RUNS + ROW_LANES - 1) / ROW_LANES;
constexpr int ROUND_ROWS = TEAM / ROW_LANES;  // A team reads this many rows in each of its ROUNDS.
constexpr int ROUNDS = (BLOCK_Q + ROUND_ROWS - 1) / ROUND_ROWS;
// How many rounds are loaded together. A thread has the registers for about four runs.
constexpr bool ONE_BY_ONE = LANE_RUNS > 2 || (LANE_RUNS == 2 && ROUNDS % 2);
constexpr int AT_ONCE = ONE_BY_ONE ? 1 : ROUNDS < 4 / LANE_RUNS ? ROUNDS : 4 / LANE_RUNS;

// v3/backward/workspace.py packs this.
struct Arguments {
  Workspace workspace;
  Seqlens seqlens;
  LowBits low_bits;  // Its data may be null.
  const uint4* out;  // contiguous
  const uint4* dout;
  const float* lse;                           // with FREE_SCORES, the row statistics
  const float* dlse;                          // It may be null.
  float* deltas;                              // null, or where to leave a copy of delta
  u64 batch_stride, row_stride, head_stride;  // of dout, in runs
  float inverse_unit;
  u32 all_heads;   // in the whole batch
  u32 late_heads;  // They are the first, which the main kernel takes last.
  u32 heads_per_group;
  u32 own_sums;  // This many m_blocks have their sums at their own index. The other sums are the ring.
};

// One run of one query.
struct Run {
  uint4 out, dout, low_bits;

  INLINE float dot(bool has_low_bits, float sum) const {
    float x[8], y[8];
    LowBits::unpack_run(out, has_low_bits, low_bits, /*second=*/threadIdx.x % 2, x);
    unpack(dout, y);
    UNROLL
    for (int i = 0; i < 8; ++i) {
      sum = fmaf(x[i], y[i], sum);
    }
    return sum;
  }
};

// The queries of one m_block. The pointers are to this thread's first run of the head's first token.
struct Queries {
  const Arguments& args;
  BlockCoord at;
  int first_token;
  int rows;
  u64 first_lse;
  const uint4 *out, *dout, *low_bits;

  INLINE Queries(const Arguments& args, BlockCoord slot) : args(args), at(args.seqlens.locate(QUERIES, slot, BLOCK_Q)) {
    const Span span = args.seqlens.span(QUERIES, at.batch);
    const u32 heads = args.workspace.num_heads;
    const u32 seqlen_q = args.seqlens.seqlen_q;
    const u32 run = threadIdx.x % ROW_LANES;
    first_token = span.start() + at.block * BLOCK_Q;
    rows = min(BLOCK_Q, span.length - at.block * BLOCK_Q);
    first_lse = wide_product(slot.batch * heads + at.head, seqlen_q);
    out = args.out + (wide_product(slot.batch * heads, seqlen_q) + at.head) * RUNS + run;
    dout = args.dout + slot.batch * args.batch_stride + at.head * args.head_stride + run;
    low_bits = args.low_bits.of_head(slot.batch, heads, at.head, seqlen_q) + wide_product(run / 2, seqlen_q);
  }

  // A row past the end stands for the last one. A slot may have no rows.
  INLINE u32 token(int row) const { return max(first_token + min(row, rows - 1), 0); }
  INLINE u64 lse_index(int row) const { return first_lse + token(row); }
  INLINE float lse(int row) const { return args.lse[FREE_SCORES * first_lse + lse_index(row)]; }
  INLINE float l(int row) const { return args.lse[first_lse + args.seqlens.seqlen_q + lse_index(row)]; }

  // Loads this thread's run that lies `ahead` runs after its first.
  INLINE Run load(int row, u32 ahead) const {
    const uint4* low = low_bits + wide_product(ahead / 2, args.seqlens.seqlen_q) + token(row);
    return {load_once(out + wide_product(token(row), args.workspace.num_heads * RUNS) + ahead),
            load_once(dout + token(row) * args.row_stride + ahead), args.low_bits.data ? load_once(low) : uint4{}};
  }

  // O . dO of the rows of AT_ONCE rounds, from `first_round` on. The lanes of a row take turns to get a round's result,
  // and the others get `otherwise`. All loads come first, to be in flight together.
  INLINE float dots(int first_round, float otherwise) const {
    const u32 row_lane = threadIdx.x % ROW_LANES;
    Run runs[AT_ONCE][LANE_RUNS] = {};
    UNROLL
    for (int round = 0; round < AT_ONCE; ++round) {
      UNROLL
      for (int i = 0; i < LANE_RUNS; ++i) {
        if (i * ROW_LANES + row_lane < RUNS) {
          runs[round][i] = load(row_in(first_round + round), i * ROW_LANES);
        }
      }
    }
    UNROLL
    for (int round = 0; round < AT_ONCE; ++round) {
      float sum = 0.f;
      UNROLL
      for (const Run& run : runs[round]) {
        sum = run.dot(args.low_bits.data, sum);
      }
      UNROLL
      for (int step = 1; step < ROW_LANES; step *= 2) {
        sum += __shfl_xor_sync(~0u, sum, step);
      }
      otherwise = row_lane == (first_round + round) % ROW_LANES ? sum : otherwise;
    }
    return otherwise;
  }

  static INLINE int row_in(int round) { return round * ROUND_ROWS + threadIdx.x % TEAM / ROW_LANES; }
};

INLINE void zero_sums(const Workspace& workspace, u32 place) {
  for (int i = threadIdx.x % TEAM; i < BLOCK_Q * HEAD_DIM / 4; i += TEAM) {
    workspace.dq_accum_of(place, 0)[i] = {};
  }
}

INLINE void prepare(const Arguments& args, BlockCoord slot) {
  constexpr int OWN_ROWS = (ROUNDS + ROW_LANES - 1) / ROW_LANES;  // how many rows a thread finishes
  auto own_row = [](int i) { return Queries::row_in(i * ROW_LANES + threadIdx.x % ROW_LANES); };
  const Workspace& workspace = args.workspace;
  const Queries queries(args, slot);
  const u32 index = workspace.index(slot);

  // Load the LSE, sum delta, and decide whether the block needs the float32 fallback of lse_delta.cuh.
  float lse[OWN_ROWS];
  float delta[OWN_ROWS];
  bool fallback = THREADS_SUBTRACT;
  UNROLL
  for (int i = 0; i < OWN_ROWS; ++i) {
    const bool exists = own_row(i) < queries.rows;
    lse[i] = exists ? queries.lse(own_row(i)) : minus_infinity();
    const float dlse = exists && args.dlse ? args.dlse[queries.lse_index(own_row(i))] : 0.f;
    float dot = 0.f;
    ROLLED
    for (int round = i * ROW_LANES; round < min((i + 1) * ROW_LANES, ROUNDS); round += AT_ONCE) {
      dot = queries.dots(round, dot);
    }
    delta[i] = exists ? dot - dlse : 0.f;
    fallback |= !(fabsf(delta[i]) < 0x1p127f) || !(fabsf(lse[i]) <= HUGE_LSE || lse[i] == minus_infinity());
  }
  fallback = LATE ? in_any_lane(fallback) : __syncthreads_or(fallback);

  // A row without weights is wholly masked, or lies past the end. In the operand its LSE must be finite, and larger
  // than any score.
  LseDeltaOperand& operand = workspace.lse_delta_operand[index];
  UNROLL
  for (int i = 0; i < OWN_ROWS; ++i) {
    if (const int row = own_row(i); row < BLOCK_Q) {
      const bool is_empty = lse[i] == minus_infinity();
      operand.minus[row][LSE] = Bfloat16x3::of(fallback ? 0.f : is_empty ? -0x1p126f : -lse[i] * args.inverse_unit);
      operand.minus[row][DELTA] = Bfloat16x3::of(fallback ? 0.f : -delta[i]);
      if (fallback) {
        workspace.lse_delta_float32[index].of[LSE][row] = is_empty ? -lse[i] : lse[i];
        workspace.lse_delta_float32[index].of[DELTA][row] = delta[i];
      }
      if constexpr (FREE_SCORES) {
        workspace.lse_delta_float32[index].of[FREE_SCORES * LOG2_L][row] = is_empty ? 0.f : __log2f(queries.l(row));
      }
      if (args.deltas && row < queries.rows) {
        args.deltas[queries.lse_index(row)] = delta[i];
      }
    }
  }

  // Write the flag with the selector, and zero the semaphores and the sums.
  if (const u32 i = threadIdx.x % TEAM; i < 32) {
    operand.selector[i] = i == 0 ? fallback : SharedSelector::word(i);
  }
  if (const u32 piece = threadIdx.x % TEAM; piece < PIECES) {
    workspace.dq_semaphores[u64(index) * PIECES + piece] = 0;
  }
  if (index < args.own_sums && has_sums(args.seqlens.info(queries.at.batch), queries.at.block)) {
    zero_sums(workspace, index);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, LATE || LANE_RUNS > 4 ? 1 : 4)  //
    void v3_preprocess(const __grid_constant__ Arguments args) {
  const Workspace& workspace = args.workspace;
  const u32 m_blocks = workspace.num_m_blocks;
  if constexpr (LATE) {
    // The heads come in the main kernel's order, from the last down.
    allow_next_kernel();
    const u32 teams = gridDim.x * THREADS / TEAM;
    const u32 jobs = args.late_heads * m_blocks;
    ROLLED
    for (u32 job = uniform(threadIdx.x / TEAM) * gridDim.x + blockIdx.x; job < jobs; job += teams) {
      const u32 index = jobs - 1 - job;
      prepare(args, workspace.slot_of(index));
      __syncwarp();
      if (lane() == 0) {
        signal_semaphore(&workspace.progress[index / m_blocks / args.heads_per_group].prepared);
      }
    }
  } else {
    // Neighbouring thread blocks take neighbouring heads, which usually lie side by side.
    const u32 heads = args.all_heads - args.late_heads;
    const u32 head = args.late_heads + blockIdx.x % heads;
    prepare(args, workspace.slot_of(head * m_blocks + blockIdx.x / heads));
    for (u32 place = args.own_sums + blockIdx.x; place < workspace.num_sums; place += gridDim.x) {
      zero_sums(workspace, place);
    }
    for (u32 group = blockIdx.x * THREADS + threadIdx.x; group < args.all_heads; group += gridDim.x * THREADS) {
      workspace.progress[group] = {};
    }
  }
}
