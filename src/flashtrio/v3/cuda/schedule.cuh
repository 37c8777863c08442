// Which queries a thread block takes next, and which keys they see.
#pragma once
#include "mask.cuh"
#include "order.cuh"
#include "rows.cuh"

// BLOCK_Q queries of one head. No key blocks means that the work is over.
struct alignas(16) Job { int batch, head, row, key_blocks; };

struct Schedule {
  Order order;
  int seqlen_q, seqlen_k, group;

  INLINE Job job(u32 index) const {
    if (index >= order.jobs) return {};
    const Place place = order.place(index);
    const int row = place.rank * BLOCK_Q, keys = keys_seen_by(row + BLOCK_Q - 1, seqlen_q, seqlen_k);
    return {place.batch, place.head, row, max((keys + BLOCK_K - 1) / BLOCK_K, 1)};
  }

  INLINE Job first_job() const { return job(blockIdx.x); }
  INLINE Job next_job() const { return job(gridDim.x + order.draw()); }

  INLINE void mask(Scores& s, Job job, int block) const { hide_unseen(s, job.row, block * BLOCK_K, seqlen_q, seqlen_k); }
};
