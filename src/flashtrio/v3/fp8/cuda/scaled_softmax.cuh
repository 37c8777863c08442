// Online softmax where each block of keys has a scale of its own, so that maxima are compared after scaling.
#pragma once
#include "softmax.cuh"

constexpr float GAIN_LOG2 = 8.f;  // a row's largest weight is 256, not 1, which keeps small weights within e4m3's range

struct ScaledSoftmax {
  float m[2];       // the largest base-2 exponent so far, less GAIN_LOG2
  float l[2];       // this thread's part of the sum of weights
  float shrink[2];  // what the latest block did to all earlier weights

  INLINE void reset() { UNROLL for (int r = 0; r < 2; ++r) m[r] = -0x1p127f, l[r] = 0.f; }

  // Turns scores into weights, in place.
  INLINE void update(Scores& s, float slope) {
    float top[4] = {s.at[0], s.at[1], s.at[2], s.at[3]};
    UNROLL for (int i = 4; i < Scores::SIZE; ++i) top[i % 4] = fmaxf(top[i % 4], s.at[i]);

    // m is rounded up, so no weight passes 256. With large exponents that rounding would leave the largest weight far
    // from a power of two. There the slope keeps 10 bits, whose product with a score's 14 is exact.
    const float coarse = __int_as_float(__float_as_int(slope) + 0x3fff & ~0x3fff);
    float slopes[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const float best = row_max(fmaxf(top[2 * r], top[2 * r + 1]));
      slopes[r] = fabsf(best * slope) > 0x1p14f ? coarse : slope;
      const float m_new = fmaxf(m[r], __fmaf_ru(best, slopes[r], -GAIN_LOG2));
      shrink[r] = exp2_fast(m[r] - m_new);
      m[r] = m_new;
      l[r] *= shrink[r];
    }

    UNROLL for (int i = 0; i < Scores::SIZE; ++i) {
      const int r = Scores::half(i);
      s.at[i] = exp2_fast(fmaf(s.at[i], slopes[r], -m[r]));
      l[r] += s.at[i];
    }
  }

  // The factor that normalises each row of O, and its log-sum-exp: 0 and -inf for a row that saw no key.
  INLINE void finish(float unit, float (&factor)[2], float (&lse)[2]) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      const float sum = row_sum(l[r]);
      factor[r] = sum == 0.f ? 0.f : unit / sum;
      lse[r] = (m[r] + __log2f(sum)) * 0.6931471806f;
    }
  }
};
