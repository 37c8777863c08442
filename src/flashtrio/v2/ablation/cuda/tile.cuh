// Tiles of Q, K and V in shared memory, and one warp's matmuls on them.
#pragma once
#include "variant.cuh"  // codegen.py writes it: HEADS, HEAD_DIM, and the fields of WarpTiles.
#include "mma_sync.cuh"

// A warp takes ROWS queries, in strips of 16, against KEYS keys. The warps divide either the queries or the keys.
enum { SPLIT_Q, SPLIT_K, SPLIT_K_ONCE };
constexpr int ROWS = SPLIT == SPLIT_Q ? BLOCK_Q / WARPS : BLOCK_Q;
constexpr int STRIPS = ROWS / 16;
constexpr int KEYS = SPLIT == SPLIT_Q ? BLOCK_K : BLOCK_K / WARPS;

// Tiles are swizzled: a row is cut into chunks of 16 bytes, and chunk c of row r lies at c ^ r % 8. The same chunk of
// eight rows, which is what ldmatrix reads at once, then covers all 32 banks.
constexpr int ROW_BYTES = 2 * HEAD_DIM;
constexpr int CHUNKS = ROW_BYTES / 16;
constexpr size_t STRIDE = HEADS * ROW_BYTES;  // Between rows in HBM. As a constant it takes no registers.

template <int HEIGHT>
struct alignas(128) Tile {
  char bytes[HEIGHT * ROW_BYTES];
};

// Moves a swizzled offset on by some rows and chunks. These may set only bits that are clear in the offset's own row
// and chunk.
INLINE u32 advance(u32 offset, u32 rows, u32 chunks) {
  return (offset ^ (rows ^ chunks) % 8 * 16) + rows * ROW_BYTES + chunks / 8 * 128;
}

// TEAM neighbouring threads start to copy HEIGHT rows.
template <int HEIGHT, int TEAM>
INLINE void start_tile(u32 tile, const char* from) {
  const u32 row = threadIdx.x % TEAM / CHUNKS;
  const u32 chunk = threadIdx.x % CHUNKS;
  const u32 first = advance(0, row, chunk);
  from += row * STRIDE + chunk * 16;
  UNROLL
  for (int i = 0; i < HEIGHT; i += TEAM / CHUNKS) {
    start_copy(tile + advance(first, i, 0), from + i * STRIDE);
  }
}

// The left operand of a matmul takes four registers for each strip and each 16 of DEPTH.
template <int DEPTH>
using Operand = u32[STRIPS][DEPTH / 16][4];

INLINE void load_queries(Operand<HEAD_DIM>& q, u32 tile, int depth) {
  const u32 first = advance(0, lane() % 16, lane() / 16);
  UNROLL
  for (int i = 0; i < STRIPS; ++i) {
    load_matrices(q[i][depth], tile + advance(first, 16 * i, 2 * depth));
  }
}

// s += Q K^T. Each piece of K is read once, and serves all the warp's strips.
INLINE void add_scores(Fragment (&s)[STRIPS][KEYS / 8], Operand<HEAD_DIM>& q, u32 q_tile, u32 k_tile) {
  const u32 first = advance(0, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2);
  UNROLL
  for (int depth = 0; depth < HEAD_DIM / 16; ++depth) {
    if constexpr (!HOLD_Q) {
      load_queries(q, q_tile, depth);
    }
    UNROLL
    for (int j = 0; j < KEYS / 8; j += 2) {
      u32 k[4];
      load_matrices(k, k_tile + advance(first, 8 * j, 2 * depth));
      UNROLL
      for (int i = 0; i < STRIPS; ++i) {
        mma(s[i][j], q[i][depth], k);
        mma(s[i][j + 1], q[i][depth], k + 2);
      }
    }
  }
}

// o += P V, for WIDTH fragments of V's channels from fragment `start` on.
template <int WIDTH>
INLINE void add_values(Fragment (&o)[STRIPS][WIDTH], const Operand<KEYS>& p, u32 v_tile, int start) {
  const u32 first = advance(0, lane() % 16, lane() / 16);
  UNROLL
  for (int depth = 0; depth < KEYS / 16; ++depth) {
    UNROLL
    for (int j = 0; j < WIDTH; j += 2) {
      u32 v[4];
      load_matrices_transposed(v, v_tile + advance(first, 16 * depth, start + j));
      UNROLL
      for (int i = 0; i < STRIPS; ++i) {
        mma(o[i][j], p[i][depth], v);
        mma(o[i][j + 1], p[i][depth], v + 2);
      }
    }
  }
}
