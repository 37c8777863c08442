// The second kernel of split-KV. It weighs the outputs of a head's splits by their shares of the softmax.
//
// The splits' outputs come in 16 bits with their low bits, so rounding them has cost almost nothing. A thread takes one
// query's group of 16 channels, which is two runs of 8.
#include "low_bits.cuh"

constexpr int THREADS = 128;

// v3/forward/combine.py packs this. Each split counts as a head in the first three.
struct Arguments {
  const uint4* split_out;
  const float* split_stats;  // An LSE would lose the sum beside a huge maximum, so the two come apart.
  LowBits split_low_bits;
  uint4* out;
  float* lse;
  LowBits low_bits;  // Its data may be null.
  u32 num_rows;      // in all heads of the batch
  u32 seqlen_q, num_heads, num_splits;
  u32 runs;    // in a row
  float unit;  // of the maxima
};

extern "C" __global__ __launch_bounds__(THREADS) void v3_combine(const __grid_constant__ Arguments args) {
  const u32 thread = blockIdx.x * THREADS + threadIdx.x;
  const u32 groups = args.split_low_bits.groups;
  const u32 group = thread % groups;
  const u32 index = thread / groups;
  if (index >= args.num_rows) {
    return;
  }
  const u32 row = index % args.seqlen_q;
  const u32 head = index / args.seqlen_q % args.num_heads;
  const u32 batch = index / args.seqlen_q / args.num_heads;
  const u64 token_and_head = (u64(batch) * args.seqlen_q + row) * args.num_heads + head;
  const float* stats = args.split_stats + u64(index - row) * args.num_splits * 2 + row;
  const bool has_second_run = 2 * group + 1 < args.runs;

  // The largest value that a function takes over the splits, or 0 if the row sees no key.
  auto largest = [&](auto of_split) {
    float top = minus_infinity();
    for (u32 split = 0; split < args.num_splits; ++split) {
      top = fmaxf(top, of_split(split));
    }
    return top == minus_infinity() ? 0.f : top;
  };
  auto m = [&](u32 split) { return stats[2 * split * args.seqlen_q]; };
  const float top_m = largest(m);
  auto log2_share = [&](u32 split) {
    return fmaf(m(split) - top_m, args.unit * LOG2_E, stats[(2 * split + 1) * args.seqlen_q]);
  };
  const float top_share = largest(log2_share);

  float sum = 0.f;
  float o[16] = {};
  _Pragma("unroll 4") for (u32 split = 0; split < args.num_splits; ++split) {
    const float weight = exp2_fast(log2_share(split) - top_share);
    const uint4* runs = args.split_out + (token_and_head * args.num_splits + split) * args.runs + 2 * group;
    const uint4* low_bits = args.split_low_bits.of_head(batch, args.num_heads * args.num_splits,
                                                        head * args.num_splits + split, args.seqlen_q);
    const uint4 low = low_bits[group * args.seqlen_q + row];
    sum += weight;
    UNROLL
    for (int run = 0; run < 2; ++run) {
      float x[8];
      LowBits::unpack_run(runs[run && has_second_run], true, low, run, x);
      UNROLL
      for (int i = 0; i < 8; ++i) {
        o[8 * run + i] = fmaf(weight, x[i], o[8 * run + i]);
      }
    }
  }

  const float normalise = sum == 0.f ? 0.f : 1.f / sum;
  UNROLL
  for (float& x : o) {
    x *= normalise;
  }
  args.out[token_and_head * args.runs + 2 * group] = pack_run(o);
  if (has_second_run) {
    args.out[token_and_head * args.runs + 2 * group + 1] = pack_run(o + 8);
  }
  if (args.low_bits.data) {
    auto word = [&](int i) { return LowBits::word_of(o[2 * i], o[2 * i + 1], o[2 * i + 8], o[2 * i + 9]); };
    uint4* low_bits = args.low_bits.of_head(batch, args.num_heads, head, args.seqlen_q);
    low_bits[group * args.seqlen_q + row] = {word(0), word(1), word(2), word(3)};
  }
  if (group == 0) {
    args.lse[index] = fmaf(top_m, args.unit, (top_share + __log2f(sum)) * LN_2);
  }
}
