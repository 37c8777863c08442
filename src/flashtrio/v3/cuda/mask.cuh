// Hiding the scores that are out of sight. Most blocks have none, and skip the work.
#pragma once
#include "sequences.cuh"
#include "wgmma.cuh"

// Hides in each row the columns from limit(row) on, or with BEFORE those before it. Both count within the warp's tile.
template <bool BEFORE, int COLS, class Limit> INLINE void hide_columns(Accumulator<COLS>& s, Limit limit) {
  int edge[2];
  UNROLL for (int r = 0; r < 2; ++r) edge[r] = limit(8 * r + lane() / 4) - s.first_column();
  UNROLL for (int i = 0; i < s.SIZE; ++i)
    if (s.column(i) < edge[s.half(i)] == BEFORE) s.at[i] = minus_infinity();
}

// For the 16 queries from `row` on, against the keys from `col` on.
// [excerpt: v3 mask]
template <int COLS> INLINE void hide_unseen(Accumulator<COLS>& s, const Sequence& sequence, int row, int col) {
  if (col + COLS > sequence.keys_end(row)) hide_columns<false>(s, [&](int i) { return sequence.keys_end(row + i) - col; });
  if (WINDOW && col < sequence.first_key(row + 15)) hide_columns<true>(s, [&](int i) { return sequence.first_key(row + i) - col; });
}

// For the 16 keys from `col` on, against the queries from `row` on.
template <int COLS> INLINE void hide_unseen_transposed(Accumulator<COLS>& s, const Sequence& sequence, int row, int col) {
  const int keys = sequence.keys.length;
  if (CAUSAL && (col + 16 > keys || sequence.first_to_see(col + 15) > row))
    hide_columns<true>(s, [&](int i) { return col + i < keys ? sequence.first_to_see(col + i) - row : COLS; });
  if (!CAUSAL && col + 16 > keys) UNROLL for (int i = 0; i < s.SIZE; ++i)
    if (col + 8 * s.half(i) + lane() / 4 >= keys) s.at[i] = minus_infinity();
  if (WINDOW && sequence.last_to_see(col) < row + COLS - 1)
    hide_columns<false>(s, [&](int i) { return sequence.last_to_see(col + i) + 1 - row; });
}
