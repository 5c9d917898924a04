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

// The part of a byte matrix that a tile covers. Rows start on 16 bytes.
struct TileWindow {
  const u8* first;
  i64 pitch;
  int rows;       // from `first` to the end of the matrix
  i64 row_bytes;  // likewise
};

// One wave starts copying `window`, `skip` bytes along its rows, into a Tile. What lies outside becomes zero.
template <class Tile>
CK_DEVICE void copy_tile_async(u8* tile, const TileWindow& window, i64 skip) {
  constexpr u32 chunks_per_row = Tile::row_bytes / 16;
  constexpr u32 chunks = Tile::rows * chunks_per_row;
  static_assert(chunks_per_row % arch::wave_size == 0 || arch::wave_size % chunks_per_row == 0);
  const u32 lane = arch::lane_index();
  const int lane_row = lane / chunks_per_row, lane_byte = lane % chunks_per_row * 16;
  const u8* source = window.first + lane_row * window.pitch + lane_byte + skip;
  const int bytes_left = int(min<i64>(window.row_bytes - skip, Tile::row_bytes)) - lane_byte;
  const bool is_whole = window.rows >= Tile::rows && window.row_bytes - skip >= Tile::row_bytes;

  const auto copy_chunks = [&](auto size_of) {
    CK_UNROLL
    for (u32 chunk = 0; chunk < chunks; chunk += arch::wave_size) {
      const int row = chunk / chunks_per_row, byte = chunk % chunks_per_row * 16;
      if (chunks - chunk < arch::wave_size && lane >= chunks - chunk) break;
      arch::copy_async(tile + Tile::offset(lane_row + row, lane_byte + byte), source + row * window.pitch + byte,
                       size_of(row, byte));
    }
  };
  // A size known at compile time saves several instructions on each copy.
  if (is_whole) {
    copy_chunks([](int, int) { return 16; });
  } else {
    copy_chunks(
        [&](int row, int byte) { return lane_row + row < window.rows ? max(0, min(16, bytes_left - byte)) : 0; });
  }
}

}  // namespace ck_bquant
