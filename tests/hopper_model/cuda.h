// CUDA's built-in types and functions, and the launch.
#pragma once
#include <utility>

#include "ptx.h"

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
using std::max, std::min;

inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return std::fma(a, b, c); }
inline float __fmaf_ru(float a, float b, float c) {
  const float nearest = std::fma(a, b, c);
  return nearest - double(a) * b < c ? std::nextafter(nearest, INFINITY) : nearest;
}
#define __log2f std::log2
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned bytes = 0;
  for (int i = 0; i < 4; ++i) bytes |= uint8_t((uint64_t(high) << 32 | low) >> (choice >> 4 * i) % 8 * 8) << 8 * i;
  return bytes;
}
inline unsigned atomicInc(unsigned* counter, unsigned last) { return std::exchange(*counter, *counter >= last ? 0 : *counter + 1); }
inline size_t __cvta_generic_to_shared(const void* pointer) {
  return static_cast<const char*>(pointer) - model::shared_base + model::SHARED_START;
}

template <class T> T __shfl_sync(unsigned, T value, int source) {
  struct { T sent, received; int source; } mine{value, {}, source};
  model::across_warp(mine, [](auto& lanes) { for (auto lane : lanes) lane->received = lanes[lane->source]->sent; });
  return mine.received;
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits) { return __shfl_sync(mask, value, model::lane() ^ bits); }
inline bool __any_sync(unsigned, bool holds) {
  model::across_warp(holds, [](auto& lanes) {
    const bool any = std::any_of(lanes, lanes + 32, [](bool* lane) { return *lane; });
    for (bool* lane : lanes) *lane = any;
  });
  return holds;
}
inline void __syncwarp() { __shfl_sync(~0u, 0, 0); }
inline void __syncthreads() { ptx::bar_sync(0, model::threads.size()); }
inline bool __syncthreads_or(bool holds) {
  static bool any;
  any = false, __syncthreads(), any |= holds, __syncthreads();
  holds = any, __syncthreads();
  return holds;
}

// Runs the blocks one after another. Returns what went wrong, if anything did.
template <class Arguments>
const char* launch_blocks(void (*kernel)(Arguments), void* memory, unsigned blocks, unsigned threads, unsigned shared_bytes,
                          const char* packed, unsigned packed_bytes) {
  if (packed_bytes != sizeof(Arguments)) return "the host packs another size of Arguments";
  static Arguments arguments;
  static auto entry = kernel;
  std::memcpy(&arguments, packed, packed_bytes);
  model::shared_base = static_cast<char*>(memory), model::shared_size = shared_bytes, model::fault.clear();
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks && model::fault.empty(); ++blockIdx.x) {
    std::memset(memory, 0xff, shared_bytes);
    model::mbarriers.clear(), model::stores.assign(threads, {}), model::matmuls.assign(threads, {});
    model::run_block(threads, [] {
      entry(arguments);
      model::require(model::stores[threadIdx.x].all_but(0).empty(), "it ended before its stores had left");
    });
  }
  return model::fault.c_str();
}
