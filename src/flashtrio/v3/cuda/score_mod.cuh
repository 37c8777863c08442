// Everything besides the mask that changes a score or a weight: softcap, ALiBi and dropout, and their derivatives.
//
// To save a multiplication, scores are not scaled here. They stay in multiples of one number, their unit, which the
// softmax multiplies into its exponent. The unit is the cap with SOFTCAP, and the softmax scale otherwise. A bias and a
// score_mod need natural units, and free_scores.cuh has their part.
#pragma once
#include "free_scores.cuh"
#include "mask.cuh"
#include "philox.cuh"

// v3/arguments.py packs this.
struct ScoreModParams {
  const float* alibi_slopes;
  const float* sinks;
  const u64* seed;
  u32 slope_stride;  // from one batch entry to the next
  u32 last_batch;    // the index of the caller's last sequence, with VARLEN
  float scale_over_cap;
  float inverse_unit;
  u32 drop_below;

  // A work tile's sequence, as the caller counts.
  INLINE int sequence(int batch) const { return VARLEN ? min(u32(batch - LEADING), last_batch) : batch; }
};

// Usually the backward uses the weights P for both dV and dS. With softcap or dropout the two differ. dV takes P with
// zeros for the dropped weights. dS takes G, which is P times the derivative of the cap, and negated where dropped.
constexpr bool SEPARATE_WEIGHTS = (SOFTCAP || DROPOUT) && !FREE_SCORES;

constexpr bool CAPS_SCORES = SOFTCAP;  // for kernels that take no other part of a score mod

// [excerpt: v3 score mod]
template <int COLS>
INLINE void apply_cap(Accumulator<COLS>& s, float scale_over_cap) {
  if constexpr (SOFTCAP) {
    UNROLL
    for (int i = 0; i < s.SIZE; ++i) {
      s.at[i] = tanh_fast(s.at[i] * scale_over_cap);
    }
  }
}
// [end: v3 score mod]

// The score mod of one warp's tile of scores, which starts at `query` and `key`. Its rows are keys if TRANSPOSED.
// The constructor loads the slope and draws the dropout bits, so call it while the tensor cores are computing S.
template <int COLS, bool TRANSPOSED = false>
struct ScoreMod {
  using Tile = Accumulator<COLS>;
  float scale_over_cap;
  float slope;
  float distance;  // between the positions of this thread's first row and first column
  DropoutBits<COLS> dropped;

  INLINE ScoreMod(const ScoreModParams& params, const SeqlenInfo& seqlen_info, int batch, int head, int query, int key)
      : scale_over_cap(params.scale_over_cap) {
    batch = params.sequence(batch);
    if constexpr (ALIBI) {
      const int ahead = query + seqlen_info.offset() - key;
      slope = __ldg(params.alibi_slopes + (batch * params.slope_stride + head)) * params.inverse_unit;
      distance = (TRANSPOSED ? -ahead : ahead) + lane() / 4 - Tile::first_column();
    }
    if constexpr (DROPOUT) {
      dropped.template draw<TRANSPOSED>(__ldg(params.seed), params.drop_below, batch, head, query, key);
    }
  }

  // The forward: softcap, then ALiBi.
  INLINE void apply(Tile& s) const {
    apply_cap(s, scale_over_cap);
    apply_alibi(s);
  }

  // The forward, with FREE_SCORES: softcap, ALiBi, the bias, then the score_mod.
  INLINE void apply(Tile& s, FreeScores<COLS, TRANSPOSED> free, const BiasTile& bias) const {
    UNROLL
    for (int i = 0; i < Tile::SIZE; ++i) {
      s.at[i] = free_score(free, bias, s.at[i], i).score;
    }
  }

  // The backward, with FREE_SCORES. From the masked products and dP, it leaves the weights for dV in `p`, and the
  // products' gradient, but for the softmax scale, in `ds`. of_query(i) gives the OfQuery of element i.
  // Derivatives may be NaN where there is no weight.
  template <class Load>
  INLINE void differentiate(const Tile& s, const Tile& dp, Packed<COLS>& p, Packed<COLS>& ds,
                            FreeScores<COLS, TRANSPOSED> free, const BiasTile& bias, Load of_query) const {
    TrainedGradients trained(free.extras);
    UNROLL
    for (int pair = 0; pair < p.SIZE; ++pair) {
      float kept[2], gradient[2];
      UNROLL
      for (int i = 2 * pair; i < 2 * pair + 2; ++i) {
        const FreeScore score = free_score(free, bias, s.at[i], i);
        const auto [m, delta, log2_l] = of_query(i);
        const bool is_hidden = s.at[i] == minus_infinity() || m == -minus_infinity();
        const float weight = is_hidden ? 0.f : exp2_fast(fmaf(score.score - m, LOG2_E, -log2_l));
        const float of_score = weight * ((dropped[i] ? 0.f : dp.at[i]) - delta);
        trained.add(score, Tile::half(i), of_score, weight != 0.f);
        const float slope = SOFTCAP ? score.slope * fmaf(-score.tanh, score.tanh, 1.f) : score.slope;
        gradient[i % 2] = (HAS_SCORE_MOD || SOFTCAP) && weight == 0.f ? 0.f : of_score * slope;
        kept[i % 2] = dropped[i] ? 0.f : weight;
      }
      p.at[pair] = pack(kept[0], kept[1]);
      ds.at[pair] = pack(gradient[0], gradient[1]);
    }
    trained.finish();
  }

  // The forward: dropout. It rounds the weights to 16 bits, with zeros for those in `dropped`. The forward does that
  // after this object is gone, so it keeps a copy of the bits.
  static INLINE void drop_and_round(const DropoutBits<COLS>& dropped, const Tile& weights, Packed<COLS>& p) {
    auto kept = [&](int i) { return dropped[i] ? 0.f : weights.at[i]; };
    UNROLL
    for (int i = 0; i < Tile::SIZE; i += 2) {
      p.at[i / 2] = pack(kept(i), kept(i + 1));
    }
  }

  // The backward: recomputes the scores, with the mask. The derivative of the cap needs the scores without ALiBi, so
  // with SEPARATE_WEIGHTS that is left to separate_weights(). With FREE_SCORES this only masks the products.
  template <class ApplyMasks>
  INLINE void apply_with_masks(Tile& s, ApplyMasks apply_masks) const {
    if constexpr (!FREE_SCORES) {
      apply_cap(s, scale_over_cap);
    }
    apply_masks();
    if constexpr (!SEPARATE_WEIGHTS && !FREE_SCORES) {
      apply_alibi(s);
    }
  }

  // The backward, with SEPARATE_WEIGHTS: turns those scores into G, in place. weight(score, i) must return P. With
  // softcap, G no longer tells P, so the weights for dV go to `p` here.
  template <class Weight>
  INLINE void separate_weights(Tile& s, Packed<COLS>& p, Weight weight) const {
    UNROLL
    for (int pair = 0; pair < p.SIZE; ++pair) {
      float signed_p[2];
      UNROLL
      for (int i = 2 * pair; i < 2 * pair + 2; ++i) {
        const float score = s.at[i];
        const float unsigned_p = weight(with_alibi(score, i), i);
        signed_p[i % 2] = dropped[i] ? -unsigned_p : unsigned_p;
        // The derivative of tanh is 1 - tanh^2. Saturating makes it 0 for a masked score.
        s.at[i] = SOFTCAP ? signed_p[i % 2] * __saturatef(fmaf(-score, score, 1.f)) : signed_p[i % 2];
      }
      if constexpr (SOFTCAP) {
        p.at[pair] = pack_positive(signed_p[0], signed_p[1]);
      }
    }
  }

  // The backward: rounds the weights for dV into `p`, unless separate_weights() has done so. `g` holds G, or else P.
  static INLINE void round_for_dv(const Tile& g, Packed<COLS>& p) {
    if constexpr (!SEPARATE_WEIGHTS) {
      p.round(g);
    } else if constexpr (!SOFTCAP) {
      UNROLL
      for (int i = 0; i < p.SIZE; ++i) {
        p.at[i] = pack_positive(g.at[2 * i], g.at[2 * i + 1]);
      }
    }
  }

  // The backward: one element of dS = G * (dP - delta). A dropped weight has no dP, but it keeps its share of delta.
  static INLINE float score_gradient(float g, float dp, float delta) {
    return DROPOUT ? fmaf(fmaxf(g, 0.f), dp, -fabsf(g) * delta) : g * (dp - delta);
  }

 private:
  INLINE FreeScore free_score(FreeScores<COLS, TRANSPOSED>& free, const BiasTile& bias, float product, int i) const {
    if (i % 8 == 0) {
      free.load_bias(bias, i);
    }
    const float tanh = SOFTCAP ? tanh_fast(product * scale_over_cap) : product;
    return free.score(tanh, i, [&](float x) { return with_alibi(x, i); });
  }

  INLINE float with_alibi(float score, int i) const {
    return ALIBI ? fmaf(-slope, fabsf(distance + (8 * Tile::half(i) - Tile::column(i))), score) : score;
  }

  INLINE void apply_alibi(Tile& s) const {
    UNROLL
    for (int i = 0; i < Tile::SIZE; ++i) {
      s.at[i] = with_alibi(s.at[i], i);
    }
  }
};
