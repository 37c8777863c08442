// The epilogue over a KV cache. A tile's rows belong to many heads, so O is stored from registers, row by row.
#pragma once
#include "query_rows.cuh"

// Stores each row's LSE, or a split's statistics, and gives the factors that finish the rows of O.
INLINE void finish_rows(const PagedCall& call, const Work& work, int warp, const Softmax& softmax, float (&factor)[2],
                        bool stores_lse = true) {
  const Results& results = call.results;
  float lse[2];
  softmax.finalize(results.unit, factor, lse);
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const Row row(call, work, warp, r);
    const bool stores = stores_lse && row.exists && lane() % 4 == 0;
    if (work.slot >= 0) {
      const float sum = row_sum(softmax.l[r]) * exp2_fast(-softmax.exponent[r](softmax.m[r]));
      float* stats = results.stats + 2 * (work.slot * results.slot_rows + row.in_tile);
      if (stores) {
        stats[0] = softmax.m[r];
        stats[1] = lse[r] == minus_infinity() ? 0.f : lse[r] != lse[r] ? lse[r] : sum;
      }
    } else {
      if (results.sinks) {
        Softmax::add_sink(__ldg(results.sinks + row.place.head), factor[r], lse[r]);
      }
      factor[r] = work.sequence.is_valid ? factor[r] : not_a_number();
      if (stores) {
        results.lse_at(row.place) = work.sequence.is_valid ? lse[r] : not_a_number();
      }
    }
    factor[r] *= CACHE_IS_E4M3 ? call.v_descale.of(work) : 1.f;
  }
}

// Stores the channels of O from `first_channel` on.
template <int COLS>
INLINE void store_rows(const PagedCall& call, const Work& work, int warp, const Accumulator<COLS>& o,
                       const float (&factor)[2], u32 first_channel = 0) {
  const Results& results = call.results;
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const Row row(call, work, warp, r);
    const int channels = row.exists ? results.channels - first_channel : 0;
    auto value = [&](int column, int next) {
      return product_with_subnormals(o.at[column / 2 + 2 * r + next], factor[r]);
    };
    if (work.slot >= 0) {
      float* to = results.partial_o + (work.slot * results.slot_rows + row.in_tile) * results.channels + first_channel;
      UNROLL
      for (int column = 0; column < COLS; column += 8) {
        if (column < channels) {
          *reinterpret_cast<uint2*>(to + column + o.first_column()) = {u32(__float_as_int(value(column, 0))),
                                                                       u32(__float_as_int(value(column, 1)))};
        }
      }
    } else {
      // Neighbouring lanes trade a pair, so that each holds four adjacent channels and a store fills whole sectors.
      const bool is_odd = lane() % 2;
      const int own_column = is_odd * 8 + lane() / 2 % 2 * 4;
      char* to = results.out_at(row.place) + 2 * (first_channel + own_column);
      UNROLL
      for (int column = 0; column < COLS; column += 16) {
        const u32 first = pack_output(value(column, 0), value(column, 1));
        const u32 second = pack_output(value(column + 8, 0), value(column + 8, 1));
        const u32 traded = __shfl_xor_sync(~0u, is_odd ? first : second, 1);
        if (column + own_column < channels) {
          *reinterpret_cast<uint2*>(to + 2 * column) = {is_odd ? traded : first, is_odd ? second : traded};
        }
      }
    }
  }
}
