// The fast Walsh-Hadamard transform of the numbers that one thread holds.
#pragma once
#include "base.cuh"

// One round of sums and differences for each bit of an index, from FIRST_BIT on.
template <int FIRST_BIT, int COUNT>
INLINE void add_and_subtract(float (&x)[COUNT]) {
  UNROLL
  for (int bit = FIRST_BIT; bit < COUNT; bit *= 2) {
    UNROLL
    for (int i = 0; i < COUNT; ++i) {
      if (i & bit) {
        continue;
      }
      const float a = x[i];
      const float b = x[i | bit];
      x[i] = a + b;
      x[i | bit] = a - b;
    }
  }
}
