// The backward's postprocess scales the summed dQ, rounds it and transposes it back. A thread block takes one piece.
#include "workspace.cuh"

// v3/backward/launch.py packs this.
struct Arguments {
  TensorMap dq;
  Workspace workspace;
  Seqlens seqlens;
  float scale;
};

using Shared = SharedTile<PIECE_ROWS, SLAB_ROW_BYTES>;

extern "C" __global__ __launch_bounds__(128) void v3_postprocess(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  const int piece = blockIdx.x % PIECES;
  const int warp = uniform(threadIdx.x / 32);
  const BlockCoord slot = args.workspace.coord(blockIdx.x / PIECES);

  // Scale, round and transpose into shared memory.
  if (warp < warps_of(piece)) {
    const float4* sums = args.workspace.dq_accum_of(args.workspace.index(slot), piece) + warp * WARP_QUADS + lane();
    Packed<PIECE_ROWS> rounded;
    UNROLL
    for (int i = 0; i < Piece::SIZE / 4; ++i) {
      const float4 x = sums[32 * i];
      rounded.at[2 * i] = pack(x.x * args.scale, x.y * args.scale);
      rounded.at[2 * i + 1] = pack(x.z * args.scale, x.w * args.scale);
    }
    store_transposed(memory, rounded, warp);
    fence_async_shared();
  }
  __syncthreads();

  // One warp stores the piece.
  if (warp > 0) {
    return;
  }
  const BlockCoord at = args.seqlens.locate(QUERIES, slot, BLOCK_Q);
  const Span queries = args.seqlens.span(QUERIES, at.batch);
  store_slab(args.dq, queries.corner(at.head, at.block * BLOCK_Q + first_row_of(piece)), slab_of(piece),
             shared_address(memory));
  wait_for_stores();
}
