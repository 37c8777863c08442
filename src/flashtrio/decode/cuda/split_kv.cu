// Split-KV decoding. One thread block attends over one split of the keys of one KV head. Its warps take the split's
// blocks in turn, each with its own pipeline and softmax, and meet only in the epilogue.
#include "softmax.cuh"

// split_kv_cuda.py packs this.
struct Arguments {
  Cache cache;
  Strided q;
  void* out;   // With several splits, each one's O in float32, not normalised.
  float* lse;  // With several splits, each one's m and l.
  const float* sinks;
  const float* slopes;
  Divisor kv_heads;
  Divisor group;  // The query heads that share a KV head.
  Divisor num_splits;
  int seqlen_q;
  int left, right;  // The window.
  int slope_stride;
  float gain, cap;  // A score is gain * q.k, or cap * tanh of that if CAPPED.
  float exp_scale;  // The softmax multiplies a score by this.
};

// A warp's shared memory holds its pipeline stages during the main loop, and its results afterwards.
union alignas(256) Buffers {
  char stages[STAGES * STAGE_BYTES];
  Partial rows[ROWS];
};

// Combines the warps' results and the sink, which is a key whose value is zero. A thread takes four channels at a time.
INLINE void epilogue(const Arguments& args, const Buffers* warps, int batch, int kv_head, int split) {
  constexpr int QUADS = HEAD_DIM / 4;
  const u32 heads = args.kv_heads.value * args.group.value;
  const u32 num_splits = args.num_splits.value;
  ROLLED
  for (u32 i = threadIdx.x; i < args.seqlen_q * args.group.value * QUADS; i += 32 * WARPS) {
    const u32 row = i / QUADS;
    const u32 channel = i % QUADS * 4;
    const u32 query = row / args.group;
    const u32 head = kv_head * args.group.value + row % args.group;

    const float sink = args.sinks && split == 0 ? __ldg(args.sinks + head) : minus_infinity();
    float m = sink;
    UNROLL
    for (int w = 0; w < WARPS; ++w) {
      m = fmaxf(m, warps[w].rows[row].m);
    }
    float l = exp_shifted(sink, m, args.exp_scale);
    Fragment o = {};
    UNROLL
    for (int w = 0; w < WARPS; ++w) {
      const Partial& partial = warps[w].rows[row];
      const float rescale = exp_shifted(partial.m, m, args.exp_scale);
      l += rescale * partial.l;
      UNROLL
      for (int c = 0; c < 4; ++c) {
        o.at[c] += rescale * partial.o[channel + c];
      }
    }

    const u64 at = ((u64(batch) * args.seqlen_q + query) * heads + head) * num_splits + split;
    if (num_splits > 1) {
      static_cast<Fragment*>(args.out)[at * QUADS + i % QUADS] = o;
      if (channel == 0) {
        args.lse[2 * at] = m;
        args.lse[2 * at + 1] = l;
      }
    } else {
      l = l == 0.f ? 1.f : l;
      static_cast<uint2*>(args.out)[at * QUADS + i % QUADS] = {pack(o.at[0] / l, o.at[1] / l),
                                                               pack(o.at[2] / l, o.at[3] / l)};
      if (channel == 0) {
        args.lse[(u64(batch) * heads + head) * args.seqlen_q + query] = m * args.exp_scale + logf(l);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    decode_split_kv_cuda(const __grid_constant__ Arguments args) {
  extern __shared__ Buffers memory[];
  const Cache& cache = args.cache;

  // Neighbouring thread blocks read neighbouring heads of the same keys.
  const u32 batch_and_split = blockIdx.x / args.kv_heads;
  const u32 kv_head = blockIdx.x % args.kv_heads;
  const u32 batch = batch_and_split / args.num_splits;
  const u32 split = batch_and_split % args.num_splits;
  const u32 warp_index = threadIdx.x / 32;

  // Find the keys that some row sees. SKIPS_START says that a window or left padding may hide the first ones.
  const int cached = cache.seqlens ? __ldg(cache.seqlens + batch) : cache.seqlen;
  const int start = SKIPS_START && cache.starts ? __ldg(cache.starts + batch) : 0;
  const bool valid = cached >= 0 && cached <= cache.capacity - cache.added &&
                     (!SKIPS_START || u32(start) <= u32(cached + cache.added));
  KeyRange keys = {0, valid ? cached + cache.added : 0};
  if constexpr (SKIPS_START) {
    keys.begin = max(max(keys.end - args.seqlen_q - args.left, start), 0);
    if (keys.begin >= keys.end) {
      keys = {0, 0};
    }
  }
  KvLoader loader(cache, batch, kv_head, keys.begin / BLOCK_K + split * WARPS + warp_index,
                  args.num_splits.value * WARPS);
  if constexpr (!SKIPS_START) {
    loader.prefetch_first();
  }

  // Load Q. A row's position is its query's index among the keys.
  WarpAttention attention;
  int position[2];
  float slope[2] = {};
  UNROLL
  for (int h = 0; h < ROWS / 8; ++h) {
    const u32 row = 8 * h + lane() / 4;
    const u32 query = row / args.group;
    const u32 head = kv_head * args.group.value + row % args.group;
    position[h] = keys.end - args.seqlen_q + query;
    if (query < args.seqlen_q) {
      attention.load_query(h, args.q.at(batch, query, head));
    }
    if constexpr (ALIBI) {
      slope[h] = __ldg(args.slopes + u64(batch) * args.slope_stride + head);
    }
  }

  // The epilogue's stores would wait for their addresses to be translated, so that is started now.
  prefetch(static_cast<char*>(args.out) + u64(blockIdx.x) * ROW_BYTES);
  prefetch(args.lse);

  // The main loop. Its loads run STAGES - 1 iterations ahead, so the negative iterations only fill the pipeline.
  const u64 policy = eviction_policy(keys.end - keys.begin <= cache.evict_first_keys);
  const u32 stages = shared_address(memory + warp_index);
  u32 stage = 0;
  ROLLED
  for (int iteration = 1 - STAGES; loader.n_block(iteration) * BLOCK_K < keys.end; ++iteration) {
    loader.start_load(iteration + STAGES - 1, keys, stages + stage * STAGE_BYTES, policy);
    stage = stage == STAGES - 1 ? 0 : stage + 1;
    if (iteration < 0) {
      continue;
    }
    await_copies_but<STAGES - 1>();
    __syncwarp();

    Scores s = {};
    attention.add_scores(s, stages + stage * STAGE_BYTES);
    UNROLL
    for (int h = 0; h < ROWS / 8; ++h) {
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const int key = loader.n_block(iteration) * BLOCK_K + i / 2 * 8 + lane() % 4 * 2 + i % 2;
        const int ahead = key - position[h];
        float& score = s[i / 2].at[2 * h + i % 2];
        score *= args.gain;
        if constexpr (CAPPED) {
          score = args.cap * tanh_fast(score);
        }
        if constexpr (ALIBI) {
          score -= slope[h] * fabsf(ahead);
        }
        const bool skipped = SKIPS_START && (key < keys.begin || ahead < -args.left);
        if (skipped || key >= keys.end || ahead > args.right) {
          score = minus_infinity();
        }
      }
    }
    attention.accumulate(s, stages + stage * STAGE_BYTES + TILE_BYTES, args.exp_scale);
    __syncwarp();
  }

  allow_next_kernel();
  await_own_copies();
  __syncwarp();
  attention.store(memory[warp_index].rows, !valid || loader.met_bad_page);
  __syncthreads();
  epilogue(args, memory, batch, kv_head, split);
}
