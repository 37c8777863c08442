// One function for each PTX instruction that the kernels use, named as translate.py names it.
#pragma once
#include "tensor_cores.h"

namespace ptx {
using namespace model;
using u32 = uint32_t;
using Words = std::initializer_list<const void*>;  // a vector operand: the addresses of its registers
inline u32 _;

template <class T> T& nth(Words words, int i) { return *static_cast<T*>(const_cast<void*>(words.begin()[i])); }

// Arithmetic
inline void mov_u32(u32& d, u32 a) { d = a; }
inline void add_u32(u32& d, u32 a, u32 b) { d = a + b; }
inline void mul_rn_f32(float& d, float a, float b) { d = a * b; }
inline void dp2a_lo_s32_s32(int& d, u32 a, u32 b, int c) { d = u32(c) + int16_t(a) * int8_t(b) + int16_t(a >> 16) * int8_t(b >> 8); }
inline void dp2a_hi_s32_s32(int& d, u32 a, u32 b, int c) { dp2a_lo_s32_s32(d, a, b >> 16, c); }
inline void mul_wide_u32(unsigned long long& d, u32 a, u32 b) { d = uint64_t(a) * b; }
// The bits of magnitudes have their order, with NaN last.
inline void max_NaN_xorsign_abs_f16x2(u32& d, u32 a, u32 b) {
  d = std::max(a & 0x7fff, b & 0x7fff) | std::max(a & 0x7fff0000, b & 0x7fff0000) | ((a ^ b) & 0x80008000);
}
inline void max_NaN_xorsign_abs_bf16x2(u32& d, u32 a, u32 b) { max_NaN_xorsign_abs_f16x2(d, a, b); }
inline void selp_u32(u32& d, u32 a, u32 b, bool first) { d = first ? a : b; }
inline void setp_ne_b32(u32& p, u32 a, u32 b) { p = a != b; }
inline void setp_lt_and_u32(u32& p, u32 a, u32 b, bool also) { p = a < b && also; }
inline void ld_global_nc_f32(float& d, const float* address) { d = *address; }
inline void ld_global_nc_L1_no_allocate_L2_cache_hint_v4_u32(Words d, const void* address, uint64_t) {
  for (int i = 0; i < 4; ++i) nth<u32>(d, i) = static_cast<const u32*>(address)[i];
}
inline void ex2_approx_ftz_f32(float& d, float a) { d = a < -126 ? 0.f : std::exp2(a); }
inline void tanh_approx_f32(float& d, float a) { d = std::tanh(a); }
inline void cvt_rn_f16x2_f32(u32& d, float high, float low) { d = f16.encode(high) << 16 | f16.encode(low); }
inline void cvt_rn_bf16x2_f32(u32& d, float high, float low) { d = bf16.encode(high) << 16 | bf16.encode(low); }
inline void cvt_rn_relu_f16x2_f32(u32& d, float high, float low) { cvt_rn_f16x2_f32(d, std::max(high, 0.f), std::max(low, 0.f)); }
inline void cvt_rz_relu_f16x2_f32(u32& d, float high, float low) {
  d = f16.encode(std::max(high, 0.f), std::trunc) << 16 | f16.encode(std::max(low, 0.f), std::trunc);
}
inline void cvt_rn_relu_bf16x2_f32(u32& d, float high, float low) { cvt_rn_bf16x2_f32(d, std::max(high, 0.f), std::max(low, 0.f)); }
inline void cvt_rn_satfinite_e4m3x2_f32(u32& d, float high, float low) { d = e4m3.encode(high) << 8 | e4m3.encode(low); }
inline void cvt_rn_f16x2_e4m3x2(u32& d, u32 a) { cvt_rn_f16x2_f32(d, e4m3.decode(a >> 8), e4m3.decode(a & 0xff)); }
inline void cvt_f32_f16(float& d, u32 a) { d = f16.decode(a); }
inline void mov_b32(u32& d, Words halves) { d = nth<u32>(halves, 0) | nth<u32>(halves, 1) << 16; }
inline void mov_b64(unsigned long long& d, Words halves) { d = nth<u32>(halves, 0) | uint64_t(nth<u32>(halves, 1)) << 32; }
inline void mov_b32(Words halves, u32 a) { nth<u32>(halves, 0) = a & 0xffff, nth<u32>(halves, 1) = a >> 16; }

// Warps and named barriers
inline void elect_sync(u32&, u32& chosen, u32) { across_warp(chosen, [](auto&) {}), chosen = lane() == 0; }
template <class T, class Join> T over_warp(T a, Join join) {
  across_warp(a, [&](auto& lanes) {
    T all = *lanes[0];
    for (int lane = 1; lane < 32; ++lane) all = join(all, *lanes[lane]);
    for (T* lane : lanes) *lane = all;
  });
  return a;
}
inline void redux_sync_add_u32(u32& d, u32 a, u32) { d = over_warp(a, std::plus()); }
inline void redux_sync_or_b32(u32& d, u32 a, u32) { d = over_warp(a, std::bit_or()); }
inline void redux_sync_max_s32(int& d, int a, u32) { d = over_warp(a, [](int x, int y) { return std::max(x, y); }); }
inline void bar_sync(int name, int count) { meet("a named barrier", named_barriers[name], count, true, [] {}); }
inline void barrier_sync(int name, int count) { bar_sync(name, count); }
inline void bar_arrive(int name, int count) { meet("", named_barriers[name], count, false, [] {}); }
inline void setmaxnreg_dec_sync_aligned_u32(int) {}
inline void setmaxnreg_inc_sync_aligned_u32(int) {}

// Kernels run one after another, so a dependent launch has nothing to wait for.
inline void griddepcontrol_launch_dependents() {}
inline void griddepcontrol_wait() {}

// mbarriers. A wait blocks until it succeeds, and the scheduler reports one that never can.
inline void mbarrier_init_shared_cta_b64(u32 at, int count) { shared(at, 8), mbarriers[at] = {count, count}; }
inline void mbarrier_arrive_shared_cta_b64(u32&, u32 at) { mbarrier(at).change(1, 0); }
inline void mbarrier_arrive_shared_cta_b64(u32&, u32 at, int count) { mbarrier(at).change(count, 0); }
inline void mbarrier_arrive_expect_tx_shared_cta_b64(u32&, u32 at, u32 bytes) { mbarrier(at).change(1, bytes); }
inline void mbarrier_try_wait_parity_shared_cta_b64(u32& done, u32 at, u32 parity) {
  wait_until("an mbarrier", [&barrier = mbarrier(at), parity] { return barrier.phase != parity; }), done = true;
}
inline void ld_shared_u32(u32& d, u32 at) { std::memcpy(&d, shared(at, 4), 4); }
inline void st_global_u32(uint64_t, u32) { require(false, "a wait timed out"); }
inline void fence_proxy_async_shared_cta() {}

// Four 8 x 8 matrices of 16-bit words, between shared memory and registers
template <class Move> void each_matrix_word(u32 address, Words words, bool transposed, Move move) {
  std::pair mine{address, words};
  across_warp(mine, [&](auto& lanes) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      int rows_in_banks[8] = {};
      for (int row = 0; row < 8; ++row) ++rows_in_banks[lanes[8 * matrix + row]->first / 16 % 8];
      matrix_wavefronts += *std::max_element(rows_in_banks, rows_in_banks + 8);
    }
    for (int lane = 0; lane < 32; ++lane)
      for (int matrix = 0; matrix < 4; ++matrix)
        for (int half = 0; half < 2; ++half) {
          int row = lane / 4, column = lane % 4 * 2 + half;
          if (transposed) std::swap(row, column);
          move(&nth<char>(lanes[lane]->second, matrix) + 2 * half, shared(lanes[8 * matrix + row]->first, 16) + 2 * column);
        }
  });
}
inline void stmatrix_sync_aligned_m8n8_x4_shared_b16(u32 address, Words words) {
  each_matrix_word(address, words, false, [](char* held, char* stored) { std::memcpy(stored, held, 2); });
}
inline void stmatrix_sync_aligned_m8n8_x4_trans_shared_b16(u32 address, Words words) {
  each_matrix_word(address, words, true, [](char* held, char* stored) { std::memcpy(stored, held, 2); });
}
inline void ldmatrix_sync_aligned_m8n8_x4_shared_b16(Words words, u32 address) {
  each_matrix_word(address, words, false, [](char* held, char* stored) { std::memcpy(held, stored, 2); });
}
inline void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(Words words, u32 address) {
  each_matrix_word(address, words, true, [](char* held, char* stored) { std::memcpy(held, stored, 2); });
}

// Ampere's copies. The target turns to NaN at once, and gets its data only when the thread waits.
inline void cp_async_cg_shared_global_L2_cache_hint(u32 to, const void* from, int bytes, int read, uint64_t) {
  require(uintptr_t(from) % bytes == 0, "misaligned in global memory");
  std::memset(shared(to, bytes), 0xff, bytes);
  copies[threadIdx.x].open.push_back([=] { std::memcpy(std::memset(shared(to, bytes), 0, bytes), from, read); });
}
inline void cp_async_cg_shared_global(u32 to, const void* from, int bytes) {
  cp_async_cg_shared_global_L2_cache_hint(to, from, bytes, bytes, 0);
}
inline void cp_async_cg_shared_global_L2_128B(u32 to, const void* from, int bytes, int read) {
  cp_async_cg_shared_global_L2_cache_hint(to, from, bytes, read, 0);
}
inline void cp_async_mbarrier_arrive_noinc_shared_cta_b64(u32 barrier) {
  deliveries.push_back([due = std::exchange(copies[threadIdx.x].open, {}), &full = mbarrier(barrier)] {
    for (auto& copy : due) copy();
    full.change(1, 0);
  });
}
inline void cp_async_commit_group() { copies[threadIdx.x].commit(); }
inline void cp_async_wait_group(int pending) { for (auto& copy : copies[threadIdx.x].all_but(pending)) copy(); }
inline void cp_async_wait_all() { cp_async_commit_group(), cp_async_wait_group(0); }
inline void prefetch_global_L2(const void*) {}
inline void prefetch_tensormap(const void*) {}
inline void createpolicy_fractional_L2_evict_first_b64(unsigned long long& d, double) { d = 1; }
inline void createpolicy_fractional_L2_evict_normal_b64(unsigned long long& d, double) { d = 0; }

// TMA. translate.py leaves the number of axes out of a name.
static Corner corner_of(Words at) {
  Corner corner{};
  for (int axis = 0; axis < at.size(); ++axis) corner[axis] = nth<int>(at, axis);
  return corner;
}
inline void cp_async_bulk_tensor_shared_cluster_global_mbarrier_complete_tx_bytes(u32 to, const void* map, Words at, u32 barrier) {
  const Corner corner = corner_of(at);
  start_load(to, *static_cast<const TensorMap*>(map), corner, barrier);
}
inline void cp_async_bulk_tensor_global_shared_cta_bulk_group(const void* map, Words at, u32 from) {
  const Corner corner = corner_of(at);
  stores[threadIdx.x].open.push_back([=] {
    static_cast<const TensorMap*>(map)->each_chunk(from, corner, [](char* to, char* from) { if (to) std::memcpy(to, from, 16); });
  });
}
inline void cp_async_bulk_tensor_shared_cluster_global_mbarrier_complete_tx_bytes_L2_cache_hint(u32 to, const void* map, Words at, u32 barrier, uint64_t) {
  cp_async_bulk_tensor_shared_cluster_global_mbarrier_complete_tx_bytes(to, map, at, barrier);
}
inline void cp_async_bulk_tensor_global_shared_cta_bulk_group_L2_cache_hint(const void* map, Words at, u32 from, uint64_t) {
  cp_async_bulk_tensor_global_shared_cta_bulk_group(map, at, from);
}
inline void cp_async_bulk_prefetch_tensor_L2_global(const void*, Words) {}
inline void cp_async_bulk_commit_group() { stores[threadIdx.x].commit(); }
inline void cp_async_bulk_wait_group_read(int pending) { for (auto& store : stores[threadIdx.x].all_but(pending)) store(); }
inline void cp_async_bulk_wait_group(int pending) { cp_async_bulk_wait_group_read(pending); }
inline void cp_async_bulk_shared_cluster_global_mbarrier_complete_tx_bytes(u32 to, const void* from, int bytes, u32 barrier) {
  shared(to + bytes - 16, 16), std::memset(shared(to, 16), 0xff, bytes);
  deliveries.push_back([=, &full = mbarrier(barrier)] { std::memcpy(shared(to, 16), from, bytes), full.change(0, -bytes); });
}
inline void cp_reduce_async_bulk_global_shared_cta_bulk_group_add_f32(void* sums, u32 from, u32 bytes) {
  stores[threadIdx.x].open.push_back([=] {
    for (u32 i = 0; i < bytes / 4; ++i) static_cast<float*>(sums)[i] += *reinterpret_cast<float*>(shared(from + 4 * i, 4));
  });
}

// Global memory. Thread blocks run one after another, so only a thread of the same block can end a wait for a count.
inline void red_release_gpu_global_add_u32(u32* counter, u32 more) { *counter += more; }
inline void red_global_add_f32(float* sum, float more) { *sum += more; }
inline void red_global_add_v4_f32(void* sums, Words more) { for (int i = 0; i < 4; ++i) static_cast<float*>(sums)[i] += nth<float>(more, i); }
inline void ld_acquire_gpu_global_u32(u32& d, const u32* counter) {
  static std::pair<const u32*, u32> last;
  static int repeats;
  const std::pair seen{counter, *counter};
  repeats = seen == std::exchange(last, seen) ? repeats + 1 : 0;
  if (repeats > 1000) repeats = 0, wait_until("a semaphore", [seen] { return *seen.first != seen.second; });
  d = *counter;
}
inline void fence_proxy_async_global() {}

// Tensor cores
template <class Decode> void mma_sync(Words d, Words a, Words b, Words c, Decode decode) {
  std::array mine{d, a, b, c};
  across_warp(mine, [&](auto& lanes) {
    const auto number = [&](Words words, int i) { return decode(nth<u32>(words, i / 2) >> i % 2 * 16 & 0xffff); };
    float left[16][16], right[8][16];
    for (int lane = 0; lane < 32; ++lane) {
      const int group = lane / 4, first = lane % 4 * 2;
      for (int i = 0; i < 8; ++i) left[group + i / 2 % 2 * 8][first + i % 2 + i / 4 * 8] = number((*lanes[lane])[1], i);
      for (int i = 0; i < 4; ++i) right[group][first + i % 2 + i / 2 * 8] = number((*lanes[lane])[2], i);
    }
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 4; ++i) {
        float sum = nth<float>((*lanes[lane])[3], i);
        for (int k = 0; k < 16; ++k) sum += left[lane / 4 + i / 2 * 8][k] * right[lane % 4 * 2 + i % 2][k];
        nth<float>((*lanes[lane])[0], i) = sum;
      }
  });
}
inline void mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32(Words d, Words a, Words b, Words c) {
  mma_sync(d, a, b, c, [](u32 bits) { return std::bit_cast<float>(bits << 16); });
}
inline void mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32(Words d, Words a, Words b, Words c) {
  mma_sync(d, a, b, c, [](u32 bits) { return f16.decode(bits); });
}
inline void wgmma(Format format, Words c, uint64_t a, uint64_t b, bool add, int, int, bool turn_a = false, bool turn_b = false) {
  matmuls[threadIdx.x].open.push_back({format, 2 * int(c.size()), &nth<float>(c, 0), nullptr, a, b, add, turn_a, turn_b});
}
inline void wgmma(Format format, Words c, Words a, uint64_t b, bool add, int, int, bool turn_b = false) {
  matmuls[threadIdx.x].open.push_back({format, 2 * int(c.size()), &nth<float>(c, 0), &nth<u32>(a, 0), 0, b, add, false, turn_b});
}
inline void wgmma(Format format, Words c, uint64_t a, uint64_t b, int add) { wgmma(format, c, a, b, add, 1, 1); }
inline void wgmma_fence_sync_aligned() {}
inline void wgmma_commit_group_sync_aligned() { matmuls[threadIdx.x].commit(); }
inline void wgmma_wait_group_sync_aligned(int pending) { finish_matmuls(pending); }

}  // namespace ptx
