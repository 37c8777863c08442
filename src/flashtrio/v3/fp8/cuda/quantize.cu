// Block quantisation and incoherent processing (third paper, section 3.3), for Q, K and V in one launch.
//
// A thread block takes BLOCK_K rows of one head into registers, rotates them, finds their largest magnitude, and writes
// them as e4m3 with one scale. Rows and channels that do not exist are zeros. With VARLEN, the blocks of a head are the
// slots of seqlen_info.cuh.
//
// With DEQUANTISES it writes what the rounded numbers stand for, as 16-bit (batch, seqlen, heads, HEAD_DIM) tensors.
// The backward runs on those. For the INT8 mode, with INT8_QK, Q and K are then rounded to integers instead, and each
// query has its own scale.
#include "hadamard.cuh"
#include "int8.cuh"
#include "operands.cuh"
#include "seqlen_info.cuh"

static_assert(DEQUANTISES || !INT8_QK);
constexpr int HELD = 32;                    // how many channels of one row a thread holds
constexpr int ROW_LANES = HEAD_DIM / HELD;  // how many threads share a row
constexpr int THREADS = BLOCK_K * ROW_LANES;
constexpr int PIECES = BLOCK_K * HEAD_DIM / 16;  // A piece is 16 bytes, and a quantised block has this many.

// One of Q, K and V. v3/fp8/quantize.py packs this.
struct Source {
  const uint4* data;
  u64 batch_stride, row_stride, head_stride;  // in pieces
  uint4* out;                                 // contiguous (batch, heads, blocks, PIECES)
  float* scales;                              // contiguous (batch, heads, blocks)
  u32 heads, blocks;
  u32 first_tile;  // the thread block that takes this tensor's first block
};

// A scale that several blocks share needs two launches: one to find it, and one to round with it.
enum Task { SCALE_AND_ROUND, SCALE_ONLY, ROUND_ONLY };

// v3/fp8/quantize.py packs this.
struct Arguments {
  Source sources[3];
  Seqlens seqlens;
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
  add_and_subtract<1>(x);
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

// A NaN does not spoil the other rows of its block.
INLINE float largest_in_block(const float (&x)[HELD], Shared& shared) {
  const float largest = warp_max(largest_magnitude(x));
  if (lane() == 0) {
    shared.largest[threadIdx.x / 32] = largest;
  }
  __syncthreads();
  return warp_max(shared.largest[lane() % (THREADS / 32)]);
}

// The largest magnitude in the thread's row.
INLINE float largest_in_row(const float (&x)[HELD]) {
  float largest = largest_magnitude(x);
  UNROLL
  for (int step = 1; step < ROW_LANES; step *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, step));
  }
  return largest;
}

// Writes the tile's first `rows` rows.
template <int ROWS, int ROW_BYTES>
INLINE void copy_out(const SharedTile<ROWS, ROW_BYTES>& tile, uint4* out, int rows = ROWS) {
  UNROLL
  for (int i = 0; i < PIECES / THREADS; ++i) {
    const u32 piece = i * THREADS + threadIdx.x;
    const u32 at = tile.swizzled(piece * 16 / ROW_BYTES, piece * 16 % ROW_BYTES);
    if (!VARLEN || int(piece * 16 / ROW_BYTES) < rows) {
      out[piece] = reinterpret_cast<const uint4*>(&tile)[at / 16];
    }
  }
}

// Writes the numbers that a rounded run stands for, in 16 bits.
INLINE uint4 dequantised_run(const float* x, float factor, float scale, bool is_integer) {
  const uint4 halves = widen_e4m3(pack_e4m3(x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor),
                                  pack_e4m3(x[4] * factor, x[5] * factor, x[6] * factor, x[7] * factor));
  const u32 pairs[4] = {halves.x, halves.y, halves.z, halves.w};
  float wide[8];
  UNROLL
  for (int i = 0; i < 8; i += 2) {
    unpack_float16(pairs[i / 2], wide[i], wide[i + 1]);
  }
  UNROLL
  for (int i = 0; i < 8; ++i) {
    wide[i] = (is_integer ? rounded_to_integer(x[i], factor) : wide[i]) * scale;
  }
  return pack_run(wide);
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        1024 / THREADS)  //
    void v3_quantize_fp8(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const bool is_v = blockIdx.x >= args.sources[2].first_tile;
  const bool is_q = blockIdx.x < args.sources[1].first_tile;
  const bool is_integer = INT8_QK && !is_v;
  const Source& source = args.sources[is_v ? 2 : !is_q];

  // Load. Neighbouring thread blocks take neighbouring heads, which usually lie side by side.
  const u32 tile = blockIdx.x - source.first_tile;
  const u32 head = tile % source.heads;
  const u32 slot_in_head = tile / source.heads % source.blocks;
  const u32 batch = tile / source.heads / source.blocks;
  const u32 slot = (batch * source.heads + head) * source.blocks + slot_in_head;
  const Side side = is_q ? QUERIES : KEYS;
  const BlockCoord coord = args.seqlens.locate(side, {int(batch), int(head), int(slot_in_head)}, BLOCK_K);
  const Span span = args.seqlens.span(side, coord.batch);
  const u32 first_token = span.start() + coord.block * BLOCK_K;
  const int rows = span.length - coord.block * BLOCK_K;
  const int row = threadIdx.x / ROW_LANES;
  const uint4* from =
      source.data + batch * source.batch_stride + (first_token + row) * source.row_stride + head * source.head_stride;
  uint4 pieces[HELD / 8] = {};
  UNROLL
  for (int i = 0; i < HELD; i += 8) {
    if (row < rows && run_of(i) < args.pieces_in_row) {
      pieces[i / 8] = from[run_of(i)];
    }
  }
  float x[HELD];
  UNROLL
  for (int i = 0; i < HELD; i += 8) {
    unpack(pieces[i / 8], reinterpret_cast<float (&)[8]>(x[i]));
  }

  // Rotate. e4m3 has no infinity, and saturating one would give a plausible number, so it becomes NaN. An integer has
  // no NaN either. The rotation has spread any over its row, and there it makes the scale NaN.
  const bool rotated = args.rotate && !is_v;
  const float norm = rotated ? 1.f / sqrtf(HEAD_DIM) : 1.f;
  if (rotated) {
    rotate(x, args.signs);
  }
  if (is_integer) {
    x[0] = x[0] == x[0] ? x[0] : minus_infinity();
  } else {
    UNROLL
    for (int i = 0; i < HELD; ++i) {
      x[i] = __fmaf_rn(x[i], 0.f, x[i]);
    }
  }

  // Scale, so that the largest magnitude becomes the format's largest.
  float scale;
  if (args.task == ROUND_ONLY) {
    scale = source.scales[slot];
  } else {
    const float largest = is_integer && is_q ? largest_in_row(x) : largest_in_block(x, shared);
    scale = is_v ? scale_of_values(largest) : scale_for(largest, norm, is_integer ? INT8_MAX_VALUE : 448.f);
    if (threadIdx.x == 0 && !DEQUANTISES) {
      source.scales[slot] = scale;
    }
    if (args.task == SCALE_ONLY) {
      return;
    }
  }
  const float factor = norm / fmaxf(scale, SMALLEST_SCALE);
  if constexpr (DEQUANTISES) {
    const u64 token = u64(batch) * (is_q ? args.seqlens.seqlen_q : args.seqlens.seqlen_k) + first_token + row;
    UNROLL
    for (int i = 0; i < HELD && row < rows; i += 8) {
      source.out[(token * source.heads + head) * (HEAD_DIM / 8) + run_of(i)] =
          dequantised_run(x + i, factor, scale, is_integer);
    }
    return;
  }

  // Round, and write through shared memory in whole lines.
  auto pack_four = [&](const float* y) {
    return pack_e4m3(y[0] * factor, y[1] * factor, y[2] * factor, y[3] * factor);
  };
  UNROLL
  for (int i = 0; i < HELD; i += 8) {
    const u32 at = shared.rounded.swizzled(row, 8 * run_of(i));
    reinterpret_cast<uint2*>(&shared.rounded)[at / 8] = {pack_four(x + i), pack_four(x + i + 4)};
  }
  __syncthreads();
  uint4* out = source.out + u64(slot - slot_in_head) * PIECES;
  if (!is_v) {  // Q and K stay at their tokens' places.
    copy_out(shared.rounded, out + u64(first_token) * (HEAD_DIM / 16), rows);
    return;
  }
  if (threadIdx.x / 32 < HEAD_DIM / 16) {
    transpose_channels(shared.rounded, shared.transposed, threadIdx.x / 32 * 16);
  }
  __syncthreads();
  copy_out(shared.transposed, out + u64(slot_in_head) * PIECES);
}
