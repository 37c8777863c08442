// The forward's online softmax. A thread holds some columns of two rows, and three neighbouring threads hold the rest.
//
// A row's weights are exp(score - m). The running maximum m is lazy: it is updated only when a weight would grow too
// large. O and the running sum l use the same m, so the result is the same, and most steps neither exchange maxima nor
// rescale O. Each row decides for itself, so its bits do not depend on the other queries. The idea is
// FlashAttention-4's conditional rescaling.
#pragma once
#include "wgmma.cuh"

using Scores = Accumulator<BLOCK_K>;

// The largest of this thread's scores in each row. Two chains for each row hide the instruction's latency.
INLINE Pair thread_max(const Scores& s) {
  float chain[4] = {s.at[0], s.at[1], s.at[2], s.at[3]};
  UNROLL
  for (int i = 4; i < Scores::SIZE; ++i) {
    chain[i % 4] = fmaxf(chain[i % 4], s.at[i]);
  }
  return {fmaxf(chain[0], chain[1]), fmaxf(chain[2], chain[3])};
}

// Like thread_max(), but at least zero. Positive floats are ordered as their bits are, and Hopper compares three
// integers at once, so this takes half the instructions.
INLINE Pair thread_max_above_zero(const Scores& s) {
  int chain[4] = {};
  UNROLL
  for (int i = 0; i < Scores::SIZE; ++i) {
    chain[i % 4] = max(chain[i % 4], __float_as_int(s.at[i]));
  }
  return {__int_as_float(max(chain[0], chain[1])), __int_as_float(max(chain[2], chain[3]))};
}

// The maximum over the four threads that share a row.
INLINE float row_max(float x) {
  UNROLL
  for (int step = 1; step < 4; step *= 2) {
    x = fmaxf(x, __shfl_xor_sync(~0u, x, step));
  }
  return x;
}

// The sum over the four threads that share a row.
INLINE float row_sum(float x) {
  UNROLL
  for (int step = 1; step < 4; step *= 2) {
    x += __shfl_xor_sync(~0u, x, step);
  }
  return x;
}

// Computes scale * (score - m) in base 2, as one fused multiply-add. That leaves the rounding error of `shift` in every
// exponent. The error is no larger than a score's own, but beyond 2^24 it could overflow the weights. So there the
// slope is cut to a power of two, which makes `shift` exact.
struct Exponent {
  float slope;
  float shift;

  Exponent() = default;
  INLINE Exponent(float m, float scale_log2) {
    slope = fabsf(m * scale_log2) > 0x1p24f ? __int_as_float(__float_as_int(scale_log2) & 0x7f800000) : scale_log2;
    shift = __fmul_rn(m, slope);
  }
  INLINE float operator()(float score) const { return fmaf(score, slope, -shift); }
};

struct Softmax {
  float scale_log2;
  float m[2];  // the running maximum, unscaled
  float l[2];  // this thread's share of the running sum of weights
  Exponent exponent[2];
  bool needs_rescale;   // whether the latest block updated any m of this warp
  float correction[2];  // If it did, all earlier weights must be multiplied by this.
  bool all_positive;    // whether no m of this warp is below zero
  bool any_unset;       // whether an m is still -inf

  INLINE void reset() {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      m[r] = minus_infinity();
      l[r] = 0.f;
    }
    all_positive = false;
    any_unset = true;
  }

  // Updates m in the rows where these scores need it. `is_first` marks a work tile's first block.
  // Without LAZY, every block updates m and rescales O, as in the papers.
  template <bool LAZY>
  INLINE void update_max(const Scores& s, bool is_first) {
    constexpr float SLACK_LOG2 = LAZY ? 3.f : 0.f;  // A weight may reach 8 before a lazy m is updated.
    auto too_large = [&](float score, int r) { return (score - m[r]) * scale_log2 > SLACK_LOG2; };
    const Pair top = LAZY && all_positive ? thread_max_above_zero(s) : thread_max(s);
    needs_rescale = !LAZY || is_first || in_any_lane(too_large(top[0], 0) | too_large(top[1], 1));
    if (!needs_rescale) {
      return;
    }
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float best = row_max(top[r]);
      set_max(r, too_large(best, r) ? best : m[r]);
    }
    all_positive = !in_any_lane(fminf(m[0], m[1]) < 0.f);
  }

  // Turns the thread's scores from BEGIN to END into weights, in place, and adds them to l.
  template <int BEGIN, int END>
  INLINE void exp(Scores& s) {
    UNROLL
    for (int i = BEGIN; i < END; ++i) {
      s.at[i] = weight(s, i);
      l[Scores::half(i)] += s.at[i];
    }
    s.pin();
  }

  // The speculative max replaces update_max() and exp(). It assumes that the old m will do, and does not look for the
  // largest score. If a weight is too large, the sum of the weights shows it, and they are all computed again. The
  // scores must survive for that, so the weights go straight to `p`, which no matmul may still be reading.
  template <int COLS>
  INLINE void exp_with_speculative_max(Scores& s, Packed<COLS>& p, bool is_first) {
    constexpr float LIMIT = Scores::SIZE / 2 + 8;  // a little over a sum of ones
    float sum[2] = {};
    auto exp_all = [&] {
      UNROLL
      for (int i = 0; i < Scores::SIZE; i += 2) {
        const float a = weight(s, i);
        const float b = weight(s, i + 1);
        sum[Scores::half(i)] = i < 4 ? a + b : sum[Scores::half(i)] + a + b;
        p.at[i / 2] = pack(a, b);
      }
    };
    if (!is_first) {
      exp_all();
    }
    needs_rescale = is_first || in_any_lane(any_unset | fmaxf(sum[0], sum[1]) > LIMIT);
    if (needs_rescale) {
      s.pin();
      const Pair top = thread_max(s);
      UNROLL
      for (int r = 0; r < 2; ++r) {
        const float best = row_max(top[r]);
        const float largest_sum = is_first ? 0.f : row_max(sum[r]);
        set_max(r, m[r] == minus_infinity() || largest_sum > LIMIT ? best : m[r]);
      }
      any_unset = fminf(m[0], m[1]) == minus_infinity();
      exp_all();
    }
    UNROLL
    for (int r = 0; r < 2; ++r) {
      l[r] += sum[r];
    }
  }

  INLINE void rescale(Accumulator<VALUE_DIM>& o) const {
    if (needs_rescale) {
      o.scale_rows(correction);
    }
  }

  // Gives the factor that normalises each row of O, and the row's LSE. They are 0 and -inf for a row that saw no key.
  INLINE void finalize(float scale, float (&factor)[2], float (&lse)[2]) const {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float sum = row_sum(l[r]);
      factor[r] = sum == 0.f ? 0.f : 1.f / sum;
      const float log2_sum = __log2f(sum) - exponent[r](m[r]);  // This takes out the rounding error of `shift`.
      lse[r] = sum == 0.f ? minus_infinity() : fmaf(m[r], scale, log2_sum * LN_2);
    }
  }

  // Corrects both results for an attention sink, which acts as one more key whose value is zero.
  static INLINE void add_sink(float sink, float (&factor)[2], float (&lse)[2]) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const bool is_empty = lse[r] == minus_infinity();
      const bool sink_is_larger = !(sink <= lse[r]);
      const float lesser = is_empty ? 0.f : exp2_fast(-fabsf(sink - lse[r]) * LOG2_E);
      factor[r] *= (sink_is_larger ? lesser : 1.f) / (1.f + lesser);
      lse[r] = fmaf(__log2f(1.f + lesser), LN_2, sink_is_larger ? sink : lse[r]);
    }
  }

 private:
  INLINE float weight(const Scores& s, int i) const { return exp2_fast(exponent[Scores::half(i)](s.at[i])); }

  INLINE void set_max(int r, float m_new) {
    const float base = m_new == minus_infinity() ? 0.f : m_new;
    correction[r] = exp2_fast((m[r] - base) * scale_log2);
    m[r] = m_new;
    l[r] *= correction[r];
    exponent[r] = Exponent(base, scale_log2);
  }
};
