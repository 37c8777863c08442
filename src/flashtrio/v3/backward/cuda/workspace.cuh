// What the backward's three kernels pass to each other through HBM, for each m_block of each head.
#pragma once
#include "lse_delta.cuh"
#include "seqlen_info.cuh"

// An m_block's dQ is summed transposed, in PIECES pieces. A piece is what one matmul gives: one slab of channels by
// PIECE_ROWS queries. So that every access covers whole cache lines, a piece lies in memory in the order of its
// registers, warp after warp. Warps whose channels are past the head dim are left out.
using Piece = Accumulator<PIECE_ROWS>;
constexpr int WARP_QUADS = Piece::SIZE / 4 * 32;  // A quad is one float4.
constexpr int PIECE_QUADS = 4 * WARP_QUADS;

constexpr int slab_of(int piece) { return HEAD_SLABS > 1 ? piece : 0; }
constexpr int first_row_of(int piece) { return HEAD_SLABS > 1 ? 0 : piece * PIECE_ROWS; }
INLINE int warps_of(int piece) { return HEAD_DIM % SLAB_WORDS ? min(4, HEAD_DIM / 16 - 4 * piece) : 4; }

// v3/backward/launch.py packs this.
struct Workspace {
  LseDeltaOperand* lse_delta_operand;
  LseDeltaFloat32* lse_delta_float32;
  float4* dq_accum;    // the sums of dQ, not yet scaled
  u32* dq_semaphores;  // With DETERMINISTIC, each counts the blocks of keys that have added to one piece.
  u32 num_heads;
  u32 num_m_blocks;  // in each head. With VARLEN these are the slots of all sequences.

  // The index of an m_block in the arrays above.
  INLINE u32 index(int batch, int head, int m_block) const {
    return (batch * num_heads + head) * num_m_blocks + m_block;
  }
  INLINE u32 index(BlockCoord at) const { return index(at.batch, at.head, at.block); }

  // The array that the producer loads into shared memory.
  INLINE const SharedLseDelta* lse_delta_to_load() const {
    return THREADS_SUBTRACT ? (SharedLseDelta*)lse_delta_float32 : (SharedLseDelta*)lse_delta_operand;
  }

  INLINE float4* dq_accum_of(u32 index, int piece) const {
    return dq_accum + u64(index) * (BLOCK_Q * HEAD_DIM / 4) + piece * PIECE_QUADS;
  }

  // The i-th m_block of a grid over all of them. Neighbours take neighbouring heads, which usually lie side by side.
  INLINE BlockCoord coord(u32 i) const {
    return {int(i / num_heads / num_m_blocks), int(i % num_heads), int(i / num_heads % num_m_blocks)};
  }
};
