// Unscaled conversion between any two floating-point types, for host and device.
#pragma once

#include "ck_bquant/numeric/types.hpp"

namespace ck_bquant {

using fp64 = double;

enum class CastRule {
  nearest,     // overflow gives infinity, or NaN in a type that has none
  saturating,  // to nearest, and at most the largest finite value
  up,          // to e8m0: the magnitude rounds up
  zero,        // to e8m0: the magnitude rounds down
};

// Exact, but for float64. That goes to the neighbour with an odd last bit, which lies on no boundary of a narrower
// type, so that rounding it again is the same as rounding once.
template <class From>
CK_HOST_DEVICE float float_for_cast(From value) {
  if constexpr (is_same<From, fp64>) {
    const float nearest = float(value);
    const u32 bits = bit_cast<u32>(nearest);
    if (nearest == value || bits & 1 || (bits & 0x7fffffff) >= fp32_infinity_bits) return nearest;
    const bool fell_short = (nearest < value) == (value > 0);
    return bit_cast<float>(fell_short ? bits + 1 : bits - 1);
  } else {
    return to_float(value);
  }
}

template <class To, CastRule rule, class From>
CK_HOST_DEVICE To cast(From from) {
  static_assert(is_same<To, e8m0> == (rule == CastRule::up || rule == CastRule::zero));
  const float value = float_for_cast(from);
  const u32 magnitude = bit_cast<u32>(value) & 0x7fffffff;
  if constexpr (is_same<To, fp32> || is_same<To, fp64>) {
    return value;
  } else if constexpr (is_same<To, e8m0>) {
    if (magnitude > fp32_infinity_bits) return {255};
    if (magnitude <= bit_cast<u32>(to_float(e8m0{0}))) return {0};
    return {u8(min((magnitude + (rule == CastRule::up ? 0x7fffff : 0)) >> 23, 254u))};
  } else if constexpr (rule == CastRule::nearest && To::specials != Specials::ieee) {
    // Half a step beyond the largest value is a tie, which an even code keeps.
    const u32 tie = bit_cast<u32>(to_float(To{To::largest_code})) + (1u << (22 - To::mantissa_bits));
    const bool overflows = magnitude + To::largest_code % 2 > tie;
    return from_float<To>(overflows ? bit_cast<float>(bit_cast<u32>(value) | fp32_nan_bits) : value);
  } else {
    return from_float<To, rule == CastRule::saturating>(value);
  }
}

// The first value is at the lower address, which makes it the low byte of a 16-bit word.
template <class To, CastRule rule, class From>
CK_HOST_DEVICE Vector<To, 2> cast_pair(const Vector<From, 2>& pair) {
  return {cast<To, rule>(pair[0]), cast<To, rule>(pair[1])};
}

}  // namespace ck_bquant
