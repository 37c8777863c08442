// A consumer's ends of the circular buffers, the two matmuls that it starts from them, and its turn to do so.
#pragma once
#include "schedule.cuh"

// Ping-pong: consumers issue their matmuls in turn, so that one's softmax falls under another's matmuls.
// [excerpt: v3 ping-pong]
struct Turns {
  int consumer;

  INLINE void take() const {
    if (PINGPONG) asm volatile("bar.sync %0, 256;" :: "r"(1 + consumer) : "memory");
  }
  INLINE void pass() const {
    if (PINGPONG) asm volatile("bar.arrive %0, 256;" :: "r"(consumer == CONSUMERS - 1 ? 1 : 2 + consumer) : "memory");
  }
  INLINE void open() const {
    if (consumer == CONSUMERS - 1) pass();
  }
  INLINE void close() const {
    if (consumer == 0) take();
  }
};
// [end: v3 ping-pong]

template <class Shared> struct Consumer {
  const Schedule& schedule;
  Shared& shared;
  int warp;  // counted over all consumers
  Turns turns{warp / 4};
  Cursor<Q_STAGES> q_at;
  Cursor<KV_STAGES> k_at, v_at;

  // The next job, with the row of this warp's first query.
  INLINE Job await_job() {
    shared.q_ring[warp / 4].await(q_at);
    return schedule.read(shared.ticket[warp / 4][q_at.slot()], 16 * warp);
  }

  // Asked a step ahead, this also ends a basic block, which keeps ptxas from moving the wait for P V above the
  // softmax that should overlap it.
  INLINE void await_keys() { shared.k_ring.await(k_at); }
  INLINE void start_scores(Scores& s) {
    start_product<HEAD_DIM, OVERLAP>(s, Rows(shared.q[warp / 4][q_at.slot()]), Rows(shared.k[k_at.slot()]));
  }

  template <class Weights> INLINE void start_values(Accumulator<VALUE_DIM>& o, Weights& p, bool add) {
    shared.v_ring.await(v_at);
    if constexpr (INPUT_BYTES == 2) start_sum<BLOCK_K>(o, p, Columns(shared.v[v_at.slot()]), add);
    else start_sum<BLOCK_K>(o, p, Rows(shared.v[v_at.slot()]), add);
  }

  // LATER is how many matmuls may run on. After a job's last scores, its Q is free too.
  template <int LATER> INLINE void await_scores(Scores& s, bool last) {
    await_matmuls<LATER>(), s.pin();
    shared.k_ring.release_by_warp(k_at);
    if (last) shared.q_ring[warp / 4].release_by_thread(q_at);
  }

  template <class Weights> INLINE void await_values(Accumulator<VALUE_DIM>& o, Weights& p) {
    await_matmuls<0>(), o.pin(), p.pin();
    shared.v_ring.release_by_warp(v_at);
  }
};
