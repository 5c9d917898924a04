// Quantizes one block to FP8, bit for bit as ck_bquant/scaling.py and quantization.py do.
#pragma once

#include "ck_bquant/numeric/packed.hpp"

namespace ck_bquant {

// Blocks of `size` neighbours in a row. `round_up` is scale_rounding="rceil", which concerns e8m0 scales only.
template <class ElementType, int size, class ScaleType, bool round_up = true>
struct Scheme {
  using Element = ElementType;
  using Scale = ScaleType;
  static constexpr int block_size = size;
  static constexpr bool rounds_up = round_up;
  static_assert(is_same<Scale, fp32> || is_same<Scale, e8m0>);
};

template <class S>
class BlockQuantizer {
  using Element = typename S::Element;
  static constexpr bool is_power_of_two = is_same<typename S::Scale, e8m0>;

 public:
  typename S::Scale scale;

  // `amax` is the block's largest magnitude, or NaN.
  CK_DEVICE explicit BlockQuantizer(float amax) : is_finite(bit_cast<u32>(amax) < fp32_infinity_bits) {
    const float largest = to_float(Element{Element::largest_code});
    if constexpr (is_power_of_two) {
      // With the mantissa's complement added, the exponent goes up exactly where the mantissa exceeds `largest`'s.
      const int rounding = S::rounds_up ? mantissa_mask - (bit_cast<u32>(largest) & mantissa_mask) : 0;
      const int exponent =
          max(0, int((bit_cast<u32>(amax) + rounding) >> 23) - int(bit_cast<u32>(largest) >> 23) + 127);
      scale = {u8(is_finite ? exponent : 255)};
      reciprocal = power_of_two(127 - exponent);
    } else {
      scale = amax == 0 ? 1 : amax / largest;
      // Near the subnormals, neither the reciprocal nor the remainder that encode() needs would be exact.
      boost = scale < power_of_two(-60) ? power_of_two(64) : 1;
      if (scale < power_of_two(-126) && scale * boost * largest < amax * boost * (1 - power_of_two(-23))) {
        scale = bit_cast<float>(bit_cast<u32>(scale) + 1);
      }
      divisor = scale * boost;
      reciprocal = 1 / divisor;
      if (!is_finite) scale = bit_cast<float>(fp32_nan_bits);
    }
  }

  // A block that is not finite gets zeros, and says so by its scale.
  template <int count>
  CK_DEVICE Vector<u32, count / 4> encode(Vector<float, count> values) const {
    if (!is_power_of_two && boost != 1) {
      CK_UNROLL
      for (int i = 0; i < count; ++i) values[i] *= boost;
    }
    Vector<u32, count / 4> codes;
    CK_UNROLL
    for (int i = 0; i < count; i += 4) {
      const u32 low = arch::pack_fp8_pair<Element>(divided(values[i]), divided(values[i + 1]));
      const u32 high = arch::pack_fp8_pair<Element>(divided(values[i + 2]), divided(values[i + 3]));
      codes[i / 4] = is_finite ? low | high << 16 : 0;
    }
    return codes;
  }

 private:
  static constexpr u32 mantissa_mask = (1 << 23) - 1;

  // One Newton step makes the product a correctly rounded quotient. 16-bit inputs often land on a tie.
  CK_DEVICE float divided(float value) const {
    const float quotient = value * reciprocal;
    if constexpr (is_power_of_two) return quotient;
    return arch::fused_multiply_add(-arch::fused_multiply_add(quotient, divisor, -value), reciprocal, quotient);
  }

  bool is_finite;
  float reciprocal, divisor = 1, boost = 1;
};

template <class S, int count>
struct QuantizedPiece {
  Vector<u32, count / 4> codes;
  typename S::Scale scale;
};

// Quantizes a lane's `count` bf16 or fp16 values, given as pairs. Neighbouring lanes hold the rest of their block, and
// all lanes of the wave call this together.
template <class S, class T, int count>
CK_DEVICE QuantizedPiece<S, count> quantize_piece(const Vector<u32, count / 2>& pairs) {
  // As integers, magnitudes keep their order and NaN comes out on top.
  u32 largest = 0;
  CK_UNROLL
  for (int i = 0; i < count / 2; ++i) largest = arch::max_halves(largest, pairs[i] & both_halves(0x7fff));
  CK_UNROLL
  for (int mask = 1; mask < S::block_size / count; mask *= 2)
    largest = arch::max_halves(largest, arch::value_of_xor_lane(largest, mask));
  const BlockQuantizer<S> quantizer(widen(T{u16(max(largest >> 16, largest & 0xffff))}));

  Vector<float, count> values;
  CK_UNROLL
  for (int i = 0; i < count; ++i) values[i] = widen(T{u16(pairs[i / 2] >> i % 2 * 16)});
  return {quantizer.encode(values), quantizer.scale};
}

}  // namespace ck_bquant
