// Scaled weights in fp16, which lacks the range for some.
//
// Times `factor`, weights from 2^-25 up to 32 keep all of its precision, and those of trained models lie there. Any
// other casts doubt on a few outputs, which a second kernel computes again. Doubts depend on the weights alone.
#pragma once

#include "ck_bquant/numeric/packed.hpp"

namespace ck_bquant::fp16_window {

inline constexpr float factor = 2048;
inline constexpr int doubted_outputs = 64;  // that share a flag

// Whether `kept` is further from `weight` than rounding alone would take it. Infinity and NaN are kept as they are.
CK_DEVICE bool loses(fp16 kept, float weight) {
  const auto magnitude = [](float value) { return bit_cast<float>(bit_cast<u32>(value) & 0x7fffffff); };
  return magnitude(widen(kept) * (1 / factor) - weight) > magnitude(weight) * (1.0f / (2 << fp16::mantissa_bits));
}

}  // namespace ck_bquant::fp16_window
