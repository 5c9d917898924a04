// A window that one wave slides along the rows of a matrix, copying each position into shared memory.
#pragma once

#include "ck_bquant/tile/shared_tile.hpp"

namespace ck_bquant {

// Rows start on 16 bytes, and their length is a multiple of 16.
struct ByteMatrix {
  const u8* first;
  i64 pitch;
  int rows;
  i64 row_bytes;
};

template <class Tile>
class TileWindow {
  static constexpr u32 chunks_per_row = Tile::row_bytes / 16;
  // A row whose chunks do not divide among the lanes takes whole turns, in the last of which some lanes rest.
  static constexpr u32 lanes_per_row = arch::wave_size % chunks_per_row == 0
                                           ? chunks_per_row
                                           : ceil_div<u32>(chunks_per_row, arch::wave_size) * arch::wave_size;

 public:
  TileWindow() = default;

  CK_DEVICE TileWindow(const ByteMatrix& matrix, int first_tile)
      : source(matrix.first + lane_row() * matrix.pitch + lane_chunk() * 16),
        pitch(matrix.pitch),
        rows_left(min(matrix.rows, Tile::rows) - lane_row()),
        chunks_left(int(matrix.row_bytes / 16) - lane_chunk()) {
    slide(first_tile);
    // Left alone, the compiler redoes this arithmetic at every copy.
    arch::pin(source);
    arch::pin(chunks_left);
  }

  CK_DEVICE void slide(int tiles) {
    source += tiles * Tile::row_bytes;
    chunks_left -= tiles * int(chunks_per_row);
  }

  // Past the end of a row the tile gets zeros. Rows past the last are left as they were.
  CK_DEVICE void copy_async(u8* tile) const {
    CK_UNROLL
    for (u32 first = 0; first < Tile::rows * lanes_per_row; first += arch::wave_size) {
      const int row = first / lanes_per_row, chunk = first % lanes_per_row;
      if (row >= rows_left) continue;
      if (lanes_per_row != chunks_per_row && chunk + lane_chunk() >= int(chunks_per_row)) continue;
      arch::copy_async(tile + Tile::sum(Tile::offset(lane_row(), lane_chunk() * 16), Tile::offset(row, chunk * 16)),
                       source + row * pitch + chunk * 16, chunk < chunks_left);
    }
  }

 private:
  static CK_DEVICE int lane_row() { return u32(arch::lane_index()) / lanes_per_row; }
  static CK_DEVICE int lane_chunk() { return u32(arch::lane_index()) % lanes_per_row; }

  const u8* source;
  i64 pitch;
  int rows_left, chunks_left;
};

}  // namespace ck_bquant
