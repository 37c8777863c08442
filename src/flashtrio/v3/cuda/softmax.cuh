// Online softmax for the two rows that a thread shares with its three neighbours.
#pragma once
#include "wgmma.cuh"

using Scores = Accumulator<BLOCK_K>;

// Both combine the four threads that share a row.
INLINE float row_max(float x) {
  UNROLL for (int step = 1; step < 4; step *= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, step));
  return x;
}
INLINE float row_sum(float x) {
  UNROLL for (int step = 1; step < 4; step *= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

// scale * (score - m) in base 2, as one fused multiply-add. That leaves the rounding error of `shift` in every
// exponent. It is no larger than a score's own rounding error, but beyond 2^24 it could overflow the weights. There
// the slope is cut to a power of two, which makes `shift` exact.
struct Exponent {
  float slope, shift;

  Exponent() = default;
  INLINE Exponent(float m, float scale_log2) {
    slope = fabsf(m * scale_log2) > 0x1p24f ? __int_as_float(__float_as_int(scale_log2) & 0x7f800000) : scale_log2;
    shift = __fmul_rn(m, slope);
  }
  INLINE float operator()(float score) const { return fmaf(score, slope, -shift); }
};

struct Softmax {
  float m[2];       // the largest unscaled score so far
  float l[2];       // this thread's part of the sum of weights
  float shrink[2];  // what the latest block did to all earlier weights

  INLINE void reset() { UNROLL for (int r = 0; r < 2; ++r) m[r] = minus_infinity(), l[r] = 0.f; }

  // Turns scores into weights, in place.
  INLINE void update(Scores& s, float scale_log2) {
    float top[4] = {m[0], s.at[1], m[1], s.at[3]};  // two chains for each row hide the instruction's latency
    UNROLL for (int i = 0; i < Scores::SIZE; ++i) top[i % 4] = fmaxf(top[i % 4], s.at[i]);

    Exponent exponent[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const float m_new = row_max(fmaxf(top[2 * r], top[2 * r + 1]));
      const float base = m_new == minus_infinity() ? 0.f : m_new;
      shrink[r] = exp2_fast((m[r] - base) * scale_log2);
      m[r] = m_new;
      l[r] *= shrink[r];
      exponent[r] = Exponent(base, scale_log2);
    }

    UNROLL for (int i = 0; i < Scores::SIZE; ++i) {
      const int r = Scores::half(i);
      s.at[i] = exp2_fast(exponent[r](s.at[i]));
      l[r] += s.at[i];
    }
  }

  // The factor that normalises each row of O, and its log-sum-exp: 0 and -inf for a row that saw no key.
  INLINE void finish(float scale, float scale_log2, float (&factor)[2], float (&lse)[2]) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      const float sum = row_sum(l[r]);
      factor[r] = sum == 0.f ? 0.f : 1.f / sum;
      const float log2_sum = __log2f(sum) - Exponent(m[r], scale_log2)(m[r]);  // without the rounding error
      lse[r] = sum == 0.f ? minus_infinity() : fmaf(m[r], scale, log2_sum * 0.6931471806f);
    }
  }
};
