// After the backward: scale the summed dQ, round it and turn it back. A thread block takes one piece.
#include "transposed.cuh"
#include "workspace.cuh"

struct Arguments {  // v3/backward/launch.py packs this
  TensorMap dq;
  Workspace workspace;
  Sequences sequences;
  float scale;
};

using Shared = SharedTile<PIECE_ROWS, SLAB_ROW_BYTES>;

extern "C" __global__ __launch_bounds__(128) void v3_finish(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  const int piece = blockIdx.x % PIECES, warp = uniform(threadIdx.x / 32);
  const Place slot = args.workspace.place(blockIdx.x / PIECES);

  if (warp < warps_of(piece)) {
    const float4* sums = args.workspace.sums_of(args.workspace.index(slot), piece) + warp * WARP_QUADS + lane();
    Packed<PIECE_ROWS> rounded;
    UNROLL for (int i = 0; i < Piece::SIZE / 4; ++i) {
      const float4 x = sums[32 * i];
      rounded.at[2 * i] = pack(x.x * args.scale, x.y * args.scale);
      rounded.at[2 * i + 1] = pack(x.z * args.scale, x.w * args.scale);
    }
    store_transposed(memory, rounded, warp), publish_to_async_units();
  }
  __syncthreads();
  if (warp > 0) return;
  const Place at = args.sequences.locate(QUERIES, slot, BLOCK_Q);
  const Span queries = args.sequences.span(QUERIES, at.batch);
  store_slab(args.dq, queries.corner(at.head, at.rank * BLOCK_Q + first_row_of(piece)), slab_of(piece), shared_address(memory));
  await_stores();
}
