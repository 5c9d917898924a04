// Schedulers: which part of the problem each block computes.
#pragma once

#include "ck_bquant/gemm/problem.hpp"
#include "ck_bquant/tile/fragment.hpp"

namespace ck_bquant {

// Outputs from (m, n) on, short of m_end and n_end and within one tile, summed from k to k_end.
struct Work {
  int m, m_end;
  int n, n_end;
  int k, k_end;
};

// Each cluster takes every n-th tile. Tiles run down a band of `raster` tiles of M before they move along N, so that
// the band of A stays in L2 while the weights stream past.
template <Policy policy>
class PersistentScheduler {
 public:
  CK_DEVICE explicit PersistentScheduler(const GemmArgs& args)
      : args(args),
        m_tiles(ceil_div<u32>(args.m, policy.tile.m)),
        n_tiles(ceil_div<u32>(args.n, policy.tile.n * policy.multicast)),
        index(u32(arch::block_index()) / cluster) {}

  CK_DEVICE bool done() const { return index >= m_tiles * n_tiles; }
  CK_DEVICE void advance() { index += u32(arch::block_count()) / cluster; }

  CK_DEVICE Work work() const {
    const u32 rank = u32(arch::block_index()) % cluster;
    u32 m_tile = 0, n_tile = index;
    if (m_tiles > 1) {
      const u32 band_start = index / (args.raster * n_tiles) * args.raster;
      const u32 band_height = min<u32>(args.raster, m_tiles - band_start);
      const u32 in_band = index - band_start * n_tiles;
      m_tile = band_start + in_band % band_height;
      n_tile = in_band / band_height;
    }
    const u32 k_tiles = ceil_div<u32>(args.k, policy.tile.k), part = rank % policy.split_k;
    return {.m = int(m_tile * policy.tile.m),
            .m_end = args.m,
            .n = int((n_tile * policy.multicast + rank % policy.multicast) * policy.tile.n),
            .n_end = args.n,
            .k = int(k_tiles * part / policy.split_k * policy.tile.k),
            .k_end = min<int>(args.k, k_tiles * (part + 1) / policy.split_k * policy.tile.k)};
  }

 private:
  static_assert(policy.split_k == 1 || policy.multicast == 1);
  static constexpr u32 cluster = policy.split_k * policy.multicast;
  const GemmArgs& args;
  u32 m_tiles, n_tiles, index;
};

// One piece of work for each block, with N dealt out evenly in slabs. The grid can then be a multiple of the
// multiprocessor count, which keeps a dependent launch from piling its blocks onto the idle ones.
template <Policy policy>
class BalancedScheduler {
 public:
  CK_DEVICE explicit BalancedScheduler(const GemmArgs& args) : args(args) {}

  CK_DEVICE Work work() const {
    const u32 m_tiles = ceil_div<u32>(args.m, policy.tile.m), slabs = ceil_div<u32>(args.n, slab_rows);
    const u32 parts = arch::block_count() / m_tiles, part = arch::block_index() / m_tiles;
    const u32 share = slabs / parts, larger_parts = slabs % parts;
    const u32 first = part * share + min(part, larger_parts);
    return {.m = int(arch::block_index() % m_tiles * policy.tile.m),
            .m_end = args.m,
            .n = int(first * slab_rows),
            .n_end = min<int>(args.n, (first + share + (part < larger_parts)) * slab_rows),
            .k = 0,
            .k_end = args.k};
  }

 private:
  const GemmArgs& args;
};

}  // namespace ck_bquant
