// A window that a whole block slides along the rows of a matrix, or down them, copying each position into shared
// memory.
//
// A position is a start() for each copy, other work, and finish(). Where the GPU has asynchronous copies, they carry
// the bytes, and the caller commits and awaits them. Elsewhere, and where the bytes are converted, they wait in
// registers until finish().
#pragma once

#include "ck_bquant/tile/tile_window.hpp"

namespace ck_bquant {

// `count` tiles that continue each other's rows.
template <class Tile, int count>
struct TilesInARow {
  static constexpr int rows = Tile::rows, row_bytes = count * Tile::row_bytes, bytes = count * Tile::bytes;
  // Any power of two up to this lies within one tile, or spans whole ones.
  static constexpr int even_bytes = Tile::row_bytes & (Tile::row_bytes - 1) ? Tile::row_bytes : row_bytes;

  static CK_HOST_DEVICE constexpr u32 offset(u32 row, u32 byte) {
    return byte / Tile::row_bytes * Tile::bytes + Tile::offset(row, byte % Tile::row_bytes);
  }
  static CK_HOST_DEVICE constexpr u64 sum(u32 first, u32 second) { return Tile::sum(first, second); }
};

using Chunk = Vector<u32, 4>;

struct Unconverted {
  static constexpr int growth = 1;
  static CK_DEVICE Vector<Chunk, 1> convert(const Chunk& chunk) { return {chunk}; }
};

template <class Tiles, int threads, class Conversion = Unconverted, bool slides_down = false>
class BlockWindow {
  static constexpr int growth = Conversion::growth, chunks_per_row = Tiles::row_bytes / 16 / growth;
  static constexpr bool is_asynchronous = arch::has_asynchronous_copies && is_same<Conversion, Unconverted>;

  // At least a cache line's worth. A thread's further copies in the same row need no address of their own.
  static constexpr int row_threads = [] {
    int count = 8;
    while (2 * count * Tiles::rows <= threads) count *= 2;
    return gcd(gcd(count, threads), Tiles::even_bytes / 16 / growth);
  }();
  static constexpr int pass_rows = threads / row_threads, columns = chunks_per_row / row_threads;

 public:
  static constexpr int copies = ceil_div(Tiles::rows, pass_rows) * columns;  // of each thread

  BlockWindow() = default;

  CK_DEVICE BlockWindow(const ByteMatrix& matrix, u32 thread)
      : thread(thread),
        source(matrix.first + own_row() * matrix.pitch + own_chunk() * 16),
        pitch(matrix.pitch),
        rows_left(matrix.rows - own_row()),
        chunks_left(int(matrix.row_bytes / 16) - own_chunk()) {
    // Left alone, the compiler redoes this arithmetic at every copy.
    arch::pin(source);
    arch::pin(chunks_left);
  }

  // Past the matrix the tiles get zeros.
  CK_DEVICE void start(u8* tiles, int copy) {
    const int pass = copy / columns, chunk = copy % columns * row_threads;
    const bool is_inside = pass * pass_rows < rows_left && chunk < chunks_left;
    const u8* from = source + pass * (pass_rows * pitch) + chunk * 16;
    if constexpr (is_asynchronous) {
      if (has_place(copy)) arch::copy_async(tiles + place(copy, 0), from, is_inside);
    } else {
      waiting[copy] = {};
      if (is_inside && has_place(copy)) waiting[copy] = view_as<Chunk>(from);
    }
  }

  // Also moves the window on.
  CK_DEVICE void finish(u8* tiles) {
    if constexpr (!is_asynchronous) {
      CK_UNROLL
      for (int i = 0; i < copies; ++i) {
        const auto converted = Conversion::convert(waiting[i]);
        CK_UNROLL
        for (int piece = 0; piece < growth; ++piece) {
          if (has_place(i)) view_as<Chunk>(tiles + place(i, piece)) = converted[piece];
        }
      }
    }
    if constexpr (slides_down) {
      source += Tiles::rows * pitch;
      rows_left -= Tiles::rows;
    } else {
      source += chunks_per_row * 16;
      chunks_left -= chunks_per_row;
    }
  }

 private:
  CK_DEVICE int own_row() const { return thread / row_threads; }
  CK_DEVICE int own_chunk() const { return thread % row_threads; }

  CK_DEVICE bool has_place(int copy) const {
    const int rows_from_here = Tiles::rows - copy / columns * pass_rows;
    return rows_from_here >= pass_rows || own_row() < rows_from_here;
  }

  CK_DEVICE u64 place(int copy, int piece) const {
    const u32 row = copy / columns * pass_rows, byte = (copy % columns * row_threads * growth + piece) * 16;
    const u32 uneven_rows = row % 8;  // only whole eights add without a carry into the swizzle
    return Tiles::sum(Tiles::offset(own_row() + uneven_rows, own_chunk() * growth * 16),
                      Tiles::offset(row - uneven_rows, byte));
  }

  u32 thread;
  const u8* source;
  i64 pitch;
  int rows_left, chunks_left;
  Chunk waiting[is_asynchronous ? 1 : copies];
};

}  // namespace ck_bquant
