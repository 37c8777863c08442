// What the backward's three kernels hand to each other, for each block of BLOCK_Q queries of each head.
#pragma once
#include "sequences.cuh"
#include "terms.cuh"

// dQ is summed transposed, in PIECES of one slab of channels by PIECE_ROWS queries. In memory a piece is in the order
// of its registers, warp after warp, so that every access is whole lines. Warps past the head dim are left out.
using Piece = Accumulator<PIECE_ROWS>;
constexpr int WARP_QUADS = Piece::SIZE / 4 * 32, PIECE_QUADS = 4 * WARP_QUADS;

constexpr int slab_of(int piece) { return HEAD_SLABS > 1 ? piece : 0; }
constexpr int first_row_of(int piece) { return HEAD_SLABS > 1 ? 0 : piece * PIECE_ROWS; }
INLINE int warps_of(int piece) { return HEAD_DIM % SLAB_WORDS ? min(4, HEAD_DIM / 16 - 4 * piece) : 4; }

struct Workspace {
  Terms* terms;
  PlainTerms* plain_terms;
  float4* sums;  // of dQ, unscaled
  u32* turns;    // for each piece, how many blocks of keys have added to it. Only if DETERMINISTIC
  u32 heads, query_blocks;  // if VARLEN, the slots of all sequences

  INLINE u32 index(int batch, int head, int block) const { return (batch * heads + head) * query_blocks + block; }
  INLINE const SharedTerms* travelling_terms() const { return READS_TERMS ? (SharedTerms*)plain_terms : (SharedTerms*)terms; }
  INLINE float4* sums_of(u32 index, int piece) const { return sums + u64(index) * (BLOCK_Q * HEAD_DIM / 4) + piece * PIECE_QUADS; }

  // For a grid over all blocks of queries. Neighbours take neighbouring heads, which usually lie side by side.
  INLINE Place place(u32 i) const { return {int(i / heads / query_blocks), int(i % heads), int(i / heads % query_blocks)}; }
  INLINE u32 index(Place at) const { return index(at.batch, at.head, at.rank); }
};
