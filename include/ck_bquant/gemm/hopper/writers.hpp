// Three ways from the Hopper pipeline's sums, through the epilogue, to global memory.
//
// Each has `Buffer` (swizzled tiles) and `Control` in shared memory, and init(), write() and finish().
#pragma once

#include "ck_bquant/gemm/hopper/main_loop.hpp"

namespace ck_bquant::hopper {

// Straight from registers: any output strides and dtype.
template <class Loop, Policy policy, class Epilogue>
struct DirectWriter {
  static constexpr int buffer_bytes = 0;

  static CK_DEVICE void init(arch::Barrier&, int) {}
  static CK_DEVICE void finish() {}

  static CK_DEVICE void write(const Args& args, const Work& work, const Loop&, const typename Loop::Sums& sums,
                              const Epilogue (&epilogues)[Loop::slabs], u8*, arch::Barrier&, int) {
    CK_UNROLL
    for (int i = 0; i < Loop::slabs * Loop::fragments; ++i) {
      const int s = i / Loop::fragments, f = i % Loop::fragments;
      epilogues[s].store(args.gemm, work, f, sums[s][f]);
    }
  }
};

// Through shared memory and a tensor copy, which runs on while the next tile is summed.
template <class Loop, Policy policy, class Epilogue>
struct StagedWriter {
  using Out = typename Epilogue::Out;
  static constexpr int group_rows = group_waves * Loop::slabs * slab_rows;
  using Tile = SharedTile<policy.tile.m, group_rows * sizeof(Out)>;
  static constexpr int buffer_bytes = Tile::bytes * policy.waves / group_waves;

  static CK_DEVICE void init(arch::Barrier&, int) {}
  static CK_DEVICE void finish() { arch::wait_for_box_stores(); }

  static CK_DEVICE void write(const Args& args, const Work& work, const Loop& loop, const typename Loop::Sums& sums,
                              const Epilogue (&epilogues)[Loop::slabs], u8* buffer, arch::Barrier&, int wave) {
    const int group = wave / group_waves;
    u8* tile = buffer + group * Tile::bytes;
    arch::wait_for_box_stores();
    arch::sync_group(1 + group, group_threads);
    CK_UNROLL
    for (int i = 0; i < Loop::slabs * 2; ++i) {
      const int s = i / 2, token = i % 2;
      // The swizzle repeats every eight rows, so all fragments share one offset.
      u8* first = tile + Tile::offset(2 * index_in_quad() + token, loop.even_row(s) % group_rows * sizeof(Out));
      CK_UNROLL
      for (int f = 0; f < Loop::fragments; ++f) {
        view_as<Vector<Out, 2>>(first + Tile::offset(f * fragment_tokens, 0)) = epilogues[s].finish(sums[s][f], token);
      }
    }
    arch::publish_to_copy_engine();
    arch::sync_group(1 + group, group_threads);
    if (arch::thread_index() % group_threads != 0) return;
    CK_UNROLL
    for (int byte = 0; byte < Tile::row_bytes; byte += Tile::panel_width) {
      arch::store_box(tile + Tile::offset(0, byte), args.out_map, work.n + group * group_rows + byte / int(sizeof(Out)),
                      work.m);
    }
  }
};

// Split-K within a cluster. Every fragment has one owner; the other blocks send it their fp32 sums, and it adds them
// in a fixed order. A cluster computes a single tile, so the buffer is used once.
template <class Loop, Policy policy, class Epilogue>
struct SplitWriter {
  static constexpr u32 parts = policy.split_k;
  static constexpr int fragments = Loop::slabs * Loop::fragments;
  using Inbox = SumFragment[ceil_div<int>(fragments, parts)][parts - 1][arch::wave_size];
  static constexpr int buffer_bytes = sizeof(Inbox) * policy.waves;

  static CK_DEVICE void init(arch::Barrier& received, int wave) {
    const int owned = ceil_div<int>(fragments - first_owned(wave), parts);
    received.init(1);
    received.arrive_expecting(owned * sizeof(Inbox) / ceil_div<int>(fragments, parts));
  }
  static CK_DEVICE void finish() {}

  static CK_DEVICE void write(const Args& args, const Work& work, const Loop&, const typename Loop::Sums& sums,
                              const Epilogue (&epilogues)[Loop::slabs], u8* buffer, arch::Barrier& received, int wave) {
    Inbox& inbox = reinterpret_cast<Inbox*>(buffer)[wave];
    const u32 lane = arch::lane_index(), mine = first_owned(wave);
    CK_UNROLL
    for (u32 first = 0; first < parts; ++first) {
      const u32 distance = (first + parts - mine) % parts;
      if (distance == 0) continue;
      CK_UNROLL
      for (int i = first; i < fragments; i += parts) {
        arch::send_to_peer(&inbox[i / parts][distance - 1][lane], sums[i / Loop::fragments][i % Loop::fragments],
                           received, (first + wave) % parts);
      }
    }
    received.wait(0);
    CK_UNROLL
    for (u32 first = 0; first < parts; ++first) {
      if (first != mine) continue;
      CK_UNROLL
      for (int i = first; i < fragments; i += parts) {
        SumFragment total = sums[i / Loop::fragments][i % Loop::fragments];
        CK_UNROLL
        for (int peer = 0; peer < parts - 1; ++peer) add(total, SumFragment(inbox[i / parts][peer][lane]));
        epilogues[i / Loop::fragments].store(args.gemm, work, i % Loop::fragments, total);
      }
    }
  }

 private:
  // Fragment i belongs to block (i + wave) % parts, which spreads even a single fragment over the cluster.
  static CK_DEVICE u32 first_owned(int wave) { return (arch::cluster_rank() + parts - u32(wave) % parts) % parts; }
};

}  // namespace ck_bquant::hopper
