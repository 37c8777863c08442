// The epilogue of the forward kernels writes a warp's 16 rows of O and the LSE. It does not wait for them to arrive.
#pragma once
#include "low_bits.cuh"
#include "staging.cuh"
#include "tile_scheduler.cuh"

// v3/arguments.py packs this.
struct Epilogue {
  TensorMap map;  // of `out`
  uint4* out;     // contiguous (batch, seqlen_q, heads, VALUE_DIM)
  float* lse;     // contiguous (batch, heads, seqlen_q)
  LowBits low_bits;
  float* stats;  // contiguous (batch, heads, 2, seqlen_q), with ROW_MAX, FREE_SCORES or SPLIT_KV

  INLINE void store_lse(const float (&value)[2], const ForwardWorkTile& work,
                        const ForwardTileScheduler& scheduler) const {
    store_by_row<1>(lse, 0, value, work, scheduler);
  }

  // Stores each row's m in natural units, and the sum of its weights relative to that. With SPLIT_KV they are what
  // combine.cu needs of a split: m in the scores' unit, and the base-2 logarithm of that sum.
  INLINE void store_stats(const float (&m)[2], const float (&sum)[2], const ForwardWorkTile& work,
                          const ForwardTileScheduler& scheduler) const {
    store_by_row<2>(stats, 0, m, work, scheduler);
    store_by_row<2>(stats, 1, sum, work, scheduler);
  }

  // Normalises O, rounds it and stores it, through this warp's BUFFERS staging buffers if it has any.
  // `o` holds the channels from `first_slab` on.
  template <int BUFFERS, bool WITH_LOW_BITS, int COLS>
  INLINE void store_output(Accumulator<COLS>& o, const float (&normalise)[2], const ForwardWorkTile& work,
                           const ForwardTileScheduler& scheduler, Staging* staging, int first_slab = 0) const {
    Packed<COLS> rounded;
    o.scale_rows(normalise);
    auto store_low_bits = [&] {
      if constexpr (WITH_LOW_BITS) {
        // The pins keep the compiler from mixing these stores with the rounding, which would need more registers.
        o.pin();
        low_bits.store(o, work.seqlen_info.queries, scheduler.tiles.num_heads, work.head, work.row,
                       scheduler.seqlens.seqlen_q, first_slab * SLAB_WORDS / 16);
        __syncwarp();
        o.pin();
      }
    };
    if constexpr (BUFFERS > 0) {
      rounded.round(o);
      // Causal tiles run out of step, and at this width L2 barely keeps their K and V.
      constexpr L2 HINT = CAUSAL && HEAD_DIM == 256 && !SPLIT_KV ? L2::EVICT_FIRST : L2::NORMAL;
      store_staged<BUFFERS, HINT>(rounded, map, work.output(), staging, first_slab);
      store_low_bits();  // They come last, because the fence before a staged store waits for all earlier stores.
    } else {
      store_low_bits();
      rounded.round(o);
      store_from_registers(rounded, work, scheduler);
    }
  }

 private:
  // Stores one number for each row, in one of the LINES that `target` has for each head.
  template <int LINES>
  static INLINE void store_by_row(float* target, int line, const float (&value)[2], const ForwardWorkTile& work,
                                  const ForwardTileScheduler& scheduler) {
    const int row = work.row + lane() / 4 + lane() % 2 * 8;
    if (lane() % 4 < 2 && row < work.seqlen_info.queries.length) {
      target[scheduler.seqlens.row_index(work.seqlen_info.queries, LINES * scheduler.tiles.num_heads,
                                         LINES * work.head + line, row)] = lane() % 2 ? value[1] : value[0];
    }
  }

  // This serves tile sizes that leave no shared memory over. The four lanes of a row first transpose their 4 x 4
  // words, so that each stores 16 adjacent bytes.
  INLINE void store_from_registers(const Packed<VALUE_DIM>& o, const ForwardWorkTile& work,
                                   const ForwardTileScheduler& scheduler) const {
    const Span queries = work.seqlen_info.queries;
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = work.row + 8 * r + lane() / 4;
      const u64 token = u64(queries.batch()) * queries.length + queries.start() + row;
      uint4* target = out + (token * scheduler.tiles.num_heads + work.head) * (VALUE_DIM / 8) + lane() % 4;
      UNROLL
      for (int chunk = 0; chunk < VALUE_DIM / 8; chunk += 4) {
        u32 word[4];
        UNROLL
        for (int i = 0; i < 4; ++i) {
          word[i] = o.at[2 * (chunk + i) + r];
        }
        UNROLL
        for (int bit = 1; bit < 4; bit *= 2) {
          UNROLL
          for (int i = 0; i < 4; ++i) {
            if (i & bit) {
              continue;
            }
            const bool upper = lane() & bit;
            const u32 received = __shfl_xor_sync(~0u, upper ? word[i] : word[i | bit], bit);
            word[i] = upper ? received : word[i];
            word[i | bit] = upper ? word[i | bit] : received;
          }
        }
        if (row < queries.length) {
          target[chunk] = {word[0], word[1], word[2], word[3]};
        }
      }
    }
    __syncwarp();
  }
};
