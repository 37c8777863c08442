// Adding a consumer's pieces of dQ to their sums in HBM, through shared memory and a writer warp.
#pragma once
#include "bulk.cuh"
#include "jobs.cuh"

// With more pieces than writers, one would wait for its room. If order is free, the first consumer
// then adds its own from registers.
constexpr bool is_direct(int piece) { return piece % 2 == 0 && PIECES > WRITERS && !DETERMINISTIC; }

INLINE void add_direct(const Piece& dq, float4* sums, int warp) {
  UNROLL for (int i = 0; i < Piece::SIZE; i += 4) add_quad(sums + warp % 4 * WARP_QUADS + 8 * i + lane(), dq.at + i);
}

// A consumer's end. It has the pieces consumer, consumer + 2 and so on.
template <class Shared> struct PieceSender {
  Shared& shared;
  int warp;  // counted over both consumers
  Cursor<1> at;

  INLINE float4* room() { return shared.exchange.piece(warp / 4) + warp % 4 * WARP_QUADS; }
  INLINE void await_room() { shared.dq_ring[warp / 4].acquire(at); }

  INLINE void send(const Piece& dq) {
    UNROLL for (int i = 0; i < Piece::SIZE; i += 4) room()[8 * i + lane()] = {dq.at[i], dq.at[i + 1], dq.at[i + 2], dq.at[i + 3]};
    __syncwarp();
    shared.dq_ring[warp / 4].filled[0].arrive_once_per_warp(), at.advance();
  }
};

// The writer's end. If DETERMINISTIC, blocks of keys add in the order of their jobs.
// [excerpt: v3 dQ writer]
template <class Shared> INLINE void write_pieces(const Arguments& args, Shared& shared, int consumer) {
  Cursor<JOB_STAGES> job_at;
  Cursor<1> at;
  for (Job job; (job = shared.await_job(args, job_at)).col >= 0; __syncwarp()) {
    if (lane() > 0) continue;
    ROLLED for (Step step(job);; step.advance(args)) {
      ROLLED for (int piece = consumer; piece < PIECES; piece += 2) {
        if (is_direct(piece)) continue;
        const u32 index = step.index(args, job);
        u32* turn = args.workspace.turns + u64(index) * PIECES + piece;
        if (DETERMINISTIC) await_count(turn, step.turn(job));
        shared.dq_ring[consumer].await(at);
        publish_to_async_units();  // here it does not hold up the consumer
        start_adding(args.workspace.sums_of(index, piece), shared.exchange.piece(consumer), warps_of(piece) * WARP_QUADS * 16);
        await_stores();
        shared.dq_ring[consumer].release_by_thread(at);
        if (DETERMINISTIC) count_when_added(turn);
      }
      if (step.is_last(args, job)) break;
    }
  }
}
