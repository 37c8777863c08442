// The narrow number formats.
#pragma once
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace model {

struct Format {
  int exponent_bits, fraction_bits;

  constexpr int bytes() const { return (1 + exponent_bits + fraction_bits) / 8; }
  constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  constexpr uint32_t sign() const { return 1u << (exponent_bits + fraction_bits); }
  constexpr uint32_t nan() const { return sign() - 1; }
  // What an overflow becomes: infinity, or in e4m3, which has none, the largest number.
  constexpr uint32_t ceiling() const { return bytes() == 1 ? nan() - 1 : sign() - (1u << fraction_bits); }

  float decode(uint32_t bits) const {
    if (!exponent_bits) return int8_t(bits);
    const int size = bits & nan(), exponent = size >> fraction_bits, fraction = size - (exponent << fraction_bits);
    float x = std::ldexp(float(fraction + (exponent ? 1 << fraction_bits : 0)), std::max(exponent, 1) - bias() - fraction_bits);
    if (size > int(ceiling())) x = NAN;
    if (size == int(ceiling()) && bytes() == 2) x = INFINITY;
    return bits & sign() ? -x : x;
  }

  // To nearest with ties to even, unless another rounding is given.
  uint32_t encode(float x, double (*round)(double) = std::nearbyint) const {
    if (std::isnan(x)) return nan();
    const int exponent = std::clamp(std::ilogb(x), 1 - bias(), 128);
    const double steps = round(std::ldexp(double(std::abs(x)), fraction_bits - exponent));
    const double size = steps + ((exponent + bias() - 1) << fraction_bits);
    return uint32_t(std::min(size, double(ceiling()))) | (std::signbit(x) ? sign() : 0);
  }
};

constexpr Format f16{5, 10}, bf16{8, 7}, e4m3{4, 3}, s8{0, 7};

constexpr int MOST_COLUMNS = 256;  // of a wgmma

// One FP8 wgmma's sums for one row. Every term is cut, toward zero, to 13 bits below the largest term's leading one,
// and so is the result. That reproduces the drift that long FP8 sums show on an H100.
inline void narrow_sums(float* __restrict sums, const float* a, const float (*b)[MOST_COLUMNS], int columns) {
  constexpr int EXPONENT = 0x7f800000, KEPT = 0xfffffc00;
  int top[MOST_COLUMNS], total[MOST_COLUMNS];
  float unit[MOST_COLUMNS], inverse[MOST_COLUMNS];
  for (int c = 0; c < columns; ++c) top[c] = std::bit_cast<int>(sums[c]) & EXPONENT;
  for (int k = 0; k < 32; ++k)
    for (int c = 0; c < columns; ++c) top[c] = std::max(top[c], std::bit_cast<int>(a[k] * b[k][c]) & EXPONENT);
  for (int c = 0; c < columns; ++c) {
    unit[c] = std::bit_cast<float>(std::max(top[c], std::bit_cast<int>(0x1p-100f))) * 0x1p-13f;
    inverse[c] = 1 / unit[c];
    total[c] = int(sums[c] * inverse[c]);
  }
  for (int k = 0; k < 32; ++k)
    for (int c = 0; c < columns; ++c) total[c] += int(a[k] * b[k][c] * inverse[c]);
  for (int c = 0; c < columns; ++c)
    sums[c] = top[c] == EXPONENT ? NAN : std::bit_cast<float>(std::bit_cast<int>(total[c] * unit[c]) & KEPT);
}

// The same for signed bytes. Their sums are exact, and the floats hold the bits of integers.
inline void integer_sums(float* __restrict sums, const float* a, const float (*b)[MOST_COLUMNS], int columns) {
  float more[MOST_COLUMNS] = {};
  for (int k = 0; k < 32; ++k)
    for (int c = 0; c < columns; ++c) more[c] += a[k] * b[k][c];
  for (int c = 0; c < columns; ++c) sums[c] = std::bit_cast<float>(std::bit_cast<int>(sums[c]) + int(more[c]));
}

}  // namespace model
