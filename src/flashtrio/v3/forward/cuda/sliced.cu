// The forward pass above head dim 256. sliced.cuh describes its warpgroups.
#include "rows.cuh"
#include "sliced.cuh"

// What the adders multiply each row of O by: before they add a tile of weights, and after the last.
struct Factors {
  float correction[WEIGHT_STAGES][BLOCK_Q];
  float normalise[BLOCK_Q];
};
using Walk = WalkOverKeys;
using Shared = SlicedShared<Walk, Factors>;

INLINE int own_row(int warp, int r) { return warp % 4 * 16 + 8 * r + lane() / 4; }

INLINE void score(const Arguments& args, Shared& shared, int warp) {
  Scorer<Walk, Shared> scorer{shared};
  Scores s{};
  Packed<BLOCK_K> p;
  Softmax softmax{args.unit_log2};
  auto share = [&](float* by_row, float first, float second) {
    if (lane() % 4 < 2) {
      by_row[own_row(warp, lane() % 2)] = lane() % 2 ? second : first;
    }
  };

  while (true) {
    Walk walk = shared.wait_for_work(args.scheduler, scorer.work_state, 16 * warp);
    if (!walk.is_valid()) {
      return;
    }
    const SeqlenInfo& info = walk.work.seqlen_info;
    softmax.reset();
    shared.fixed_pipeline.wait(scorer.fixed_state);
    ROLLED
    for (bool is_first = true;; is_first = false, walk.advance()) {
      const ScoreMod<BLOCK_K> score_mod(args.score_mod, info, walk.work.batch, walk.head(), walk.row(), walk.col());
      scorer.multiply_streamed(s, 0, /*announces=*/!is_first);
      if (walk.is_last()) {
        shared.fixed_pipeline.release_by_warp(scorer.fixed_state);
      }
      score_mod.apply(s);
      Mask{info, walk.row(), walk.col()}.apply(s);
      softmax.update_max(s, is_first);
      softmax.exp<0, Scores::SIZE>(s);
      ScoreMod<BLOCK_K>::drop_and_round(score_mod.dropped, s, p);
      scorer.store_weights(p, warp);
      const bool rescales = softmax.needs_rescale && !is_first;
      share(shared.extra.correction[scorer.weight_state.stage()], rescales ? softmax.correction[0] : 1.f,
            rescales ? softmax.correction[1] : 1.f);
      if (walk.is_last()) {
        break;
      }
    }

    // `normalise` has one stage, so the adders must have read all earlier tiles of weights.
    float normalise[2];
    finish_rows(args, softmax, walk.work, normalise);
    PipelineState<WEIGHT_STAGES> next = scorer.weight_state;
    next.advance();
    shared.weight_pipeline.acquire(next);
    share(shared.extra.normalise, normalise[0], normalise[1]);
    scorer.announce_weights();
  }
}

INLINE void add(const Arguments& args, Shared& shared, int warp) {
  float normalise[2];
  auto rescale = [&](HalfSum& o, int stage, bool is_last) {
    const float* by_row = shared.extra.correction[stage];
    const float correction[2] = {by_row[own_row(warp, 0)], by_row[own_row(warp, 1)]};
    if (in_any_lane(correction[0] != 1.f || correction[1] != 1.f)) {
      o.scale_rows(correction);
    }
    if (is_last) {
      normalise[0] = shared.extra.normalise[own_row(warp, 0)];
      normalise[1] = shared.extra.normalise[own_row(warp, 1)];
    }
  };
  add_up<Walk>(args.scheduler, shared, warp, rescale, [&](HalfSum& o, const Walk& walk, Staging* staging, int slab) {
    args.epilogue.store_output<HALF_SLABS, SAVES_LOW_BITS>(o, normalise, walk.work, args.scheduler, staging, slab);
  });
}

extern "C" __global__ __launch_bounds__(512, 1) void v3_forward(const __grid_constant__ Arguments args) {
  static_assert(WEIGHT_STAGES == 2 && !SPECULATIVE_MAX);
  extern __shared__ Shared memory[];
  take_sliced_role<Walk>(
      args.scheduler, memory[0], {&args.q, nullptr}, /*streamed=*/args.k, /*held=*/args.v,
      [&](int warp) { score(args, memory[0], warp); }, [&](int warp) { add(args, memory[0], warp); });
}
