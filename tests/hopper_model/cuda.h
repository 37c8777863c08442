// All that a kernel sees: CUDA's built-in types and functions, and declarations of what runtime.cc holds.
#pragma once
#include <cstring>
#include <utility>

#include "numbers.h"

struct Index { unsigned x; };
extern Index threadIdx, blockIdx, gridDim;

namespace model {
extern char* shared_base;
uint64_t shuffle(uint64_t value, unsigned source);
const char* launch(void (*kernel)(), unsigned blocks, unsigned threads, unsigned shared_bytes);
}  // namespace model

#ifndef RUNTIME
namespace ptx {
using model::Format;
using u32 = uint32_t;
using Words = std::initializer_list<const void*>;
extern u32 _;
#include "instructions.h"  // build.py lists them from ptx.h
}  // namespace ptx
#endif

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
using std::max, std::min;

inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float a) { return std::sqrt(a); }
#define LIBDEVICE(name) extern "C" inline float __nv_##name##f(float x) { return std::name(x); }
LIBDEVICE(exp) LIBDEVICE(exp2) LIBDEVICE(log) LIBDEVICE(log2) LIBDEVICE(tanh) LIBDEVICE(sin) LIBDEVICE(cos) LIBDEVICE(erf)
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline int __popc(unsigned x) { return std::popcount(x); }
inline int __clz(unsigned x) { return std::countl_zero(x); }
inline unsigned atomicAdd(unsigned* sum, unsigned more) { return std::exchange(*sum, *sum + more); }
inline void atomicOr(unsigned* word, unsigned bits) { *word |= bits; }
inline float __fmaf_rn(float a, float b, float c) { return std::fma(a, b, c); }
inline float __fmaf_ru(float a, float b, float c) {
  const float nearest = std::fma(a, b, c);
  return nearest - double(a) * b < c ? std::nextafter(nearest, INFINITY) : nearest;
}
inline float __saturatef(float x) { return x > 0.f ? std::min(x, 1.f) : 0.f; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned bits) { return (uint64_t(high) << 32 | low) << bits >> 32; }
template <class T> T __ldg(const T* address) { return *address; }
#define __log2f std::log2
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned bytes = 0;
  for (int i = 0; i < 4; ++i) bytes |= uint8_t((uint64_t(high) << 32 | low) >> (choice >> 4 * i) % 8 * 8) << 8 * i;
  return bytes;
}
inline unsigned atomicInc(unsigned* counter, unsigned last) { return std::exchange(*counter, *counter >= last ? 0 : *counter + 1); }
size_t __cvta_generic_to_shared(const void* pointer);

template <class T> T __shfl_sync(unsigned, T value, int source) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T)), bits = model::shuffle(bits, source), std::memcpy(&value, &bits, sizeof(T));
  return value;
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits) { return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits); }
unsigned __ballot_sync(unsigned, bool holds);
inline bool __any_sync(unsigned mask, bool holds) { return __ballot_sync(mask, holds); }
inline void __syncwarp() { model::shuffle(0, 0); }
void __syncthreads();
bool __syncthreads_or(bool holds);

template <class Arguments>
const char* launch_with(void (*kernel)(Arguments), unsigned blocks, unsigned threads, unsigned shared_bytes, const char* packed,
                        unsigned packed_bytes) {
  if (packed_bytes != sizeof(Arguments)) return "the host packs another size of Arguments";
  static Arguments arguments;
  static auto entry = kernel;
  std::memcpy(&arguments, packed, packed_bytes);
  return model::launch([] { entry(arguments); }, blocks, threads, shared_bytes);
}
