// What forward_fp8.cu and forward_int8.cu share: their arguments, the place of a block of V, and the end of a row.
#pragma once
#include "epilogue.cuh"
#include "int8_queries.cuh"
#include "scales.cuh"

// v3/fp8/launch.py packs this.
struct Arguments {
  TensorMap q, k, v;
  Epilogue epilogue;
  ForwardTileScheduler scheduler;
  ScaleTables scales;
  RowSource wide_q;     // in the INT8 mode
  const u32* progress;  // of the late quantiser, as in int8_quantize.cu
  u32 late_heads;
  const float* sinks;
  float scale_log2;
  float cap_log2;
};

// Where the quantiser has put a block of V, which has HEAD_DIM rows once it is transposed. With VARLEN, `block` is a
// slot.
INLINE Corner transposed_block(int batch, int head, u32 block) {
  return VARLEN ? Span{int(block + 1) * HEAD_DIM, HEAD_DIM}.corner(head, 0)
                : Corner{batch, head, int(block) * HEAD_DIM};
}

// How many of a work tile's blocks a consumer has to visit. It passes over the later ones, of which it sees no key.
INLINE int own_blocks(const ForwardWorkTile& work, int warp) {
  const int first_row = work.row - warp % 4 * 16;
  const int keys = work.seqlen_info.keys_end(first_row + CONSUMER_ROWS - 1) - work.key_blocks.first_key;
  const bool has_no_rows = !CAUSAL && first_row >= work.seqlen_info.queries.length;
  return has_no_rows ? 1 : min(block_info::num_n_blocks(keys), work.num_n_blocks);
}

// Takes in the sink, if there is one, and stores the LSE.
INLINE void finish_rows(const Arguments& args, const ForwardWorkTile& work, float (&normalise)[2], float (&lse)[2]) {
  if constexpr (SINKS) {
    Softmax::add_sink(__ldg(args.sinks + work.head), normalise, lse);
  }
  args.epilogue.store_lse(lse, work, args.scheduler);
}
