// CDNA's wave-wide instructions. The layouts go from a matrix entry to its lane and element, as AMD's tables do, and
// share no code with tile/mfma_atom.hpp, which goes the other way.
#include "ck_bquant/arch/model/cdna_isa.hpp"

#include "ck_bquant/arch/model/machine.hpp"

namespace ck_bquant::model {
namespace {

constexpr int mfma_side = 16;
constexpr int mx_block = 32;

struct Location {
  int lane, element;
};

// Of A[line][k], and of B[k][line].
Location input_location(const Mfma& kind, int line, int k) {
  if (kind.is_scaled) return {k % 64 / 16 * mfma_side + line, k / 64 * 16 + k % 16};
  return {k / kind.elements * mfma_side + line, k % kind.elements};
}
Location output_location(int row, int column) { return {row / 4 * mfma_side + column, row % 4}; }
int scale_lane(int line, int k) { return k / mx_block * mfma_side + line; }

void execute_mfma(Wave& wave) {
  const auto in = [&](int lane) -> const Mfma& { return *static_cast<Mfma*>(wave.lanes[lane].operands); };
  const int depth = in(0).elements * wave_size / mfma_side;
  // Scales may be so extreme that only their product fits fp32.
  static double a[mfma_side][128], b[128][mfma_side];
  for (int line = 0; line < mfma_side; ++line) {
    for (int k = 0; k < depth; ++k) {
      const auto [lane, element] = input_location(in(0), line, k);
      a[line][k] = double(in(lane).a[element]) * (in(0).is_scaled ? in(scale_lane(line, k)).a_scale : 1);
      b[k][line] = double(in(lane).b[element]) * (in(0).is_scaled ? in(scale_lane(line, k)).b_scale : 1);
    }
  }
  for (int row = 0; row < mfma_side; ++row) {
    double products[mfma_side] = {};
    for (int k = 0; k < depth; ++k) {
      for (int column = 0; column < mfma_side; ++column) products[column] += a[row][k] * b[k][column];
    }
    for (int column = 0; column < mfma_side; ++column) {
      const auto [lane, element] = output_location(row, column);
      (*in(lane).d)[element] += products[column];
    }
  }
}

}  // namespace

void mfma(Mfma& instruction) { converge("mfma", &instruction, execute_mfma); }

}  // namespace ck_bquant::model

namespace ck_bquant::cdna_isa {

int thread_index() { return arch::thread_index(); }
int block_index() { return arch::block_index(); }
int block_count() { return arch::block_count(); }
void abort_kernel(const char* why) { arch::abort_kernel(why); }
void sync_block() { arch::sync_block(); }
u32 read_first_lane(u32 value) { return arch::value_of_lane(value, 0); }
u32 backward_permute(int byte_address, u32 value) { return arch::value_of_lane(value, byte_address >> 2); }
u8* shared_memory() { return arch::shared_memory(); }

}  // namespace ck_bquant::cdna_isa
