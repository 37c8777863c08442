// Online softmax for the two rows that a thread shares with its three neighbours.
//
// A row's weights are relative to a score m, which moves to the row's largest only when a weight would grow too big.
// O and l share that m, so the result is the same, and most steps neither exchange maxima nor rescale O. Each row
// decides for itself: its bits do not depend on the other queries.
#pragma once
#include "rows.cuh"

constexpr float SLACK_LOG2 = 3.f;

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
  float scale_log2;
  float m[2];            // unscaled
  float l[2];            // this thread's part of the sum of weights
  Exponent exponent[2];
  bool moved;            // whether the latest block moved an m of this warp
  float shrink[2];       // and if so, what that did to all earlier weights
  bool positive, unset;  // whether all of the warp's m are above zero, and whether one is still -inf

  INLINE void reset() {
    UNROLL for (int r = 0; r < 2; ++r) m[r] = minus_infinity(), l[r] = 0.f;
    positive = false, unset = true;
  }

  // Moves m where these scores need it. Then weigh() turns them into weights, in place.
  // [excerpt: v3 running max]
  INLINE void follow(const Scores& s, bool first) {
    auto passes = [&](float score, int r) { return (score - m[r]) * scale_log2 > SLACK_LOG2; };
    const Pair top = positive ? largest_above_zero(s) : largest(s);
    moved = first || in_any_lane(passes(top[0], 0) | passes(top[1], 1));
    if (!moved) return;
    UNROLL for (int r = 0; r < 2; ++r) {
      const float best = row_max(top[r]);
      move(r, passes(best, r) ? best : m[r]);
    }
    positive = !in_any_lane(fminf(m[0], m[1]) < 0.f);
  }

  template <int BEGIN, int END> INLINE void weigh(Scores& s) {
    UNROLL for (int i = BEGIN; i < END; ++i) l[Scores::half(i)] += s.at[i] = weight(s, i);
    s.pin();
  }

  // Both of those without looking for the largest score: if a weight is too big, its sum shows it, and all are
  // computed again. The scores must survive for that, so the weights go straight to p, which has to be free.
  INLINE void weigh_on_trust(Scores& s, Packed<BLOCK_K>& p, bool first) {
    constexpr float LIMIT = Scores::SIZE / 2 + 8;  // a little over a sum of ones
    float sum[2] = {};
    auto weigh_all = [&] {
      UNROLL for (int i = 0; i < Scores::SIZE; i += 2) {
        const float a = weight(s, i), b = weight(s, i + 1);
        sum[Scores::half(i)] = i < 4 ? a + b : sum[Scores::half(i)] + a + b;
        p.at[i / 2] = pack(a, b);
      }
    };
    if (!first) weigh_all();
    moved = first || in_any_lane(unset | fmaxf(sum[0], sum[1]) > LIMIT);
    if (moved) {
      s.pin();
      const Pair top = largest(s);
      UNROLL for (int r = 0; r < 2; ++r) {
        const float best = row_max(top[r]), mass = first ? 0.f : row_max(sum[r]);
        move(r, m[r] == minus_infinity() || mass > LIMIT ? best : m[r]);
      }
      unset = fminf(m[0], m[1]) == minus_infinity();
      weigh_all();
    }
    UNROLL for (int r = 0; r < 2; ++r) l[r] += sum[r];
  }

  INLINE void rescale(Accumulator<VALUE_DIM>& o) const {
    if (moved) o.scale_rows(shrink);
  }

  // The factor that normalises each row of O, and its log-sum-exp: 0 and -inf for a row that saw no key.
  INLINE void finish(float scale, float (&factor)[2], float (&lse)[2]) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      const float sum = row_sum(l[r]);
      factor[r] = sum == 0.f ? 0.f : 1.f / sum;
      const float log2_sum = __log2f(sum) - exponent[r](m[r]);  // without the rounding error
      lse[r] = sum == 0.f ? minus_infinity() : fmaf(m[r], scale, log2_sum * LN_2);
    }
  }

  // A sink is one more key, whose value is zero.
  static INLINE void add_sink(float sink, float (&factor)[2], float (&lse)[2]) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const bool empty = lse[r] == minus_infinity(), outweighed = !(sink <= lse[r]);
      const float lesser = empty ? 0.f : exp2_fast(-fabsf(sink - lse[r]) * LOG2_E);
      factor[r] *= (outweighed ? lesser : 1.f) / (1.f + lesser);
      lse[r] = fmaf(__log2f(1.f + lesser), LN_2, outweighed ? sink : lse[r]);
    }
  }

 private:
  INLINE float weight(const Scores& s, int i) const { return exp2_fast(exponent[Scores::half(i)](s.at[i])); }

  INLINE void move(int r, float m_new) {
    const float base = m_new == minus_infinity() ? 0.f : m_new;
    shrink[r] = exp2_fast((m[r] - base) * scale_log2);
    m[r] = m_new;
    l[r] *= shrink[r];
    exponent[r] = Exponent(base, scale_log2);
  }
};
