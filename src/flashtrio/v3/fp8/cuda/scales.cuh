// The factors that turn e4m3 numbers back into Q, K and V. The quantiser gives one to each block of SCALE_ROWS rows
// (BLOCK_SCALES), and plain tensors have one for each head.
#pragma once
#include "e4m3.cuh"
#include "schedule.cuh"

// Volatile, so that the load starts where it is written, a matmul ahead of its use.
INLINE float start_loading(const float* address) {
  float value;
  asm volatile("ld.global.nc.f32 %0, [%1];" : "=f"(value) : "l"(address));
  return value;
}

struct ScaleTable {
  const float* data;  // null stands for all ones
  u64 batch_stride, head_stride;
  u32 group;          // how many query heads share an entry

  INLINE u64 start_of(Job job) const { return job.batch * batch_stride + job.head / group * head_stride; }
  INLINE float of_head(Job job) const { return data ? start_loading(data + start_of(job)) : 1.f; }
};

struct ScaleTables { ScaleTable q, k, v; };

// The scales of one warp's job. Those of Q and K go into the exponent. O is kept in units of the latest block's scale
// of V, so that a change of scale is one more factor in the softmax's own correction of O.
struct Scales {
  float query, key, value;
  float unit;
  int head_start;  // in the tables of K and V, which have one shape

  INLINE void fetch_job(const ScaleTables& tables, Job job) {
    if (BLOCK_SCALES) {
      query = start_loading(tables.q.data + tables.q.start_of(job) + u32(min(job.row, job.sequence.queries.length - 1)) / SCALE_ROWS);
      head_start = uniform(tables.k.start_of(job));
      fetch_block(tables, job.key_blocks - 1);
    } else {
      query = tables.q.of_head(job), key = tables.k.of_head(job), value = tables.v.of_head(job);
    }
  }
  INLINE void fetch_block(const ScaleTables& tables, int block) {
    static_assert(!BLOCK_SCALES || BLOCK_K == SCALE_ROWS);
    if (!BLOCK_SCALES) return;
    key = start_loading(tables.k.data + (head_start + block)), value = start_loading(tables.v.data + (head_start + block));
  }

  // What takes a score to a base-2 exponent. It is above zero, so that a masked score stays -inf, and apply_sign()
  // does the rest. One that could make an exponent overflow becomes NaN.
  INLINE float slope(float scale_log2) const {
    const float product = fabsf(query * scale_log2 * key);
    return product <= 0x1p100f ? fmaxf(product, 0x1p-126f) : not_a_number();
  }

  // Only a caller's own descales can be negative.
  INLINE void apply_sign(Scores& s) const {
    if (!BLOCK_SCALES && in_any_lane((__float_as_int(query) ^ __float_as_int(key)) < 0)) {
      UNROLL for (int i = 0; i < Scores::SIZE; ++i) {
        s.at[i] = -s.at[i];
      }
      s.pin();
    }
  }

  INLINE void take_first_unit() { unit = value; }

  // Returns the factor that converts O. A block of zeros has the scale 0, and any unit suits it.
  INLINE float take_next_unit() {
    if (!BLOCK_SCALES) return 1.f;
    const float factor = value == 0.f ? 1.f : unit / value;
    unit = value == 0.f ? unit : value;
    return factor;
  }
};
