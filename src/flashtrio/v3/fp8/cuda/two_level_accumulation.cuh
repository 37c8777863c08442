// Two-level accumulation of O. An FP8 matmul cuts its sum to 14 bits, toward zero, so once O is large it no longer
// takes in small addends. The matmul's accumulator therefore holds only an inner sum, over SPAN keys. After each span a
// warp adds it to an outer sum in shared memory, and starts the inner sum again.
//
// The outer sum is float32, except at head dim 256, where there is room for only 16 bits of each number. What that
// rounding leaves over stays in the inner sum.
#pragma once
#include "epilogue.cuh"

constexpr int SPAN_BLOCKS = SPAN ? SPAN / BLOCK_K : 1 << 30;
constexpr int OUTER_SUM_WORDS = Accumulator<HEAD_DIM>::SIZE * OUTER_SUM_BYTES / 4;  // for each thread

// One warp's outer sum. Between two work tiles, the epilogue stages the warp's output in the same memory.
union OuterSumStorage {
  uint4 words[OUTER_SUM_WORDS / 4][32];
  Staging staging[OUT_STAGES];
};

struct OuterSum {
  using O = Accumulator<HEAD_DIM>;
  OuterSumStorage& storage;
  float (&pending)[2];  // What this thread's rows still have to be multiplied by. It is in shared memory too.
  u32 stagger = 0;      // by how many blocks this consumer's spans are shifted

  // If the consumers end their spans at the same block, they all wait for shared memory while the tensor cores are
  // idle. Staggering adds a span, so only a long work tile does it. At the other head dims it gains nothing.
  INLINE void stagger_spans(int consumer, int num_n_blocks) {
    stagger = HEAD_DIM == 128 && num_n_blocks / 4 > SPAN_BLOCKS ? consumer * ((SPAN_BLOCKS + 1) / CONSUMERS) : 0;
  }

  // Call this after the P V of each n_block but a work tile's last. At the end of a span it moves O to the outer sum.
  // [excerpt: fp8 two-level sum]
  INLINE void promote(O& o, u32 n_block, int num_n_blocks) {
    if ((n_block + stagger) % SPAN_BLOCKS) {
      return;
    }
    if (n_block + SPAN_BLOCKS < num_n_blocks) {
      add_to(o);
    } else {
      // This is the first span, and TMA may still be storing the previous work tile's output from here.
      wait_for_stores();
      __syncwarp();
    }
    store(o);
  }

  // Whether the inner sum holds anything before the P V of this n_block.
  INLINE bool accumulates(u32 n_block, int num_n_blocks) const {
    return n_block + 1 < num_n_blocks && (OUTER_SUM_BYTES < 4 || (n_block + 1 + stagger) % SPAN_BLOCKS);
  }

  // Rescales the inner sum now, and the outer sum when it is next read.
  INLINE void rescale(O& o, const float (&factor)[2]) {
    o.scale_rows(factor);
    UNROLL
    for (int r = 0; r < 2; ++r) {
      pending[r] *= factor[r];
    }
  }
  // [end: fp8 two-level sum]

  // Call this after a work tile's last P V. It leaves the whole sum in `o`.
  INLINE void finalize(O& o, int num_n_blocks) const {
    if (num_n_blocks > SPAN_BLOCKS) {
      add_to(o);
    }
  }

 private:
  INLINE void add_to(O& o) const {
    UNROLL
    for (int row = 0; row < OUTER_SUM_WORDS / 4; ++row) {
      const uint4 held = storage.words[row][lane()];
      const u32 words[4] = {held.x, held.y, held.z, held.w};
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const int at = (4 * row + i) * 4 / OUTER_SUM_BYTES;
        const float factor = pending[O::half(at)];
        if constexpr (OUTER_SUM_BYTES == 4) {
          o.at[at] += factor * __int_as_float(words[i]);
        } else {
          o.at[at] += factor * __int_as_float(words[i] << 16);
          o.at[at + 1] += factor * __int_as_float(words[i]);
        }
      }
    }
  }

  INLINE void store(O& o) {
    UNROLL
    for (int row = 0; row < OUTER_SUM_WORDS / 4; ++row) {
      u32 words[4];
      UNROLL
      for (int i = 0; i < 4; ++i) {
        float* x = o.at + (4 * row + i) * 4 / OUTER_SUM_BYTES;
        if constexpr (OUTER_SUM_BYTES == 4) {
          words[i] = __float_as_int(x[0]);
        } else {
          words[i] = pack_bfloat16(x[0], x[1]);
          x[0] -= __int_as_float(words[i] << 16);
          x[1] -= __int_as_float(words[i]);
        }
      }
      storage.words[row][lane()] = {words[0], words[1], words[2], words[3]};
    }
    pending[0] = pending[1] = 1.f;
  }
};
