// The online softmax of the FP8 forward. As in softmax.cuh, the running maximum m is lazy. Here each block of keys has
// a scale of its own, so m is kept after scaling.
#pragma once
#include "softmax.cuh"

// To keep small weights within e4m3's range, a score that updates m gets the weight 2^GAIN and not 1. Later weights may
// reach 2^CEILING_LOG2, just under e4m3's largest number, before m is updated again.
constexpr int GAIN = 7;
constexpr float CEILING_LOG2 = 8.8f;

// ptxas would issue all the multiply-adds first, while the unit for exponentials has little to do. With PACED, adding
// zero times an earlier weight to m makes each group of eight wait for an exponential of the groups before it.
constexpr bool PACED = HEAD_DIM > 64 && !BLOCK_SCALES;

struct ScaledSoftmax {
  float m[2];           // the base-2 exponent that has the weight 1
  float l[2];           // this thread's share of the running sum of weights
  float slopes[2];      // the factor from a score of the latest block to its exponent
  bool needs_rescale;   // whether O must be rescaled after the latest block
  float correction[2];  // If so, this is the factor.
  bool all_moderate;    // whether all of the warp's m come from scores that are positive and not huge

  INLINE void reset() {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      m[r] = -0x1p127f;
      l[r] = 0.f;
    }
    all_moderate = false;
  }

  // Updates m in the rows where these scores need it. `convert` is one more factor for O, and `is_second` marks a work
  // tile's second block.
  INLINE void update_max(const Scores& s, float slope, float convert, bool is_second) {
    auto too_large = [&](float score, int r) { return fmaf(score, slopes[r], -m[r]) > CEILING_LOG2; };
    slopes[0] = slopes[1] = slope;
    Pair top;
    if (all_moderate && !is_second) {
      top = thread_max_above_zero(s);
      needs_rescale = in_any_lane(too_large(top[0], 0) | too_large(top[1], 1) | convert != 1.f);
      if (!needs_rescale) {
        return;
      }
    } else {
      top = thread_max(s);
      needs_rescale = true;
    }

    // With large exponents, the rounding of m would leave the largest weight far from a power of two. So there the
    // slope keeps only 10 bits, whose product with a score's 14 bits is exact.
    const float coarse = __int_as_float(__float_as_int(slope) + 0x3fff & ~0x3fff);
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float best = row_max(top[r]);
      if (fabsf(best * slope) > 0x1p14f) {
        slopes[r] = coarse;
      }
      const float rise = is_second ? headroom(r) : 0.f;
      const float m_new = too_large(best, r) ? __fmaf_ru(best, slopes[r], -GAIN) : m[r] + rise;
      const float factor = exp2_fast(m[r] - m_new);
      m[r] = m_new;
      l[r] *= factor;
      correction[r] = factor * convert;
    }
    all_moderate = !in_any_lane(fminf(m[0], m[1]) < -GAIN | fmaxf(m[0], m[1]) > 0x1p13f);
  }

  // Turns the scores into weights, in place, and adds them to l.
  INLINE void exp(Scores& s) {
    UNROLL
    for (int i = 0; i < Scores::SIZE; ++i) {
      const int r = Scores::half(i);
      if (PACED && i >= 16 && (i % 8 == 0 || i % 8 == 2)) {
        m[r] = fmaf(s.at[i - 12], 0.f, m[r]);
      }
      s.at[i] = exp2_fast(fmaf(s.at[i], slopes[r], -m[r]));
      l[r] += s.at[i];
    }
    s.pin();
  }

  // Gives the factor that normalises each row of O, and the row's LSE. They are 0 and -inf for a row that saw no key.
  INLINE void finalize(float unit, float (&factor)[2], float (&lse)[2]) const {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float sum = row_sum(l[r]);
      factor[r] = sum == 0.f ? 0.f : unit / sum;
      lse[r] = (m[r] + __log2f(sum)) * LN_2;
    }
  }

 private:
  // If a row's first block has its weight spread over several keys, m can rise by up to 2 without taking the sum below
  // 2^GAIN. Underflow then costs no more than it does beside one large weight, and m seldom needs another update.
  INLINE float headroom(int r) const {
    const float sum = row_sum(l[r]);
    return fabsf(m[r]) > 0x1p13f ? 0.f : (sum >= (2 << GAIN)) + (sum >= (4 << GAIN));
  }
};
