// Joins the splits that paged.cu or latent.cu has left, and gives zeros to packed tokens that belong to no sequence.
//
// There is a thread block for each slot, and it finishes an equal part of that slot's tile. So no block has more to
// read than one slot holds, however many splits a tile has.
#include "paged_call.cuh"
#include "softmax.cuh"

// launch.py packs this.
struct Arguments {
  Results results;
  const int* cu_seqlens_q;
  Divisor row_runs;
  u32 batch, slots, threads;
};

constexpr int AT_ONCE = 4;  // How many splits a thread loads before it uses any.

// A run of eight channels of one row, over some splits. O is normalised.
struct Partial {
  float m, l;
  alignas(16) float o[8];

  INLINE void join(const Partial& other, float unit_log2) {
    const float top = fmaxf(m, other.m);
    const float own = m == top ? l : l * exp2_fast((m - top) * unit_log2);
    const float theirs = other.m == top ? other.l : other.l * exp2_fast((other.m - top) * unit_log2);
    m = top;
    l = own + theirs;
    const float inverse = l == 0.f ? 0.f : 1.f / l;
    UNROLL
    for (int i = 0; i < 8; ++i) {
      o[i] = fmaf(o[i], own * inverse, other.o[i] * (theirs * inverse));
    }
  }

  INLINE Partial of_lane(int apart) const {
    Partial other = {__shfl_xor_sync(~0u, m, apart), __shfl_xor_sync(~0u, l, apart)};
    UNROLL
    for (int i = 0; i < 8; ++i) {
      other.o[i] = __shfl_xor_sync(~0u, o[i], apart);
    }
    return other;
  }
};

INLINE Partial load_partial(const Results& results, u32 slot, u32 row, u32 run) {
  const u32 at = slot * results.slot_rows + row;
  const float4* o = reinterpret_cast<const float4*>(results.partial_o + at * results.channels + 8 * run);
  const float4 a = o[0];
  const float4 b = o[1];
  return {results.stats[2 * at], results.stats[2 * at + 1], {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

INLINE void store_run(const Results& results, const Split& split, u32 row, u32 run, const Partial& sum) {
  const Results::Place place = results.place_of(split.q_batch, split.first_token, split.kv_head, split.first_row + row);
  float factor = 1.f;
  float lse = sum.l == 0.f ? minus_infinity() : fmaf(sum.m, results.unit, __log2f(sum.l) * LN_2);
  if (results.sinks) {
    Softmax::add_sink(__ldg(results.sinks + place.head), factor, lse);
  }
  auto pair = [&](int i) { return pack_output(sum.o[i] * factor, sum.o[i + 1] * factor); };
  reinterpret_cast<uint4*>(results.out_at(place))[run] = {pair(0), pair(2), pair(4), pair(6)};
  if (run == 0) {
    results.lse_at(place) = lse;
  }
}

INLINE void combine(const Arguments& args, const Split& split, bool is_real) {
  const Results& results = args.results;
  const u32 runs = split.rows * args.row_runs.value;
  const u32 share = (runs + split.count - 1) / split.count;
  const u32 end = min((split.index + 1) * share, runs);
  const u32 lanes_log2 = min(32 - __clz((split.count - 1) / AT_ONCE), 5);  // of the lanes that share a run
  const u32 lanes = 1 << lanes_log2;
  const u32 begin = split.index * share + (threadIdx.x / 32 * 32 >> lanes_log2);

  ROLLED
  for (u32 first = begin; first < end; first += args.threads >> lanes_log2) {
    const u32 own = first + (lane() >> lanes_log2);
    const u32 row = min(own, end - 1) / args.row_runs;
    const u32 run = min(own, end - 1) % args.row_runs;
    Partial sum = {minus_infinity()};
    ROLLED
    for (u32 index = lane() & lanes - 1; index < split.count; index += AT_ONCE * lanes) {
      Partial loaded[AT_ONCE];
      UNROLL
      for (int i = 0; i < AT_ONCE; ++i) {
        const bool loads = is_real && index + i * lanes < split.count;
        loaded[i] =
            loads ? load_partial(results, split.slot_of(index + i * lanes), row, run) : Partial{minus_infinity()};
      }
      UNROLL
      for (const Partial& each : loaded) {
        sum.join(each, results.unit * LOG2_E);
      }
    }
    ROLLED
    for (u32 apart = 1; apart < lanes; apart *= 2) {
      sum.join(sum.of_lane(apart), results.unit * LOG2_E);
    }
    if (is_real && own < end && (lane() & lanes - 1) == 0) {
      store_run(results, split, row, run, sum);
    }
  }
}

// A warp takes one head of a token at a time.
INLINE void clear_outside_tokens(const Arguments& args) {
  const Results& results = args.results;
  const int tokens = results.seqlen_q;
  const int begin = min(max(__ldg(args.cu_seqlens_q), 0), tokens);
  const int inside = min(max(__ldg(args.cu_seqlens_q + args.batch), begin), tokens) - begin;
  const u32 rows = (tokens - inside) * results.heads();
  ROLLED
  for (u32 row = (blockIdx.x * args.threads + threadIdx.x) / 32; row < rows; row += gridDim.x * args.threads / 32) {
    const u32 token = row / results.heads();
    const Results::Place place = {0, token < begin ? token : token + inside, row - token * results.heads()};
    for (u32 quad = lane(); quad < results.channels / 4; quad += 32) {
      reinterpret_cast<uint2*>(results.out_at(place))[quad] = {};
    }
    results.lse_at(place) = minus_infinity();
  }
}

// It is read once before the main kernel has ended, so the loads must bypass L1.
INLINE Split own_split(const Arguments& args) {
  const volatile Split& x = args.results.splits[blockIdx.x];
  return {x.count,   x.index,       x.first_slot, x.second_slot, x.slot_step,
          x.q_batch, x.first_token, x.kv_head,    x.first_row,   x.rows};
}

extern "C" __global__ __launch_bounds__(512) void v3_combine_splits(const __grid_constant__ Arguments args) {
  if (args.cu_seqlens_q) {
    clear_outside_tokens(args);
  }
  if (blockIdx.x >= args.slots) {
    return wait_for_previous_kernel();
  }
  // After the wait, fetching the instructions from HBM would take longer than running them. So a rehearsal comes first,
  // which loads and stores nothing. A thread block that starts late would only be delayed by it, if its slot is not in
  // use. It can tell that already, while an early one reads whatever the memory held.
  Split split = {2 * AT_ONCE};
  split.rows = 1;
  ROLLED
  for (int is_real = !own_split(args).count; is_real < 2; ++is_real) {
    if (is_real) {
      wait_for_previous_kernel();
      split = own_split(args);
    }
    if (split.count) {
      combine(args, split, is_real);
    }
  }
}
