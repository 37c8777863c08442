// One warp's online softmax, with its two matmuls. Its ROWS rows, 8 or 16, are the queries of all the heads that share
// a KV head, padded with zeros.
#pragma once
#include "kv_loader.cuh"

// A fragment has two halves of 8 rows, and ROWS / 8 of them are in use. In half h, a lane works on row 8 h + lane / 4.
using Scores = Fragment[BLOCK_K / 8];

INLINE float minus_infinity() { return __int_as_float(0xff800000); }

// exp(scale * (s - m)). Subtracting first gives the largest score exactly 1. A row that has seen no key has m = -inf.
INLINE float exp_shifted(float s, float m, float scale) {
  return exp2_fast((s - (m == minus_infinity() ? 0.f : m)) * (scale * 1.4426950409f));
}

// One warp's result for one row, in shared memory. The padding keeps the rows of a fragment in different banks.
struct alignas(16) Partial {
  float o[HEAD_DIM];
  float m;
  float l;
  float padding[6];
};

struct WarpAttention {
  u32 q[HEAD_DIM / 16][4] = {};
  Fragment o[HEAD_DIM / 8] = {};
  float m[2] = {minus_infinity(), minus_infinity()};
  float l[2] = {};  // Only this lane's share of the row sum.

  INLINE void load_query(int h, const char* row) {
    const u32* pairs = reinterpret_cast<const u32*>(row) + lane() % 4;
    UNROLL
    for (int i = 0; i < HEAD_DIM / 8; ++i) {
      q[i / 2][i % 2 * 2 + h] = __ldg(pairs + 4 * i);
    }
  }

  // s += Q K^T.
  INLINE void add_scores(Scores& s, u32 k_tile) const {
    UNROLL
    for (int depth = 0; depth < HEAD_DIM / 16; ++depth) {
      u32 k[4];
      load_matrices(k, chunk_at(k_tile, lane() % 8 + lane() / 16 * 8, 2 * depth + lane() / 8 % 2));
      mma(s[0], q[depth], k);
      mma(s[1], q[depth], k + 2);
    }
  }

  // One step of online softmax, and then O += P V.
  INLINE void accumulate(const Scores& s, u32 v_tile, float exp_scale) {
    u32 p[4] = {};
    UNROLL
    for (int h = 0; h < ROWS / 8; ++h) {
      float m_new = m[h];
      UNROLL
      for (int i = 0; i < 4; ++i) {
        m_new = fmaxf(m_new, s[i / 2].at[2 * h + i % 2]);
      }
      UNROLL
      for (int bit = 1; bit < 4; bit *= 2) {
        m_new = fmaxf(m_new, __shfl_xor_sync(~0u, m_new, bit));
      }
      const float rescale = exp_shifted(m[h], m_new, exp_scale);
      m[h] = m_new;
      l[h] *= rescale;
      UNROLL
      for (int i = 0; i < HEAD_DIM / 4; ++i) {
        o[i / 2].at[2 * h + i % 2] *= rescale;
      }
      UNROLL
      for (int j = 0; j < 2; ++j) {
        const float low = exp_shifted(s[j].at[2 * h], m_new, exp_scale);
        const float high = exp_shifted(s[j].at[2 * h + 1], m_new, exp_scale);
        l[h] += low + high;
        p[2 * j + h] = pack(low, high);
      }
    }
    UNROLL
    for (int j = 0; j < HEAD_DIM / 8; j += 2) {
      u32 v[4];
      load_matrices_transposed(v, chunk_at(v_tile, lane() % 16, j + lane() / 16));
      mma(o[j], p, v);
      mma(o[j + 1], p, v + 2);
    }
  }

  // Writes O, m and l for the epilogue. An invalid sequence gets l = NaN, which spreads to its output.
  INLINE void store(Partial* rows, bool invalid) {
    UNROLL
    for (int h = 0; h < ROWS / 8; ++h) {
      Partial& row = rows[8 * h + lane() / 4];
      UNROLL
      for (int i = 0; i < HEAD_DIM / 4; ++i) {
        row.o[i / 2 * 8 + lane() % 4 * 2 + i % 2] = o[i / 2].at[2 * h + i % 2];
      }
      UNROLL
      for (int bit = 1; bit < 4; bit *= 2) {
        l[h] += __shfl_xor_sync(~0u, l[h], bit);
      }
      if (lane() % 4 == 0) {
        row.m = m[h];
        row.l = invalid ? __int_as_float(0x7fffffff) : l[h];
      }
    }
  }
};
