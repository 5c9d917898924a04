// Cuts a task's rows into as many as an inner loop holds in registers.
#pragma once

namespace ck_bquant::cpu {

// Calls `pass(first_row, count)` for runs of at most `most` rows.
template <int most>
inline void for_each_pass(int rows, auto pass) {
  for (int row = 0; row < rows;) {
    // The last two passes share their rows evenly, as a very short one cannot fill the multiplier.
    const int left = rows - row, count = left >= 2 * most ? most : left > most ? left / 2 : left;
    pass(row, count);
    row += count;
  }
}

}  // namespace ck_bquant::cpu
