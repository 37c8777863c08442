// The scales that turn e4m3 numbers back into Q, K and V.
//
// With BLOCK_SCALES the quantiser has given one to each block of SCALE_ROWS tokens. Otherwise each head has one.
#pragma once
#include "softmax.cuh"
#include "tile_scheduler.cuh"

// v3/fp8/launch.py packs this.
struct ScaleTable {
  const float* data;  // Null stands for all ones.
  u64 batch_stride, head_stride;
  u32 group;  // how many query heads share an entry

  INLINE u64 start_of(ForwardWorkTile work) const {
    return work.seqlen_info.queries.batch() * batch_stride + work.head / group * head_stride;
  }
  INLINE float of_head(ForwardWorkTile work) const { return data ? start_loading(data + start_of(work)) : 1.f; }
};

struct ScaleTables {
  ScaleTable q, k, v;
};

// The quantiser's number for a work tile's n_block 0.
INLINE u32 first_block_of(const ForwardWorkTile& work) {
  return Seqlens::first_slot(work.seqlen_info.keys.start(), work.batch, SCALE_ROWS) +
         u32(work.key_blocks.first_key) / SCALE_ROWS;
}

// The scales that one warp is working with. They are loaded a matmul ahead of their use. Those of Q and K go into the
// exponent. O is kept in units of the latest block's scale of V, so a change of that scale is only one more factor in
// the softmax's correction of O.
struct Scales {
  float query, key, value;
  float unit;      // of O
  int head_start;  // in the tables of K and V, which have the same shape

  // Loads the scale of Q, and those of the work tile's first block of K and V.
  INLINE void load_for_work(const ScaleTables& tables, ForwardWorkTile work) {
    if constexpr (BLOCK_SCALES) {
      const Span queries = work.seqlen_info.queries;
      const u32 first_slot = Seqlens::first_slot(queries.start(), work.batch, SCALE_ROWS);
      query = start_loading(tables.q.data + tables.q.start_of(work) + first_slot +
                            u32(min(work.row, queries.length - 1)) / SCALE_ROWS);
      head_start = uniform(tables.k.start_of(work) + first_block_of(work));
      load_for_block(tables, work.num_n_blocks - 1);
    } else {
      query = tables.q.of_head(work);
      key = tables.k.of_head(work);
      value = tables.v.of_head(work);
    }
  }

  INLINE void load_for_block(const ScaleTables& tables, int n_block) {
    static_assert(!BLOCK_SCALES || BLOCK_K == SCALE_ROWS);
    if constexpr (BLOCK_SCALES) {
      key = start_loading(tables.k.data + (head_start + n_block));
      value = start_loading(tables.v.data + (head_start + n_block));
    }
  }

  // The factor from a score to its base-2 exponent. A masked score must stay -inf, so the factor is above zero, and
  // apply_sign() does the rest. A factor that could make an exponent overflow becomes NaN.
  INLINE float slope(float scale_log2) const {
    const float product = fabsf(query * scale_log2 * key);
    return product <= 0x1p100f ? fmaxf(product, 0x1p-126f) : not_a_number();
  }

  // Only a caller's own descales can be negative.
  INLINE void apply_sign(Scores& s) const {
    if (!BLOCK_SCALES && in_any_lane((__float_as_int(query) ^ __float_as_int(key)) < 0)) {
      UNROLL
      for (int i = 0; i < Scores::SIZE; ++i) {
        s.at[i] = -s.at[i];
      }
      s.pin();
    }
  }

  INLINE void take_first_unit() { unit = value; }

  // Returns the factor that converts O to the new unit. A block of zeros has the scale 0, and keeps the old unit.
  INLINE float take_next_unit() {
    if constexpr (!BLOCK_SCALES) {
      return 1.f;
    } else {
      const float factor = value == 0.f ? 1.f : unit / value;
      unit = value == 0.f ? unit : value;
      return factor;
    }
  }
};
