// The second paper's forward on mma.sync, with a choice of how the warps of a thread block share a tile (section 3.3).
//
//   SPLIT_Q       Each warp has its own queries, and reads all of K and V. It needs nothing from the others.
//   SPLIT_K       Each warp has its own keys. At every step the warps agree on m and add up their partial O, as they
//                 must in the first paper's loop order, where the next step is about other queries.
//   SPLIT_K_ONCE  Each warp has its own keys and its own m, l and O. They are combined once, after the last step.
#include "exchange.cuh"

// The tensors are contiguous (batch, seqlen, HEADS, HEAD_DIM), in bfloat16.
struct Arguments {
  const char *q, *k, *v;
  char* out;
  u32 seqlen_q, seqlen_k;
  float scale;  // It includes log2(e).
};

struct Shared {
  Tile<BLOCK_Q> q;
  Tile<BLOCK_K> k, v;
  Exchange exchange;
};
static_assert(SHARED_BYTES == sizeof(Shared) - (SPLIT == SPLIT_Q ? sizeof(Exchange) : 0));

// A team is the threads that read the same keys. They also copy those keys, and wait only for each other.
constexpr int TEAM = SPLIT == SPLIT_Q ? 32 * WARPS : 32;
INLINE void await_team() {
  await_own_copies();
  if constexpr (SPLIT == SPLIT_Q) {
    __syncthreads();
  } else {
    __syncwarp();
  }
}

// Normalises and writes a warp's fragments of O, which lie `gap` fragments apart.
template <int WIDTH>
INLINE void store_output(char* out, const Fragment (&o)[STRIPS][WIDTH], const PerRow& l, int gap) {
  UNROLL
  for (int r = 0; r < 2 * STRIPS; ++r) {
    UNROLL
    for (int j = 0; j < WIDTH; ++j) {
      const float* pair = o[r / 2][j].at + r % 2 * 2;
      const float inverse = 1 / l[r];
      reinterpret_cast<u32*>(out + row_of(r) * STRIDE)[4 * gap * j + lane() % 4] =
          pack(pair[0] * inverse, pair[1] * inverse);
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) v2_warps(const Arguments args) {
  extern __shared__ Shared memory[];
  Exchange& exchange = memory->exchange;

  // One thread block takes one block of queries. All offsets are in bytes.
  const u32 num_m_blocks = args.seqlen_q / BLOCK_Q;
  const u32 batch_head = blockIdx.x / num_m_blocks;
  const u32 batch = batch_head / HEADS;
  const u32 own_row = SPLIT == SPLIT_Q ? warp() * ROWS : 0;
  const u32 own_key = SPLIT == SPLIT_Q ? 0 : warp() * KEYS;
  const size_t head_offset = batch_head % HEADS * ROW_BYTES;
  const size_t q_offset = (size_t(batch) * args.seqlen_q + blockIdx.x % num_m_blocks * BLOCK_Q) * STRIDE + head_offset;
  size_t kv_offset = (size_t(batch) * args.seqlen_k + own_key) * STRIDE + head_offset;
  const u32 q_tile = shared_address(&memory->q) + own_row * ROW_BYTES;
  const u32 k_tile = shared_address(&memory->k) + own_key * ROW_BYTES;
  const u32 v_tile = k_tile + sizeof(memory->k);

  // Load Q and the first block of K.
  start_tile<BLOCK_Q, 32 * WARPS>(shared_address(&memory->q), args.q + q_offset);
  start_tile<KEYS, TEAM>(k_tile, args.k + kv_offset);
  await_own_copies();  // Q is shared by all warps, so a team's wait would not do.
  __syncthreads();
  Operand<HEAD_DIM> q;
  if constexpr (HOLD_Q) {
    UNROLL
    for (int depth = 0; depth < HEAD_DIM / 16; ++depth) {
      load_queries(q, q_tile, depth);
    }
  }

  // `o` is this warp's own sum, in all channels. `owned` is the sum over all warps, in the channels that this warp
  // owns. An accumulator that the split does not use costs nothing.
  Fragment o[STRIPS][HEAD_DIM / 8] = {};
  Fragment owned[STRIPS][SLABS] = {};
  PerRow m;
  PerRow m_new;
  PerRow l = {};
  UNROLL
  for (int r = 0; r < 2 * STRIPS; ++r) {
    m[r] = __int_as_float(0xff800000);  // minus infinity
  }

  // The main loop. V arrives during Q K^T, and the next K during P V.
  ROLLED
  for (u32 left = args.seqlen_k / BLOCK_K; left > 0; --left) {
    start_tile<KEYS, TEAM>(v_tile, args.v + kv_offset);
    Fragment s[STRIPS][KEYS / 8] = {};
    add_scores(s, q, q_tile, k_tile);
    await_team();
    kv_offset += BLOCK_K * STRIDE;
    if (left > 1) {
      start_tile<KEYS, TEAM>(k_tile, args.k + kv_offset);
    }

    // [excerpt: warp softmax step]
    // One step of online softmax, and then P V.
    Operand<KEYS> p;
    row_max(m_new, s, m);
    if constexpr (SPLIT == SPLIT_K) {
      exchange.across_warps(m_new, Maximum());
      update_max(m, m_new, l, owned, args.scale);
    } else {
      update_max(m, m_new, l, o, args.scale);
    }
    exp_scores(p, l, s, m, args.scale);
    if constexpr (SPLIT == SPLIT_K) {
      UNROLL
      for (int slab = 0; slab < SLABS; ++slab) {
        Fragment partial[STRIPS][WARPS] = {};
        add_values(partial, p, v_tile, slab * WARPS);
        exchange.sum_slab(owned, slab, partial, 0);
      }
    } else {
      add_values(o, p, v_tile, 0);
    }
    await_team();
    // [end: warp softmax step]
  }

  // The epilogue.
  if constexpr (SPLIT == SPLIT_K_ONCE) {
    exchange.across_warps(m_new, Maximum());
    update_max(m, m_new, l, o, args.scale);
    UNROLL
    for (int slab = 0; slab < SLABS; ++slab) {
      exchange.sum_slab(owned, slab, o, slab * WARPS);
    }
  }
  across_lanes(l, Sum());
  if constexpr (SPLIT == SPLIT_Q) {
    store_output(args.out + q_offset + own_row * STRIDE, o, l, 1);
  } else {
    exchange.across_warps(l, Sum());
    store_output(args.out + q_offset + 16 * warp(), owned, l, WARPS);
  }
}
