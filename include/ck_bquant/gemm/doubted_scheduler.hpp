// The persistent scheduler, less the tiles whose weights all fit fp16; see numeric/fp16_window.hpp.
#pragma once

#include "ck_bquant/gemm/scheduler.hpp"
#include "ck_bquant/numeric/fp16_window.hpp"

namespace ck_bquant {

// The pipeline waits for the previous kernel before it makes this.
template <auto policy, int width>
class DoubtedScheduler {
  using Tiles = PersistentScheduler<policy, width>;
  static_assert(fp16_window::doubted_outputs % width == 0 && width == policy.tile.n);

 public:
  static constexpr bool is_grouped = false;

  struct Args {
    const u8* flags;
    typename Tiles::Args tiles;
  };

  CK_DEVICE DoubtedScheduler(const GemmArgs& gemm, const Args& args) : flags(args.flags), tiles(gemm, args.tiles) {
    skip();
  }

  CK_DEVICE bool done() const { return tiles.done(); }
  CK_DEVICE void advance() { tiles.advance(), skip(); }
  CK_DEVICE Work work() const { return tiles.work(); }

 private:
  CK_DEVICE void skip() {
    while (!tiles.done() && !flags[u32(tiles.work().n) / fp16_window::doubted_outputs]) tiles.advance();
  }

  const u8* flags;
  Tiles tiles;
};

}  // namespace ck_bquant
