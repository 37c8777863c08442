// Adding a consumer's pieces of dQ to the sums in HBM. They go through shared memory to a writer warp.
#pragma once
#include "dq_ring.cuh"

// With more pieces than writers, a piece would have to wait for its buffer. So if the order of the additions is free,
// the first consumer adds its own pieces directly from registers.
constexpr bool is_direct(int piece) { return piece % 2 == 0 && PIECES > WRITERS && !DETERMINISTIC; }

INLINE void add_direct(const Piece& dq, float4* dq_accum, int warp) {
  UNROLL
  for (int i = 0; i < Piece::SIZE; i += 4) {
    atomic_add_float4(dq_accum + warp % 4 * WARP_QUADS + 8 * i + lane(), dq.at + i);
  }
}

// The consumer's end. Consumer c has the pieces c, c + 2 and so on.
template <class Shared>
struct DqSender {
  Shared& shared;
  int warp;  // counted over both consumers
  PipelineState<1> state;

  // This warp's part of the consumer's buffer.
  INLINE float4* buffer() { return shared.exchange.piece(warp / 4) + warp % 4 * WARP_QUADS; }

  INLINE void wait_for_buffer() { shared.dq_pipeline[warp / 4].acquire(state); }

  INLINE void send(const Piece& dq) {
    UNROLL
    for (int i = 0; i < Piece::SIZE; i += 4) {
      buffer()[8 * i + lane()] = {dq.at[i], dq.at[i + 1], dq.at[i + 2], dq.at[i + 3]};
    }
    announce();
  }

  // For a work tile that finishes alone. The writer stores the piece in dQ itself.
  INLINE void send_finished(const Piece& dq, float scale) {
    Packed<PIECE_ROWS> rounded;
    rounded.round(dq, scale);
    store_transposed(shared.exchange.piece(warp / 4), rounded, warp);
    announce();
  }

  INLINE void announce() {
    __syncwarp();
    shared.dq_pipeline[warp / 4].full[0].arrive_once_per_warp();
    state.advance();
  }
};

// The writer's end. With DETERMINISTIC, the blocks of keys add in the order of their work tiles.
// [excerpt: v3 dQ writer]
template <class Shared>
INLINE void write_dq(const Arguments& args, Shared& shared, int consumer) {
  u32 tiles_done = 0;
  PipelineState<1> dq_state;
  for (WorkTile work; (work = shared.wait_for_work(args, tiles_done)).col >= 0; __syncwarp(), ++tiles_done) {
    if (lane() > 0) {
      continue;
    }
    const u32 wrapped = wrapped_blocks(args.ring, group_of(args, work));
    ROLLED
    for (Step step(work);; step.advance(args, work)) {
      ROLLED
      for (int piece = consumer; piece < PIECES; piece += 2) {
        if (is_direct(piece)) {
          continue;
        }
        const u32 index = step.index(args, work);
        u32* semaphore = args.workspace.dq_semaphores + u64(index) * PIECES + piece;
        const bool alone = finishes_alone(work.seqlen_info);
        if (DETERMINISTIC && !alone) {
          wait_for_semaphore(semaphore, step.turn(args, work));
        }
        shared.dq_pipeline[consumer].wait(dq_state);
        fence_async_shared();  // Here the fence does not hold up the consumer.
        const float4* buffer = shared.exchange.piece(consumer);
        if (alone) {
          ROLLED
          for (int run = 0; run < PIECE_RUNS; ++run) {
            store_slab_alone(args.dq, corner_of_run(step.queries(args, work), piece, run), slab_of(piece),
                             shared_address(buffer) + run * sizeof(Staging));
          }
        } else {
          bulk_add(args.workspace.dq_accum_of(index - wrapped, piece), buffer, warps_of(piece) * WARP_QUADS * 16);
        }
        wait_for_stores();
        shared.dq_pipeline[consumer].release_by_thread(dq_state);
        if (DETERMINISTIC && !alone) {
          signal_semaphore(semaphore);
        }
      }
      if (step.is_last(args, work)) {
        break;
      }
    }
    if constexpr (RECYCLES) {
      if (is_direct(consumer)) {  // This consumer sends nothing, and only announces its last addition.
        shared.dq_pipeline[consumer].wait(dq_state);
        shared.dq_pipeline[consumer].release_by_thread(dq_state);
      }
      report_additions(args, work);
    }
  }
}
