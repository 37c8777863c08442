// The backward pass for head dims up to 128 (third paper, Algorithm 3).
//
// A work tile is 128 keys. Each of two consumers keeps dK and dV for 64 of them in registers while the queries stream
// past. It computes S and dP transposed, so that P and dS are already the left operands of dV and dK. Only dS goes to
// shared memory, because each consumer needs all of it for its piece of dQ. That matmul runs one step late, so the
// consumers need not keep in step, and one's exponentials overlap the other's matmuls.
#include "mask.cuh"
#include "roles.cuh"
#include "score_mod.cuh"
#include "staging.cuh"

using Scores = Accumulator<BLOCK_Q>;  // keys x queries
static_assert(BLOCK_K == 2 * CONSUMER_ROWS && Q_STAGES == DO_STAGES && VALUE_DIM == HEAD_DIM);
static_assert(THREADS_SUBTRACT == (SEPARATE_WEIGHTS || FREE_SCORES) && !(TILED_BIAS && RECYCLES) && !PAIR_FITS_Q);

struct Exchange {
  SharedTile<BLOCK_Q, 2 * BLOCK_K> ds[2];  // for two steps, with one slab from each consumer
  float4 pieces[2][PIECE_QUADS];

  INLINE float4* piece(int consumer) { return pieces[consumer]; }
  INLINE BiasTile& bias(int stage) { return reinterpret_cast<BiasTile*>(this + 1)[stage]; }  // They follow Shared.
};
using Shared = SharedWith<Exchange>;
static_assert(sizeof(Shared) + TILED_BIAS * Q_STAGES * sizeof(BiasTile) <= SHARED_BYTES);

// With a second stage of K, the dQ of a work tile's last step runs in the first step of the next work tile.
constexpr bool DQ_CROSSES_TILES = K_STAGES > 1;

// Beside the largest tiles there are registers for only one selector, and only until S is done.
constexpr bool FEW_REGISTERS =
    !THREADS_SUBTRACT && (HEAD_DIM + BLOCK_Q > 192 || (BLOCK_Q > 96 && (VARLEN || WINDOW || HAS_MASKS)));
using DeltaSelector = Either<FEW_REGISTERS, SharedSelector, Selector>;

// Turns S - LSE into P, in place. With `fallback` the matmul has not subtracted the LSE, and load(LSE, i) fetches it.
template <class Load>
INLINE void exp_scores(Scores& s, const Arguments& args, bool fallback, Load load) {
  if (fallback) {
    UNROLL
    for (int i = 0; i < Scores::SIZE; ++i) {
      s.at[i] = exponent_of_huge(s.at[i], args.unit, load(LSE, i));
    }
  }
  const float slope = fallback ? 1.f : args.unit_log2;
  UNROLL
  for (int i = 0; i < Scores::SIZE; ++i) {
    s.at[i] = exp2_fast(s.at[i] * slope);
  }
}

INLINE void consume(const Arguments& args, Shared& shared, int warp) {
  const int consumer = warp / 4;
  u32 tiles_done = 0;  // These two counts are the states of most pipelines.
  u32 steps_done = 0;
  PipelineState<Q_STAGES> q_state;  // It serves dO too.
  DqSender<Shared> dq_sender{shared, warp};
  Accumulator<HEAD_DIM> dk{}, dv{};
  Scores s, dp;
  Packed<BLOCK_Q> p, ds;
  Piece dq;
  bool more_marked = true;
  Selector select_lse(LSE);
  DeltaSelector select_delta(DELTA);

  // Starts dQ of the step before, which belongs to the work tile `tile`.
  auto start_dq = [&](u32 tile) {
    start_product<BLOCK_K>(dq, Columns(shared.k[tile % K_STAGES], slab_of(consumer)),
                           Rows(shared.exchange.ds[(steps_done - 1) % 2], first_row_of(consumer)));
  };
  auto release_k = [&](u32 tile) { shared.k_pipeline.empty[tile % K_STAGES].arrive_once_per_warp(); };

  bool previous_is_final = false;  // whether the previous step's work tile finishes alone
  auto send_dq = [&](bool follows_epilogue) {
    if (MAY_FINISH && (!VARLEN || previous_is_final)) {
      if (follows_epilogue) {
        sync_warpgroup(consumer);  // A finished piece spans the buffers in which other warps have staged dK.
      }
      dq_sender.send_finished(dq, args.scale);
    } else {
      dq_sender.send(dq);
    }
  };

  // The dQ that no later step will run.
  auto drain_dq = [&](u32 tile) {
    shared.exchange_pipeline.wait({steps_done - 1});
    start_dq(tile);
    dq_sender.wait_for_buffer();
    wait_for_stores();
    __syncwarp();
    wait_for_matmuls<0>();
    dq.pin();
    release_k(tile);
    send_dq(/*follows_epilogue=*/true);
  };

  // Finished gradients are staged in this warp's buffer for dQ.
  constexpr int BUFFERS = WARP_QUADS * 16 / sizeof(Staging);
  Staging* staging = reinterpret_cast<Staging*>(dq_sender.buffer());
  auto store_dv_and_dk = [&](const WorkTile& work) {
    constexpr bool BOTH_FIT = BUFFERS >= 2 * HEAD_SLABS;
    const Corner at = args.scheduler.gradient_corner(work, 16 * warp);
    Packed<HEAD_DIM> rounded;
    rounded.round(dv);
    store_staged<BUFFERS, L2::EVICT_FIRST>(rounded, args.dv, at, staging);
    rounded.round(dk, args.scale);
    store_staged<BUFFERS, L2::EVICT_FIRST, BOTH_FIT>(rounded, args.dk, at, staging + BOTH_FIT * HEAD_SLABS);
  };

  WorkTile work = shared.wait_for_work(args, tiles_done);
  Step step(work);
  bool accumulate = false;  // It is false in a work tile's first step.
  if (work.col < 0) {
    return;
  }
  do {
    const SharedLseDelta& lse_delta = shared.lse_delta[q_state.stage()];
    const auto& q = shared.q[q_state.stage()];
    const auto& dout = shared.dout[q_state.stage()];
    const bool is_last = step.is_last(args, work);
    const bool has_previous = DQ_CROSSES_TILES ? steps_done > 0 : accumulate;  // whether a dQ is waiting
    auto load = [&](LseOrDelta which, int i) {
      return lse_delta.as_float32(step.lse_delta_in_hbm(args, work))
          .of[which][Scores::first_column() + Scores::column(i)];
    };

    // [excerpt: v3 backward S and dP]
    // Start S - LSE and dP - delta.
    if (!accumulate) {
      shared.k_pipeline.wait({tiles_done});
      if (SPARSE && in_any_lane(step.entry(args, work).is(ListEntry::HAS_UNSEEN))) {
        shared.v_pipeline.wait({tiles_done});
        clear_unseen<CONSUMER_ROWS>(shared.k[tiles_done % K_STAGES], consumer * CONSUMER_ROWS, args, work);
        clear_unseen<CONSUMER_ROWS>(shared.v, consumer * CONSUMER_ROWS, args, work);
      }
    }
    shared.q_pipeline.wait(q_state);
    const int fallback_flag = lse_delta.fallback_in_elected_lane();
    if constexpr (FEW_REGISTERS) {
      select_lse = Selector(LSE);
    }
    start_product_minus(s, Rows(shared.k[tiles_done % K_STAGES], consumer * CONSUMER_ROWS), Rows(q), lse_delta,
                        select_lse);
    if (!accumulate) {
      shared.v_pipeline.wait({tiles_done});
    }
    shared.do_pipeline.wait(q_state);
    start_product_minus(dp, Rows(shared.v, consumer * CONSUMER_ROWS), Rows(dout), lse_delta, select_delta);

    // Compute P while dP runs.
    const auto masks = masks_of<BLOCK_Q, /*TRANSPOSED=*/true>(args, work, step, more_marked, 0, work.col + 16 * warp);
    const ScoreMod<BLOCK_Q, /*TRANSPOSED=*/true> score_mod(args.score_mod, work.seqlen_info, work.batch,
                                                           step.head(args, work), masks.query, masks.key);
    wait_for_matmuls<1>();
    s.pin();
    if constexpr (FEW_REGISTERS) {
      select_lse.pin();
    }
    score_mod.apply_with_masks(s, [&] { masks.apply(s, work.seqlen_info); });
    const bool fallback = !THREADS_SUBTRACT && in_any_lane(fallback_flag);
    if constexpr (SEPARATE_WEIGHTS) {
      score_mod.separate_weights(
          s, p, [&](float score, int i) { return exp2_fast(exponent_of_huge(score, args.unit, load(LSE, i))); });
    } else if constexpr (!FREE_SCORES) {
      exp_scores(s, args, fallback, load);
    }
    s.pin();

    // Once the previous dS is complete, the dQ before that is done, which frees a buffer for this step's dS.
    if (has_previous) {
      shared.exchange_pipeline.wait({steps_done - 1});
    }

    // Compute dS = P * (dP - delta).
    wait_for_matmuls<0>();
    dp.pin();
    if constexpr (!THREADS_SUBTRACT && !FEW_REGISTERS) {
      select_lse.pin();
      select_delta.pin();
    }
    if (fallback) {
      UNROLL
      for (int i = 0; i < Scores::SIZE; ++i) {
        dp.at[i] -= load(DELTA, i);
      }
    }
    if constexpr (FREE_SCORES) {  // Their P comes only now, because the derivative of a score_mod may need S.
      const int batch = args.score_mod.sequence(work.batch);
      score_mod.differentiate(s, dp, p, ds, {extras_of(args), batch, step.head(args, work), masks.query, masks.key},
                              shared.exchange.bias(q_state.stage()),
                              [&](int i) { return OfQuery{load(LSE, i), load(DELTA, i), load(LOG2_L, i)}; });
    } else {
      UNROLL
      for (int i = 0; i < Scores::SIZE; ++i) {
        dp.at[i] = SEPARATE_WEIGHTS ? score_mod.score_gradient(s.at[i], dp.at[i], load(DELTA, i)) : dp.at[i] * s.at[i];
      }
      score_mod.round_for_dv(s, p);
    }
    p.pin();
    if constexpr (DV_FIRST) {
      if constexpr (!FREE_SCORES) {
        dp.pin();
      }
      start_sum<BLOCK_Q>(dv, p, Columns(dout), accumulate);
    }
    if constexpr (!FREE_SCORES) {
      ds.round(dp);
    }
    ds.pin();
    if (is_last) {
      shared.v_pipeline.empty[0].arrive_once_per_warp();
    }

    // Share dS. Start dQ of the previous step, and dV and dK of this one.
    store_transposed(shared.exchange.ds[steps_done % 2].slab[consumer], ds, warp);
    start_dq(tiles_done - !accumulate);
    if constexpr (!DV_FIRST) {
      start_sum<BLOCK_Q>(dv, p, Columns(dout), accumulate);
    }
    start_sum<BLOCK_Q>(dk, ds, Columns(q), accumulate);
    fence_async_shared();

    // Send dQ to the writer.
    dq_sender.wait_for_buffer();
    if (!accumulate) {
      wait_for_stores();
    }
    wait_for_matmuls<2 - DV_FIRST>();
    dq.pin();
    __syncwarp();
    shared.exchange_pipeline.full[steps_done % 2].arrive_once_per_warp();
    ++steps_done;
    if (has_previous) {
      send_dq(/*follows_epilogue=*/!accumulate);
    }
    previous_is_final = finishes_alone(work.seqlen_info);
    if (has_previous && !accumulate) {
      release_k(tiles_done - 1);
    }

    // Wait for dV and dK, and release dO and Q.
    wait_for_matmuls<0>();
    dk.pin();
    dv.pin();
    p.pin();
    ds.pin();
    shared.do_pipeline.empty[q_state.stage()].arrive_for_warp();
    if constexpr (THREADS_SUBTRACT) {
      shared.q_pipeline.release_by_thread(q_state);
    } else {
      shared.q_pipeline.release_for_threads(q_state);
    }
    step.advance(args, work);
    accumulate = !is_last;

    // The epilogue, after a work tile's last step.
    if (is_last) {
      if constexpr (!DQ_CROSSES_TILES) {
        drain_dq(tiles_done);
      }
      DutyDoer<Shared> doer{args, shared, warp, {args, work}};
      auto do_state = q_state;
      doer.take(q_state, do_state);
      dq_sender.wait_for_buffer();
      if (work.col + 16 * warp < work.seqlen_info.keys.length) {
        store_dv_and_dk(work);
      }
      if constexpr (RECYCLES) {
        doer.finish<BUFFERS>(q_state, do_state, staging, tiles_done);
      }
      ++tiles_done;
      work = shared.wait_for_work(args, tiles_done);
      step = Step(work);
      more_marked = true;
    }
  } while (work.col >= 0);

  if constexpr (DQ_CROSSES_TILES) {
    drain_dq(tiles_done - 1);
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void v3_backward(const __grid_constant__ Launched<Arguments> args) {
  extern __shared__ Shared memory[];
  const Arrivals arrivals{/*v_empty=*/CONSUMER_WARPS, /*exchange_empty=*/CONSUMER_WARPS,
                          /*exchange_full=*/CONSUMER_WARPS};
  take_role(args, memory[0], arrivals, [&](int warp) { consume(args, memory[0], warp); });
}
