// Element, scale and activation types, and their scalar conversions, for host and device.
#pragma once

#include "ck_bquant/core.hpp"

namespace ck_bquant {

// What a small float format does with its top exponent and with negative zero.
enum class Specials {
  ieee,      // the top exponent holds infinity and NaN
  nan_only,  // the largest magnitude is NaN
  fnuz,      // negative zero is NaN
  none,
};

template <int exponent_width, int mantissa_width, int exponent_bias, Specials special_values>
struct SmallFloat {
  static constexpr int exponent_bits = exponent_width;
  static constexpr int mantissa_bits = mantissa_width;
  static constexpr int bias = exponent_bias;
  static constexpr Specials specials = special_values;
  static constexpr int bits = 1 + exponent_bits + mantissa_bits;
  static constexpr u32 largest_code =
      (1u << (bits - 1)) - 1 - (specials == Specials::ieee ? 1 << mantissa_bits : specials == Specials::nan_only);
  static constexpr bool is_integer = false;
  static constexpr bool high_nibble_first = false;

  conditional<(bits > 8), u16, u8> code;
};

// Codes that stand for code - zero.
template <int width, bool even_index_is_high = false>
struct OffsetInteger {
  static constexpr int bits = width;
  static constexpr bool is_integer = true;
  static constexpr bool high_nibble_first = even_index_is_high;
  static constexpr int default_zero = 1 << (bits - 1);

  u8 code;
};

struct int8 {
  static constexpr int bits = 8;
  static constexpr bool is_integer = true;
  static constexpr bool high_nibble_first = false;

  u8 code;
};

// Sixteen quantiles of the normal distribution. Unlike all other elements, they are not exact in 16 bits.
struct nf4 {
  static constexpr int bits = 4;
  static constexpr bool is_integer = false;
  static constexpr bool high_nibble_first = false;

  u8 code;
};

// 2^(code - 127); 255 is NaN.
struct e8m0 {
  u8 code;
};

using fp32 = float;
using bf16 = SmallFloat<8, 7, 127, Specials::ieee>;
using fp16 = SmallFloat<5, 10, 15, Specials::ieee>;
using e4m3 = SmallFloat<4, 3, 7, Specials::nan_only>;
using e5m2 = SmallFloat<5, 2, 15, Specials::ieee>;
using e4m3fnuz = SmallFloat<4, 3, 8, Specials::fnuz>;
using e5m2fnuz = SmallFloat<5, 2, 16, Specials::fnuz>;
using e2m1 = SmallFloat<2, 1, 1, Specials::none>;
using int2 = OffsetInteger<2>;
using int3 = OffsetInteger<3>;
using int4 = OffsetInteger<4>;
using pk_int4 = OffsetInteger<4, true>;
using int5 = OffsetInteger<5>;
using int6 = OffsetInteger<6>;
using uint8 = OffsetInteger<8>;

// Every element, by its name in ck_bquant/formats/elements.py.
#define CK_FOR_EACH_ELEMENT(EACH) \
  EACH(int4)                      \
  EACH(pk_int4)                   \
  EACH(e2m1)                      \
  EACH(int8)                      \
  EACH(e4m3) EACH(e5m2) EACH(e4m3fnuz) EACH(e5m2fnuz) EACH(int2) EACH(int3) EACH(int5) EACH(int6) EACH(uint8) EACH(nf4)

inline constexpr u32 fp32_infinity_bits = 0x7f800000;
inline constexpr u32 fp32_nan_bits = 0x7fc00000;

CK_HOST_DEVICE float power_of_two(int exponent) { return bit_cast<float>(u32(127 + exponent) << 23); }

CK_HOST_DEVICE float to_float(float value) { return value; }
CK_HOST_DEVICE float to_float(bf16 value) { return bit_cast<float>(u32(value.code) << 16); }
CK_HOST_DEVICE float to_float(int8 value) { return static_cast<signed char>(value.code); }

CK_HOST_DEVICE constexpr Vector<float, 16> nf4_values() {
  return {-1.f,
          -0.6961928009986877f,
          -0.5250730514526367f,
          -0.39491748809814453f,
          -0.28444138169288635f,
          -0.18477343022823334f,
          -0.09105003625154495f,
          0.f,
          0.07958029955625534f,
          0.16093020141124725f,
          0.24611230194568634f,
          0.33791524171829224f,
          0.44070982933044434f,
          0.5626170039176941f,
          0.7229568362236023f,
          1.f};
}

CK_HOST_DEVICE float to_float(nf4 value) {
  static constexpr Vector<float, 16> values = nf4_values();
  return values[value.code];
}

template <int bits, bool high_first>
CK_HOST_DEVICE float to_float(OffsetInteger<bits, high_first> value) {
  return float(value.code - value.default_zero);
}

CK_HOST_DEVICE float to_float(e8m0 value) {
  constexpr u32 subnormal_two_to_minus_127 = 0x00400000;
  if (value.code == 0) return bit_cast<float>(subnormal_two_to_minus_127);
  return bit_cast<float>(value.code == 255 ? fp32_nan_bits : u32(value.code) << 23);
}

template <int exponent_bits, int mantissa_bits, int bias, Specials specials>
CK_HOST_DEVICE float to_float(SmallFloat<exponent_bits, mantissa_bits, bias, specials> value) {
  constexpr u32 sign_bit = 1u << (exponent_bits + mantissa_bits);
  constexpr u32 top_exponent = sign_bit - (1u << mantissa_bits);
  const u32 magnitude = value.code & (sign_bit - 1);

  u32 result = (magnitude << (23 - mantissa_bits)) + (u32(127 - bias) << 23);
  if (magnitude >> mantissa_bits == 0) {
    // A subnormal has no implicit one. Subtracting it needs no subnormal fp32, which hosts may flush.
    result = bit_cast<u32>(bit_cast<float>(result + (1u << 23)) - power_of_two(1 - bias));
  }
  if (specials == Specials::ieee && magnitude >= top_exponent) {
    result = magnitude == top_exponent ? fp32_infinity_bits : fp32_nan_bits;
  }
  if (specials == Specials::nan_only && magnitude == sign_bit - 1) result = fp32_nan_bits;
  if (specials == Specials::fnuz && value.code == sign_bit) result = fp32_nan_bits;
  return bit_cast<float>(result | (value.code & sign_bit ? 0x80000000u : 0));
}

// Rounds to nearest even. Overflow gives infinity, unless `saturate` or T has none; NaN stays NaN.
template <class T, bool saturate = false>
CK_HOST_DEVICE T from_float(float value) {
  if constexpr (is_same<T, float>) {
    return value;
  } else {
    static_assert(T::specials != Specials::none, "NaN needs a code");
    constexpr int dropped = 23 - T::mantissa_bits;
    constexpr u32 sign_bit = 1u << (T::bits - 1);
    constexpr u32 ceiling = T::largest_code + (T::specials == Specials::ieee && !saturate);
    constexpr u32 rebias = u32(127 - T::bias) << 23;
    const u32 magnitude = bit_cast<u32>(value) & 0x7fffffff;

    u32 code;
    if (magnitude > fp32_infinity_bits) {
      code = T::specials == Specials::fnuz ? sign_bit : sign_bit - 1;
    } else if (rebias != 0 && magnitude < rebias + (1u << 23)) {
      // Adding a number whose last place is T's smallest subnormal lets the adder round.
      const float anchor = power_of_two(1 - T::bias + dropped);
      code = bit_cast<u32>(bit_cast<float>(magnitude) + anchor) - bit_cast<u32>(anchor);
    } else {
      const u32 half_to_even = (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
      code = min((magnitude - rebias + half_to_even) >> dropped, ceiling);
    }
    const bool is_negative = bit_cast<u32>(value) >> 31 && (T::specials != Specials::fnuz || code != 0);
    return {static_cast<decltype(T::code)>(is_negative ? code | sign_bit : code)};
  }
}

}  // namespace ck_bquant
