// The INT8 mode's quantiser. It writes K as integers and V as e4m3, in the blocks and with the scales of quantize.cu.
//
// While all SMs run it, they wait for HBM. So in a large call it takes only the heads that the forward starts with. Its
// LATE variant takes the others on a few SMs, while the forward runs on the rest, and counts each head's finished
// blocks. There each instruction counts. So the tensor cores do most of the rotation, and only each warp's
// largest magnitudes pass through shared memory.
//
// A job is one block of K and of V in one head. A team is the warps that work on a job together.
#include "bulk.cuh"
#include "e4m3.cuh"
#include "gather.cuh"
#include "seqlen_info.cuh"
#include "wide_rows.cuh"

constexpr int WARPS = BLOCK_K / 16;  // in a team, which takes one block of K and of V at a time
constexpr int TEAMS_IN_SM = 256 / HEAD_DIM;
// A late thread block has to fill its SM, because the forward cannot use any SM that holds one.
constexpr int TEAMS = LATE ? TEAMS_IN_SM : 1;

// v3/fp8/int8_quantize.py packs this.
struct Arguments {
  RowSource k;
  Strided v;
  char* k_out;  // contiguous (batch, heads, blocks, BLOCK_K, HEAD_DIM)
  char* v_out;  // contiguous (batch, heads, blocks, HEAD_DIM, BLOCK_K)
  float* k_scales;
  float* v_scales;
  u32* progress;  // one for each late head
  Seqlens seqlens;
  Divisor heads, blocks;
  Divisor heads_at_once;
  u32 late_heads;  // They are the batch's first, which the forward takes last.
};

// Each warp's largest magnitudes. Two jobs take turns here, so that a job needs only one barrier.
struct Shared {
  int largest[TEAMS][2][2][WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// One block of one head.
struct Job {
  u32 first_slot, slot;  // of its head, and its own
  int batch, head, first_token, rows;

  INLINE Job(const Arguments& args, u32 batch_and_head, u32 slot_in_head)
      : first_slot(batch_and_head * args.blocks.value),
        slot(first_slot + slot_in_head),
        batch(batch_and_head / args.heads),
        head(batch_and_head % args.heads) {
    const BlockCoord coord = args.seqlens.locate(KEYS, {batch, head, int(slot_in_head)}, BLOCK_K);
    const Span span = args.seqlens.span(KEYS, coord.batch);
    first_token = span.start() + coord.block * BLOCK_K;
    rows = span.length - coord.block * BLOCK_K;
  }

  // Two threads share a row, and take K and V.
  INLINE void prefetch(const Arguments& args, int warp) const {
    const int row = 16 * warp + lane() / 2;
    const char* from =
        lane() % 2 ? args.v.at(batch, first_token + row, head) : args.k.rows.at(batch, first_token + row, head);
    UNROLL
    for (int run = 0; run < HEAD_DIM / 8; run += 8) {
      if (row < rows && run < args.k.runs) {
        prefetch_line(from + 16 * run);
      }
    }
  }
};

// A thread holds one run of channels for the keys that are adjacent in the transposed V, so it writes those directly.
struct Values {
  static constexpr int COUNT = HEAD_DIM / 16;
  static constexpr int WARPS_IN_ROW = BLOCK_K / (8 * COUNT);  // of the transposed V
  u32 run, first;                                             // `first` is a place in such a row.
  uint4 held[COUNT];

  INLINE Values(const Arguments& args, const Job& job, int warp)
      : run(warp / WARPS_IN_ROW * 4 + lane() % 4), first((warp % WARPS_IN_ROW * 8 + lane() / 4) * COUNT) {
    UNROLL
    for (int i = 0; i < COUNT; ++i) {
      // This is the order of the keys in operands.cuh.
      const int row = first / 16 * 16 + first % 16 / 2 + i / 4 * 2 + i % 4 / 2 * 8 + i % 2;
      const uint4* from = reinterpret_cast<const uint4*>(args.v.at(job.batch, job.first_token + row, job.head));
      held[i] = row < job.rows && run < args.k.runs ? __ldg(from + run) : uint4{};
    }
  }

  INLINE float largest_held() const {
    u32 pair = 0;
    UNROLL
    for (const uint4& x : held) {
      pair = larger_magnitudes(pair, larger_magnitudes(larger_magnitudes(x.x, x.y), larger_magnitudes(x.z, x.w)));
    }
    float low, high;
    unpack(larger_magnitudes(pair, pair << 16), low, high);
    return fabsf(high);
  }

  INLINE void store(char* block, float factor) const {
    struct alignas(COUNT) Bytes {
      u32 words[COUNT / 4];
    } rows[8];
    UNROLL
    for (int i = 0; i < COUNT; i += 4) {
      float x[4][8];
      UNROLL
      for (int key = 0; key < 4; ++key) {
        unpack(held[i + key], x[key]);
      }
      UNROLL
      for (int c = 0; c < 8; ++c) {
        rows[c].words[i / 4] = pack_e4m3(x[0][c] * factor, x[1][c] * factor, x[2][c] * factor, x[3][c] * factor);
      }
    }
    UNROLL
    for (int c = 0; c < 8; ++c) {
      *reinterpret_cast<Bytes*>(block + (8 * run + c) * BLOCK_K + first) = rows[c];
    }
  }
};

// `meet` is the team's barrier.
template <class Meet>
INLINE void quantize(const Arguments& args, const Job& job, int warp, int (&largest)[2][WARPS], Meet meet) {
  WideRows keys;
  keys.start_loading(args.k, job.batch, job.first_token + 16 * warp, job.head, job.rows - 16 * warp);
  const Values values(args, job, warp);
  float x[2][8 * keys.RUNS];
  keys.rotate(args.k, x);

  // Magnitudes have the order of their bits, in which NaN is the largest.
  auto bits = [](float magnitude) { return __float_as_int(magnitude) & 0x7fffffff; };
  const int of_keys = warp_max(max(bits(keys.largest_held(x[0])), bits(keys.largest_held(x[1]))));
  const int of_values = warp_max(bits(values.largest_held()));
  if (lane() < 2) {
    largest[lane()][warp] = lane() ? of_values : of_keys;
  }
  meet();
  const float norm = 1.f / sqrtf(HEAD_DIM);
  const float k_scale = scale_for(__int_as_float(warp_max(largest[0][lane() % WARPS])), norm, INT8_MAX_VALUE);
  const float v_scale = scale_of_values(__int_as_float(warp_max(largest[1][lane() % WARPS])));
  if (warp == 0 && lane() == 0) {
    args.k_scales[job.slot] = k_scale;
    args.v_scales[job.slot] = v_scale;
  }

  // K stays at its tokens' places.
  const float factor = norm / fmaxf(k_scale, SMALLEST_SCALE);
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const int row = 16 * warp + keys.row(r);
    uint2* to =
        reinterpret_cast<uint2*>(args.k_out + (u64(job.first_slot) * BLOCK_K + job.first_token + row) * HEAD_DIM);
    UNROLL
    for (int i = 0; i < keys.RUNS; ++i) {
      if (row < job.rows) {
        to[keys.run(i)] = keys.rounded_run(x[r] + 8 * i, factor);
      }
    }
  }
  values.store(args.v_out + u64(job.slot) * (HEAD_DIM * BLOCK_K), 1.f / fmaxf(v_scale, SMALLEST_SCALE));
}

extern "C" __global__ __launch_bounds__(32 * WARPS * TEAMS, TEAMS_IN_SM / TEAMS)  //
    void v3_quantize_int8(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  const int team = TEAMS > 1 ? uniform(threadIdx.x / (32 * WARPS)) : 0;
  const int warp = uniform(threadIdx.x / 32 % WARPS);
  auto meet = [&] { named_barrier_sync<32 * WARPS>(team); };
  if constexpr (LATE) {
    // The heads come in the forward's order, from the last down. A job is counted at the next job's barrier.
    allow_next_kernel();
    const int teams = gridDim.x * TEAMS;
    u32* counter = nullptr;
    auto meet_and_count = [&] {
      meet();
      if (counter && warp == WARPS - 1 && lane() == 0) {
        signal_semaphore(counter);
      }
    };
    int index = args.late_heads * args.blocks.value - 1 - (team * gridDim.x + blockIdx.x);
    ROLLED
    for (int turn = 0; index >= 0; index -= teams, turn ^= 1) {
      if (const u32 next = index - teams; index >= teams) {
        Job(args, next / args.blocks, next % args.blocks).prefetch(args, warp);
      }
      const u32 head = u32(index) / args.blocks;
      quantize(args, Job(args, head, u32(index) % args.blocks), warp, memory->largest[team][turn], meet_and_count);
      counter = args.progress + head;
    }
    meet_and_count();
  } else {
    for (u32 head = blockIdx.x * 32 * WARPS + threadIdx.x; head < args.late_heads; head += gridDim.x * 32 * WARPS) {
      args.progress[head] = 0;
    }
    // Neighbouring thread blocks take neighbouring heads, which usually lie side by side.
    const u32 round = blockIdx.x / args.heads_at_once;
    const u32 head = args.late_heads + round / args.blocks * args.heads_at_once.value + blockIdx.x % args.heads_at_once;
    quantize(args, Job(args, head, round % args.blocks), warp, memory->largest[0][0], meet);
  }
}
