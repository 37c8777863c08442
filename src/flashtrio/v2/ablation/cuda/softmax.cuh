// Online softmax on fragments. Four neighbouring lanes share a row, and each lane has two rows of every strip.
#pragma once
#include "tile.cuh"

// One number for each of the rows that a lane works on.
using PerRow = float[2 * STRIPS];

// Which of the warp's rows is this lane's row r.
INLINE u32 row_of(int r) { return 8 * r + lane() / 4; }

struct Maximum {
  INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct Sum {
  INLINE float operator()(float a, float b) const { return a + b; }
};

// Reduces each row's x over the four lanes that share the row.
template <class Reduce>
INLINE void across_lanes(PerRow& x, Reduce reduce) {
  UNROLL
  for (int r = 0; r < 2 * STRIPS; ++r) {
    UNROLL
    for (int bit = 1; bit < 4; bit *= 2) {
      x[r] = reduce(x[r], __shfl_xor_sync(~0u, x[r], bit));
    }
  }
}

// m_new is the greatest of m and this warp's scores.
INLINE void row_max(PerRow& m_new, const Fragment (&s)[STRIPS][KEYS / 8], const PerRow& m) {
  UNROLL
  for (int r = 0; r < 2 * STRIPS; ++r) {
    m_new[r] = m[r];
    UNROLL
    for (int j = 0; j < KEYS / 4; ++j) {
      m_new[r] = fmaxf(m_new[r], s[r / 2][j / 2].at[r % 2 * 2 + j % 2]);
    }
  }
  across_lanes(m_new, Maximum());
}

// Raises m to m_new, and rescales l and O, which were relative to the old maximum.
template <int WIDTH>
INLINE void update_max(PerRow& m, const PerRow& m_new, PerRow& l, Fragment (&o)[STRIPS][WIDTH], float scale) {
  UNROLL
  for (int r = 0; r < 2 * STRIPS; ++r) {
    const float rescale = exp2_fast((m[r] - m_new[r]) * scale);
    m[r] = m_new[r];
    l[r] *= rescale;
    UNROLL
    for (int j = 0; j < 2 * WIDTH; ++j) {
      o[r / 2][j / 2].at[r % 2 * 2 + j % 2] *= rescale;
    }
  }
}

// P = exp(S - m). Two neighbouring fragments of S have the layout of one operand of P V, so P never leaves the
// registers. l is only this lane's share of the row sum.
INLINE void exp_scores(Operand<KEYS>& p, PerRow& l, const Fragment (&s)[STRIPS][KEYS / 8], const PerRow& m,
                       float scale) {
  UNROLL
  for (int r = 0; r < 2 * STRIPS; ++r) {
    UNROLL
    for (int j = 0; j < KEYS / 8; ++j) {
      const float* pair = s[r / 2][j].at + r % 2 * 2;
      const float shift = -m[r] * scale;
      const float low = exp2_fast(__fmaf_rn(pair[0], scale, shift));
      const float high = exp2_fast(__fmaf_rn(pair[1], scale, shift));
      l[r] += low + high;
      p[r / 2][j / 2][j % 2 * 2 + r % 2] = pack(low, high);
    }
  }
}
