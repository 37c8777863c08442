// The backward pass for head dims above 128, where a consumer's registers hold dK or dV but not both.
//
// So the two consumers split the work by matrix. The first computes S, P and dV, and the second computes dP, dS and dK.
// The additions into dQ limit this kernel, and more keys in a work tile mean fewer of them. Both consumers therefore
// sum their matrix transposed, which frees the number of keys from being a multiple of 64.
#include "mask.cuh"
#include "roles.cuh"
#include "score_mod.cuh"

using Scores = Accumulator<BLOCK_K>;  // queries x keys
static_assert(BLOCK_Q == CONSUMER_ROWS && !FREE_SCORES);

// Each consumer is named for the matrix that it puts in shared memory for both.
constexpr int P = 0;
constexpr int DS = 1;

// There is no room for both P and its consumer's piece of dQ, but they are never needed together.
struct Exchange {
  using Tile = SharedTile<BLOCK_K, SLAB_ROW_BYTES>;  // keys x queries
  union {
    Tile p;
    Tile first_staging[2];
    float4 first_piece[PIECE_QUADS];
  };
  Tile ds;
  float4 second_piece[PIECE_QUADS];

  INLINE Tile& tile(int consumer) { return consumer == P ? p : ds; }
  INLINE float4* piece(int consumer) { return consumer == P ? first_piece : second_piece; }
};
using Shared = SharedWith<Exchange>;

// With SEPARATE_WEIGHTS, G (see score_mod.cuh) reaches the second consumer in the tile that dS will take. There, and
// where a piece of dQ takes P's place, threads write what other threads have read. Each must then arrive for itself.
constexpr int LANES_ARRIVING = is_direct(P) && !SEPARATE_WEIGHTS ? 1 : 32;

INLINE void arrive_at_exchange(Barrier& barrier) {
  if constexpr (LANES_ARRIVING == 1) {
    barrier.arrive_once_per_warp();
  } else {
    barrier.arrive();
  }
}

// The LSE or delta of a thread's two queries. Here a query is a row, so two are all that a thread needs.
struct RowValues {
  Bfloat16x3 minus[2];
  int fallback;

  INLINE RowValues(const LseDeltaOperand& lse_delta, LseOrDelta which, int row)
      : minus{lse_delta.minus[row][which], lse_delta.minus[row + 8][which]}, fallback(lse_delta.fallback) {}
};

// Turns the masked scores into P, or with SEPARATE_WEIGHTS into G, in place. round_for_dv() then completes `p`.
INLINE void exp_scores(Scores& s, Packed<BLOCK_K>& p, const Arguments& args, const ScoreMod<BLOCK_K>& score_mod,
                       RowValues lse, const LseDeltaFloat32& in_hbm, int row) {
  const bool fallback = in_any_lane(lse.fallback);
  auto fallback_exponent = [&](float score, int i) {
    return exponent_of_huge(score, args.unit, in_hbm.of[LSE][row + 8 * Scores::half(i)]);
  };
  if (!SEPARATE_WEIGHTS && fallback) {
    UNROLL
    for (int i = 0; i < Scores::SIZE; ++i) {
      s.at[i] = fallback_exponent(s.at[i], i);
    }
  }
  const float slope = fallback ? 1.f : args.unit_log2;
  const float shift[2] = {lse.minus[0].sum() * slope, lse.minus[1].sum() * slope};
  auto weight = [&](float score, int i) { return exp2_fast(fmaf(score, slope, shift[Scores::half(i)])); };
  if constexpr (!SEPARATE_WEIGHTS) {
    UNROLL
    for (int i = 0; i < Scores::SIZE; ++i) {
      s.at[i] = weight(s.at[i], i);
    }
  } else if (fallback) {
    score_mod.separate_weights(s, p, [&](float score, int i) { return exp2_fast(fallback_exponent(score, i)); });
  } else {
    score_mod.separate_weights(s, p, weight);
  }
}

INLINE Pair load_delta(RowValues delta, const LseDeltaFloat32& in_hbm, int row) {
  if (in_any_lane(delta.fallback)) {
    return {in_hbm.of[DELTA][row], in_hbm.of[DELTA][row + 8]};
  }
  return {-delta.minus[0].sum(), -delta.minus[1].sum()};
}

// ME is P or DS.
template <int ME>
INLINE void consume(const Arguments& args, Shared& shared, int warp) {
  u32 tiles_done = 0;
  PipelineState<K_STAGES> k_state;
  PipelineState<1> v_state;
  u32 steps_done = 0;
  PipelineState<Q_STAGES> q_state;
  PipelineState<DO_STAGES> do_state;
  DqSender<Shared> dq_sender{shared, warp};
  constexpr int SLABS = ME == P ? VALUE_SLABS : HEAD_SLABS;
  Accumulator<BLOCK_K> sum[SLABS] = {};  // dV or dK
  Scores s;                              // S or dP
  Packed<BLOCK_K> rounded;               // P or dS
  Piece dq;

  // The tiles of P and dS are the two stages of the exchange pipeline.
  auto state_of = [&](int which) { return PipelineState<2>{2 * steps_done + which}; };
  auto wait_for_tile = [&](int which) { shared.exchange_pipeline.wait(state_of(which)); };
  auto release_tile = [&](int which) { arrive_at_exchange(shared.exchange_pipeline.empty[which]); };
  auto acquire_own_tile = [&]() -> Barrier& {
    if constexpr (ME == P && !is_direct(P)) {
      dq_sender.wait_for_buffer();
    }
    return shared.exchange_pipeline.acquire(state_of(ME));
  };
  auto share_own_tile = [&] {
    Barrier& full = acquire_own_tile();
    store_transposed(&shared.exchange.tile(ME), rounded, warp);
    fence_async_shared();
    __syncwarp();
    arrive_at_exchange(full);
    wait_for_tile(ME);
  };
  auto start_dq = [&](int piece) {
    start_product<BLOCK_K>(dq, Columns(shared.k[k_state.stage()], piece), Columns(shared.exchange.ds));
  };
  auto pin_sum = [&] {
    UNROLL
    for (auto& slab : sum) {
      slab.pin();
    }
  };

  for (WorkTile work; (work = shared.wait_for_work(args, tiles_done)).col >= 0; ++tiles_done) {
    const u32 wrapped = RECYCLES ? uniform(wrapped_blocks(args.ring, group_of(args, work))) : 0;
    bool accumulate = false;  // It is false in a work tile's first step.
    bool more_marked = true;
    ROLLED
    for (Step step(work);; step.advance(args, work)) {
      const bool is_last = step.is_last(args, work);
      const auto& q = shared.q[q_state.stage()];
      const auto& dout = shared.dout[do_state.stage()];
      const int row = warp % 4 * 16 + lane() / 4;
      auto send_dq = [&](int piece) {
        if (is_direct(piece)) {
          add_direct(dq, args.workspace.dq_accum_of(step.index(args, work) - wrapped, piece), warp);
        } else {
          dq_sender.wait_for_buffer();
          dq_sender.send(dq);
        }
      };

      if constexpr (ME == P) {
        // Start S.
        if (!accumulate) {
          shared.k_pipeline.wait(k_state);
          if (SPARSE && in_any_lane(step.entry(args, work).is(ListEntry::HAS_UNSEEN))) {
            clear_unseen<BLOCK_K>(shared.k[k_state.stage()], 0, args, work);
          }
        }
        shared.q_pipeline.wait(q_state);
        const RowValues lse(shared.lse_delta[q_state.stage()], LSE, row);
        start_product<HEAD_DIM>(s, Rows(q), Rows(shared.k[k_state.stage()]));

        // Compute P, and share it.
        const auto masks = masks_of<BLOCK_K, /*TRANSPOSED=*/false>(args, work, step, more_marked, 16 * warp, work.col);
        const ScoreMod<BLOCK_K> score_mod(args.score_mod, work.seqlen_info, work.batch, step.head(args, work),
                                          masks.query, work.col);
        wait_for_matmuls<0>();
        s.pin();
        score_mod.apply_with_masks(s, [&] { masks.apply(s, work.seqlen_info); });
        exp_scores(s, rounded, args, score_mod, lse, step.lse_delta_in_hbm(args, work), row);
        shared.q_pipeline.release_by_thread(q_state);
        score_mod.round_for_dv(s, rounded);
        if constexpr (SEPARATE_WEIGHTS) {
          Packed<BLOCK_K> g;
          g.round(s);
          shared.exchange_pipeline.acquire(state_of(DS));
          store_transposed(&shared.exchange.ds, g, warp);
        }
        share_own_tile();

        // dV += P^T dO.
        shared.do_pipeline.wait(do_state);
        start_sums<BLOCK_Q>(sum, dout, Rows(shared.exchange.p), accumulate);
        wait_for_matmuls<0>();
        pin_sum();
        shared.do_pipeline.release_for_threads(do_state);
        release_tile(P);

        // This consumer's first piece of dQ.
        wait_for_tile(DS);
        start_dq(ME);
        if constexpr (!is_direct(P)) {
          shared.exchange_pipeline.acquire(state_of(P + 2));  // The piece takes P's place, so P must be released.
        }
        wait_for_matmuls<0>();
        dq.pin();
        send_dq(ME);
      } else {
        // dP = dO V^T.
        if (!accumulate) {
          shared.v_pipeline.wait(v_state);
          if (SPARSE && in_any_lane(step.entry(args, work).is(ListEntry::HAS_UNSEEN))) {
            clear_unseen<BLOCK_K>(shared.v, 0, args, work);
          }
        }
        shared.do_pipeline.wait(do_state);
        start_product<VALUE_DIM>(s, Rows(dout), Rows(shared.v));
        shared.q_pipeline.wait(q_state);
        const Pair delta =
            load_delta({shared.lse_delta[q_state.stage()], DELTA, row}, step.lse_delta_in_hbm(args, work), row);
        wait_for_matmuls<0>();
        s.pin();
        shared.do_pipeline.release_for_threads(do_state);
        if (is_last) {
          shared.v_pipeline.release_by_warp(v_state);
        }

        // Compute dS from the other consumer's P or G, and share it.
        wait_for_tile(P);
        UNROLL
        for (int i = 0; i < Scores::SIZE; i += 2) {
          u32& pair = rounded.at[i / 2];
          if (i % 8 == 0) {
            const u32 weights = transposed_address(&shared.exchange.tile(SEPARATE_WEIGHTS ? DS : P), warp);
            load_matrices_transposed(weights + 2 * i * SLAB_ROW_BYTES, &pair);
          }
          float g[2];
          unpack(pair, g[0], g[1]);
          pair = pack(ScoreMod<BLOCK_K>::score_gradient(g[0], s.at[i], delta[Scores::half(i)]),
                      ScoreMod<BLOCK_K>::score_gradient(g[1], s.at[i + 1], delta[Scores::half(i)]));
        }
        __syncwarp();
        release_tile(P);
        share_own_tile();

        // This consumer's first piece of dQ, and dK += dS^T Q.
        if (!accumulate) {
          shared.k_pipeline.wait(k_state);
        }
        start_dq(ME);
        start_sums<BLOCK_Q>(sum, q, Rows(shared.exchange.ds), accumulate);
        wait_for_matmuls<1>();
        dq.pin();
        send_dq(ME);
      }

      // Compute the second piece of dQ, if this consumer has one, and release the step's buffers.
      if constexpr (ME + 2 < PIECES) {
        wait_for_tile(DS);
        start_dq(ME + 2);
      }
      wait_for_matmuls<0>();
      dq.pin();
      pin_sum();
      release_tile(DS);
      ++steps_done;
      if constexpr (ME == DS) {
        shared.q_pipeline.release_by_thread(q_state);
      }
      if (is_last) {
        shared.k_pipeline.release_by_warp(k_state);
      }
      if constexpr (ME + 2 < PIECES) {
        send_dq(ME + 2);
      }
      if (is_last) {
        break;
      }
      accumulate = true;
    }

    if constexpr (RECYCLES && is_direct(ME)) {
      dq_sender.wait_for_buffer();
      dq_sender.announce();
    }

    // The epilogue stages dV and dK two slabs at a time.
    DutyDoer<Shared> doer{args, shared, warp, {args, work}};
    doer.take(q_state, do_state);
    acquire_own_tile();
    if constexpr (ME == DS) {
      dq_sender.wait_for_buffer();
    }
    Exchange::Tile* staging = &shared.exchange.tile(ME);  // What follows the consumer's own tile has room for another.
    UNROLL
    for (int first = 0; first < SLABS; first += 2) {
      if (first > 0) {
        wait_for_stores();
        sync_warpgroup(ME);
      }
      UNROLL
      for (int slab = first; slab < min(first + 2, SLABS); ++slab) {
        rounded.round(sum[slab], ME == DS ? args.scale : 1.f);
        store_transposed(staging + slab % 2, rounded, warp);
      }
      fence_async_shared();
      sync_warpgroup(ME);
      if (const int slab = first + warp % 4; slab < min(first + 2, SLABS)) {
        store_slab<L2::EVICT_FIRST>(ME == P ? args.dv : args.dk, args.scheduler.gradient_corner(work), slab,
                                    shared_address(staging + slab % 2));
      }
    }
    wait_for_stores();
    sync_warpgroup(ME);
    if constexpr (RECYCLES) {
      doer.finish<2>(q_state, do_state, reinterpret_cast<Staging*>(staging) + warp % 4 * 2, tiles_done);
      wait_for_stores();
      sync_warpgroup(ME);
    }
    if constexpr (SEPARATE_WEIGHTS) {
      sync_both_consumers();  // The next G must not overwrite what the second consumer has staged.
    }
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void v3_backward(const __grid_constant__ Launched<Arguments> args) {
  extern __shared__ Shared memory[];
  const Arrivals arrivals{/*v_empty=*/4, /*exchange_empty=*/LANES_ARRIVING * CONSUMER_WARPS,
                          /*exchange_full=*/LANES_ARRIVING * 4};
  take_role(args, memory[0], arrivals, [&](int warp) {
    if (warp < 4) {
      consume<P>(args, memory[0], warp);
    } else {
      consume<DS>(args, memory[0], warp);
    }
  });
}
