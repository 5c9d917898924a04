// Scales as bf16 terms, so that one matrix instruction gives each lane the products of its rows' and tokens' scales.
//
// Multiplying them itself would cost a lane an instruction for each sum, and dozens of loads.
#pragma once

#include "ck_bquant/numeric/packed.hpp"
#include "ck_bquant/tile/fragment.hpp"

namespace ck_bquant::hopper {

// Pairs of bf16. Summed over the words, (a row's pair, added up) x (a token's pair, added up) is the product of their
// scales. The instruction reads a token's words twice, and so meets one half of each of the row's pairs at a time.
using ScaleTerms = Vector<u32, 4>;

// scale = head + tail / 2^boost, exactly, where each is the sum of a pair.
class SplitScale {
 public:
  // Scales that are `narrow` have no more bits than bf16.
  CK_DEVICE SplitScale(float scale, bool narrow) {
    const float rest = narrow ? 0 : beyond_bf16(scale), boosted = beyond_bf16(rest) * power_of_two(boost);
    head = upper_halves(scale, rest);
    tail = narrow ? 0 : upper_halves(boosted, beyond_bf16(boosted));
  }

  CK_DEVICE ScaleTerms of_token() const { return {head, for_the_other_tail(), tail, 0}; }
  CK_DEVICE ScaleTerms of_row() const { return {head, tail, for_the_other_tail(), 0}; }

 private:
  // It lets bf16 hold fp32's smallest subnormal. A head leaves less than 2^-15 of a scale, so nothing overflows.
  static constexpr int boost = 16;

  static CK_DEVICE float beyond_bf16(float value) { return value - bit_cast<float>(bit_cast<u32>(value) & 0xffff0000); }
  static CK_DEVICE u32 upper_halves(float first, float second) {
    return arch::permute_bytes(bit_cast<u32>(first), bit_cast<u32>(second), 0x7632);
  }
  CK_DEVICE u32 for_the_other_tail() const { return multiply_pairs<bf16>(head, power_of_two_pair<bf16>(-boost)); }

  u32 head, tail;
};

// The instruction's operand for a lane's two rows.
CK_DEVICE WeightFragment fragment_of(const ScaleTerms& first_row, const ScaleTerms& second_row) {
  const u32 words[] = {first_row[index_in_quad()], second_row[index_in_quad()]};
  WeightFragment fragment;
  CK_UNROLL
  for (int r = 0; r < 4; ++r) fragment[r] = arch::permute_bytes(words[r % 2], 0, r < 2 ? 0x1010 : 0x3232);
  return fragment;
}

}  // namespace ck_bquant::hopper
