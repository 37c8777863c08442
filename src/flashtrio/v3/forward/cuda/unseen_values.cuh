// With SPARSE, a block of V may hold keys that no query sees, such as padding. Those may be NaN, which a weight of zero
// would not keep out of O. So such a block takes a detour: a spare warp zeroes those rows before the consumers get it.
#pragma once
#include "pair_mask.cuh"

struct UnseenValues {
  struct Job {
    int stage;  // of V. It is -1 after the last job.
    int first_key;
    u32 entry;  // its index among the lists
  };
  Job jobs[KV_STAGES];
  Pipeline<KV_STAGES> pipeline;

  INLINE void init() {
    if constexpr (SPARSE) {
      pipeline.init(32);
    }
  }

  // The producer's end. It returns the barrier that the block's load has to open.
  INLINE Barrier& detour(PipelineState<KV_STAGES>& state, Job job) {
    Barrier& full = pipeline.acquire(state);
    jobs[state.stage()] = job;
    state.advance();
    return full;
  }

  INLINE void close(PipelineState<KV_STAGES>& state) {
    if constexpr (SPARSE) {
      detour(state, {-1}).arrive();
    }
  }

  // The spare warp's end.
  template <class Shared>
  INLINE void clear(Shared& shared, const TileLists& lists) {
    for (PipelineState<KV_STAGES> state;; pipeline.release_by_thread(state)) {
      pipeline.wait(state);
      const Job job = jobs[state.stage()];
      if (job.stage < 0) {
        return;
      }
      const u32 plane = job.entry / (lists.lines * lists.blocks);
      ROLLED
      for (int row = lane(); row < BLOCK_K; row += 32) {
        clear_if_unseen(shared.v[job.stage], row, lists, plane, job.first_key);
      }
      __syncwarp();
      shared.v_pipeline.full[job.stage].arrive_once_per_warp();
    }
  }
};
