// The causal mask, the window and the end of the keys. Most blocks have no masked score, and skip the work.
#pragma once
#include "seqlen_info.cuh"
#include "wgmma.cuh"

// The mask of one warp's tile of scores, which starts at `query` and `key`. By default it sets masked scores to -inf.
struct Mask {
  const SeqlenInfo& seqlen_info;
  int query;
  int key;

  // For a tile of 16 queries by COLS keys.
  // [excerpt: v3 mask]
  template <int COLS>
  INLINE void apply(Accumulator<COLS>& s, float masked = minus_infinity()) const {
    if (key + COLS > seqlen_info.keys_end(query)) {
      mask_columns<FROM_EDGE>(s, [*this](int row) { return seqlen_info.keys_end(query + row) - key; }, masked);
    }
    if (WINDOW && key < seqlen_info.first_key(query + 15)) {
      mask_columns<BEFORE_EDGE>(s, [*this](int row) { return seqlen_info.first_key(query + row) - key; }, masked);
    }
  }

  // For a tile of 16 keys by COLS queries.
  template <int COLS>
  INLINE void apply_transposed(Accumulator<COLS>& s) const {
    const int seqlen_k = seqlen_info.keys.length;
    if (CAUSAL && (key + 16 > seqlen_k || seqlen_info.first_query(key + 15) > query)) {
      mask_columns<BEFORE_EDGE>(
          s, [&](int row) { return key + row < seqlen_k ? seqlen_info.first_query(key + row) - query : COLS; });
    }
    if (!CAUSAL && key + 16 > seqlen_k) {
      UNROLL
      for (int i = 0; i < s.SIZE; ++i) {
        if (key + 8 * s.half(i) + lane() / 4 >= seqlen_k) {
          s.at[i] = minus_infinity();
        }
      }
    }
    if (WINDOW && seqlen_info.last_query(key) < query + COLS - 1) {
      mask_columns<FROM_EDGE>(s, [&](int row) { return seqlen_info.last_query(key + row) + 1 - query; });
    }
  }

 private:
  enum Masked { BEFORE_EDGE, FROM_EDGE };

  // In each row, masks the columns before edge_of(row), or those from it on. Rows and columns count within the tile.
  template <Masked MASKED, int COLS, class Edge>
  static INLINE void mask_columns(Accumulator<COLS>& s, Edge edge_of, float masked = minus_infinity()) {
    int edge[2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      edge[r] = edge_of(8 * r + lane() / 4) - s.first_column();
    }
    UNROLL
    for (int i = 0; i < s.SIZE; ++i) {
      if ((s.column(i) < edge[s.half(i)]) == (MASKED == BEFORE_EDGE)) {
        s.at[i] = masked;
      }
    }
  }
};
