// A thread's two rows of a work tile: loading their queries, and changing and masking their scores.
#pragma once
#include "e4m3.cuh"
#include "paged_call.cuh"
#include "score_mod.cuh"
#include "softmax.cuh"

// One of those rows. `warp` is counted over the tile. Rows past the sequence's last repeat it, and are not stored.
struct Row {
  u32 in_tile;
  bool exists;
  Results::Place place;

  INLINE Row(const PagedCall& call, const Work& work, int warp, int r) {
    const u32 last = work.sequence.queries * call.results.group.value - 1;
    in_tile = 16 * warp + 8 * r + lane() / 4;
    exists = work.first_row + in_tile <= last;
    place = call.results.place_of(call.sequences.q_batch(work.sequence), work.sequence.first_token, work.kv_head,
                                  min(work.first_row + in_tile, last));
  }
};

// The four threads of a row take its runs of 16 bytes in turn. An e4m3 run goes where its first half will, once wide.
template <int SLABS>
struct QueryRuns {
  using Tile = SharedTile<CONSUMER_ROWS, SLABS * SLAB_ROW_BYTES>;
  static constexpr int SPREAD = Q_IS_E4M3 ? 2 : 1;
  static constexpr int COUNT = 2 * SLABS / SPREAD;
  char* slabs;
  int warp;

  INLINE u32 byte(int run) const { return (4 * run + lane() % 4) * 16; }
  INLINE uint4& at(int r, int run, int next = 0) const {
    return *reinterpret_cast<uint4*>(
        slabs + Tile::swizzled(warp % 4 * 16 + 8 * r + lane() / 4, SPREAD * byte(run) + 16 * next));
  }

  INLINE void start_loading(const PagedCall& call, const Work& work, const Strided& x, u32 row_bytes) const {
    ROLLED
    for (int r = 0; r < 2; ++r) {
      const Row row(call, work, warp, r);
      const char* from = x.at(row.place.q_batch, row.place.token, row.place.head);
      ROLLED
      for (int run = 0; run < COUNT; ++run) {
        gather_or_zero(shared_address(&at(r, run)), from + byte(run), row.exists && byte(run) < row_bytes);
      }
    }
    commit_gathers();
  }

  // Over an e4m3 cache, turns a row into float16, and returns what its scores must be multiplied by. bfloat16 has the
  // wider range, so its row is first scaled by the power of two that takes its largest element to 2^14.
  INLINE float to_float16(int r) const {
    if constexpr (Q_IS_E4M3) {
      UNROLL
      for (int run = 0; run < COUNT; ++run) {
        const uint4 bytes = at(r, run);
        at(r, run) = widen_e4m3(bytes.x, bytes.y);
        at(r, run, 1) = widen_e4m3(bytes.z, bytes.w);
      }
    } else if constexpr (OUT_IS_BFLOAT16) {
      auto each_pair = [&](auto visit) {
        ROLLED
        for (int run = 0; run < COUNT; ++run) {
          uint4 x = at(r, run);
          auto pair = [&](u32& word) { visit(word, __int_as_float(word << 16), __int_as_float(word & 0xffff0000)); };
          pair(x.x), pair(x.y), pair(x.z), pair(x.w);
          at(r, run) = x;
        }
      };
      float largest = 0.f;
      each_pair([&](u32&, float low, float high) { largest = fmaxf(largest, fmaxf(fabsf(low), fabsf(high))); });
      const int exponent = max((__float_as_int(row_max(largest)) >> 23) - 14, 1);
      const float scale = __int_as_float(254 - exponent << 23);
      each_pair([&](u32& word, float low, float high) { word = pack(low * scale, high * scale); });
      return __int_as_float(exponent << 23);
    }
    return 1.f;
  }
};

struct QueryRows {
  KeyRange seen[2];
  KeyRange seen_by_all;  // by every row of the warp
  float gain[2];         // over an e4m3 cache
  float slope[2];        // with ALIBI
  int position[2];

  INLINE QueryRows(const PagedCall& call, const Work& work, int warp) {
    const Sequence& sequence = work.sequence;
    const int first_query = sequence.length - sequence.queries;
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const Results::Place place = Row(call, work, warp, r).place;
      const int offset = offset_of(call, work, place.token - sequence.first_token);
      const KeyRange keys = call.sequences.keys_seen(sequence, offset);
      const int begin = call.sequences.is_tree(sequence) ? min(keys.begin, first_query) : keys.begin;
      seen[r] = {max(begin, work.keys.begin), min(keys.end, work.keys.end)};
      gain[r] = CACHE_IS_E4M3 ? call.q_descale.of(work) * call.k_descale.of(work) : 1.f;
      position[r] = first_query + offset;
      if constexpr (ALIBI) {
        slope[r] = __ldg(call.slopes + u64(sequence.batch) * call.slope_stride + place.head) / call.results.unit;
      }
    }
    seen_by_all = {warp_max(max(seen[0].begin, seen[1].begin)), -warp_max(-min(seen[0].end, seen[1].end))};
    if (call.sequences.is_tree(sequence)) {
      seen_by_all.end = min(seen_by_all.end, first_query);
    }
  }

  // From the products with the block that begins at `key` to its scores, in the unit of v3/cuda/score_mod.cuh.
  INLINE void change_and_mask(const PagedCall& call, const Work& work, int warp, Scores& s, int key) const {
    const int own_key = key + Scores::first_column();
    if constexpr (CACHE_IS_E4M3) {
      s.scale_rows(gain);
    }
    apply_cap(s, call.scale_over_cap);
    UNROLL
    for (int i = 0; i < Scores::SIZE * ALIBI; ++i) {
      const int r = Scores::half(i);
      s.at[i] = fmaf(-slope[r], fabsf(float(position[r] - own_key) - Scores::column(i)), s.at[i]);
    }
    if (key >= seen_by_all.begin && key + BLOCK_K <= seen_by_all.end) {
      return;
    }
    u32 bits[2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      bits[r] = columns_before(seen[r].end - own_key) & ~columns_before(seen[r].begin - own_key);
      if (call.sequences.is_tree(work.sequence)) {
        bits[r] = without_strangers(call, work, Row(call, work, warp, r).place, own_key, bits[r]);
      }
    }
    UNROLL
    for (int i = 0; i < Scores::SIZE; ++i) {
      s.at[i] = bits[Scores::half(i)] >> i / 4 * 2 + i % 2 & 1 ? s.at[i] : minus_infinity();
    }
  }

 private:
  // A thread has a bit for each of its columns of a row. These are the ones less than `edge` after its first.
  static INLINE u32 columns_before(int edge) {
    const int inside = min(max(edge, 0), BLOCK_K);
    return u32((u64(1) << inside / 8 * 2 + min(inside % 8, 2)) - 1);
  }

  // How many positions a query stands after its sequence's first.
  static INLINE int offset_of(const PagedCall& call, const Work& work, int query) {
    if (!TREE || !call.depths) {
      return query;
    }
    const u64 first = u64(call.sequences.q_batch(work.sequence)) * call.sequences.seqlen_q + work.sequence.first_token;
    return __ldg(call.depths + first + query);
  }

  // Clears the bits of the tree's nodes that are not the row's ancestors, or that lie behind its window.
  static INLINE u32 without_strangers(const PagedCall& call, const Work& work, Results::Place place, int own_key,
                                      u32 bits) {
    const Sequence& sequence = work.sequence;
    const int first_query = sequence.length - sequence.queries;
    const int nearest =
        call.sequences.keys_seen(sequence, offset_of(call, work, place.token - sequence.first_token)).begin;
    const char* is_ancestor = call.tree_mask.at(place.q_batch, place.token, 0);
    ROLLED
    for (u32 left = bits & ~columns_before(first_query - own_key); left; left &= left - 1) {
      const int bit = __popc(~left & left - 1);
      const int node = own_key + bit / 2 * 8 + bit % 2 - first_query;
      const bool is_seen = __ldg(is_ancestor + node) && first_query + offset_of(call, work, node) >= nearest;
      bits ^= u32(!is_seen) << bit;
    }
    return bits;
  }
};
