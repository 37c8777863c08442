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
  u32 batch, slots, threads;
};

constexpr int AT_ONCE = 4;  // How many splits a thread loads before it uses any.

// Four channels of one row, over some splits. O is normalised.
struct Partial {
  float m, l;
  float4 o;

  INLINE void join(const Partial& other, float unit_log2) {
    const float top = fmaxf(m, other.m);
    const float own = m == top ? l : l * exp2_fast((m - top) * unit_log2);
    const float theirs = other.m == top ? other.l : other.l * exp2_fast((other.m - top) * unit_log2);
    const float inverse = own + theirs == 0.f ? 0.f : 1.f / (own + theirs);
    auto mix = [&](float a, float b) { return fmaf(a, own * inverse, b * (theirs * inverse)); };
    *this = {top, own + theirs, {mix(o.x, other.o.x), mix(o.y, other.o.y), mix(o.z, other.o.z), mix(o.w, other.o.w)}};
  }

  INLINE Partial of_lane(int apart) const {
    auto get = [&](float x) { return __shfl_xor_sync(~0u, x, apart); };
    return {get(m), get(l), {get(o.x), get(o.y), get(o.z), get(o.w)}};
  }
};

INLINE void combine(const Arguments& args, const Split& split) {
  const Results& results = args.results;
  const u32 quads = results.channels / 4;
  const u32 share = (split.rows * quads + split.count - 1) / split.count;
  const u32 end = min((split.index + 1) * share, split.rows * quads);
  const u32 lanes_log2 = min(32 - __clz((split.count - 1) / AT_ONCE), 5);  // of the lanes that share four channels
  const u32 lanes = 1 << lanes_log2;

  ROLLED
  for (u32 first = split.index * share + (threadIdx.x / 32 * 32 >> lanes_log2); first < end;
       first += args.threads >> lanes_log2) {
    const u32 own = first + (lane() >> lanes_log2);
    const u32 row = min(own, end - 1) / quads;
    const u32 quad = min(own, end - 1) - row * quads;
    Partial sum = {minus_infinity()};
    ROLLED
    for (u32 index = lane() & lanes - 1; index < split.count; index += AT_ONCE * lanes) {
      Partial loaded[AT_ONCE];
      UNROLL
      for (int i = 0; i < AT_ONCE; ++i) {
        loaded[i] = {minus_infinity()};
        if (index + i * lanes < split.count) {
          const u32 at = split.slot_of(index + i * lanes) * results.slot_rows + row;
          loaded[i] = {results.stats[2 * at], results.stats[2 * at + 1],
                       reinterpret_cast<const float4*>(results.partial_o)[at * quads + quad]};
        }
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

    if (own < end && (lane() & lanes - 1) == 0) {
      const Results::Place place =
          results.place_of(split.q_batch, split.first_token, split.kv_head, split.first_row + row);
      float factor = 1.f;
      float lse = sum.l == 0.f ? minus_infinity() : fmaf(sum.m, results.unit, __log2f(sum.l) * LN_2);
      if (results.sinks) {
        Softmax::add_sink(__ldg(results.sinks + place.head), factor, lse);
      }
      reinterpret_cast<uint2*>(results.out_at(place))[quad] = {pack_output(sum.o.x * factor, sum.o.y * factor),
                                                               pack_output(sum.o.z * factor, sum.o.w * factor)};
      if (quad == 0) {
        results.lse_at(place) = lse;
      }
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

extern "C" __global__ __launch_bounds__(512) void v3_combine_splits(const __grid_constant__ Arguments args) {
  if (args.cu_seqlens_q) {
    clear_outside_tokens(args);
  }
  wait_for_previous_kernel();
  if (blockIdx.x < args.slots) {
    const Split split = args.results.splits[blockIdx.x];
    if (split.count) {
      combine(args, split);
    }
  }
}
