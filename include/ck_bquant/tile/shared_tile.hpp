// A tile in shared memory, in the form that tensor copies write and wgmma reads.
#pragma once

#include "ck_bquant/arch/arch.hpp"

namespace ck_bquant {

// Rows are cut into panels of at most 128 bytes, stored one after another. Within a panel, 16-byte chunks trade
// places from row to row, so that the same chunk of eight rows covers all banks.
template <int row_count, int bytes_per_row, bool swizzled = true>
struct SharedTile {
  static constexpr int rows = row_count;
  static constexpr int row_bytes = bytes_per_row;
  static constexpr int bytes = rows * row_bytes;
  static constexpr int panel_width = swizzled ? gcd(row_bytes, 128) : row_bytes;

  static CK_HOST_DEVICE constexpr u32 offset(u32 row, u32 byte) {
    const u32 swizzle = swizzled ? row * panel_width / 128 % (panel_width / 16) * 16 : 0;
    return (byte / panel_width * rows + row) * panel_width + (byte % panel_width ^ swizzle);
  }

  // The offset of a sum of two places, given theirs; the rows must add without a carry, and so must the bytes.
  // With a lane's part in `first` and a constant in `second`, many accesses share a few registers; a 64-bit sum
  // cannot wrap, so the rest of the constant goes into the instruction.
  static CK_HOST_DEVICE constexpr u64 sum(u32 first, u32 second) {
    constexpr u32 swizzled_bits = swizzled ? panel_width - 16 : 0;
    return u64(first ^ (second & swizzled_bits)) + (second & ~swizzled_bits);
  }
};

}  // namespace ck_bquant
