// The arguments of a call over a KV cache, and what they say of one sequence. `Cache` in params.py gives their meaning.
#pragma once
#include "gather.cuh"
// It needs the types above.
#include "addressing.cuh"

constexpr int WARPS = 4 * (1 + CONSUMERS);
constexpr int CONSUMER_REGISTERS = (504 - PRODUCER_REGISTERS) / CONSUMERS;

// Four warps load a block of keys, and each one's share is a grain. Work is divided in grains too.
constexpr int GRAIN = BLOCK_K / 4;
constexpr int BOX_KEYS = 16;  // TMA loads this many keys at a time, so a page must be a multiple of it.

struct KeyRange {
  int begin, end;
};

// An invalid sequence has no keys.
struct Sequence {
  int batch;
  int first_token;  // on q's second axis
  int queries;
  int start, length;  // of its keys, with the new ones
  int is_valid;
};

struct Sequences {
  const int* seqlens;
  const int* starts;
  const int* cu_seqlens_q;
  const int* cu_seqlens_new;
  int batch, seqlen, added, seqlen_q, capacity;
  int left, right, chunk;
  int tree_nodes;

  INLINE Sequence operator[](int b) const {
    const int held = seqlens ? __ldg(seqlens + b) : seqlen;
    const int start = starts ? __ldg(starts + b) : 0;
    bool is_valid = true;
    const KeyRange queries = run_of(cu_seqlens_q, b, seqlen_q, is_valid);
    const KeyRange fresh = run_of(cu_seqlens_new, b, added, is_valid);
    const u32 length = u32(held) + (fresh.end - fresh.begin);
    is_valid &= held >= 0 && length <= u32(capacity) && u32(start) <= length;
    return {b, queries.begin, queries.end - queries.begin, is_valid ? start : 0, is_valid ? int(length) : 0, is_valid};
  }

  // The sequence's place on q's first axis.
  INLINE int q_batch(const Sequence& sequence) const { return cu_seqlens_q ? 0 : sequence.batch; }
  INLINE bool is_tree(const Sequence& sequence) const { return TREE && sequence.queries <= tree_nodes; }

  // The keys that a query sees, if it stands `offset` positions after its sequence's first.
  INLINE KeyRange keys_seen(const Sequence& sequence, int offset) const {
    const int position = sequence.length - sequence.queries + offset;
    KeyRange keys = {max(position - left, sequence.start), min(position + right, sequence.length - 1) + 1};
    if (chunk) {
      const int own = position - max(position - sequence.start, 0) % chunk;
      keys = {max(keys.begin, own), own < sequence.start ? 0 : min(keys.end, own + chunk)};
    }
    return {keys.begin, is_tree(sequence) ? sequence.length : keys.end};
  }

  // A sequence's tokens on an axis of this many.
  static INLINE KeyRange run_of(const int* bounds, int b, int tokens, bool& is_valid) {
    if (!bounds) {
      return {0, tokens};
    }
    const int begin = __ldg(bounds + b);
    const int end = __ldg(bounds + b + 1);
    is_valid &= 0 <= begin && begin <= end && end <= tokens;
    const int first = min(max(begin, 0), tokens);
    return {first, min(max(end, first), tokens)};
  }
};

struct KeyPlace {
  int page;
  int slot;  // or -1 for a key that is not read
};

struct Pages {
  const int* table;
  Divisor size;
  u32 count, per_sequence;

  // It reads the table only if `is_read`.
  INLINE KeyPlace place_of(int batch, int key, bool is_read = true) const {
    const u32 column = key / size;
    const int page = table && is_read ? __ldg(table + u64(batch) * per_sequence + column) : batch;
    return {page, is_read ? int(key - column * size.value) : -1};
  }
  INLINE bool exists(KeyPlace place) const { return place.slot >= 0 & u32(place.page) < count; }
};

// A work tile: BLOCK_Q rows over some keys of one KV head. A row is one query of one of the heads that share that head.
struct Work {
  Sequence sequence;
  int kv_head;
  int first_row;  // among its sequence's rows
  KeyRange keys;
  int first_key;  // of the first block, which may begin before the keys
  int blocks;     // It is at least 1, except in the tile that marks the end of the work.
  int slot;       // where its partial result goes if its keys are one of several splits, and otherwise -1
  int evicts_first;
};

// What the combine kernel knows of a slot.
struct Split {
  u32 count;  // how many splits its tile has, or 0 for a slot that is not in use
  u32 index;
  u32 first_slot, second_slot, slot_step;  // The other splits' slots follow from these.
  u32 q_batch, first_token, kv_head, first_row, rows;

  INLINE u32 slot_of(u32 split) const { return split ? second_slot + (split - 1) * slot_step : first_slot; }
};

struct Results {
  char* out;
  float* lse;
  const float* sinks;
  Split* splits;     // one for each slot
  float* partial_o;  // (slots, slot_rows, channels), normalised
  float* stats;      // (slots, slot_rows, 2): the maximum m, and the sum of exp(unit * (score - m))
  Divisor group;     // the query heads that share a KV head
  u32 kv_heads, seqlen_q, channels, slot_rows;
  float unit;  // takes a score to natural units

  struct Place {
    u32 q_batch, token, head;
  };

  INLINE Place place_of(u32 q_batch, u32 first_token, u32 kv_head, u32 row) const {
    return {q_batch, first_token + row / group, kv_head * group.value + row % group};
  }
  INLINE u32 heads() const { return kv_heads * group.value; }
  INLINE char* out_at(Place at) const {
    return out + ((u64(at.q_batch) * seqlen_q + at.token) * heads() + at.head) * (2 * channels);
  }
  INLINE float& lse_at(Place at) const { return lse[(u64(at.q_batch) * heads() + at.head) * seqlen_q + at.token]; }
};

// Over an e4m3 cache the matmuls run in float16, whatever the output is.
INLINE u32 pack_output(float low, float high) { return OUT_IS_BFLOAT16 ? pack_bfloat16(low, high) : pack(low, high); }

// planner.cuh explains these.
struct PlanParams {
  u32* counter;
  Divisor gang_size;
  Divisor short_tiles;
  u32 has_short, gangs, units, long_slots;
  u32 reach;  // the most keys that one query sees
  u32 overhead, least_run, evict_first_line;
  u32 guessed_run;
  u32 deterministic;
};

// A float for each sequence and KV head.
struct ByHead {
  const float* base;
  u32 batch, head;

  INLINE float of(u32 b, u32 h) const { return base ? __ldg(base + u64(b) * batch + h * head) : 1.f; }
  INLINE float of(const Work& work) const { return of(work.sequence.batch, work.kv_head); }
};

// launch.py packs this.
struct PagedCall {
  TensorMap k_map, v_map;
  Sequences sequences;
  PlanParams plan;
  Pages pages;
  u32 has_maps;
  u32 k_bytes, v_bytes, q_bytes;  // in a row
  Strided k, v, q, qv;
  Results results;
  ByHead q_descale, k_descale, v_descale;
  Strided tree_mask;
  const int* depths;
  const float* slopes;
  u32 slope_stride;
  float scale_over_cap;
};
