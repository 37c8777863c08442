// Which keys a query sees. Under the causal rule query i sees the keys j <= i + seqlen_k - seqlen_q.
#pragma once
#include "wgmma.cuh"

INLINE int keys_seen_by(int row, int seqlen_q, int seqlen_k) {
  return CAUSAL ? min(seqlen_k, row + 1 + seqlen_k - seqlen_q) : seqlen_k;
}

// Masks the scores of the 16 queries from `warp_row` on against the keys from `col` on, if any is out of sight.
template <int KEYS> INLINE void hide_unseen(Accumulator<KEYS>& s, int warp_row, int col, int seqlen_q, int seqlen_k) {
  if (col + KEYS <= keys_seen_by(warp_row, seqlen_q, seqlen_k)) return;
  int limit[2];
  UNROLL for (int r = 0; r < 2; ++r)
    limit[r] = keys_seen_by(warp_row + 8 * r + lane() / 4, seqlen_q, seqlen_k) - col - s.first_column();
  UNROLL for (int i = 0; i < s.SIZE; ++i)
    if (s.column(i) >= limit[s.half(i)]) s.at[i] = minus_infinity();
}
