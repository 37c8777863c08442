// The online softmax of the INT8 mode, which computes no exponential.
//
// The bits of a float rise by a fixed step each time that its value doubles. So an e4m3 byte that is a linear function
// of the score is already the weight, to within 3% (Schraudolph, 1999). That is as much as rounding to e4m3 costs. It
// spares the units that compute exponentials and e4m3, which otherwise set the speed at head dims 64 and 128.
// The tensor cores add up those same bytes for the row sum, so a row's weights still sum to one.
//
// e4m3 spans few orders of magnitude, so each block's weights are relative to that block's own largest score. O is
// rescaled at every step, in either direction.
#pragma once
#include "halves.cuh"
#include "mask.cuh"
#include "operands.cuh"
#include "scales.cuh"
#include "score_mod.cuh"

struct BitSoftmax {
  // A float16 as small as this is subnormal, so its bits count in these steps. A conversion then yields the byte.
  static constexpr float STEP = 0x1p-24f;
  static constexpr float DOUBLING = 8 * STEP;
  // The byte 56 is e4m3's 1. With 0.04 more, the cut to a whole byte and the straight line's error cancel on average.
  static constexpr float ONE = 56.04f * STEP;
  static constexpr float LARGEST = ONE + 8 * DOUBLING;  // A block's largest weight is 256.
  static constexpr float MOST_FALL = 24 * DOUBLING;     // How far a block's reference may lie below the row's highest.
  static constexpr float UNSET = 0x1p30f * STEP;
  // A masked product is this integer. Every slope has LEAST_SLOPE added, so that this product's byte lies at least 127
  // below any other's, and its weight is 0.
  static constexpr int MASKED = -0x7fffffff - 1;
  static constexpr float LEAST_SLOPE = 0x1p-24f * STEP;

  float shift[2];   // A product s has the byte (slope * s + shift) / STEP.
  float lowest[2];  // of all shifts so far
  float l[2];       // the sum of weights

  INLINE void reset() {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      shift[r] = lowest[r] = UNSET;
      l[r] = 0.f;
    }
  }

  // From a block's integer products to its weights. `slopes` take a row's products to DOUBLING for each power of two,
  // before any cap. `correction` becomes the factor for all earlier weights.
  //
  // A conversion to float keeps its unit busy for two clocks, in which a multiply-add can run on another. ptxas mixes
  // the two only if no branch lies between them, so the mask comes before both.
  //
  // [excerpt: int8 softmax]
  INLINE void weigh(Scores& s, const Mask& mask, Pair slopes, float cap_log2, Weights& p, float (&correction)[2]) {
    Pair top = CAPS_SCORES ? capped_floats(s, mask, slopes, DOUBLING * cap_log2) : largest_products(s, mask);
    float slope[2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const bool sees_none = top[r] <= MASKED;  // Its weights must be 0, even if its scale is NaN.
      slope[r] = CAPS_SCORES ? DOUBLING * cap_log2 : sees_none ? 1.f : slopes[r];
      const float own = sees_none ? 2 * UNSET : -__fmaf_ru(top[r], slope[r], -LARGEST);
      const float next = fminf(own, lowest[r] + MOST_FALL);
      // Beyond this, float32 could no longer tell one byte from the next.
      const bool is_exact = fabsf(own) < 0x1p26f * STEP | sees_none;
      correction[r] = exp2_fast((next - shift[r]) * (is_exact ? 1 / DOUBLING : not_a_number()));
      l[r] *= correction[r];
      shift[r] = next;
      lowest[r] = fminf(lowest[r], next);
    }
    UNROLL
    for (int i = 0; i < p.SIZE; ++i) {
      const int first = i / 2 * 8 + i % 2 * 2;
      auto score = [&](int at) { return CAPS_SCORES ? s.at[at] : float(__float_as_int(s.at[at])); };
      auto byte = [&](int at) { return fmaf(score(at), slope[i % 2], shift[i % 2]); };
      auto halves = [&](int at) { return cut_to_halves(byte(at), byte(at + 1)); };
      p.at[i] = __byte_perm(halves(first), halves(first + 4), 0x6420);
    }
  }
  // [end: int8 softmax]

  // Gives the factor that normalises each row of O, and the row's LSE. They are 0 and -inf for a row that saw no key.
  INLINE void finalize(float unit, float (&factor)[2], float (&lse)[2]) const {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      factor[r] = l[r] == 0.f ? 0.f : unit / l[r];
      lse[r] = (__log2f(l[r]) - (shift[r] - ONE) / DOUBLING) * LN_2;
    }
  }

 private:
  // Masks the products, and returns each row's largest. They stay integers, of which Hopper compares three at once.
  static INLINE Pair largest_products(Scores& s, const Mask& mask) {
    mask.apply(s, __int_as_float(MASKED));
    int chain[4];
    UNROLL
    for (int i = 0; i < Scores::SIZE; ++i) {
      chain[i % 4] = i < 4 ? __float_as_int(s.at[i]) : max(chain[i % 4], __float_as_int(s.at[i]));
    }
    return {row_max(float(max(chain[0], chain[1]))), row_max(float(max(chain[2], chain[3])))};
  }

  static INLINE Pair capped_floats(Scores& s, const Mask& mask, Pair slopes, float cap) {
    UNROLL
    for (float& x : s.at) {
      x = float(__float_as_int(x));
    }
    s.scale_rows(slopes.of_row);
    apply_cap(s, 1.f / cap);
    mask.apply(s);
    const Pair top = thread_max(s);
    return {row_max(top[0]), row_max(top[1])};
  }
};
