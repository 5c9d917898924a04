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
  static constexpr int panels = row_bytes / panel_width;

  static CK_HOST_DEVICE constexpr u32 offset(u32 row, u32 byte) {
    const u32 swizzle = swizzled ? row * panel_width / 128 % (panel_width / 16) * 16 : 0;
    return (byte / panel_width * rows + row) * panel_width + (byte % panel_width ^ swizzle);
  }
};

}  // namespace ck_bquant
