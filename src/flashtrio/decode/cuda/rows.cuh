// One warp's online softmax. Its rows are the queries of the heads that share a head of K: 8 or 16, padded with zeros.
#pragma once
#include "keys.cuh"

#define EACH_HALF(h) UNROLL for (int h = 0; h < ROWS / 8; ++h)  // a lane has row 8 h + lane / 4
using Scores = Fragment[KEYS / 8];

INLINE float minus_infinity() { return __int_as_float(0xff800000); }

// exp(unit * (s - m)). Subtracting first gives the largest score exactly 1. A row that has seen no key has m = -inf.
INLINE float weight(float s, float m, float unit) {
  return exp2_fast((s - (m == minus_infinity() ? 0.f : m)) * (unit * 1.4426950409f));
}

// A row as a warp leaves it. Its size keeps the rows of a fragment in different banks.
struct alignas(16) Partial { float o[HEAD_DIM], m, l, unused[6]; };

struct Rows {
  u32 q[HEAD_DIM / 16][4] = {};
  Fragment o[HEAD_DIM / 8] = {};
  float m[2] = {minus_infinity(), minus_infinity()}, l[2] = {};  // l is only this lane's part of the sum

  INLINE void load_query(int h, const char* row) {
    const u32* pairs = reinterpret_cast<const u32*>(row) + lane() % 4;
    UNROLL for (int i = 0; i < HEAD_DIM / 8; ++i) q[i / 2][i % 2 * 2 + h] = __ldg(pairs + 4 * i);
  }

  INLINE void score(Scores& s, u32 k_tile) const {
    UNROLL for (int depth = 0; depth < HEAD_DIM / 16; ++depth) {
      u32 k[4];
      load_matrices(k, chunk_at(k_tile, lane() % 8 + lane() / 16 * 8, 2 * depth + lane() / 8 % 2));
      mma(s[0], q[depth], k), mma(s[1], q[depth], k + 2);
    }
  }

  INLINE void attend(const Scores& s, u32 v_tile, float unit) {
    u32 p[4] = {};
    EACH_HALF(h) {
      float top = m[h];
      UNROLL for (int i = 0; i < 4; ++i) top = fmaxf(top, s[i / 2].at[2 * h + i % 2]);
      UNROLL for (int bit = 1; bit < 4; bit *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, bit));
      const float shrink = weight(m[h], top, unit);
      m[h] = top, l[h] *= shrink;
      UNROLL for (int i = 0; i < HEAD_DIM / 4; ++i) o[i / 2].at[2 * h + i % 2] *= shrink;
      UNROLL for (int j = 0; j < 2; ++j) {
        const float low = weight(s[j].at[2 * h], top, unit), high = weight(s[j].at[2 * h + 1], top, unit);
        l[h] += low + high, p[2 * j + h] = pack(low, high);
      }
    }
    UNROLL for (int j = 0; j < HEAD_DIM / 8; j += 2) {
      u32 v[4];
      load_matrices_transposed(v, chunk_at(v_tile, lane() % 16, j + lane() / 16));
      mma(o[j], p, v), mma(o[j + 1], p, v + 2);
    }
  }

  INLINE void leave(Partial* rows, bool spoiled) {
    EACH_HALF(h) {
      Partial& row = rows[8 * h + lane() / 4];
      UNROLL for (int i = 0; i < HEAD_DIM / 4; ++i) row.o[i / 2 * 8 + lane() % 4 * 2 + i % 2] = o[i / 2].at[2 * h + i % 2];
      UNROLL for (int bit = 1; bit < 4; bit *= 2) l[h] += __shfl_xor_sync(~0u, l[h], bit);
      if (lane() % 4 == 0) row.m = m[h], row.l = spoiled ? __int_as_float(0x7fffffff) : l[h];
    }
  }
};
