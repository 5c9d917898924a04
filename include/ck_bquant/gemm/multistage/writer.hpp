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

 public:
  // A tile's sums, as the lanes of one rank hold them.
  using Part = AtomSums[L::rank_waves][L::atoms][L::fragments][arch::wave_size];
  static constexpr int shared_bytes = max<int>((policy.waves_k - 1) * sizeof(Part), policy.staged_out* OutTile::bytes);

  static CK_DEVICE void add(AtomSums& total, const AtomSums part) {
    CK_UNROLL
    for (int e = 0; e < int(sizeof(part) / sizeof(float)); ++e) total[e] += part[e];
  }

  static CK_DEVICE bool has_tokens(const Work& work, Place place, int fragment) {
    return int(place.first_token(fragment)) < work.m_end - work.m;
  }

  static CK_DEVICE void store_part(const typename L::Sums& sums, const Work& work, Place place, Part& part) {
    for_each_atom([&](int atom, int fragment) {
      if (has_tokens(work, place, fragment))
        part[place.in_rank][atom][fragment][arch::lane_index()] = sums[atom][fragment];
    });
  }

  // Into the sums of rank 0.
  static CK_DEVICE void add_up_ranks(typename L::Sums& sums, Place place, u8* memory) {
    if constexpr (policy.waves_k > 1) {
      Part* parts = reinterpret_cast<Part*>(memory);
      const auto own = [&](int rank, int atom, int fragment) -> AtomSums& {
        return parts[rank - 1][place.in_rank][atom][fragment][arch::lane_index()];
      };
      if (place.rank > 0) for_each_atom([&](int atom, int f) { own(place.rank, atom, f) = sums[atom][f]; });
      arch::sync_block();
      CK_UNROLL_BY(1)
      for (int rank = 1; rank < policy.waves_k && place.rank == 0; ++rank)
        for_each_atom([&](int atom, int f) { add(sums[atom][f], own(rank, atom, f)); });
      arch::sync_block();
    }
  }

  // The whole block calls this. Afterwards no thread uses `memory`.
  static CK_DEVICE void write(typename L::Sums& sums, const GemmArgs& args, const Work& work, Place place, u8* memory) {
    if (place.rank == 0) {
      CK_UNROLL
      for (int i = 0; i < L::units * Atom::lane_rows; i += 2) {
        const int unit = i / Atom::lane_rows, row = i % Atom::lane_rows;
        const Epilogue epilogue(args, work, row_in_half(place, unit, row));
        CK_UNROLL
        for (int f = 0; f < L::fragments; ++f) {
          AtomSums halves[] = {sums[unit * L::halves][f], sums[(unit + 1) * L::halves - 1][f]};
          if constexpr (policy.staged_out) {
            stage(epilogue, memory, place, row_in_half(place, unit, row), f, row, halves);
          } else {
            store(epilogue, args, work, place.first_token(f), row, halves);
          }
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
    for (int i = 0; i < L::atoms * L::fragments; ++i) visit(i / L::fragments, i % L::fragments);
  }

  static CK_DEVICE Vector<float, 2> pair(AtomSums& sums, int row, int token) {
    return {Atom::at(sums, row, token), Atom::at(sums, row + 1, token)};
  }

  static CK_DEVICE void stage(const Epilogue& epilogue, u8* tile, Place place, u32 in_half, int fragment, int row,
                              AtomSums (&halves)[2]) {
    CK_UNROLL
    for (int j = 0; j < Atom::lane_tokens; ++j) {
      const u32 byte = in_half / Epilogue::rows_per_column * sizeof(Out);
      const u32 own = OutTile::offset(place.first_token(0) + Atom::token(j), byte);
      view_as<typename Epilogue::Values>(tile + own + fragment * Atom::tokens * OutTile::panel_width) =
          epilogue.finish_token(pair(halves[0], row, j), pair(halves[1], row, j));
    }
  }

  static CK_DEVICE void copy_out(const GemmArgs& args, const Work& work, const u8* tile) {
    constexpr int chunks = OutTile::row_bytes / 16, row_threads = gcd(chunks, arch::wave_size);
    constexpr int pass_rows = L::threads / row_threads, chunk_columns = 16 / sizeof(Out);
    const u32 thread = only_now(arch::thread_index()), own_chunk = thread % row_threads;
    const int rows = min(work.m_end - work.m, policy.tile.m);
    const int column = work.n / Epilogue::rows_per_column + own_chunk * chunk_columns;
    const int columns_left = work.n_end / Epilogue::rows_per_column - column;
    CK_UNROLL_BY(4)
    for (int row = thread / row_threads; row < rows; row += pass_rows) {
      Out* place = args.out.at<Out>(work.m + row, 0) + column;
      CK_UNROLL
      for (int chunk = 0; chunk < chunks; chunk += row_threads) {
        const Chunk values = view_as<Chunk>(tile + OutTile::offset(row, (own_chunk + chunk) * 16));
        if (chunk * chunk_columns < columns_left) view_as<Chunk>(place + chunk * chunk_columns) = values;
      }
    }
  }
};

}  // namespace ck_bquant::multistage
