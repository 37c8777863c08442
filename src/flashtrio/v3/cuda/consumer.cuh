// A consumer in both forward kernels: its ends of the pipelines, and the two matmuls that read from them.
#pragma once
#include "softmax.cuh"
#include "tile_scheduler.cuh"

// With PINGPONG, the consumers take turns to issue their matmuls, so that one's softmax overlaps another's matmuls.
// Each waits at a named barrier of its own, at which the consumer before it arrives.
struct PingPong {
  int consumer;

  INLINE void take_turn() const {
    if constexpr (PINGPONG) {
      named_barrier_sync<256>(1 + consumer);
    }
  }

  INLINE void pass_turn() const {
    if constexpr (PINGPONG) {
      named_barrier_arrive<256>(consumer == CONSUMERS - 1 ? 1 : 2 + consumer);
    }
  }

  // Gives the first turn to consumer 0.
  INLINE void open() const {
    if (consumer == CONSUMERS - 1) {
      pass_turn();
    }
  }

  // Takes the turn that is left over at the end.
  INLINE void close() const {
    if (consumer == 0) {
      take_turn();
    }
  }
};

template <class Shared>
struct Consumer {
  const ForwardTileScheduler& scheduler;
  Shared& shared;
  int warp;  // counted over all consumers
  PingPong pingpong{warp / 4};
  PipelineState<Q_STAGES> q_state;
  PipelineState<KV_STAGES> k_state;
  PipelineState<KV_STAGES> v_state;

  // Waits for the next work tile and its Q. The tile's `row` is this warp's first query.
  INLINE ForwardWorkTile wait_for_work() {
    shared.q_pipeline[warp / 4].wait(q_state);
    return scheduler.work_of_warp(shared.work[warp / 4][q_state.stage()], 16 * warp);
  }

  // For the work tile that wait_for_work() has just returned.
  INLINE bool allows_wide_headroom(u32 channels) const {
    return SAMPLES_VALUES && shared.samples[warp / 4][q_state.stage()].allows_wide_headroom(channels);
  }

  // ptxas moves a wait for a matmul to the top of its basic block, which would put the wait for P V above the softmax
  // that should overlap it. This ends a basic block, so the kernels call it a step early, right after that softmax.
  INLINE void wait_for_k() { shared.k_pipeline.wait(k_state); }

  // Starts S = Q K^T. A short S leaves old values in its other scores, which the mask replaces.
  INLINE void start_qk(Scores& s, bool is_short = false) {
    auto start = [&](auto& scores) {
      start_product<HEAD_DIM, OVERLAP>(scores, Rows(shared.q[warp / 4][q_state.stage()]),
                                       Rows(shared.k[k_state.stage()]));
    };
    if constexpr (SHORT_QK) {
      is_short ? start(reinterpret_cast<Accumulator<SHORT_KEYS>&>(s)) : start(s);
    } else {
      start(s);
    }
  }

  // Whether this consumer's queries see at most SHORT_KEYS of the work tile's first block, which lies on the diagonal.
  // That block's P V then leaves the other keys out, and with SHORT_QK so does its S.
  INLINE bool starts_short(const ForwardWorkTile& work) const {
    const int last_row = work.row - warp % 4 * 16 + CONSUMER_ROWS - 1;
    const int first_key = work.key_blocks.start(work.num_n_blocks - 1);
    return SHORT_KEYS && work.seqlen_info.keys_end(last_row) <= first_key + SHORT_KEYS;
  }

  // Starts O = P V, or O += P V if `accumulate`. In FP8, V is already transposed in shared memory.
  template <class Weights>
  INLINE void start_pv(Accumulator<VALUE_DIM>& o, Weights& p, bool accumulate, bool is_short = false) {
    shared.v_pipeline.wait(v_state);
    if constexpr (INPUT_BYTES == 2) {
      if (SHORT_KEYS && is_short) {
        start_sum<SHORT_KEYS>(o, p, Columns(shared.v[v_state.stage()]), accumulate);
      } else {
        start_sum<BLOCK_K>(o, p, Columns(shared.v[v_state.stage()]), accumulate);
      }
    } else {
      start_sum<BLOCK_K>(o, p, Rows(shared.v[v_state.stage()]), accumulate);
    }
  }

  // Waits for S while PENDING later matmuls run on, and releases K. After a work tile's last S it releases Q too.
  template <int PENDING>
  INLINE void wait_for_qk(Scores& s, bool is_last) {
    wait_for_matmuls<PENDING>();
    s.pin();
    if constexpr (!TILED_BIAS) {
      shared.k_pipeline.release_by_warp(k_state);
    }
    if (is_last) {
      shared.q_pipeline[warp / 4].release_by_thread(q_state);
    }
  }

  // With TILED_BIAS, the stage of K is released only after the threads have added the bias.
  INLINE void release_bias() {
    if constexpr (TILED_BIAS) {
      shared.k_pipeline.release_by_thread(k_state);
    }
  }

  // For a block that this consumer's queries see nothing of.
  INLINE void pass_over_block() {
    wait_for_k();
    shared.k_pipeline.release_by_warp(k_state);
    shared.v_pipeline.wait(v_state);
    shared.v_pipeline.release_by_warp(v_state);
  }

  // Waits for P V, and releases V.
  template <class Weights>
  INLINE void wait_for_pv(Accumulator<VALUE_DIM>& o, Weights& p) {
    wait_for_matmuls<0>();
    o.pin();
    p.pin();
    shared.v_pipeline.release_by_warp(v_state);
  }
};
