// With a cap or dropout, dV and dS need different weights. dV takes P with zeros for the dropped ones. dS takes G: P
// times the cap's derivative, and negated where dropped.
#pragma once
#include "changes.cuh"

constexpr bool REWEIGHS = SOFTCAP || DROPOUT;

// From capped and masked scores to G, in place. weight(score, i) gives P. Without a cap, P is left to round_kept().
template <int COLS, bool TRANSPOSED, class Weight>
INLINE void reweigh(Accumulator<COLS>& s, Packed<COLS>& p, const TileChanges<COLS, TRANSPOSED>& changes, Weight weight) {
  UNROLL for (int pair = 0; pair < p.SIZE; ++pair) {
    float marked[2];
    UNROLL for (int i = 2 * pair; i < 2 * pair + 2; ++i) {
      const float score = s.at[i], whole = weight(changes.penalised(score, i), i);
      marked[i % 2] = changes.dropped[i] ? -whole : whole;
      s.at[i] = SOFTCAP ? marked[i % 2] * __saturatef(fmaf(-score, score, 1.f)) : marked[i % 2];  // 0 for a masked score
    }
    if (SOFTCAP) p.at[pair] = pack_positive(marked[0], marked[1]);
  }
}

template <int COLS> INLINE void round_kept(const Accumulator<COLS>& g, Packed<COLS>& p) {
  if (!REWEIGHS) p.round(g);
  else if (!SOFTCAP) UNROLL for (int i = 0; i < p.SIZE; ++i) p.at[i] = pack_positive(g.at[2 * i], g.at[2 * i + 1]);
}

INLINE float score_gradient(float g, float dp, float delta) {
  return DROPOUT ? fmaf(fmaxf(g, 0.f), dp, -fabsf(g) * delta) : g * (dp - delta);
}
