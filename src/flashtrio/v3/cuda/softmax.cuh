// The forward's online softmax. A thread holds some columns of two rows, and three neighbouring threads hold the rest.
//
// A row's weights are exp(score - m), times a constant. The running maximum m is lazy: it is updated only when a weight
// would leave the range that its 16-bit type is safe in. O and the running sum l use the same m, so the result is the
// same, and almost no step exchanges maxima or rescales O, however wide the scores are. Each row decides for itself, so
// its bits do not depend on the other queries. The idea is FlashAttention-4's conditional rescaling.
//
// Under a true maximum the largest weight is 1, which rounding to 16 bits leaves as it is. Under a lazy one it is not,
// and a row that one key dominates would keep that whole rounding error. So each thread remembers its largest weight,
// and O is normalised by a sum in which that weight is rounded too.
#pragma once
#include "headroom.cuh"
#include "wgmma.cuh"

using Scores = Accumulator<BLOCK_K>;

// In base 2, a lazy maximum starts its row's weights at minus their headroom, and lets them rise to LIMIT_LOG2. In
// float16 that is as far as they can go. In bfloat16 it leaves the rest of float32's range to the values.
constexpr int LIMIT_LOG2 = IS_BFLOAT16 ? 8 : 15;
constexpr float LIMIT = 1 << LIMIT_LOG2;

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

// Computes scale * (score - m) - headroom in base 2, as one fused multiply-add. That leaves the rounding error of
// `shift` in every exponent. The error is no larger than a score's own, but beyond 2^24 it could overflow the weights.
// So there the slope is cut to a power of two and the headroom is left out, which makes `shift` exact.
struct Exponent {
  float slope;
  float shift;

  Exponent() = default;
  INLINE Exponent(float m, float scale_log2, float headroom) {
    const bool is_huge = fabsf(m * scale_log2) > 0x1p24f;
    slope = is_huge ? __int_as_float(__float_as_int(scale_log2) & 0x7f800000) : scale_log2;
    shift = __fmaf_rn(m, slope, is_huge ? 0.f : headroom);
  }
  INLINE float operator()(float score) const { return fmaf(score, slope, -shift); }
};

struct Softmax {
  float scale_log2;
  float m[2];        // the running maximum, unscaled
  float l[2];        // this thread's share of the running sum of weights
  float largest[2];  // this thread's largest score since m last changed, or with SPECULATIVE_MAX about its weight
  Exponent exponent[2];
  bool needs_rescale;   // whether the latest block updated any m of this warp
  float correction[2];  // If it did, all earlier weights must be multiplied by this.
  bool all_positive;    // whether no m of this warp is below zero
  bool any_unset;       // whether an m of this warp is still -inf
  int wary_steps = 0;   // for how many more steps the speculative max is not trusted
  bool has_wide_headroom;

  INLINE void reset(bool wide_headroom = false) {
    has_wide_headroom = wide_headroom;
    UNROLL
    for (int r = 0; r < 2; ++r) {
      m[r] = minus_infinity();
      l[r] = 0.f;
      largest[r] = SPECULATIVE_MAX ? 0.f : minus_infinity();
    }
    all_positive = false;
    any_unset = true;
  }

  // Updates m in the rows where these scores need it. `is_first` marks a work tile's first block.
  // Without LAZY_MAX, every block updates m and rescales O, as in the papers.
  INLINE void update_max(const Scores& s, bool is_first) {
    const Pair top = LAZY_MAX && all_positive ? thread_max_above_zero(s) : thread_max(s);
    UNROLL
    for (int r = 0; r < 2; ++r) {
      largest[r] = SPECULATIVE_MAX ? largest[r] : fmaxf(largest[r], top[r]);
    }
    needs_rescale =
        !LAZY_MAX || is_first || any_unset || in_any_lane(is_too_large(top[0], 0) | is_too_large(top[1], 1));
    if (!needs_rescale) {
      return;
    }
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float best = row_max(top[r]);
      const bool moves = !LAZY_MAX || m[r] == minus_infinity() || is_too_large(best, r);
      largest[r] = !moves ? largest[r] : SPECULATIVE_MAX ? 0.f : top[r];
      set_max(r, moves ? fmaxf(best, m[r]) : m[r]);
    }
    review_maxima();
  }

  // Takes the maxima that another warpgroup has found for the same rows, in a block whose weights that one sums.
  INLINE void follow(Pair other) {
    needs_rescale = in_any_lane(other[0] != m[0] || other[1] != m[1]);
    if (needs_rescale) {
      UNROLL
      for (int r = 0; r < 2; ++r) {
        largest[r] = other[r] == m[r] ? largest[r] : minus_infinity();
        set_max(r, other[r]);
      }
      review_maxima();
    }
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

  // The speculative max replaces update_max() and exp(). It assumes that the old m will do, so the exponentials need
  // not wait for the largest score. If a weight turns out too large, they are all computed again. The scores must
  // survive for that, so the weights go straight to `p`, which no matmul may still be reading.
  // float16 has so little range that wide scores would often be weighed twice, so there a miss makes the warp wary.
  //
  // Comparing every weight costs a thirtieth of the time. So bfloat16 compares only sums of four, of keys that lie a
  // quarter of a block apart. Where one key dominates a row, which is when its rounding matters, it equals its sum.
  // float16 rounds so finely that the other three would too often spoil that.
  template <int COLS>
  INLINE void exp_with_speculative_max(Scores& s, Packed<COLS>& p, bool is_first) {
    constexpr int WARY_STEPS = 16;
    constexpr int STRIDE = IS_BFLOAT16 ? Scores::SIZE / 4 : Scores::SIZE;
    float sum[2] = {};
    int top_sum[2] = {};  // as bits, for the reason that thread_max_above_zero() gives
    auto exp_all = [&] {
      UNROLL
      for (int i = 0; i < STRIDE; i += 2) {
        const int r = Scores::half(i);
        float first, second;
        UNROLL
        for (int at = i; at < Scores::SIZE; at += STRIDE) {
          const float a = weight(s, at);
          const float b = weight(s, at + 1);
          p.at[at / 2] = pack(a, b);
          first = at == i ? a : first + a;
          second = at == i ? b : second + b;
        }
        sum[r] = i < 4 ? first + second : sum[r] + first + second;
        top_sum[r] = max(max(i < 4 ? 0 : top_sum[r], __float_as_int(first)), __float_as_int(second));
      }
    };
    const bool is_new = is_first || any_unset;
    bool looks = is_new || wary_steps > 0;
    needs_rescale = false;
    if (!looks) {
      exp_all();
      // The margin makes sure that a row which has to move its maximum never relies on another row to notice.
      looks = in_any_lane(max(top_sum[0], top_sum[1]) > __float_as_int(0.99f * LIMIT));
    }
    if (looks) {
      s.pin();
      update_max(s, is_first);
      wary_steps = needs_rescale && !is_new && !IS_BFLOAT16 ? WARY_STEPS : max(wary_steps - 1, 0);
      exp_all();
    }
    UNROLL
    for (int r = 0; r < 2; ++r) {
      l[r] += sum[r];
      largest[r] = fmaxf(largest[r], __int_as_float(top_sum[r]));
    }
  }

  // This replaces exp_with_speculative_max() in a warp whose queries see no key of the block, or do not exist. Masked
  // scores give zeros here. With plain zeros, ptxas would write p while P V still reads it, and serialise the matmuls.
  template <int COLS>
  INLINE void skip(const Scores& s, Packed<COLS>& p) {
    needs_rescale = false;
    UNROLL
    for (int i = 0; i < Scores::SIZE; i += 2) {
      p.at[i / 2] = pack_positive(s.at[i], s.at[i + 1]);
    }
  }

  template <int COLS>
  INLINE void rescale(Accumulator<COLS>& o) const {
    if (needs_rescale) {
      o.scale_rows(correction);
    }
  }

  // Gives the factor that normalises each row of O, and the row's LSE. They are 0 and -inf for a row that saw no key.
  INLINE void finalize(float scale, float (&factor)[2], float (&lse)[2]) const {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float sum = row_sum(l[r]);
      const float as_rounded = LAZY_MAX ? sum + row_sum(rounding_of_largest(r)) : sum;
      factor[r] = sum == 0.f ? 0.f : 1.f / as_rounded;
      lse[r] = sum == 0.f ? minus_infinity() : fmaf(m[r], scale, log2_over_max(sum, r) * LN_2);
    }
  }

  // The base-2 logarithm of a sum of weights, relative to the weight of m. That takes out the headroom, and the
  // rounding error of `shift`.
  INLINE float log2_over_max(float sum, int r) const { return __log2f(sum * exp2_fast(-exponent[r](m[r]))); }

  // Corrects both results for an attention sink, which acts as one more key whose value is zero.
  static INLINE void add_sink(float sink, float (&factor)[2], float (&lse)[2]) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      add_sink(sink, factor[r], lse[r]);
    }
  }

  static INLINE void add_sink(float sink, float& factor, float& lse) {
    const bool is_empty = lse == minus_infinity();
    const bool sink_is_larger = !(sink <= lse);
    const float lesser = is_empty ? 0.f : exp2_fast(-fabsf(sink - lse) * LOG2_E);
    factor *= (sink_is_larger ? lesser : 1.f) / (1.f + lesser);
    lse = fmaf(__log2f(1.f + lesser), LN_2, sink_is_larger ? sink : lse);
  }

 private:
  INLINE float weight(const Scores& s, int i) const { return exp2_fast(exponent[Scores::half(i)](s.at[i])); }

  INLINE bool is_too_large(float score, int r) const { return exponent[r](score) > LIMIT_LOG2; }

  INLINE void review_maxima() {
    all_positive = !SPECULATIVE_MAX && !in_any_lane(fminf(m[0], m[1]) < 0.f);
    any_unset = in_any_lane(fminf(m[0], m[1]) == minus_infinity());
  }

  INLINE void set_max(int r, float m_new) {
    const float headroom = has_wide_headroom ? WIDE_HEADROOM_LOG2 : SAFE_HEADROOM_LOG2;
    const Exponent next(m_new == minus_infinity() ? 0.f : m_new, scale_log2, headroom);
    correction[r] = m[r] == minus_infinity() ? 0.f : exp2_fast(next(m[r]) - exponent[r](m[r]));
    m[r] = m_new;
    l[r] *= correction[r];
    exponent[r] = next;
  }

  // What rounding to 16 bits added to this thread's largest weight.
  INLINE float rounding_of_largest(int r) const {
    const bool is_known = largest[r] > 0.f || m[r] < 0.f;  // thread_max_above_zero() may have hidden any other.
    const float exact = SPECULATIVE_MAX ? largest[r] : is_known ? exp2_fast(exponent[r](largest[r])) : 0.f;
    float rounded, again;
    unpack(pack(exact, exact), rounded, again);
    return rounded - exact;
  }
};
