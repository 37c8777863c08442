// The second paper's forward on mma.sync, with a choice of how the warps of a thread block share a tile (section 3.3).
//
//   SPLIT_Q       Each warp has its own queries, and reads all of K and V. It needs nothing from the others.
//   SPLIT_K       Each warp has its own keys. At every step the warps agree on m and add up their parts of O, as they
//                 must in the first paper's loop order, where the next step is about other queries.
//   SPLIT_K_ONCE  Each warp has its own keys and its own m, l and O. They are merged once, after the last step.
#include "exchange.cuh"

struct Arguments {
  const char *q, *k, *v;  // contiguous (batch, seqlen, HEADS, HEAD_DIM), bfloat16
  char* out;
  u32 seqlen_q, seqlen_k;
  float scale;  // includes log2(e)
};

struct Shared {
  Tile<BLOCK_Q> q;
  Tile<BLOCK_K> k, v;
  Exchange exchange;
};
static_assert(SHARED_BYTES == sizeof(Shared) - (SPLIT == SPLIT_Q ? sizeof(Exchange) : 0));

// The threads that read the same keys also copy them, and wait only for each other.
constexpr int TEAM = SPLIT == SPLIT_Q ? 32 * WARPS : 32;
INLINE void await_team() {
  await_own_copies();
  if (SPLIT == SPLIT_Q) __syncthreads();
  else __syncwarp();
}

// Normalises and writes a warp's fragments of O, which lie `gap` fragments apart.
template <int WIDTH> INLINE void store(char* out, const Fragment (&o)[STRIPS][WIDTH], const PerRow& l, int gap) {
  EACH_ROW(r) UNROLL for (int j = 0; j < WIDTH; ++j) {
    const float *pair = o[r / 2][j].at + r % 2 * 2, inverse = 1 / l[r];
    reinterpret_cast<u32*>(out + row_of(r) * STRIDE)[4 * gap * j + lane() % 4] = pack(pair[0] * inverse, pair[1] * inverse);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) v2_warps(const Arguments args) {
  extern __shared__ Shared memory[];
  Exchange& exchange = memory->exchange;

  // One thread block for each block of queries.
  const u32 blocks = args.seqlen_q / BLOCK_Q, slot = blockIdx.x / blocks, batch = slot / HEADS;
  const u32 own_row = SPLIT == SPLIT_Q ? warp() * ROWS : 0, own_key = SPLIT == SPLIT_Q ? 0 : warp() * KEYS;
  const size_t head = slot % HEADS * ROW_BYTES;
  const size_t q_at = (size_t(batch) * args.seqlen_q + blockIdx.x % blocks * BLOCK_Q) * STRIDE + head;
  size_t k_at = (size_t(batch) * args.seqlen_k + own_key) * STRIDE + head;
  const u32 q_tile = shared_address(&memory->q) + own_row * ROW_BYTES;
  const u32 k_tile = shared_address(&memory->k) + own_key * ROW_BYTES, v_tile = k_tile + sizeof(memory->k);

  start_tile<BLOCK_Q, 32 * WARPS>(shared_address(&memory->q), args.q + q_at);
  start_tile<KEYS, TEAM>(k_tile, args.k + k_at);
  await_own_copies(), __syncthreads();
  Operand<HEAD_DIM> q;
  if (HOLD_Q) UNROLL for (int depth = 0; depth < HEAD_DIM / 16; ++depth) load_queries(q, q_tile, depth);

  // A warp's own sum over all channels, and its share of the channels of a sum over warps. An unused one costs nothing.
  Fragment o[STRIPS][HEAD_DIM / 8] = {}, owned[STRIPS][SLABS] = {};
  PerRow m, top, l = {};
  EACH_ROW(r) m[r] = __int_as_float(0xff800000);  // minus infinity

  // V arrives during Q K^T, and the next K during P V.
  ROLLED for (u32 left = args.seqlen_k / BLOCK_K; left > 0; --left) {
    start_tile<KEYS, TEAM>(v_tile, args.v + k_at);
    Fragment s[STRIPS][KEYS / 8] = {};
    add_scores(s, q, q_tile, k_tile);
    await_team();
    k_at += BLOCK_K * STRIDE;
    if (left > 1) start_tile<KEYS, TEAM>(k_tile, args.k + k_at);

    // [excerpt: warp softmax step]
    // One step of softmax, and P V.
    Operand<KEYS> p;
    row_maxima(top, s, m);
    if (SPLIT == SPLIT_K) exchange.across_warps(top, Maximum());
    if (SPLIT == SPLIT_K) raise_maxima(m, top, l, owned, args.scale);
    else raise_maxima(m, top, l, o, args.scale);
    weigh(p, l, s, m, args.scale);
    if (SPLIT == SPLIT_K) {
      UNROLL for (int slab = 0; slab < SLABS; ++slab) {
        Fragment part[STRIPS][WARPS] = {};
        add_values(part, p, v_tile, slab * WARPS);
        exchange.sum_slab(owned, slab, part, 0);
      }
    } else {
      add_values(o, p, v_tile, 0);
    }
    await_team();
    // [end: warp softmax step]
  }

  if (SPLIT == SPLIT_K_ONCE) {
    exchange.across_warps(top, Maximum());
    raise_maxima(m, top, l, o, args.scale);
    UNROLL for (int slab = 0; slab < SLABS; ++slab) exchange.sum_slab(owned, slab, o, slab * WARPS);
  }
  across_lanes(l, Sum());
  if (SPLIT == SPLIT_Q) return store(args.out + q_at + own_row * STRIDE, o, l, 1);
  exchange.across_warps(l, Sum());
  store(args.out + q_at + 16 * warp(), owned, l, WARPS);
}
