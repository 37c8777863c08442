// The warp roles that narrow.cu and wide.cu share: a producer, two dQ writers, the ring's zeroer and two consumers.
#pragma once
#include "dq_writer.cuh"

INLINE void wait_until_prepared(const Arguments& args, const WorkTile& work) {
  constexpr bool MAY_BE_LATE = !(VARLEN || MAY_FINISH || WINDOW || DETERMINISTIC);  // launch.py gives the reasons.
  if (const u32 group = group_of(args, work); MAY_BE_LATE && group < args.late_groups) {
    wait_for_semaphore(&args.workspace.progress[group].prepared, args.heads_per_split * args.workspace.num_m_blocks);
    fence_async_global();
  }
}

// The producer loads K and V once for each work tile, and Q, dO, the LSE and delta for each step. Each load waits for
// its buffer, so they are listed in the order in which the work tile before frees the buffers.
template <class Shared>
INLINE void produce(const Arguments& args, Shared& shared) {
  // With at most two stages a PipelineState is a simple count, so several of them can share a register.
  static_assert(K_STAGES <= 2 && Q_STAGES <= 2 && DO_STAGES <= 2);
  ProducerStates states;
  for (u32 tiles_done = 0;; ++tiles_done) {
    // Take a work tile, and pass it on.
    const PipelineState<WORK_STAGES> work_state{tiles_done};
    const PipelineState<K_STAGES> k_state{tiles_done};
    const BackwardTileCoord coord = args.scheduler.next_coord<BlockOrder::FROM_DIAGONAL>();
    Barrier& work_full = shared.work_pipeline.acquire(work_state);
    shared.work[work_state.stage()] = coord;
    work_full.arrive();
    if (coord.col < 0) {
      wait_for_previous_kernel();  // Later kernels wait only for this one.
      return;
    }

    // Load K if it has a stage to spare. What has to wait for its buffer goes to L2 in the meantime.
    const WorkTile work = args.scheduler.work_of(coord, args.scheduler.seqlens.info(coord.batch));
    const Corner keys = work.keys_to_load(u32(work.head) / args.num_splits);
    auto load_k = [&] {
      load_tile<L2::EVICT_FIRST>(shared.k[k_state.stage()], args.k, keys, shared.k_pipeline.acquire(k_state));
    };
    if constexpr (K_STAGES > 1) {
      load_k();
    } else {
      prefetch_to_l2(args.k, keys);
    }
    prefetch_to_l2<VALUE_SLABS>(args.v, keys);

    wait_until_prepared(args, work);

    // Stream the queries. If dQ is a step late, the first step completes the work tile before, and must not wait.
    constexpr bool DQ_IS_LATE = K_STAGES > 1;
    if constexpr (!DQ_IS_LATE) {
      wait_until_cleared(args, work);
    }
    bool is_first = true;
    ROLLED
    for (Step step(work);; step.advance(args, work)) {
      const auto q_state = states.q();
      const auto do_state = states.dout();
      states.advance(/*with_dout=*/true);
      const Corner queries = step.queries(args, work);
      if (DO_STAGES == 1 && is_first) {
        prefetch_to_l2<VALUE_SLABS>(args.dout, queries);
      }
      Barrier& q_full = shared.q_pipeline.acquire(q_state);
      load_tile(shared.q[q_state.stage()], args.q, queries, q_full);
      bulk_load(shared.lse_delta + q_state.stage(), args.workspace.lse_delta_to_load() + step.index(args, work),
                sizeof(SharedLseDelta), q_full);
      if constexpr (TILED_BIAS) {
        const Corner at = extras_of(args).bias_corner(work.batch, queries.head, queries.row);
        load_tile(shared.exchange.bias(q_state.stage()), extras_of(args).bias_tiles, at, q_full, work.col / SLAB_WORDS);
      }
      if (is_first) {
        load_tile<L2::EVICT_FIRST>(shared.v, args.v, keys, shared.v_pipeline.acquire({tiles_done}));
      }
      load_tile(shared.dout[do_state.stage()], args.dout, queries, shared.do_pipeline.acquire(do_state));
      if (is_first && K_STAGES == 1) {
        load_k();
      }
      if (is_first && DQ_IS_LATE) {
        wait_until_cleared(args, work);
      }
      if (step.is_last(args, work)) {
        break;
      }
      is_first = false;
    }
    if constexpr (RECYCLES) {
      load_duty(args, shared, work, states);
    }
  }
}

// How many arrivals a barrier waits for, where the two kernels differ.
struct Arrivals {
  int v_empty;
  int exchange_empty;
  int exchange_full;
};

// The body of both kernels. consume(warp) is called in the consumers, with `warp` counted over both.
template <class Shared, class Consume>
INLINE void take_role(const Arguments& args, Shared& shared, Arrivals arrivals, Consume consume) {
  static_assert(sizeof(Shared) <= SHARED_BYTES, "v3/backward/config.py counts shared memory differently");
  if (threadIdx.x == 0) {
    shared.work_pipeline.init(32 * (CONSUMER_WARPS + WRITERS + RECYCLES));
    shared.k_pipeline.init(CONSUMER_WARPS);
    shared.v_pipeline.init(arrivals.v_empty);
    shared.q_pipeline.init(32 * CONSUMER_WARPS, 2 + TILED_BIAS);
    shared.do_pipeline.init(32 * CONSUMER_WARPS);
    shared.exchange_pipeline.init(arrivals.exchange_empty, arrivals.exchange_full);
    shared.zeroer_pipeline.init(1);
    for (auto& pipeline : shared.dq_pipeline) {
      pipeline.init(1, 4);
    }
    fence_async_shared();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers_to<24>();
    if (warp < WRITERS) {
      write_dq(args, shared, warp);
    } else if (warp == WRITERS) {
      if (elected()) {
        produce(args, shared);
      }
    } else if constexpr (RECYCLES) {
      zero_sums(args, shared);
    }
  } else {
    grow_registers_to<240>();
    consume(warp - 4);
    wait_for_stores();
  }
}
