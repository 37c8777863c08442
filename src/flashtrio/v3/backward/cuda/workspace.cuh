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
INLINE int warps_of(int piece) { return HEAD_DIM % SLAB_WORDS ? min(4, HEAD_DIM / 16 - 4 * slab_of(piece)) : 4; }

// Whether one work tile holds all of a sequence's keys and visits all of its queries. Each step's dQ is then final, and
// needs no sums. The host sets MAY_FINISH for a dense batch only if that is so.
INLINE bool finishes_alone(const SeqlenInfo& info) {
  const int keys = info.keys.length;
  return MAY_FINISH && (!VARLEN || (0 < keys && keys <= BLOCK_K && (!CAUSAL || info.queries.length <= keys)));
}

// Whether an m_block has sums to zero and to finish.
INLINE bool has_sums(const SeqlenInfo& info, int m_block) {
  return !VARLEN || (m_block * BLOCK_Q < info.queries.length && !finishes_alone(info));
}

// How far the work on one group of heads has come. dq_ring.cuh explains it.
struct Progress {
  u32 prepared;  // how many m_blocks the late preprocess has written
  u32 added;     // how many writers have made all the additions of a work tile
  u32 cleared;   // how many work tiles have finished and zeroed their share of the sums
};

// v3/backward/workspace.py packs this.
struct Workspace {
  LseDeltaOperand* lse_delta_operand;
  LseDeltaFloat32* lse_delta_float32;
  float4* dq_accum;    // the sums of dQ, not yet scaled
  u32* dq_semaphores;  // With DETERMINISTIC, each counts the blocks of keys that have added to one piece.
  Progress* progress;
  u32 num_heads;
  u32 num_m_blocks;  // in each head. With VARLEN these are the slots of all sequences.
  u32 num_sums;      // for how many m_blocks `dq_accum` has room

  // The index of an m_block in the arrays above.
  INLINE u32 index(int batch, int head, int m_block) const {
    return (batch * num_heads + head) * num_m_blocks + m_block;
  }
  INLINE u32 index(BlockCoord at) const { return index(at.batch, at.head, at.block); }

  // The inverse of index().
  INLINE BlockCoord slot_of(u32 index) const {
    return {int(index / num_m_blocks / num_heads), int(index / num_m_blocks % num_heads), int(index % num_m_blocks)};
  }

  // The array that the producer loads into shared memory.
  INLINE const SharedLseDelta* lse_delta_to_load() const {
    return THREADS_SUBTRACT ? (SharedLseDelta*)lse_delta_float32 : (SharedLseDelta*)lse_delta_operand;
  }

  // An m_block's place is its index, unless it lies in the ring of dq_ring.cuh.
  INLINE float4* dq_accum_of(u32 place, int piece) const {
    constexpr int QUADS = HEAD_DIM < SLAB_WORDS ? HEAD_DIM / 16 * WARP_QUADS : PIECE_QUADS;
    return dq_accum + u64(place) * (BLOCK_Q * HEAD_DIM / 4) + piece * QUADS;
  }
};
