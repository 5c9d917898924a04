// How a wave's lanes share the operands of a matrix instruction.
//
// Weights are the instruction's 16-row operand and tokens its 8-column one, so a small M wastes little and each
// weight is decoded once. A slab is 16 weight rows, and a step is 16 of K. The instruction gives a lane its rows
// g and g + 8; all loaders feed those from two adjacent weight rows, so that a lane's outputs are adjacent too.
#pragma once

#include "ck_bquant/arch/arch.hpp"

namespace ck_bquant {

inline constexpr int slab_rows = 16;
inline constexpr int step_k = 16;
inline constexpr int fragment_tokens = 8;

// Lanes come in quads, which share their rows.
#if defined(CK_CDNA)
// MFMA spreads K over a wave's quarters, and a wave holds two slabs; see SlabAtom.
CK_DEVICE u32 quad_index() { return u32(arch::lane_index()) % 8; }
CK_DEVICE u32 index_in_quad() { return u32(arch::lane_index()) / 16; }
CK_DEVICE u32 lane_in_slab() { return 4 * quad_index() + index_in_quad(); }
#else
CK_DEVICE u32 quad_index() { return u32(arch::lane_index()) / 4; }
CK_DEVICE u32 index_in_quad() { return u32(arch::lane_index()) % 4; }
CK_DEVICE u32 lane_in_slab() { return arch::lane_index(); }
#endif

// One step of a slab. With t = index_in_quad(), register r holds k = 8 * (r / 2) + 2t and the next, of the lane's
// row r % 2.
using WeightFragment = Vector<u32, 4>;

// Sums for a slab and 8 tokens. Element e belongs to the lane's row e / 2 and to token 2t + e % 2.
using Accumulator = Vector<float, 4>;

// total += part x the scale of its row.
CK_DEVICE void add_scaled(Accumulator& total, const Accumulator& part, float even_row, float odd_row) {
  CK_UNROLL
  for (int e = 0; e < 4; ++e) total[e] += part[e] * (e < 2 ? even_row : odd_row);
}

// The same with a scale for each token too. The two scales meet first, as either may be extreme without the other.
CK_DEVICE void add_scaled(Accumulator& total, const Accumulator& part, float even_row, float odd_row,
                          Vector<float, 2> tokens) {
  CK_UNROLL
  for (int e = 0; e < 4; ++e) total[e] += part[e] * ((e < 2 ? even_row : odd_row) * tokens[e % 2]);
}

CK_DEVICE void add(Accumulator& total, const Accumulator& part) { add_scaled(total, part, 1, 1); }

}  // namespace ck_bquant
