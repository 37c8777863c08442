// Summing O in true float32. An FP8 matmul cuts its sum to 14 bits, toward zero, so once O is large it no longer
// takes in small terms. Every SPAN keys a warp therefore moves its O to shared memory, and starts again from nothing.
//
// At head dim 256 there is room for only 16 bits of each number. What their rounding leaves stays in the accumulator.
#pragma once
#include "e4m3.cuh"
#include "output.cuh"

constexpr int SPAN_BLOCKS = SPAN ? SPAN / BLOCK_K : 1 << 30;
constexpr int VAULT_WORDS = Accumulator<HEAD_DIM>::SIZE * VAULT_BYTES / 4;  // of each thread

// One warp's room. Between jobs its finished rows pass through it.
union VaultSpace {
  uint4 words[VAULT_WORDS / 4][32];
  Staging staging[OUT_STAGES];
};

struct Vault {
  using O = Accumulator<HEAD_DIM>;
  VaultSpace& space;
  float (&pending)[2];  // what this thread's rows still have to be multiplied by. It too is in shared memory

  // Call this after each P V but a job's last: for the block of keys `done`, of the job's `blocks`.
  // [excerpt: fp8 two-level sum]
  INLINE void carry_on(O& o, u32 done, int blocks) {
    if (done % SPAN_BLOCKS) return;
    if (done + SPAN_BLOCKS < blocks) add_to(o);
    else await_stores(), __syncwarp();  // the job before may still be leaving
    keep(o);
  }

  // Whether the accumulator holds anything before the P V of this block of keys.
  static INLINE bool left_over(u32 block, int blocks) { return block + 1 < blocks && (VAULT_BYTES < 4 || (block + 1) % SPAN_BLOCKS); }

  INLINE void rescale(O& o, const float (&factor)[2]) {
    o.scale_rows(factor);
    UNROLL for (int r = 0; r < 2; ++r) pending[r] *= factor[r];
  // [end: fp8 two-level sum]
  }

  // Call this after a job's last P V.
  INLINE void settle(O& o, int blocks) const {
    if (blocks > SPAN_BLOCKS) add_to(o);
  }

 private:
  INLINE void add_to(O& o) const {
    UNROLL for (int row = 0; row < VAULT_WORDS / 4; ++row) {
      const uint4 held = space.words[row][lane()];
      const u32 words[4] = {held.x, held.y, held.z, held.w};
      UNROLL for (int i = 0; i < 4; ++i) {
        const int at = (4 * row + i) * 4 / VAULT_BYTES;
        const float factor = pending[O::half(at)];
        if constexpr (VAULT_BYTES == 4) {
          o.at[at] += factor * __int_as_float(words[i]);
        } else {
          o.at[at] += factor * __int_as_float(words[i] << 16);
          o.at[at + 1] += factor * __int_as_float(words[i]);
        }
      }
    }
  }

  INLINE void keep(O& o) {
    UNROLL for (int row = 0; row < VAULT_WORDS / 4; ++row) {
      u32 words[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        float* x = o.at + (4 * row + i) * 4 / VAULT_BYTES;
        if constexpr (VAULT_BYTES == 4) {
          words[i] = __float_as_int(x[0]);
        } else {
          words[i] = pack_bfloat16(x[0], x[1]);
          x[0] -= __int_as_float(words[i] << 16), x[1] -= __int_as_float(words[i]);
        }
      }
      space.words[row][lane()] = {words[0], words[1], words[2], words[3]};
    }
    pending[0] = pending[1] = 1.f;
  }
};
