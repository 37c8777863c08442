// The online softmax of the INT8 mode, which computes no exponential.
//
// The bits of a float rise by a fixed step each time that its value doubles. So an e4m3 byte that is a linear function
// of the score is already the weight, to within 3% (Schraudolph, 1999). That is as much as rounding to e4m3 costs. It
// spares the units that compute exponentials and conversions, which otherwise set the speed at head dims 64 and 128.
// The scores are integers, so that function is one multiply-add in fixed point, and they never become floats. The
// tensor cores add up those same bytes for the row sum, so a row's weights still sum to one.
//
// e4m3 spans few orders of magnitude, so each block's weights are relative to that block's own largest score. O is
// rescaled at every step, in either direction.
#pragma once
#include "int8.cuh"
#include "mask.cuh"
#include "operands.cuh"
#include "scales.cuh"
#include "score_mod.cuh"

struct BitSoftmax {
  static constexpr float STEPS = 8;  // of a byte, for each doubling
  // The byte 56 is e4m3's 1. With 0.04 more, the cut to a whole byte and the straight line's error cancel on average.
  static constexpr float ONE = 56.04f;
  static constexpr float LARGEST = ONE + 8 * STEPS;  // A block's largest weight is 256.
  static constexpr float MOST_FALL = 24 * STEPS;     // How far a block's reference may lie below the row's highest.
  static constexpr float UNSET = 0x1p30f;

  float shift[2];   // A score s has the byte slope * s + shift.
  float lowest[2];  // of all shifts so far
  float l[2];       // the sum of weights

  INLINE void reset() {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      shift[r] = lowest[r] = UNSET;
      l[r] = 0.f;
    }
  }

  // From a block's integer products to its weights. `slope_log2` takes a row's products to exponents in base 2, before
  // any cap. `correction` becomes the factor for all earlier weights.
  // [excerpt: int8 softmax]
  INLINE void weigh(Scores& s, const Mask& mask, Pair slope_log2, float cap_log2, Weights& p, float (&correction)[2]) {
    if constexpr (CAPS_SCORES) {
      slope_log2 = cap(s, slope_log2, cap_log2);
    }
    mask.apply(s);
    Line lines[2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const int top = largest_in_row(s, r);
      const bool sees_none = top == __float_as_int(minus_infinity());
      const float slope = STEPS * slope_log2[r];
      const float own = sees_none ? UNSET : -__fmaf_ru(top, slope, -LARGEST);
      const float next = fminf(own, lowest[r] + MOST_FALL);
      // Beyond this, float32 could no longer tell one byte from the next.
      const bool is_exact = sees_none | fabsf(own) < 0x1p26f;
      correction[r] = exp2_fast((next - shift[r]) * (is_exact ? 1 / STEPS : not_a_number()));
      l[r] *= correction[r];
      shift[r] = next;
      lowest[r] = fminf(lowest[r], next);
      lines[r] = {slope, top, fmaxf(fmaf(top, slope, next), 0.f)};
    }
    evaluate(lines, s);
    mask.apply(s);
    UNROLL
    for (int i = 0; i < p.SIZE; ++i) {
      const float* x = s.at + i / 2 * 8 + i % 2 * 2;
      p.at[i] =
          clamped_to_bytes(__float_as_int(x[0]), __float_as_int(x[1]), __float_as_int(x[4]), __float_as_int(x[5]));
    }
  }
  // [end: int8 softmax]

  // Gives the factor that normalises each row of O, and the row's LSE. They are 0 and -inf for a row that saw no key.
  INLINE void finalize(float unit, float (&factor)[2], float (&lse)[2]) const {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      factor[r] = l[r] == 0.f ? 0.f : unit / l[r];
      lse[r] = (__log2f(l[r]) - (shift[r] - ONE) / STEPS) * LN_2;
    }
  }

 private:
  // The byte as a function of the product, which has that value at the row's largest.
  struct Line {
    float slope;
    int top;
    float byte_of_top;
  };

  // In fixed point with 32 bits of fraction, a slope has to be below a half. For a steeper line the products, which
  // have at most 23 bits, are scaled up instead. From a slope of 255 on, all but the largest have the byte 0 anyway.
  static INLINE void evaluate(Line (&lines)[2], Scores& s) {
    if (in_any_lane(fmaxf(lines[0].slope, lines[1].slope) >= 0.5f)) {
      u32 gain[2];
      UNROLL
      for (int r = 0; r < 2; ++r) {
        gain[r] = lines[r].slope >= 0.5f ? 512 : 1;
        lines[r].slope = lines[r].slope >= 0.5f ? fminf(lines[r].slope, 255.f) / 512 : lines[r].slope;
        lines[r].top *= gain[r];
      }
      UNROLL
      for (int i = 0; i < Scores::SIZE; ++i) {
        s.at[i] = __int_as_float(__float_as_int(s.at[i]) * gain[Scores::half(i)]);
      }
      s.pin();
    }
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const int slope = lines[r].slope * 0x1p32f;
      const long long at_zero = 256ll * int(lines[r].byte_of_top * 0x1p24f) - (long long)lines[r].top * slope;
      UNROLL
      for (int i = 0; i < Scores::SIZE; ++i) {
        if (Scores::half(i) == r) {
          s.at[i] = __int_as_float(whole_part(__float_as_int(s.at[i]), slope, at_zero));
        }
      }
    }
  }

  // Hopper compares three integers at once. The bits of a masked score's -inf are a lower integer than any product.
  static INLINE int largest_in_row(const Scores& s, int r) {
    int chain[2];
    UNROLL
    for (int i = 0; i < Scores::SIZE / 2; ++i) {
      const int product = __float_as_int(s.at[i / 2 * 4 + 2 * r + i % 2]);
      chain[i % 2] = i < 2 ? product : max(chain[i % 2], product);
    }
    int top = max(chain[0], chain[1]);
    top = max(top, __shfl_xor_sync(~0u, top, 1));
    return max(top, __shfl_xor_sync(~0u, top, 2));
  }

  // Replaces each product with its tanh as an integer of 22 bits, and returns the slopes of those.
  static INLINE Pair cap(Scores& s, Pair slope_log2, float cap_log2) {
    constexpr float UNIT = 0x1p21f;
    UNROLL
    for (float& x : s.at) {
      x = float(__float_as_int(x));
    }
    s.scale_rows(slope_log2.of_row);
    apply_cap(s, 1.f / cap_log2);
    UNROLL
    for (float& x : s.at) {
      x = __int_as_float(__float_as_int(with_integer_in_low_bits(x, UNIT)) - __float_as_int(0x1.8p23f));
    }
    // An integer would not show a slope of NaN.
    return {__fmaf_rn(slope_log2[0], 0.f, cap_log2 / UNIT), __fmaf_rn(slope_log2[1], 0.f, cap_log2 / UNIT)};
  }
};
