// How far below 1 a row's weights start under the lazy maximum of softmax.cuh. That is their headroom.
//
// The more they have, the further a score may rise before the maximum has to follow. float16 would lose its small
// weights by starting below 1, but bfloat16 has the range. O then shrinks by the same factor as the weights.
// float32's subnormal numbers reach 2^23 times lower than its normal ones, so that headroom loses no normal output.
// A trained model's scores need more, which loses outputs below 2^-78. So a work tile gets more only if a sample shows
// that this is nothing beside its values. The sample is the first row of V, which every query sees if it sees any.
#pragma once
#include "tma.cuh"

constexpr bool HAS_HEADROOM = LAZY_MAX && IS_BFLOAT16;
constexpr float SAFE_HEADROOM_LOG2 = HAS_HEADROOM ? 23 : 0;
constexpr float WIDE_HEADROOM_LOG2 = 71;
constexpr bool SAMPLES_VALUES = HAS_HEADROOM && !(WINDOW || HAS_MASKS || FREE_SCORES);  // These may hide the first row.

struct alignas(128) ValueSample {
  static constexpr int SLABS = VALUE_SLABS;
  u32 slab[SLABS][32];

  // Whether all `channels` values reach 2^-40. Any others are TMA's zeros. The whole warp must call this.
  // The vote waits for the loads, so the buffer needs no fence before it is released.
  INLINE bool allows_wide_headroom(u32 channels) const {
    constexpr u32 EXPONENT = 0x7f80;
    constexpr u32 LEAST = (127 - 40) << 7;
    u32 count = 0;
    UNROLL
    for (int i = 0; i < SLABS; ++i) {
      const u32 pair = slab[i][lane()];
      count += ((pair & EXPONENT) >= LEAST) + ((pair & EXPONENT << 16) >= LEAST << 16);
    }
    return in_any_lane(warp_sum(count) == channels);  // The vote tells the compiler that the lanes agree.
  }
};
