// From the multistage pipeline's sums to global memory: as outputs, or as one part of a tile that blocks share.
#pragma once

#include "ck_bquant/gemm/multistage/tiling.hpp"

namespace ck_bquant::multistage {

template <class Problem, Policy policy, class Epilogue>
class Writer {
  using L = Tiling<Problem, policy>;
  using Atom = typename L::Atom;
  using AtomSums = typename Atom::Sums;
  using Place = typename L::Place;
  using Out = typename Epilogue::Out;
  using OutTile = SharedTile<policy.tile.m, L::half_rows / Epilogue::rows_per_column * sizeof(Out)>;

  // Once a tile is summed, each rank takes over a share of its fragments.
  static constexpr int share = ceil_div(L::fragments, policy.waves_k), owners = ceil_div(L::fragments, share);
  using Letter = AtomSums[L::rank_waves][L::atoms][share][arch::wave_size];

 public:
  using Share = AtomSums[L::atoms][share];
  // A tile's sums, as the lanes of one rank hold them.
  using Part = AtomSums[L::rank_waves][L::atoms][L::fragments][arch::wave_size];
  static constexpr int shared_bytes =
      max<int>(owners * (policy.waves_k - 1) * sizeof(Letter), policy.staged_out* OutTile::bytes);

  static CK_DEVICE void add(AtomSums& total, const AtomSums part) {
    CK_UNROLL
    for (int e = 0; e < int(sizeof(part) / sizeof(float)); ++e) total[e] += part[e];
  }

  static CK_DEVICE bool has_tokens(const Work& work, Place place, int fragment) {
    return int(place.first_token(fragment)) < work.m_end - work.m;
  }

  // The whole block calls this, as it does write(). Afterwards no thread uses `memory`.
  static CK_DEVICE void add_up_ranks(Share& own, const typename L::Sums& sums, Place place, u8* memory) {
    const auto letter = [&](u32 owner, u32 distance, int atom, int f) -> AtomSums& {
      Letter* letters = reinterpret_cast<Letter*>(memory) + owner * (policy.waves_k - 1);
      return letters[distance - 1][place.in_rank][atom][f][arch::lane_index()];
    };
    for_each_atom([&](int atom, int f) { own[atom][f] = sums[atom][f]; });
    if constexpr (policy.waves_k > 1) {
      CK_UNROLL
      for (int owner = 0; owner < owners; ++owner) {
        const u32 distance = (place.rank - owner) % policy.waves_k;
        const auto of_owner = [&](int atom, int f) { return sums[atom][min(owner * share + f, L::fragments - 1)]; };
        if (distance == 0) {
          for_each_atom([&](int atom, int f) { own[atom][f] = of_owner(atom, f); });
        } else {
          for_each_atom([&](int atom, int f) { letter(owner, distance, atom, f) = of_owner(atom, f); });
        }
      }
      arch::sync_block();
      if (place.rank < owners) {
        CK_UNROLL
        for (int distance = 1; distance < policy.waves_k; ++distance)
          for_each_atom([&](int atom, int f) { add(own[atom][f], letter(place.rank, distance, atom, f)); });
      }
      arch::sync_block();
    }
  }

  static CK_DEVICE void store_part(const Share& own, const Work& work, Place place, Part& part) {
    for_each_atom([&](int atom, int f) {
      const int fragment = place.rank * share + f;
      if (is_owned(place, f) && has_tokens(work, place, fragment))
        part[place.in_rank][atom][fragment][arch::lane_index()] = own[atom][f];
    });
  }

  static CK_DEVICE void write(Share& own, const GemmArgs& args, const Work& work, Place place, u8* memory) {
    const u32 first_token = place.first_token(place.rank * share);
    CK_UNROLL
    for (int i = 0; i < L::units * Atom::lane_rows; i += 2) {
      const int unit = i / Atom::lane_rows, row = i % Atom::lane_rows;
      const Epilogue epilogue(args, work, row_in_half(place, unit, row));
      CK_UNROLL
      for (int f = 0; f < share; ++f) {
        if (!is_owned(place, f)) continue;
        AtomSums halves[] = {own[unit * L::halves][f], own[(unit + 1) * L::halves - 1][f]};
        if constexpr (policy.staged_out) {
          u8* tile = memory + f * Atom::tokens * OutTile::panel_width;
          stage(epilogue, tile, first_token, row_in_half(place, unit, row), row, halves);
        } else {
          store(epilogue, args, work, first_token + f * Atom::tokens, row, halves);
        }
      }
    }
    if constexpr (policy.staged_out) {
      arch::sync_block();
      copy_out(args, work, memory);
      arch::sync_block();
    }
  }

  static CK_DEVICE int row_in_half(Place place, int unit, int lane_row) {
    return place.first_slab(unit) * slab_rows + Atom::row(lane_row);
  }

  // The lane's rows `row` and `row + 1` of one atom, and of its twin in the other half.
  static CK_DEVICE void store(const Epilogue& epilogue, const GemmArgs& args, const Work& work, int first_token,
                              int row, AtomSums (&halves)[2]) {
    CK_UNROLL
    for (int j = 0; j < Atom::lane_tokens; ++j)
      epilogue.store_token(args, work, first_token + Atom::token(j), pair(halves[0], row, j), pair(halves[1], row, j));
  }

 private:
  static CK_DEVICE void for_each_atom(auto visit) {
    CK_UNROLL
    for (int i = 0; i < L::atoms * share; ++i) visit(i / share, i % share);
  }

  static CK_DEVICE bool is_owned(Place place, int f) {
    return share * policy.waves_k == L::fragments || place.rank * share + f < L::fragments;
  }

  static CK_DEVICE Vector<float, 2> pair(AtomSums& sums, int row, int token) {
    return {Atom::at(sums, row, token), Atom::at(sums, row + 1, token)};
  }

  static CK_DEVICE void stage(const Epilogue& epilogue, u8* tile, u32 first_token, u32 in_half, int row,
                              AtomSums (&halves)[2]) {
    CK_UNROLL
    for (int j = 0; j < Atom::lane_tokens; ++j) {
      const u32 own = OutTile::offset(first_token + Atom::token(j), in_half / Epilogue::rows_per_column * sizeof(Out));
      view_as<typename Epilogue::Values>(tile + own) =
          epilogue.finish_token(pair(halves[0], row, j), pair(halves[1], row, j));
    }
  }

  // A pass is a multiple of eight rows, so a thread's rows all have the same swizzle.
  static CK_DEVICE void copy_out(const GemmArgs& args, const Work& work, const u8* tile) {
    constexpr int chunks = OutTile::row_bytes / 16, row_threads = gcd(chunks, L::threads / 8);
    constexpr int pass_rows = L::threads / row_threads, chunk_columns = 16 / sizeof(Out);
    const u32 thread = only_now(arch::thread_index()), own_row = thread / row_threads, own_chunk = thread % row_threads;
    const int rows_left = min(work.m_end - work.m, policy.tile.m) - own_row;
    const int column = work.n / Epilogue::rows_per_column + own_chunk * chunk_columns;
    const int columns_left = work.n_end / Epilogue::rows_per_column - column;
    Out* place = args.out.at<Out>(work.m + own_row, 0) + column;
    CK_UNROLL
    for (int row = 0; row < policy.tile.m; row += pass_rows, place += pass_rows * args.out.row_stride) {
      const u32 first_row = row + pass_rows <= policy.tile.m || row < rows_left ? row : 0;
      CK_UNROLL
      for (int chunk = 0; chunk < chunks; chunk += row_threads) {
        const u32 own = OutTile::offset(own_row % policy.tile.m, (own_chunk + chunk) * 16);
        const Chunk values = view_as<Chunk>(tile + own + first_row * OutTile::panel_width);
        arch::store_if(row < rows_left && chunk * chunk_columns < columns_left,
                       reinterpret_cast<Chunk*>(place + chunk * chunk_columns), values);
      }
    }
  }
};

}  // namespace ck_bquant::multistage
