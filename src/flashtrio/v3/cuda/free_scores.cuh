// With FREE_SCORES, a bias or a score_mod may change a score in any way, so the scores are in natural units.
//
// Such a score can be so huge that the LSE loses the row's sum. The backward therefore reads m and l in its place, and
// has to round each score exactly as the forward did.
#pragma once
#include "extras.cuh"
#include "wgmma.cuh"

// With TILED_BIAS, TMA loads the bias's part for each step. Any other bias is read an element at a time.
using BiasTile = SharedTile<BLOCK_Q, (2 * BLOCK_K + SLAB_ROW_BYTES - 1) / SLAB_ROW_BYTES * SLAB_ROW_BYTES>;

// A score, and how it came about.
struct FreeScore : Modified<TRAINED_LOADS> {
  float tanh;  // with a cap
};

// What the backward reads of each query.
struct OfQuery {
  float m, delta, log2_l;  // m is +inf for a row without weights.
};

// For one warp's tile of scores, which starts at `query` and `key`. Its rows are keys if TRANSPOSED.
template <int COLS, bool TRANSPOSED>
struct FreeScores {
  using Tile = Accumulator<COLS>;
  const Extras& extras;
  int batch, head, query, key;
  u32 bias_pairs[4];  // the tiled bias of 16 columns

  // Call this before the first of those columns. `i` is its element.
  INLINE void load_bias(const BiasTile& tile, int i) {
    if constexpr (TILED_BIAS && TRANSPOSED) {
      const u32 own = u32(key) % BLOCK_K;
      load_matrices_transposed(transposed_address(tile.slab[own / 64], own / 16) + 2 * i * SLAB_ROW_BYTES, bias_pairs);
    } else if constexpr (TILED_BIAS) {
      const u32 row = u32(query) % BLOCK_Q + lane() % 16;
      load_matrices(shared_address(&tile) + BiasTile::swizzled(row, 4 * i + lane() / 16 * 16), bias_pairs);
    }
  }

  // Element i, from its product q . k, or with a cap from its tanh. add_alibi(x) adds its penalty to x.
  template <class AddAlibi>
  INLINE FreeScore score(float tanh, int i, AddAlibi add_alibi) const {
    const int down = lane() / 4 + 8 * Tile::half(i);
    const int across = Tile::first_column() + Tile::column(i);
    const int q_idx = query + (TRANSPOSED ? across : down);
    const int kv_idx = key + (TRANSPOSED ? down : across);
    float bias[2] = {};
    if constexpr (TILED_BIAS) {
      unpack(bias_pairs[i % 8 / 2], bias[0], bias[1]);
    } else if constexpr (LOADED_BIAS) {
      bias[i % 2] = extras.bias.load_pair<BiasElement>(batch, head, q_idx, kv_idx);
    }
    const float given = __fmaf_rn(tanh, extras.gain, add_alibi(bias[i % 2]));
    FreeScore result{score_mod(extras.captures, given, batch, head, q_idx, kv_idx), tanh};
    if (HAS_SCORE_MOD && (TILED_BIAS || LOADED_BIAS) && given == minus_infinity()) {  // Such a bias is a mask.
      result.score = given;
    }
    return result;
  }
};

// Adds up the gradients of the tensors that a score_mod trains. Many of a thread's scores read the same element, as
// those far from the diagonal do in a table of relative positions. So it adds to HBM only when the place changes.
struct TrainedGradients {
  float* sums;
  u32 places[TRAINED_LOADS + 1][2] = {};  // for each of the thread's rows
  float pending[TRAINED_LOADS + 1][2] = {};

  INLINE explicit TrainedGradients(const Extras& extras)
      : sums(TRAINS ? extras.gradients + blockIdx.x % extras.copies * extras.gradient_size : nullptr) {}

  // `ds` is the gradient of the score, which counts only if it has a weight.
  INLINE void add(const FreeScore& score, int row, float ds, bool has_weight) {
    UNROLL
    for (int load = 0; load < TRAINS * TRAINED_LOADS; ++load) {
      float& sum = pending[load][row];
      const bool moves = score.places[load] != places[load][row];
      atomic_add_if(moves && sum != 0.f, sums + places[load][row], sum);
      places[load][row] = score.places[load];
      sum = (moves ? 0.f : sum) + (has_weight ? ds * score.factors[load] : 0.f);
    }
  }

  // The whole warp must call this.
  INLINE void finish() {
    UNROLL
    for (int load = 0; load < TRAINS * TRAINED_LOADS; ++load) {
      float* sum = pending[load];
      const u32 common = uniform(places[load][0]);
      if (!in_any_lane(places[load][0] != common || places[load][1] != common)) {
        float total = sum[0] + sum[1];
        UNROLL
        for (int step = 1; step < 32; step *= 2) {
          total += __shfl_xor_sync(~0u, total, step);
        }
        sum[0] = lane() == 0 ? total : 0.f;
        sum[1] = 0.f;
      }
      UNROLL
      for (int row = 0; row < 2; ++row) {
        atomic_add_if(sum[row] != 0.f, sums + places[load][row], sum[row]);
      }
    }
  }
};
