// From a finished piece of dQ in float32 to its place in the gradient, which TMA stores in runs of 16 queries.
#pragma once
#include "staging.cuh"
#include "workspace.cuh"

constexpr int PIECE_RUNS = PIECE_ROWS / 16;

// Where a run of a piece goes. `block` is the corner of the piece's m_block.
INLINE Corner corner_of_run(Corner block, int piece, int run) {
  return {block.batch, block.head, block.row + first_row_of(piece) + 16 * run};
}

// One run of a piece of the sums, which one warp rounds and stores.
struct DqRun {
  Packed<SLAB_WORDS> rounded;

  // The run's channels lie in the parts of the piece's first `warps` warps.
  INLINE void read(const float4* piece, int warps, int run, float scale) {
    UNROLL
    for (int i = 0; i < 8; ++i) {
      const float4 x = i / 2 < warps ? piece[i / 2 * WARP_QUADS + (2 * run + i % 2) * 32 + lane()] : float4{};
      rounded.at[2 * i] = pack(x.x * scale, x.y * scale);
      rounded.at[2 * i + 1] = pack(x.z * scale, x.w * scale);
    }
  }

  // Transposes the run back, and starts its store.
  INLINE void store(const TensorMap& map, Corner block, int piece, int run, Staging* staging) const {
    UNROLL
    for (int warp = 0; warp < 4; ++warp) {
      store_matrices_transposed(transposed_address(staging, warp), rounded.at + 4 * warp);
    }
    fence_async_shared();
    __syncwarp();
    store_slab<L2::EVICT_FIRST>(map, corner_of_run(block, piece, run), slab_of(piece), shared_address(staging));
  }
};
