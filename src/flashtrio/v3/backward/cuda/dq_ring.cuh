// With RECYCLES, the sums of dQ lie in a ring that the main kernel itself empties, while it computes.
//
// The ring holds the sums of a few groups. A group is the query heads of one sequence that a work tile sums over. The
// tile scheduler hands the groups out from last to first. Each work tile of group g ends with a duty: it finishes its
// share of the sums of group g + lag, and zeroes them for group g + lag - size. The preprocess zeroes the ring once,
// and the postprocess finishes what is left. The groups of the scheduler's tail are worked on together, so they cannot
// wait for each other. They have no duties, and their sums lie outside the ring. A call that is better off without a
// ring runs the same kernel, with all of its groups in the tail.
//
// A trip to HBM takes as long as half a step, so the consumers make none. The producer loads the sums into the stages
// of Q and dO, as if they were further steps, and another warp zeroes them.
//
// A work tile waits only for tiles that were handed out before it, and those are running. So there is no deadlock.
#pragma once
#include "bulk.cuh"
#include "dq_rounding.cuh"
#include "step.cuh"

// A duty is a run of pairs. A pair is two neighbouring pieces of one m_block, one for each consumer.
constexpr u32 PAIRS = (PIECES + 1) / 2;                                            // in an m_block
constexpr bool PAIR_FITS_Q = sizeof(SharedTile<BLOCK_Q>) >= 2 * PIECE_QUADS * 16;  // Otherwise it takes dO's stage too.

INLINE u32 group_of(const Arguments& args, const WorkTile& work) {
  return work.batch * args.scheduler.tiles.num_heads + work.head;
}

// How far the places of a group's sums lie before the indices of its m_blocks.
INLINE u32 wrapped_blocks(const Ring& ring, u32 group) {
  const u32 laps = RECYCLES && group >= ring.tail ? (group - ring.tail) / ring.size : 0;
  return laps * ring.size * (ring.pairs_per_group / PAIRS);
}

// The pairs of a work tile's duty, counted over the whole batch.
struct Duty {
  u32 pair = 0;
  u32 end = 0;

  INLINE Duty(const Arguments& args, const WorkTile& work) {
    const Ring& ring = args.ring;
    const u32 group = group_of(args, work) + ring.lag;
    if (RECYCLES && ring.tail + ring.lag <= group && group < ring.groups) {
      const u32 tile = u32(work.col) / BLOCK_K * args.scheduler.num_parts + args.scheduler.part_of(work);
      pair = group * ring.pairs_per_group + tile * ring.pairs_per_tile;
      end = min(pair + ring.pairs_per_tile, (group + 1) * ring.pairs_per_group);
    }
  }

  INLINE bool has_more() const { return pair < end; }
  INLINE int piece(int consumer) const { return pair % PAIRS * 2 + consumer; }
  INLINE int warps(int consumer) const { return piece(consumer) < PIECES ? warps_of(piece(consumer)) : 0; }
  INLINE float4* sums(const Arguments& args, int consumer) const {
    const u32 place = pair / PAIRS - wrapped_blocks(args.ring, pair / args.ring.pairs_per_group);
    return args.workspace.dq_accum_of(place, piece(consumer));
  }
};

// Where the producer puts a consumer's piece of a pair.
template <class Shared>
INLINE float4* landing_of(Shared& shared, int consumer, PipelineState<Q_STAGES> q, PipelineState<DO_STAGES> dout) {
  if (PAIR_FITS_Q || consumer == 0) {
    return reinterpret_cast<float4*>(shared.q + q.stage()) + consumer * PIECE_QUADS;
  }
  return reinterpret_cast<float4*>(shared.dout + dout.stage());
}

// The producer's places in the pipelines of Q and dO. It has few registers, so they share one.
struct ProducerStates {
  static_assert(!PAIR_FITS_Q || DO_STAGES == 1, "the lowest bit is all that dO's state gets");
  u32 bits = 0;

  INLINE PipelineState<Q_STAGES> q() const { return {bits >> PAIR_FITS_Q}; }
  INLINE PipelineState<DO_STAGES> dout() const { return {bits}; }
  INLINE void advance(bool with_dout) { bits = PAIR_FITS_Q ? bits + 2 ^ with_dout : bits + 1; }
};

// The producer calls this before it lets a work tile add to the sums.
INLINE void wait_until_cleared(const Arguments& args, const WorkTile& work) {
  const u32 earlier = group_of(args, work) + args.ring.size;
  if (RECYCLES && args.ring.tail + args.ring.size <= earlier && earlier < args.ring.groups) {
    wait_for_semaphore(&args.workspace.progress[earlier].cleared, args.scheduler.tiles.num_blocks);
  }
}

// A writer calls this after a work tile's last addition.
INLINE void report_additions(const Arguments& args, const WorkTile& work) {
  if (args.ring.size) {
    signal_semaphore(&args.workspace.progress[group_of(args, work)].added);
  }
}

// The producer's part of a duty.
template <class Shared>
INLINE void load_duty(const Arguments& args, Shared& shared, const WorkTile& work, ProducerStates& states) {
  Duty duty(args, work);
  if (duty.has_more()) {
    const Progress& progress = args.workspace.progress[group_of(args, work) + args.ring.lag];
    wait_for_semaphore(&progress.added, WRITERS * args.scheduler.tiles.num_blocks);
  }
  ROLLED
  for (; duty.has_more(); ++duty.pair, states.advance(/*with_dout=*/!PAIR_FITS_Q)) {
    auto load = [&](int consumer, Barrier& full) {
      bulk_load(landing_of(shared, consumer, states.q(), states.dout()), duty.sums(args, consumer),
                duty.warps(consumer) * WARP_QUADS * 16, full);
    };
    Barrier& q_full = shared.q_pipeline.acquire(states.q());
    load(0, q_full);
    if constexpr (PAIR_FITS_Q) {
      load(1, q_full);
    } else {
      q_full.arrive();
      load(1, shared.do_pipeline.acquire(states.dout()));
    }
  }
}

constexpr int WARP_RUNS = (PIECE_RUNS + 3) / 4;  // A warp has every fourth run of its consumer's piece.

// A consumer's part of a duty. take() and store() alternate, so that other work can come between them.
template <class Shared>
struct DutyDoer {
  const Arguments& args;
  Shared& shared;
  int warp;  // counted over both consumers
  Duty duty;
  DqRun runs[WARP_RUNS];

  // Reads the next pair, if there is one, and releases its stages.
  INLINE void take(PipelineState<Q_STAGES>& q_state, PipelineState<DO_STAGES>& do_state) {
    if (!duty.has_more()) {
      return;
    }
    shared.q_pipeline.wait(q_state);
    if constexpr (!PAIR_FITS_Q) {
      shared.do_pipeline.wait(do_state);
    }
    UNROLL
    for (int i = 0; i < WARP_RUNS; ++i) {
      const int run = min(4 * i + warp % 4, PIECE_RUNS - 1);
      runs[i].read(landing_of(shared, warp / 4, q_state, do_state), 4, run, args.scale);
    }
    fence_async_shared();  // Without it the release can overtake these loads, and TMA overwrite what they read.
    shared.q_pipeline.release_by_thread(q_state);
    if constexpr (!PAIR_FITS_Q) {
      shared.do_pipeline.release_by_thread(do_state);
    }
  }

  // Stores the pair that was taken, and takes and stores the others. `staging` has room for BUFFERS of them.
  template <int BUFFERS>
  INLINE void finish(PipelineState<Q_STAGES>& q_state, PipelineState<DO_STAGES>& do_state, Staging* staging,
                     u32 tiles_done) {
    static_assert(BUFFERS % WARP_RUNS == 0);
    ROLLED
    for (u32 done = 0; duty.has_more(); done += WARP_RUNS) {
      if (done % BUFFERS == 0) {
        wait_for_stores();
        __syncwarp();
      }
      UNROLL
      for (int i = 0; i < WARP_RUNS; ++i) {
        if (const int run = 4 * i + warp % 4; run < PIECE_RUNS && duty.warps(warp / 4)) {
          const BlockCoord at = args.workspace.slot_of(duty.pair / PAIRS);
          runs[i].store(args.dq, {at.batch, at.head, at.block * BLOCK_Q}, duty.piece(warp / 4), run,
                        staging + done % BUFFERS + i);
        }
      }
      ++duty.pair;
      take(q_state, do_state);
    }
    if (warp == 0) {
      shared.zeroer_pipeline.acquire({tiles_done}).arrive_once_per_warp();
    }
  }
};

// The warp that zeroes a duty's sums, once they have all been loaded.
template <class Shared>
INLINE void zero_sums(const Arguments& args, Shared& shared) {
  PipelineState<1> state;  // It counts the work tiles.
  for (WorkTile work; (work = shared.wait_for_work(args, state.count)).col >= 0; __syncwarp()) {
    shared.zeroer_pipeline.wait(state);
    shared.zeroer_pipeline.release_by_warp(state);
    const u32 group = group_of(args, work) + args.ring.lag;
    if (group >= args.ring.groups || group < args.ring.tail + args.ring.size) {
      continue;  // There is no duty, or no later group needs the room.
    }
    ROLLED
    for (Duty duty(args, work); duty.has_more(); ++duty.pair) {
      float4* sums = duty.sums(args, 0);
      const int quads = (duty.warps(0) + duty.warps(1)) * WARP_QUADS;
      _Pragma("unroll 4") for (int i = lane(); i < quads; i += 32) { sums[i] = {}; }
    }
    fence_async_global();
    __syncwarp();
    if (lane() == 0) {
      signal_semaphore(&args.workspace.progress[group].cleared);
    }
  }
}
