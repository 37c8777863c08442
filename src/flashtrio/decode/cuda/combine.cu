// What combine.py computes, for the splits of split_kv.cu. The host launches this in a third of Triton's time.
//
// A warp takes some channels of one row. A lane takes four of those channels, in each of up to LANE_SPLITS splits.
#include "softmax.cuh"

constexpr int THREADS = 128;
constexpr int LANE_SPLITS = 4;
constexpr int QUADS = HEAD_DIM / 4;  // in a row

// split_kv_cuda.py packs this.
struct Arguments {
  const Fragment* partial_o;  // (rows, num_splits, QUADS), not normalised
  const float* stats;         // (rows, num_splits, 2): m and l
  uint2* out;
  float* lse;
  Divisor heads;
  Divisor seqlen_q;
  u32 rows;
  u32 num_splits;
  u32 warp_quads_log2;  // The more splits there are, the fewer quads a warp takes.
  float exp_scale;
};

extern "C" __global__ void __launch_bounds__(THREADS) decode_combine_cuda(const __grid_constant__ Arguments args) {
  const u32 warp_quads = 1 << args.warp_quads_log2;
  const u32 index = (blockIdx.x * THREADS + threadIdx.x) / 32 * warp_quads + (lane() & warp_quads - 1);
  const u32 row = index / QUADS;
  if (row >= args.rows) {
    return;
  }

  wait_for_previous_kernel();
  float ms[LANE_SPLITS], ls[LANE_SPLITS];
  Fragment os[LANE_SPLITS];
  float m = minus_infinity();
  UNROLL
  for (int i = 0; i < LANE_SPLITS; ++i) {
    const u32 split = (32 * i + lane()) >> args.warp_quads_log2;
    const u32 at = row * args.num_splits + split;
    const bool exists = split < args.num_splits;
    ms[i] = exists ? args.stats[2 * at] : minus_infinity();
    ls[i] = exists ? args.stats[2 * at + 1] : 0.f;
    os[i] = exists ? args.partial_o[at * QUADS + index % QUADS] : Fragment{};
  }
  UNROLL
  for (float each : ms) {
    m = fmaxf(m, each);
  }
  ROLLED
  for (u32 step = warp_quads; step < 32; step *= 2) {
    m = fmaxf(m, __shfl_xor_sync(~0u, m, step));
  }

  float l = 0.f;
  Fragment o = {};
  UNROLL
  for (int i = 0; i < LANE_SPLITS; ++i) {
    const float rescale = exp_shifted(ms[i], m, args.exp_scale);
    l += rescale * ls[i];
    UNROLL
    for (int c = 0; c < 4; ++c) {
      o.at[c] += rescale * os[i].at[c];
    }
  }
  ROLLED
  for (u32 step = warp_quads; step < 32; step *= 2) {
    l += __shfl_xor_sync(~0u, l, step);
    UNROLL
    for (float& x : o.at) {
      x += __shfl_xor_sync(~0u, x, step);
    }
  }

  if (lane() < warp_quads) {
    l = l == 0.f ? 1.f : l;
    args.out[index] = {pack(o.at[0] / l, o.at[1] / l), pack(o.at[2] / l, o.at[3] / l)};
    if (index % QUADS == 0) {
      const u32 token = row / args.heads;
      const u32 head = token / args.seqlen_q * args.heads.value + row % args.heads;
      args.lse[head * args.seqlen_q.value + token % args.seqlen_q] = m * args.exp_scale + logf(l);
    }
  }
}
