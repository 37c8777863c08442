// Interval arithmetic, with which a mask_mod can settle a whole tile without a look at its pairs.
//
// A Range holds every value that a number can take in the tile, and maybe more. A bool is 0 or 1.
#pragma once
#include "captured.cuh"

struct Range {
  static constexpr i64 FAR = 1ll << 61;  // A bound of this size means that there is none.
  i64 low = -FAR;
  i64 high = FAR;

  static INLINE Range of(i64 x) { return Range{x, x}.as_long(); }
  static INLINE Range truth(bool surely, bool maybe) { return {surely, maybe}; }

  INLINE bool is_point() const { return low == high; }
  INLINE bool is_within(i64 size) const { return -size < low && high < size; }
  INLINE bool is_bounded() const { return is_within(FAR); }

  // What the result of an operation can be in each kind, in which it may have wrapped round.
  INLINE Range as_long() const { return is_bounded() ? *this : Range{}; }
  INLINE Range as_int() const { return is_within(1ll << 31) ? *this : Range{-(1ll << 31), (1ll << 31) - 1}; }
  INLINE Range as_bool() const { return truth(low > 0 || high < 0, low != 0 || high != 0); }
};

// The primitives of mods/program.py.
namespace range {

INLINE Range spanning(i64 a, i64 b) { return {min(a, b), max(a, b)}; }
INLINE Range either(Range a, Range b) { return {min(a.low, b.low), max(a.high, b.high)}; }
INLINE Range if_bounded(Range a, Range b, Range result) { return a.is_bounded() && b.is_bounded() ? result : Range{}; }

INLINE Range add(Range a, Range b) { return if_bounded(a, b, {a.low + b.low, a.high + b.high}); }
INLINE Range sub(Range a, Range b) { return if_bounded(a, b, {a.low - b.high, a.high - b.low}); }
INLINE Range abs(Range a) { return if_bounded(a, a, {max(max(a.low, -a.high), 0ll), max(a.high, -a.low)}); }
INLINE Range least(Range a, Range b) { return if_bounded(a, b, {min(a.low, b.low), min(a.high, b.high)}); }
INLINE Range most(Range a, Range b) { return if_bounded(a, b, {max(a.low, b.low), max(a.high, b.high)}); }

INLINE Range mul(Range a, Range b) {
  if (!a.is_within(1ll << 31) || !b.is_within(1ll << 31)) {
    return {};
  }
  return either(spanning(a.low * b.low, a.low * b.high), spanning(a.high * b.low, a.high * b.high));
}

// For ints only.
INLINE Range divide(Range a, const Integer& divisor) {
  return a.is_within(1ll << 31) ? spanning(divisor.divide(a.low), divisor.divide(a.high)) : Range{};
}

// [excerpt: comparing ranges]
INLINE Range lt(Range a, Range b) { return if_bounded(a, b, Range::truth(a.high < b.low, a.low < b.high)); }
INLINE Range le(Range a, Range b) { return if_bounded(a, b, Range::truth(a.high <= b.low, a.low <= b.high)); }
// [end: comparing ranges]
INLINE Range eq(Range a, Range b) {
  const bool overlap = a.low <= b.high && b.low <= a.high;
  return if_bounded(a, b, Range::truth(overlap && a.is_point() && b.is_point(), overlap));
}

// For bools only.
INLINE Range differ(Range a, Range b) { return a.is_point() && b.is_point() ? Range::of(a.low != b.low) : Range{}; }

INLINE Range where(Range condition, Range a, Range b) { return condition.low ? a : condition.high ? either(a, b) : b; }

// An element of an integer tensor is known only if the whole tile reads the same one.
template <class Element, class... Index>
INLINE Range load(const Captured& tensor, Index... indices) {
  return (indices.is_point() && ...) ? Range::of(tensor.load<Element>(u32(indices.low)...)) : Range{};
}
INLINE Range index(const Captured& tensor, int axis, Range i) {
  return i.is_point() ? Range::of(tensor.index(axis, i.low)) : Range{};
}

}  // namespace range
