// Block quantisation and incoherent processing (third paper, section 3.3), for Q, K and V in one launch.
//
// A thread block takes BLOCK_K rows of one head into registers, rotates them, finds their largest magnitude, and writes
// them as e4m3 with one scale. Rows and channels that do not exist are zeros.
#include "operands.cuh"

constexpr int HELD = 32;                    // how many channels of one row a thread holds
constexpr int ROW_LANES = HEAD_DIM / HELD;  // how many threads share a row
constexpr int THREADS = BLOCK_K * ROW_LANES;
constexpr int PIECES = BLOCK_K * HEAD_DIM / 16;  // A piece is 16 bytes, and a quantised block has this many.
constexpr float SMALLEST_SCALE = 0x1p-90f;       // This keeps the forward's quotients of scales within float32.

// One of Q, K and V. v3/fp8/quantize.py packs this.
struct Source {
  const uint4* data;
  u64 batch_stride, row_stride, head_stride;  // in pieces
  uint4* out;                                 // contiguous (batch, heads, blocks, PIECES)
  float* scales;                              // contiguous (batch, heads, blocks)
  u32 rows, heads, blocks;
  u32 first_tile;  // the thread block that takes this tensor's first block
};

// A scale that several blocks share needs two launches: one to find it, and one to round with it.
enum Task { SCALE_AND_ROUND, SCALE_ONLY, ROUND_ONLY };

// v3/fp8/quantize.py packs this.
struct Arguments {
  Source sources[3];
  u8 signs[32];  // one bit for each channel
  int pieces_in_row;
  int rotate;
  int task;
};

struct Shared {
  SharedTile<BLOCK_K> rounded;
  TransposedValues transposed;
  float largest[32];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "v3/fp8/quantize.py counts shared memory differently");

// A thread holds every ROW_LANES-th run of 8 channels. This returns which run of the row holds its element i.
INLINE u32 run_of(int i) { return i / 8 * ROW_LANES + threadIdx.x % ROW_LANES; }

// Applies random signs and then the fast Walsh-Hadamard transform, without its factor 1 / sqrt(HEAD_DIM). There is one
// round of sums and differences for each bit of a channel's number: five within the thread, and the rest between lanes.
INLINE void rotate(float (&x)[HELD], const unsigned char* signs) {
  UNROLL
  for (int i = 0; i < HELD; ++i) {
    x[i] = __int_as_float(__float_as_int(x[i]) ^ (u32(signs[run_of(i)]) << (31 - i % 8) & 0x80000000));
  }
  UNROLL
  for (int bit = 1; bit < HELD; bit *= 2) {
    UNROLL
    for (int i = 0; i < HELD; ++i) {
      if (i & bit) {
        continue;
      }
      const float a = x[i];
      const float b = x[i | bit];
      x[i] = a + b;
      x[i | bit] = a - b;
    }
  }
  UNROLL
  for (int bit = 1; bit < ROW_LANES; bit *= 2) {
    const float own = threadIdx.x & bit ? -1.f : 1.f;
    UNROLL
    for (int i = 0; i < HELD; ++i) {
      x[i] = fmaf(own, x[i], __shfl_xor_sync(~0u, x[i], bit));
    }
  }
}

INLINE float warp_max(float x) {
  UNROLL
  for (int step = 1; step < 32; step *= 2) {
    x = fmaxf(x, __shfl_xor_sync(~0u, x, step));
  }
  return x;
}

// fmaxf passes over NaN, so a NaN does not spoil the other rows of its block.
INLINE float largest_in_block(const float (&x)[HELD], Shared& shared) {
  float largest = 0.f;
  UNROLL
  for (int i = 0; i < HELD; ++i) {
    largest = fmaxf(largest, fabsf(x[i]));
  }
  largest = warp_max(largest);
  if (lane() == 0) {
    shared.largest[threadIdx.x / 32] = largest;
  }
  __syncthreads();
  return warp_max(shared.largest[lane() % (THREADS / 32)]);
}

template <int ROWS, int ROW_BYTES>
INLINE void copy_out(const SharedTile<ROWS, ROW_BYTES>& tile, uint4* out) {
  UNROLL
  for (int i = 0; i < PIECES / THREADS; ++i) {
    const u32 piece = i * THREADS + threadIdx.x;
    const u32 at = tile.swizzled(piece * 16 / ROW_BYTES, piece * 16 % ROW_BYTES);
    out[piece] = reinterpret_cast<const uint4*>(&tile)[at / 16];
  }
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        1024 / THREADS)  //
    void v3_quantize_fp8(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const bool is_v = blockIdx.x >= args.sources[2].first_tile;
  const Source& source = args.sources[is_v ? 2 : blockIdx.x >= args.sources[1].first_tile];

  // Load. Neighbouring thread blocks take neighbouring heads, which usually lie side by side.
  const u32 tile = blockIdx.x - source.first_tile;
  const u32 head = tile % source.heads;
  const u32 block = tile / source.heads % source.blocks;
  const u32 batch = tile / source.heads / source.blocks;
  const u32 slot = (batch * source.heads + head) * source.blocks + block;
  const u32 row_in_block = threadIdx.x / ROW_LANES;
  const u32 row = block * BLOCK_K + row_in_block;
  const uint4* from = source.data + batch * source.batch_stride + row * source.row_stride + head * source.head_stride;
  uint4 pieces[HELD / 8] = {};
  UNROLL
  for (int i = 0; i < HELD; i += 8) {
    if (row < source.rows && run_of(i) < args.pieces_in_row) {
      pieces[i / 8] = from[run_of(i)];
    }
  }
  float x[HELD];
  UNROLL
  for (int i = 0; i < HELD; i += 8) {
    const u32 pairs[4] = {pieces[i / 8].x, pieces[i / 8].y, pieces[i / 8].z, pieces[i / 8].w};
    UNROLL
    for (int j = 0; j < 4; ++j) {
      unpack(pairs[j], x[i + 2 * j], x[i + 2 * j + 1]);
    }
  }

  // Rotate. e4m3 has no infinity, and saturating one would give a plausible number, so it becomes NaN.
  const bool rotated = args.rotate && !is_v;
  const float norm = rotated ? 1.f / sqrtf(HEAD_DIM) : 1.f;
  if (rotated) {
    rotate(x, args.signs);
  }
  UNROLL
  for (int i = 0; i < HELD; ++i) {
    x[i] = __fmaf_rn(x[i], 0.f, x[i]);
  }

  // Scale, so that the largest magnitude becomes e4m3's largest. A block of zeros gets the scale 0. The forward must
  // rescale O whenever V's scale changes, so that is rounded up to a power of two, which neighbours mostly share.
  float scale;
  if (args.task == ROUND_ONLY) {
    scale = source.scales[slot];
  } else {
    const float largest = largest_in_block(x, shared);
    scale = largest == 0.f ? 0.f : fmaxf(largest * (norm / 448.f), SMALLEST_SCALE);
    if (is_v) {
      scale = __int_as_float(__float_as_int(scale) + 0x7fffff & 0x7f800000);
    }
    if (threadIdx.x == 0) {
      source.scales[slot] = scale;
    }
    if (args.task == SCALE_ONLY) {
      return;
    }
  }

  // Round, and write through shared memory in whole lines.
  UNROLL
  for (int i = 0; i < HELD; ++i) {
    x[i] *= norm / fmaxf(scale, SMALLEST_SCALE);
  }
  UNROLL
  for (int i = 0; i < HELD; i += 8) {
    reinterpret_cast<uint2*>(&shared.rounded)[shared.rounded.swizzled(row_in_block, 8 * run_of(i)) / 8] = {
        pack_e4m3(x[i], x[i + 1], x[i + 2], x[i + 3]), pack_e4m3(x[i + 4], x[i + 5], x[i + 6], x[i + 7])};
  }
  __syncthreads();
  uint4* out = source.out + u64(slot) * PIECES;
  if (!is_v) {
    copy_out(shared.rounded, out);
    return;
  }
  if (threadIdx.x / 32 < HEAD_DIM / 16) {
    transpose_channels(shared.rounded, shared.transposed, threadIdx.x / 32 * 16);
  }
  __syncthreads();
  copy_out(shared.transposed, out);
}
