// Which queries a thread block takes next, and which keys they see.
// Under the causal rule query i sees the keys j <= i + seqlen_k - seqlen_q.
#pragma once
#include "softmax.cuh"

// BLOCK_Q queries of one head. No key blocks means that the work is over.
struct alignas(16) Job { int batch, head, row, key_blocks; };

struct Schedule {
  u32* tickets;  // zero at launch, and again at the end
  int seqlen_q, seqlen_k, heads, group;
  u32 jobs;
  u32 bundle;    // how many heads are worked on together: few enough for their K and V to stay in L2

  INLINE int keys_seen_by(int row) const {
    return CAUSAL ? min(seqlen_k, row + 1 + seqlen_k - seqlen_q) : seqlen_k;
  }

  // Within a bundle the longest jobs come first, so the kernel ends on short ones. Counting from the end leaves the
  // incomplete bundle at the start, where it cannot spoil that.
  INLINE Job job(u32 index) const {
    if (index >= jobs) return {};
    const u32 query_blocks = (seqlen_q + BLOCK_Q - 1) / BLOCK_Q, from_end = jobs - 1 - index;
    const u32 first = from_end / (bundle * query_blocks) * bundle, within = from_end - first * query_blocks;
    const u32 members = min(bundle, jobs / query_blocks - first), slot = first + within % members;
    const int row = within / members * BLOCK_Q;
    const int key_blocks = (keys_seen_by(row + BLOCK_Q - 1) + BLOCK_K - 1) / BLOCK_K;
    return {int(slot / heads), int(slot % heads), row, max(key_blocks, 1)};
  }

  INLINE Job first_job() const { return job(blockIdx.x); }

  // One ticket is drawn for each job, so the counter wraps back to zero with the last.
  INLINE Job next_job() const { return job(gridDim.x + atomicInc(tickets, jobs - 1)); }

  // Masks the scores of the 16 queries from `warp_row` on against the keys from `col` on, if any is out of sight.
  INLINE void hide_unseen(Scores& s, int warp_row, int col) const {
    if (col + BLOCK_K <= keys_seen_by(warp_row)) return;
    int limit[2];
    UNROLL for (int r = 0; r < 2; ++r) limit[r] = keys_seen_by(warp_row + 8 * r + lane() / 4) - col - Scores::first_column();
    UNROLL for (int i = 0; i < Scores::SIZE; ++i)
      if (Scores::column(i) >= limit[Scores::half(i)]) s.at[i] = minus_infinity();
  }
};
