// What happens to a score besides masks: SOFTCAP, ALIBI and DROPOUT.
//
// Scores stay in units of one number, which the exponent multiplies in: the cap if there is one, else the scale.
#pragma once
#include "dropout.cuh"
#include "sequences.cuh"

struct Changes {  // v3/config.py packs this
  const float *slopes, *sinks;
  const u64* seed;
  u32 slope_stride, last_batch;
  float scale_over_cap, inverse_unit;
  u32 drop_below;
};

// For one warp's tile of scores, which starts at `query` and `key`. Its rows are keys if TRANSPOSED.
template <int COLS, bool TRANSPOSED = false> struct TileChanges {
  using Tile = Accumulator<COLS>;
  float scale_over_cap, slope;
  float distance;  // between the places of this thread's first row and first column
  Dropped<COLS> dropped;

  INLINE TileChanges(const Changes& changes, const Sequence& sequence, int batch, int head, int query, int key)
      : scale_over_cap(changes.scale_over_cap) {
    if (VARLEN) batch = min(u32(batch - LEADING), changes.last_batch);
    if (ALIBI) {
      const int ahead = query + sequence.offset() - key;
      slope = __ldg(changes.slopes + (batch * changes.slope_stride + head)) * changes.inverse_unit;
      distance = (TRANSPOSED ? -ahead : ahead) + lane() / 4 - Tile::first_column();
    }
    if (DROPOUT) dropped.template draw<TRANSPOSED>(__ldg(changes.seed), changes.drop_below, batch, head, query, key);
  }

  // [excerpt: v3 score mod]
  INLINE void cap(Tile& s) const {
    if (SOFTCAP) UNROLL for (int i = 0; i < Tile::SIZE; ++i) s.at[i] = tanh_fast(s.at[i] * scale_over_cap);
  }
  INLINE float penalised(float score, int i) const {
    return ALIBI ? fmaf(-slope, fabsf(distance + (8 * Tile::half(i) - Tile::column(i))), score) : score;
  }
  // [end: v3 score mod]
  INLINE void penalise(Tile& s) const {
    UNROLL for (int i = 0; i < Tile::SIZE; ++i) s.at[i] = penalised(s.at[i], i);
  }
};
