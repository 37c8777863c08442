// The backward's postprocess finishes the sums of dQ that the main kernel has left. A thread block takes one piece,
// and each of its warps takes one run.
#include "dq_rounding.cuh"

// v3/backward/launch.py packs this.
struct Arguments {
  TensorMap dq;
  Workspace workspace;
  Seqlens seqlens;
  u32 heads_left;  // The sums of this many heads are left, counted from the start of the batch.
  float scale;
};

struct Shared {
  Staging staging[PIECE_RUNS];
};

extern "C" __global__ __launch_bounds__(32 * PIECE_RUNS)  //
    void v3_postprocess(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  const Workspace& workspace = args.workspace;
  const int piece = blockIdx.x % PIECES;
  const int warp = uniform(threadIdx.x / 32);
  // Neighbouring thread blocks take neighbouring heads, which usually lie side by side.
  const u32 head = blockIdx.x / PIECES % args.heads_left;
  const u32 index = head * workspace.num_m_blocks + blockIdx.x / PIECES / args.heads_left;
  const BlockCoord at = args.seqlens.locate(QUERIES, workspace.slot_of(index), BLOCK_Q);
  const SeqlenInfo info = args.seqlens.info(at.batch);
  if (!has_sums(info, at.block)) {
    return;
  }
  DqRun run;
  run.read(workspace.dq_accum_of(index, piece), warps_of(piece), warp, args.scale);
  run.store(args.dq, info.queries.corner(at.head, at.block * BLOCK_Q), piece, warp, memory->staging + warp);
  wait_for_stores();
}
