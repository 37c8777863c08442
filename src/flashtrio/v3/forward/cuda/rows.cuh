// What forward.cu and sliced.cu share: their arguments, and the end of a row's softmax.
#pragma once
#include "epilogue.cuh"
#include "pair_mask.cuh"
#include "score_mod.cuh"
#include "softmax.cuh"

static_assert(!(SPECULATIVE_MAX && DROPOUT), "the speculative max rounds the weights before they could be dropped");
static_assert(LAZY_MAX || !SPECULATIVE_MAX, "the speculative max is a kind of lazy max");
static_assert(!(LAZY_MAX && ROW_MAX), "a lazy max may be below the true one");
static_assert(!(SPLIT_KV && (VARLEN || WINDOW || SINKS || ROW_MAX || SPARSE || FREE_SCORES)),
              "combine.cu knows nothing of these");

// v3/forward/launch.py packs this.
struct Arguments {
  TensorMap q, k, v;
  TensorMap v_row;  // of V again, for the single rows that headroom.cuh samples
  Epilogue epilogue;
  ForwardTileScheduler scheduler;
  ScoreModParams score_mod;
  float unit;       // of the scores, as score_mod.cuh defines it
  float unit_log2;  // unit * log2(e)
  u32 v_channels;   // V's true head dim
};

// Stores the LSE of a thread's two rows, and gives the factors that normalise their O.
INLINE void finish_rows(const Arguments& args, const Softmax& softmax, const ForwardWorkTile& work,
                        float (&normalise)[2]) {
  float lse[2];
  softmax.finalize(args.unit, normalise, lse);
  if constexpr (SINKS) {
    softmax.add_sink(__ldg(args.score_mod.sinks + work.head), normalise, lse);
  }
  args.epilogue.store_lse(lse, work, args.scheduler);
  if constexpr (SPLIT_KV) {
    auto log2_sum = [&](int r) {
      const float sum = row_sum(softmax.l[r]);
      return sum == 0.f ? minus_infinity() : softmax.log2_over_max(sum, r);
    };
    args.epilogue.store_stats(softmax.m, {log2_sum(0), log2_sum(1)}, work, args.scheduler);
  }
  if constexpr (ROW_MAX || FREE_SCORES) {
    const float sink = SINKS ? __ldg(args.score_mod.sinks + work.head) : minus_infinity();
    float m[2], l[2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float own_m = __fmul_rn(softmax.m[r], args.unit);
      const float sum = row_sum(softmax.l[r]);
      m[r] = fmaxf(own_m, sink);
      l[r] = sum == 0.f ? 0.f : exp2_fast(fmaf(own_m - m[r], LOG2_E, softmax.log2_over_max(sum, r)));
      l[r] += sink == minus_infinity() ? 0.f : exp2_fast((sink - m[r]) * LOG2_E);
    }
    args.epilogue.store_stats(m, l, work, args.scheduler);
  }
}
