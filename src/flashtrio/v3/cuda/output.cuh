// Writing a warp's 16 finished rows to HBM, without waiting for them to arrive.
#pragma once
#include "low_bits.cuh"
#include "schedule.cuh"
#include "staging.cuh"

struct Output {
  TensorMap map;
  uint4* out;  // contiguous (batch, seqlen_q, heads, VALUE_DIM)
  float* lse;  // contiguous (batch, heads, seqlen_q)
  LowBits low_bits;

  INLINE void store_lse(const float (&value)[2], const Job& job, const Schedule& schedule) const {
    const int row = job.row + lane() / 4 + lane() % 2 * 8;
    if (lane() % 4 < 2 && row < job.sequence.queries.length)
      lse[schedule.sequences.row_index(job.sequence.queries, schedule.order.heads, job.head, row)] = lane() % 2 ? value[1] : value[0];
  }

  INLINE void store_low_bits(const Accumulator<VALUE_DIM>& o, const Job& job, const Schedule& schedule) const {
    low_bits.store(o, job.sequence.queries, schedule.order.heads, job.head, job.row, schedule.sequences.seqlen_q);
  }

  // From registers, for tiles that leave no shared memory over. Four lanes first transpose their 4 x 4 words, so
  // that each stores 16 adjacent bytes.
  INLINE void store_direct(const Packed<VALUE_DIM>& o, const Job& job, const Schedule& schedule) const {
    const Span queries = job.sequence.queries;
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = job.row + 8 * r + lane() / 4;
      const u64 token = u64(queries.batch()) * queries.length + queries.start() + row;
      uint4* target = out + (token * schedule.order.heads + job.head) * (VALUE_DIM / 8) + lane() % 4;
      UNROLL for (int chunk = 0; chunk < VALUE_DIM / 8; chunk += 4) {
        u32 word[4];
        UNROLL for (int i = 0; i < 4; ++i) word[i] = o.at[2 * (chunk + i) + r];
        UNROLL for (int bit = 1; bit < 4; bit *= 2)
          UNROLL for (int i = 0; i < 4; ++i) {
            if (i & bit) continue;
            const bool upper = lane() & bit;
            const u32 received = __shfl_xor_sync(~0u, upper ? word[i] : word[i | bit], bit);
            word[i] = upper ? received : word[i];
            word[i | bit] = upper ? word[i | bit] : received;
          }
        if (row < queries.length) target[chunk] = {word[0], word[1], word[2], word[3]};
      }
    }
    __syncwarp();
  }
};
