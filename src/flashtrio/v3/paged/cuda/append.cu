// What decode/append.py computes, for rows that are aligned runs of eight channels. The host launches this in a quarter
// of Triton's time. A thread block takes one query or one new token, and a thread takes a run at a time.
#include "e4m3.cuh"
#include "paged_call.cuh"

constexpr int THREADS = 256;
enum Dtype { FLOAT16, BFLOAT16, E4M3, FLOAT32 };  // They are run-time values, so that one kernel serves every call.

// A tensor of any of those.
struct Typed {
  Strided rows;
  u32 dtype;

  INLINE u32 run_bytes() const { return dtype == E4M3 ? 8 : dtype == FLOAT32 ? 32 : 16; }
  INLINE char* run_at(u32 b, u32 row, u32 head, u32 run) const {
    return const_cast<char*>(rows.at(b, row, head)) + run * run_bytes();
  }

  INLINE void load(const char* from, float (&x)[8]) const {
    const uint4* words = reinterpret_cast<const uint4*>(from);
    if (dtype == E4M3) {
      const uint2 bytes = *reinterpret_cast<const uint2*>(from);
      unpack(widen_e4m3(bytes.x, bytes.y), x);
    } else if (dtype == FLOAT16) {
      unpack(words[0], x);
    } else {
      const uint4 a = words[0];
      const uint4 b = dtype == FLOAT32 ? words[1] : a;
      const u32 bits[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
      UNROLL
      for (int i = 0; i < 8; ++i) {
        x[i] = __int_as_float(dtype == FLOAT32 ? bits[i] : i % 2 ? bits[i / 2] & 0xffff0000 : bits[i / 2] << 16);
      }
    }
  }

  INLINE void store(char* to, const float (&x)[8]) const {
    if (dtype == E4M3) {
      *reinterpret_cast<uint2*>(to) = {pack_e4m3(x[0], x[1], x[2], x[3]), pack_e4m3(x[4], x[5], x[6], x[7])};
    } else if (dtype == FLOAT16) {
      *reinterpret_cast<uint4*>(to) = pack_run(x);
    } else if (dtype == FLOAT32) {
      reinterpret_cast<float4*>(to)[0] = {x[0], x[1], x[2], x[3]};
      reinterpret_cast<float4*>(to)[1] = {x[4], x[5], x[6], x[7]};
    } else {
      *reinterpret_cast<uint4*>(to) = {pack_bfloat16(x[0], x[1]), pack_bfloat16(x[2], x[3]), pack_bfloat16(x[4], x[5]),
                                       pack_bfloat16(x[6], x[7])};
    }
  }
};

// One of q, k and v, and where it goes.
struct Transfer {
  Typed source, target;
  ByHead descale;
  Divisor runs;  // in a row
  u32 heads;
};

// append.py packs this.
struct Arguments {
  Sequences sequences;
  Pages pages;
  Transfer q, k, v;
  Typed cos, sin;
  const int* rotary_seqlens;
  const int* depths;
  u32 positions, pair_runs, interleaved, same_place;
  u32 query_tokens;
};

// Rotates each pair (a, b) of a run to (a cos - b sin, b cos + a sin). A position outside the tables gives NaN.
INLINE void rotate(const Arguments& args, const Typed& from, const char* at, u32 run, int position, float (&x)[8]) {
  const bool is_second = args.interleaved ? run % 2 : run >= args.pair_runs;
  const u32 angles = args.interleaved ? run / 2 : run - is_second * args.pair_runs;
  const u32 row = min(u32(position), args.positions - 1);
  float cos[8], sin[8], other[8];
  args.cos.load(args.cos.run_at(0, row, 0, angles), cos);
  args.sin.load(args.sin.run_at(0, row, 0, angles), sin);
  if (args.interleaved) {
    float own_cos[4], own_sin[4];
    UNROLL
    for (int i = 0; i < 4; ++i) {
      own_cos[i] = is_second ? cos[4 + i] : cos[i];
      own_sin[i] = is_second ? sin[4 + i] : sin[i];
    }
    UNROLL
    for (int i = 0; i < 8; ++i) {
      cos[i] = own_cos[i / 2];
      sin[i] = i % 2 ? own_sin[i / 2] : -own_sin[i / 2];
      other[i] = x[i ^ 1];
    }
  } else {
    const int apart = args.pair_runs * from.run_bytes();
    from.load(is_second ? at - apart : at + apart, other);
    UNROLL
    for (float& each : sin) {
      each = is_second ? each : -each;
    }
  }
  UNROLL
  for (int i = 0; i < 8; ++i) {
    x[i] = row == position ? fmaf(x[i], cos[i], other[i] * sin[i]) : not_a_number();
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void v3_append(const __grid_constant__ Arguments args) {
  const Sequences& sequences = args.sequences;
  const bool is_query = blockIdx.x < args.query_tokens;
  const u32 token = blockIdx.x - (is_query ? 0 : args.query_tokens);
  const u32 seqlen = is_query ? sequences.seqlen_q : sequences.added;
  const u32 row = token / seqlen;
  const u32 column = token - row * seqlen;

  // Find the token's sequence. If they are packed, that is the last one that begins no later.
  const int* bounds = is_query ? sequences.cu_seqlens_q : sequences.cu_seqlens_new;
  int batch = row;
  ROLLED
  for (int beyond = bounds ? sequences.batch : 0; beyond - batch > 1;) {
    const int middle = (batch + beyond) / 2;
    (__ldg(bounds + middle) > int(token) ? beyond : batch) = middle;
  }
  const Sequence sequence = sequences[batch];
  bool is_valid = true;
  const KeyRange own = Sequences::run_of(bounds, batch, seqlen, is_valid);
  const int index = column - own.begin;
  if (index < 0 || column >= own.end || !(is_query || sequence.is_valid)) {
    return;
  }
  const int held = sequences.seqlens ? __ldg(sequences.seqlens + batch) : sequences.seqlen;
  const int offset = args.depths ? __ldg(args.depths + token) : is_query && args.same_place ? 0 : index;
  const int position = u32(args.rotary_seqlens ? __ldg(args.rotary_seqlens + batch) : held) + offset;
  const KeyPlace place = is_query ? KeyPlace{int(row), int(column)} : args.pages.place_of(batch, held + index);
  if (!is_query && !args.pages.exists(place)) {
    return;
  }

  const Transfer& first = is_query ? args.q : args.k;
  const u32 first_runs = first.heads * first.runs.value;
  ROLLED
  for (u32 i = threadIdx.x; i < first_runs + (is_query ? 0 : args.v.heads * args.v.runs.value); i += THREADS) {
    const Transfer& transfer = i < first_runs ? first : args.v;
    const u32 head = (i < first_runs ? i : i - first_runs) / transfer.runs;
    const u32 run = (i < first_runs ? i : i - first_runs) % transfer.runs;
    const char* from = transfer.source.run_at(row, column, head, run);
    float x[8];
    transfer.source.load(from, x);
    if (i < first_runs && run < 2 * args.pair_runs) {
      rotate(args, transfer.source, from, run, position, x);
    }
    if (transfer.descale.base && transfer.source.dtype != E4M3) {
      const float descale = transfer.descale.of(batch, head);
      UNROLL
      for (float& each : x) {
        each = __fdiv_rn(each, descale);
      }
    }
    transfer.target.store(transfer.target.run_at(place.page, place.slot, head, run), x);
  }
}
