// Online softmax on fragments. Four neighbouring lanes share a row, and each lane has two rows of every strip.
#pragma once
#include "tile.cuh"

using PerRow = float[2 * STRIPS];
#define EACH_ROW(r) UNROLL for (int r = 0; r < 2 * STRIPS; ++r)
INLINE u32 row_of(int r) { return 8 * r + lane() / 4; }

struct Maximum { INLINE float operator()(float a, float b) const { return fmaxf(a, b); } };
struct Sum { INLINE float operator()(float a, float b) const { return a + b; } };

template <class Combine> INLINE void across_lanes(PerRow& x, Combine combine) {
  EACH_ROW(r) UNROLL for (int bit = 1; bit < 4; bit *= 2) x[r] = combine(x[r], __shfl_xor_sync(~0u, x[r], bit));
}

// The greater of m and this warp's scores.
INLINE void row_maxima(PerRow& top, const Fragment (&s)[STRIPS][KEYS / 8], const PerRow& m) {
  EACH_ROW(r) {
    top[r] = m[r];
    UNROLL for (int j = 0; j < KEYS / 4; ++j) top[r] = fmaxf(top[r], s[r / 2][j / 2].at[r % 2 * 2 + j % 2]);
  }
  across_lanes(top, Maximum());
}

// Moves m up to `top`, and shrinks all that was weighed against the old one.
template <int WIDTH> INLINE void raise_maxima(PerRow& m, const PerRow& top, PerRow& l, Fragment (&o)[STRIPS][WIDTH], float scale) {
  EACH_ROW(r) {
    const float shrink = exp2_fast((m[r] - top[r]) * scale);
    m[r] = top[r], l[r] *= shrink;
    UNROLL for (int j = 0; j < 2 * WIDTH; ++j) o[r / 2][j / 2].at[r % 2 * 2 + j % 2] *= shrink;
  }
}

// Two neighbouring fragments of S are laid out as one operand of P V, so P never leaves the registers.
// l is only this lane's part of the row sum.
INLINE void weigh(Operand<KEYS>& p, PerRow& l, const Fragment (&s)[STRIPS][KEYS / 8], const PerRow& m, float scale) {
  EACH_ROW(r) UNROLL for (int j = 0; j < KEYS / 8; ++j) {
    const float *pair = s[r / 2][j].at + r % 2 * 2, shift = -m[r] * scale;
    const float low = exp2_fast(__fmaf_rn(pair[0], scale, shift)), high = exp2_fast(__fmaf_rn(pair[1], scale, shift));
    l[r] += low + high, p[r / 2][j / 2][j % 2 * 2 + r % 2] = pack(low, high);
  }
}
