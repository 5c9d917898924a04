// Stream-K. Tiles come in PersistentScheduler's order, and the first ones are whole. Those that would leave the last
// round part-filled are laid end to end along K and cut into equal shares, each of which is shorter than a tile.
//
// A share's piece of a tile is a part. Parts go to memory in fp32, and a second kernel adds each tile's in order.
#pragma once

#include "ck_bquant/gemm/scheduler.hpp"

namespace ck_bquant {

template <auto policy, int width>
class StreamScheduler {
  using Order = PersistentScheduler<policy, width>;

 public:
  static constexpr bool is_grouped = false;

  // Depths count tiles of K.
  struct Args {
    void* parts;
    typename Order::Args order;
    u32 whole_tiles, shared_depth;
    Divisor tile_depth, share_depth;
  };

  // The parts of a shared tile are neighbours.
  struct Parts {
    u32 first, end;
  };

  static CK_DEVICE Work shared_tile(const GemmArgs& gemm, const Args& args, u32 tile) {
    return Order(gemm, args.order, args.whole_tiles + tile).work();
  }
  static CK_DEVICE Parts parts_of(const Args& args, u32 tile) {
    const u32 depth = args.tile_depth.value;
    return {tile + args.share_depth.quotient_of(tile * depth),
            tile + args.share_depth.quotient_of(tile * depth + depth - 1) + 1};
  }

  CK_DEVICE StreamScheduler(const GemmArgs& gemm, const Args& args) : gemm(gemm), args(args) {
    take(arch::block_index());
  }

  CK_DEVICE bool is_part() const { return index >= args.whole_tiles; }
  CK_DEVICE u32 part() const { return share() + tile(); }
  CK_DEVICE bool done() const { return is_part() && depth >= args.shared_depth; }

  CK_DEVICE void advance() {
    if (is_part() && piece_end() < share_end()) {
      depth = piece_end();
    } else {
      take(index + arch::block_count());
    }
  }

  CK_DEVICE Work work() const {
    Work work = Order(gemm, args.order, is_part() ? args.whole_tiles + tile() : index).work();
    if (is_part()) {
      const u32 start = tile() * args.tile_depth.value;
      work.k = (depth - start) * policy.tile.k;
      work.k_end = min<u32>(gemm.k, (piece_end() - start) * policy.tile.k);
    }
    return work;
  }

 private:
  CK_DEVICE void take(u32 next) {
    index = next;
    depth = min<u64>(u64(share()) * args.share_depth.value, args.shared_depth);
  }
  CK_DEVICE u32 share() const { return index - args.whole_tiles; }
  CK_DEVICE u32 tile() const { return args.tile_depth.quotient_of(depth); }
  CK_DEVICE u32 share_end() const { return min((share() + 1) * args.share_depth.value, args.shared_depth); }
  CK_DEVICE u32 piece_end() const { return min((tile() + 1) * args.tile_depth.value, share_end()); }

  const GemmArgs& gemm;
  const Args& args;
  u32 index, depth;
};

}  // namespace ck_bquant
