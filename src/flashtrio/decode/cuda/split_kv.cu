// One thread block attends over one part of one head of keys. Its warps take turns at the part's blocks, each with
// buffers and a softmax of its own, and meet only at the end.
#include "rows.cuh"

struct Arguments {  // stream.py packs this
  Cache cache;
  Strided q;
  void* out;   // with several parts, each one's O in float32, not normalised
  float* lse;  // and its m and l
  const float *sinks, *slopes;
  Divisor kv_heads, group, parts;
  int seqlen_q, left, right, slope_stride;
  float gain, cap, unit;  // a score is gain q.k, or cap tanh of that. `unit` takes it to natural units
};

union alignas(256) Buffers {
  char stages[STAGES * STAGE_BYTES];
  Partial rows[ROWS];
};

// Adds up the warps' rows and the sink, which is a key whose value is zero. A thread takes four channels at a time.
INLINE void finish(const Arguments& args, const Buffers* warps, int batch, int kv_head, int part) {
  constexpr int QUADS = HEAD_DIM / 4;
  const u32 heads = args.kv_heads.value * args.group.value, parts = args.parts.value;
  ROLLED for (u32 i = threadIdx.x; i < args.seqlen_q * args.group.value * QUADS; i += 32 * WARPS) {
    const u32 row = i / QUADS, channel = i % QUADS * 4;
    const u32 query = row / args.group, head = kv_head * args.group.value + row % args.group;
    const float sink = args.sinks && part == 0 ? __ldg(args.sinks + head) : minus_infinity();
    float m = sink;
    UNROLL for (int w = 0; w < WARPS; ++w) m = fmaxf(m, warps[w].rows[row].m);
    float l = weight(sink, m, args.unit);
    Fragment o = {};
    UNROLL for (int w = 0; w < WARPS; ++w) {
      const Partial& partial = warps[w].rows[row];
      const float share = weight(partial.m, m, args.unit);
      l += share * partial.l;
      UNROLL for (int c = 0; c < 4; ++c) o.at[c] += share * partial.o[channel + c];
    }

    const u64 at = ((u64(batch) * args.seqlen_q + query) * heads + head) * parts + part;
    if (parts > 1) {
      static_cast<Fragment*>(args.out)[at * QUADS + i % QUADS] = o;
      if (channel == 0) args.lse[2 * at] = m, args.lse[2 * at + 1] = l;
    } else {
      l = l == 0.f ? 1.f : l;
      static_cast<uint2*>(args.out)[at * QUADS + i % QUADS] = {pack(o.at[0] / l, o.at[1] / l), pack(o.at[2] / l, o.at[3] / l)};
      if (channel == 0) args.lse[(u64(batch) * heads + head) * args.seqlen_q + query] = m * args.unit + logf(l);
    }
  }
}

extern "C" __global__ __launch_bounds__(32 * WARPS, 1) void v2_stream(const __grid_constant__ Arguments args) {
  extern __shared__ Buffers memory[];
  const Cache& cache = args.cache;
  // Neighbouring blocks read neighbouring heads of the same keys.
  const u32 slot = blockIdx.x / args.kv_heads, kv_head = blockIdx.x % args.kv_heads;
  const u32 batch = slot / args.parts, part = slot % args.parts, own = threadIdx.x / 32;

  // The keys that some row sees.
  const int held = cache.seqlens ? __ldg(cache.seqlens + batch) : cache.seqlen;
  const int start = SKIPS && cache.starts ? __ldg(cache.starts + batch) : 0;
  const bool fits = held >= 0 && held <= cache.capacity - cache.added && (!SKIPS || u32(start) <= u32(held + cache.added));
  Span span = {0, fits ? held + cache.added : 0};
  if (SKIPS) {
    span.begin = max(max(span.end - args.seqlen_q - args.left, start), 0);
    if (span.begin >= span.end) span = {0, 0};
  }
  Reader reader(cache, batch, kv_head, span.begin / KEYS + part * WARPS + own, args.parts.value * WARPS);
  if (!SKIPS) reader.prefetch_first();

  Rows rows;
  int place[2];
  float slope[2] = {};
  EACH_HALF(h) {
    const u32 row = 8 * h + lane() / 4, query = row / args.group, head = kv_head * args.group.value + row % args.group;
    place[h] = span.end - args.seqlen_q + query;
    if (query < args.seqlen_q) rows.load_query(h, args.q.at(batch, query, head));
    if (ALIBI) slope[h] = __ldg(args.slopes + u64(batch) * args.slope_stride + head);
  }

  // So that the stores at the end do not wait for their addresses to be translated.
  prefetch(static_cast<char*>(args.out) + u64(blockIdx.x) * ROW_BYTES), prefetch(args.lse);

  // The copies run STAGES - 1 turns ahead.
  const u64 policy = eviction_policy(span.end - span.begin <= cache.passing_keys);
  const u32 stages = shared_address(memory + own);
  u32 stage = 0;
  ROLLED for (int turn = 1 - STAGES; reader.block(turn) * KEYS < span.end; ++turn) {
    reader.start_turn(turn + STAGES - 1, span, stages + stage * STAGE_BYTES, policy);
    stage = stage == STAGES - 1 ? 0 : stage + 1;
    if (turn < 0) continue;
    await_copies_but<STAGES - 1>(), __syncwarp();

    Scores s = {};
    rows.score(s, stages + stage * STAGE_BYTES);
    EACH_HALF(h) UNROLL for (int i = 0; i < 4; ++i) {
      const int key = reader.block(turn) * KEYS + i / 2 * 8 + lane() % 4 * 2 + i % 2, ahead = key - place[h];
      float& score = s[i / 2].at[2 * h + i % 2];
      score *= args.gain;
      if (CAPPED) score = args.cap * tanh_fast(score);
      if (ALIBI) score -= slope[h] * fabsf(ahead);
      const bool skipped = SKIPS && (key < span.begin || ahead < -args.left);
      if (skipped || key >= span.end || ahead > args.right) score = minus_infinity();
    }
    rows.attend(s, stages + stage * STAGE_BYTES + TILE_BYTES, args.unit), __syncwarp();
  }

  await_own_copies(), __syncwarp();
  rows.leave(memory[own].rows, !fits || reader.lost), __syncthreads();
  finish(args, memory, batch, kv_head, part);
}
