// The second kernel of split-KV. It weighs the outputs of a head's splits by their shares of the softmax.
//
// The splits' outputs come in 16 bits with their low bits, so rounding them has cost almost nothing. A thread takes one
// query's group of 16 channels, which is two runs of 8.
#include "low_bits.cuh"

constexpr int THREADS = 128;

// v3/forward/combine.py packs this. Each split counts as a head in the first three.
struct Arguments {
  const uint4* split_out;
  const float* split_lse;
  LowBits split_low_bits;
  uint4* out;
  float* lse;
  LowBits low_bits;  // Its data may be null.
  u32 num_rows;      // in all heads of the batch
  u32 seqlen_q, num_heads, num_splits;
  u32 runs;  // in a row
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
  const float* lses = args.split_lse + u64(index - row) * args.num_splits + row;
  const bool has_second_run = 2 * group + 1 < args.runs;

  float top = minus_infinity();
  for (u32 split = 0; split < args.num_splits; ++split) {
    top = fmaxf(top, lses[split * args.seqlen_q]);
  }
  top = top == minus_infinity() ? 0.f : top;

  float sum = 0.f;
  float o[16] = {};
  _Pragma("unroll 4") for (u32 split = 0; split < args.num_splits; ++split) {
    const float weight = exp2_fast((lses[split * args.seqlen_q] - top) * LOG2_E);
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
  auto run_from = [](const float* x) {
    return uint4{pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])};
  };
  args.out[token_and_head * args.runs + 2 * group] = run_from(o);
  if (has_second_run) {
    args.out[token_and_head * args.runs + 2 * group + 1] = run_from(o + 8);
  }
  if (args.low_bits.data) {
    auto word = [&](int i) { return LowBits::word_of(o[2 * i], o[2 * i + 1], o[2 * i + 8], o[2 * i + 9]); };
    uint4* low_bits = args.low_bits.of_head(batch, args.num_heads, head, args.seqlen_q);
    low_bits[group * args.seqlen_q + row] = {word(0), word(1), word(2), word(3)};
  }
  if (group == 0) {
    args.lse[index] = fmaf(__log2f(sum), LN_2, top);
  }
}
