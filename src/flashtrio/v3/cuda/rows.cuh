// Maxima and sums along the rows of a block of scores. A thread has parts of two rows, which it shares with three others.
#pragma once
#include "wgmma.cuh"

using Scores = Accumulator<BLOCK_K>;

// Of this thread's scores. Two chains for each row hide the instruction's latency.
INLINE Pair largest(const Scores& s) {
  float chain[4] = {s.at[0], s.at[1], s.at[2], s.at[3]};
  UNROLL for (int i = 4; i < Scores::SIZE; ++i) chain[i % 4] = fmaxf(chain[i % 4], s.at[i]);
  return {fmaxf(chain[0], chain[1]), fmaxf(chain[2], chain[3])};
}

// The same, or zero if that is larger, in half the instructions: positive floats are ordered as their bits are, and
// Hopper compares three integers at once.
INLINE Pair largest_above_zero(const Scores& s) {
  int chain[4] = {};
  UNROLL for (int i = 0; i < Scores::SIZE; ++i) chain[i % 4] = max(chain[i % 4], __float_as_int(s.at[i]));
  return {__int_as_float(max(chain[0], chain[1])), __int_as_float(max(chain[2], chain[3]))};
}

// Both combine the four threads that share a row.
INLINE float row_max(float x) {
  UNROLL for (int step = 1; step < 4; step *= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, step));
  return x;
}
INLINE float row_sum(float x) {
  UNROLL for (int step = 1; step < 4; step *= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}
