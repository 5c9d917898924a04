// The preshuffled order of codes that share bytes; ck_bquant/gpu/gemm/shuffle.py writes it.
//
// Each slab is one row of bytes. In it, every 64 of K hold 16 bytes for each lane: a word for each step. Nibble r of
// the word is the first code of WeightFragment register r, and nibble 4 + r is the second, so one shift makes a
// code pair. N is padded to a slab, and K to 64.
//
// Codes of two and three bits have the same words, squeezed into fewer. Those of five and six are squeezed from bytes,
// two words for each step: byte r % 2 of word r / 2 is the first code of register r, and byte 2 + r % 2 the second.
#pragma once

#include "ck_bquant/numeric/packing.hpp"
#include "ck_bquant/tile/fragment.hpp"
#include "ck_bquant/tile/tensor_view.hpp"

namespace ck_bquant::shuffle {

inline constexpr int lanes = 32;
inline constexpr int unit_steps = 4;
inline constexpr int unit_k = unit_steps * step_k;

// A lane's codes for 64 of K.
template <class Element>
using Unit = Vector<u32, Element::bits>;

// For four-bit codes.
CK_HOST_DEVICE constexpr i64 word_offset(u32 step, u32 lane) {
  return (i64(step / unit_steps) * lanes + lane) * unit_steps * 4 + step % unit_steps * 4;
}

template <class Element>
CK_HOST_DEVICE constexpr i64 unit_offset(u32 unit, u32 lane) {
  return (i64(unit) * lanes + lane) * sizeof(Unit<Element>);
}

// The code pair of a register, in one of a unit's steps.
template <class Element>
CK_HOST_DEVICE u32 squeezed_pair(const Unit<Element>& unit, int step, int r) {
  const auto word = [&](int index) { return unsqueezed<Element>([&](int i) { return unit[i]; }, index); };
  return shares_bytes<FieldOf<Element>> ? word(step) >> r / 2 * 8 : word(2 * step + r / 2) >> r % 2 * 8;
}

// Where a lane's word starts within its slab and step, and where each nibble lies from there.
CK_HOST_DEVICE constexpr Coordinate word_origin(int lane) { return {lane / 4 * 2, lane % 4 * 2}; }
CK_HOST_DEVICE constexpr int lane_of(Coordinate origin) { return origin.row % slab_rows * 2 + origin.k % step_k / 2; }
CK_HOST_DEVICE constexpr Coordinate nibble_offset(int nibble) { return {nibble % 2, nibble / 2 % 2 * 8 + nibble / 4}; }

}  // namespace ck_bquant::shuffle
