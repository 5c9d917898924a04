// Scales as bf16 terms, so that one matrix instruction gives each lane the products of its rows' and tokens' scales.
//
// Multiplying them itself would cost a lane an instruction for each sum, and dozens of loads.
#pragma once

#include "ck_bquant/numeric/packed.hpp"

namespace ck_bquant::hopper {

// Eight bf16 values. The dot product of a row's and a token's is the product of their scales, to about 21 bits.
using ScaleTerms = Vector<u32, 4>;

// scale = head + middle + tail / 2^boost. The boost lets bf16 hold what is left of a subnormal scale.
class SplitScale {
 public:
  // Scales that are `narrow` have no more bits than bf16.
  CK_DEVICE SplitScale(float scale, bool narrow) {
    const float rest = narrow ? 0 : scale - truncated(scale);
    head_and_middle = arch::permute_bytes(bit_cast<u32>(scale), bit_cast<u32>(rest), 0x7632);
    const float tail = (rest - truncated(rest)) * power_of_two(boost);
    tails = narrow ? 0 : arch::pack_pair<bf16>(tail, tail);
  }

  CK_DEVICE ScaleTerms of_token() const { return {head_and_middle, head_and_middle, tails, for_the_other_tail()}; }
  CK_DEVICE ScaleTerms of_row() const {
    return {arch::permute_bytes(head_and_middle, 0, 0x1010), arch::permute_bytes(head_and_middle, 0, 0x3232),
            for_the_other_tail(), tails};
  }

 private:
  static constexpr int boost = 14;  // two truncations leave less than 2^-14 of a normal scale, so it cannot overflow

  static CK_DEVICE float truncated(float value) { return bit_cast<float>(bit_cast<u32>(value) & 0xffff0000); }
  CK_DEVICE u32 for_the_other_tail() const {
    return multiply_pairs<bf16>(head_and_middle, power_of_two_pair<bf16>(-boost));
  }

  u32 head_and_middle, tails;
};

}  // namespace ck_bquant::hopper
