// The backward pass above head dim 256. sliced.cuh describes its warpgroups.
//
// An SM's registers hold only one gradient of 64 tokens, so this kernel runs once for each:
//
//   TARGET  fixed   streamed  held  weights
//   dV      K       Q         dO    P
//   dK      K, V    dO        Q     dS
//   dQ      Q, dO   V         K     dS
//
// That makes eight matmuls in place of five. In return nothing is added in HBM, and the result is deterministic.
#include "score_mod.cuh"
#include "sliced.cuh"
#include "workspace.cuh"

enum Target { DQ, DK, DV };
using Scores = Accumulator<BLOCK_K>;  // queries x keys

// v3/backward/sliced.py packs this.
struct KeyScheduler {
  BackwardTileScheduler tiles;
  int heads_per_split;  // how many query heads a work tile sums over
  int num_splits;       // into how many work tiles a GQA group is split
};

// v3/backward/sliced.py packs this.
struct Arguments {
  TensorMap q, dout, k, v, target;
  Workspace workspace;
  ForwardTileScheduler by_queries;  // for dQ
  KeyScheduler by_keys;             // for dK and dV
  ScoreModParams score_mod;
  float scale;
  float unit;  // of the scores, as score_mod.cuh defines it
};

// The walk of a tile of keys. It goes over the m_blocks of each of its query heads, from last to first.
struct WalkOverQueries {
  using Coord = BackwardTileCoord;
  static constexpr bool QUERIES_ARE_FIXED = false;
  const KeyScheduler& scheduler;
  BackwardWorkTile work;
  int rows_ahead;
  int m_block = work.m_block_max;
  int head_in_split = 0;

  static INLINE WalkOverQueries take(const KeyScheduler& scheduler, bool) {
    const Coord coord = scheduler.tiles.next_coord</*FROM_DIAGONAL=*/false>();
    return {scheduler, scheduler.tiles.work_of(coord, scheduler.tiles.seqlens.info(coord.batch)), 0};
  }
  static INLINE WalkOverQueries of_warp(const KeyScheduler& scheduler, Coord coord, int rows_ahead) {
    return {scheduler, scheduler.tiles.work_of_warp(coord), rows_ahead};
  }

  INLINE bool is_valid() const { return work.col >= 0; }
  INLINE bool is_last() const { return m_block == work.m_block_min && head_in_split == scheduler.heads_per_split - 1; }
  INLINE void advance() {
    if (++head_in_split == scheduler.heads_per_split) {
      head_in_split = 0;
      --m_block;
    }
  }
  INLINE Corner fixed() const { return work.keys_to_load(u32(work.head) / scheduler.num_splits); }
  INLINE Corner passing() const { return work.seqlen_info.queries.corner(head(), m_block * BLOCK_Q); }
  INLINE Corner result() const { return scheduler.tiles.gradient_corner(work, rows_ahead); }
  INLINE int head() const { return work.head * scheduler.heads_per_split + head_in_split; }
  INLINE int row() const { return m_block * BLOCK_Q + rows_ahead; }
  INLINE int col() const { return work.col; }
};

struct Nothing {};

template <class Walk, class Scheduler, class Shared>
INLINE void score(const Arguments& args, const Scheduler& scheduler, Shared& shared, int warp) {
  Scorer<Walk, Shared> scorer{shared};
  Scores s{}, dp{};
  Packed<BLOCK_K> weights;
  while (true) {
    Walk walk = shared.wait_for_work(scheduler, scorer.work_state, 16 * warp);
    if (!walk.is_valid()) {
      return;
    }
    const SeqlenInfo& info = walk.work.seqlen_info;
    shared.fixed_pipeline.wait(scorer.fixed_state);
    ROLLED
    for (bool is_first = true;; is_first = false, walk.advance()) {
      // Start loading the LSE and delta of this thread's two rows.
      const u32 slot = Seqlens::first_slot(info.queries.start(), walk.work.batch, BLOCK_Q) + u32(walk.row()) / BLOCK_Q;
      const u32 index = args.workspace.index(info.queries.batch(), walk.head(), slot);
      const auto& of = args.workspace.lse_delta_float32[index].of;
      const int row = 16 * warp + lane() / 4;
      const Pair lse = {start_loading(of[LSE] + row), start_loading(of[LSE] + row + 8)};
      const Pair delta = {start_loading(of[DELTA] + row), start_loading(of[DELTA] + row + 8)};

      // Compute S, and dP unless only P is needed.
      const ScoreMod<BLOCK_K> score_mod(args.score_mod, info, walk.work.batch, walk.head(), walk.row(), walk.col());
      if constexpr (TARGET == DV) {
        scorer.multiply_streamed(s, 0, /*announces=*/!is_first);
      } else {
        scorer.multiply_streamed(dp, 1, /*announces=*/false);
        scorer.start_with_held(s, 0);
        wait_for_matmuls<0>();
        s.pin();
      }
      if (walk.is_last()) {
        shared.fixed_pipeline.release_by_warp(scorer.fixed_state);
      }

      // Compute P or dS, and pass it on.
      score_mod.apply_with_masks(s, [&] { Mask{info, walk.row(), walk.col()}.apply(s); });
      auto weight = [&](float score, int i) {
        return exp2_fast(exponent_of_huge(score, args.unit, lse[Scores::half(i)]));
      };
      if constexpr (SEPARATE_WEIGHTS) {
        score_mod.separate_weights(s, weights, weight);
      } else {
        UNROLL
        for (int i = 0; i < Scores::SIZE; ++i) {
          s.at[i] = weight(s.at[i], i);
        }
      }
      if constexpr (TARGET == DV) {
        score_mod.round_for_dv(s, weights);
      } else {
        UNROLL
        for (int i = 0; i < Scores::SIZE; ++i) {
          s.at[i] = score_mod.score_gradient(s.at[i], dp.at[i], delta[Scores::half(i)]);
        }
        weights.round(s);
      }
      scorer.store_weights(weights, warp);
      if (TARGET != DV || walk.is_last()) {
        scorer.announce_weights();
      }
      if (walk.is_last()) {
        break;
      }
    }
  }
}

template <class Walk, class Scheduler>
INLINE void run(const Arguments& args, const Scheduler& scheduler, void* memory, const TensorMap* const (&fixed)[2],
                const TensorMap& streamed, const TensorMap& held) {
  auto& shared = *static_cast<SlicedShared<Walk, Nothing>*>(memory);
  auto store = [&](HalfSum& sum, const Walk& walk, Staging* staging, int first_slab) {
    Packed<HALF_DIM> rounded;
    rounded.round(sum, TARGET == DV ? 1.f : args.scale);
    store_staged<HALF_SLABS>(rounded, args.target, walk.result(), staging, first_slab);
  };
  take_sliced_role<Walk>(
      scheduler, shared, fixed, streamed, held, [&](int warp) { score<Walk>(args, scheduler, shared, warp); },
      [&](int warp) { add_up<Walk>(scheduler, shared, warp, [](HalfSum&, int, bool) {}, store); });
}

extern "C" __global__ __launch_bounds__(512, 1) void v3_backward(const __grid_constant__ Arguments args) {
  extern __shared__ Weights memory[];
  if constexpr (TARGET == DV) {
    run<WalkOverQueries>(args, args.by_keys, memory, {&args.k, nullptr}, /*streamed=*/args.q, /*held=*/args.dout);
  } else if constexpr (TARGET == DK) {
    run<WalkOverQueries>(args, args.by_keys, memory, {&args.k, &args.v}, /*streamed=*/args.dout, /*held=*/args.q);
  } else {
    run<WalkOverKeys>(args, args.by_queries, memory, {&args.q, &args.dout}, /*streamed=*/args.v, /*held=*/args.k);
  }
}
