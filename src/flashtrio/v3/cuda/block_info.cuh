// The block range: which blocks of keys a block of queries visits, and which blocks of queries a block of keys visits.
//
// An m_block numbers blocks of BLOCK_Q queries, and an n_block numbers blocks of BLOCK_K keys. Producers and consumers
// must visit the same blocks in the same order, so both take them from here. A block in the range may still hold
// scores that no query sees, which mask.cuh removes.
#pragma once
#include "seqlen_info.cuh"

namespace block_info {

// The forward. The queries from `row` on visit their n_blocks from the last down to 0, so the few blocks that need the
// causal mask come first.

// The key at which n_block 0 starts. Dropout needs it to be a multiple of 16, and a tiled bias one of 64. The blocks of
// the 8-bit kernels must be the quantiser's.
INLINE int first_key(const SeqlenInfo& seqlen_info, int row) {
  return WINDOW ? max(seqlen_info.first_key(row), 0) & (INPUT_BYTES == 1 ? -BLOCK_K : TILED_BIAS ? -64 : -16) : 0;
}

// How many keys from `first_key` on the range has to cover. The result may be negative.
INLINE int num_keys(const SeqlenInfo& seqlen_info, int row, int first_key) {
  return seqlen_info.keys_end(row + BLOCK_Q - 1) - first_key;
}

// Queries that see no key still visit one block, so that their zeros are written.
INLINE int num_n_blocks(int num_keys) { return max((num_keys + BLOCK_K - 1) / BLOCK_K, 1); }

// Where a work tile's blocks of keys lie.
struct KeyBlocks {
  int first_key;

  // The key at which an n_block starts.
  INLINE int start(int n_block) const { return first_key + n_block * BLOCK_K; }
};

// From start(n_block) to start(n_block - 1). The producer keeps only its TMA coordinate, and steps it with this.
INLINE int next_key(int key) { return key - BLOCK_K; }

// The backward. The keys from `col` on visit the m_blocks from m_block_min to m_block_max, both included. Keys that no
// query sees still visit one block, so that their zeros are written.

INLINE int m_block_min(const SeqlenInfo& seqlen_info, int col) {
  return CAUSAL ? max(seqlen_info.first_query(col), 0) / BLOCK_Q : 0;
}

// `num_m_blocks` is how many blocks of queries a head has.
INLINE int m_block_max(const SeqlenInfo& seqlen_info, int col, u32 num_m_blocks) {
  if constexpr (!VARLEN && !WINDOW) {
    return num_m_blocks - 1;
  } else {
    const int last = WINDOW ? min(seqlen_info.last_query(col + BLOCK_K - 1), seqlen_info.queries.length - 1)
                            : seqlen_info.queries.length - 1;
    return max(last, 0) / BLOCK_Q;
  }
}

// The order of those visits. Usually the first keys are scheduled first, and each visits its m_blocks from last to
// first. Work tiles that start together then read the same queries together. A deterministic backward must add to dQ in
// a fixed order, and short causal tiles would spend their time waiting for long ones. So in that case both orders are
// reversed, and each work tile reaches an m_block just after the tile before it.
template <bool IS_DETERMINISTIC>
struct BackwardOrder {
  static constexpr bool FROM_DIAGONAL = CAUSAL && IS_DETERMINISTIC && !SPARSE;

  static INLINE int first_m_block(int m_block_min, int m_block_max) {
    return FROM_DIAGONAL ? m_block_min : m_block_max;
  }
  static INLINE int last_m_block(int m_block_min, int m_block_max) { return FROM_DIAGONAL ? m_block_max : m_block_min; }
  static INLINE int next_m_block(int m_block) { return m_block + (FROM_DIAGONAL ? 1 : -1); }

  // How many blocks of keys add to the dQ of the queries from `row` on before the keys from `col` on do.
  static INLINE u32 earlier_n_blocks(const SeqlenInfo& seqlen_info, int row, int col) {
    return u32(FROM_DIAGONAL ? seqlen_info.keys_end(row + BLOCK_Q - 1) - 1 - col : col) / BLOCK_K;
  }
};

}  // namespace block_info
