// Online softmax where each block of keys has a scale of its own, so that maxima are compared after scaling.
#pragma once
#include "rows.cuh"

// A score that moves m gets the weight 2^GAIN, which keeps small weights within e4m3's range. Later ones may reach
// e4m3's largest number before m moves again.
constexpr int GAIN = 7;
constexpr float CEILING_LOG2 = 8.8f;

struct ScaledSoftmax {
  float m[2];       // the base-2 exponent that has the weight 1
  float l[2];       // this thread's part of the sum of weights
  float slopes[2];  // of the latest block
  bool moved;       // whether O needs rescaling after it
  float shrink[2];  // and if so, by what
  bool ordinary;    // whether all of the warp's m come from scores that are positive and not huge

  INLINE void reset() {
    UNROLL for (int r = 0; r < 2; ++r) m[r] = -0x1p127f, l[r] = 0.f;
    ordinary = false;
  }

  // Moves m where these scores need it. `convert` is one more factor for O, and `second` marks a job's second block.
  INLINE void follow(const Scores& s, float slope, float convert, bool second) {
    auto passes = [&](float score, int r) { return fmaf(score, slopes[r], -m[r]) > CEILING_LOG2; };
    slopes[0] = slopes[1] = slope;
    Pair top;
    if (ordinary && !second) {
      top = largest_above_zero(s);
      moved = in_any_lane(passes(top[0], 0) | passes(top[1], 1) | convert != 1.f);
      if (!moved) return;
    } else {
      top = largest(s), moved = true;
    }

    // With large exponents the rounding of m would leave the largest weight far from a power of two. There the slope
    // keeps 10 bits, whose product with a score's 14 is exact.
    const float coarse = __int_as_float(__float_as_int(slope) + 0x3fff & ~0x3fff);
    UNROLL for (int r = 0; r < 2; ++r) {
      const float best = row_max(top[r]);
      if (fabsf(best * slope) > 0x1p14f) slopes[r] = coarse;
      const float rise = second ? room(r) : 0.f;
      const float m_new = passes(best, r) ? __fmaf_ru(best, slopes[r], -GAIN) : m[r] + rise;
      const float factor = exp2_fast(m[r] - m_new);
      m[r] = m_new, l[r] *= factor, shrink[r] = factor * convert;
    }
    ordinary = !in_any_lane(fminf(m[0], m[1]) < -GAIN | fmaxf(m[0], m[1]) > 0x1p13f);
  }

  // Turns the scores into weights, in place.
  INLINE void weigh(Scores& s) {
    UNROLL for (int i = 0; i < Scores::SIZE; ++i) {
      const int r = Scores::half(i);
      s.at[i] = exp2_fast(fmaf(s.at[i], slopes[r], -m[r]));
      l[r] += s.at[i];
    }
    s.pin();
  }

  // The factor that normalises each row of O, and its log-sum-exp: 0 and -inf for a row that saw no key.
  INLINE void finish(float unit, float (&factor)[2], float (&lse)[2]) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      const float sum = row_sum(l[r]);
      factor[r] = sum == 0.f ? 0.f : unit / sum;
      lse[r] = (m[r] + __log2f(sum)) * LN_2;
    }
  }

 private:
  // Where a row's first block has its weight spread over several keys, m rises by up to 2 without taking the sum below
  // 2^GAIN. Underflow then costs no more than it does beside one large weight, and m seldom has to move again.
  INLINE float room(int r) const {
    const float sum = row_sum(l[r]);
    return fabsf(m[r]) > 0x1p13f ? 0.f : (sum >= (2 << GAIN)) + (sum >= (4 << GAIN));
  }
};
