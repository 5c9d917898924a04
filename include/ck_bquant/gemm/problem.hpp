// What a GEMM instance is built from: a Problem's types, a Policy's sizes, and the run-time arguments.
#pragma once

#include "ck_bquant/tile/quantized.hpp"
#include "ck_bquant/tile/tensor_view.hpp"

namespace ck_bquant {

// A Problem is a struct with the types A, B (a Quantized), Bias and Out, and `static constexpr Layouts layouts`.
// Scales and zeros are read through their strides, so their layout makes no instance of its own.
struct Layouts {
  Layout a;
  Layout b;
  bool aligned_out_rows = false;  // out is row-major, and its rows start on 16 bytes
};

struct TileShape {
  int m, n, k;
};

struct Policy {
  TileShape tile;
  int waves;                // that multiply; a pipeline may add more that only load
  int stages = 1;           // tiles of K in shared memory
  int split_k = 1;          // blocks of a cluster that share one output tile
  int multicast = 1;        // blocks of a cluster, side by side along N, that share one load of A
  int blocks_per_sm = 1;    // bounds the registers
  bool staged_out = false;  // out leaves through shared memory and a tensor copy
  int widest_partial_sums = 32;
};

// ck_bquant/gpu/arguments.py mirrors this struct. Every view has K along its columns, except `out`.
struct GemmArgs {
  TensorView a;       // [M, K]
  TensorView b;       // [N, K], as bytes
  TensorView scales;  // [N blocks, K blocks]
  TensorView zeros;
  TensorView bias;  // [1, N], or null
  TensorView out;   // [M, N]
  int m, n, k;
  int raster;      // tiles along M that run before the next tile along N
  int prefetch_k;  // how much of its weights a block asks L2 for while the previous kernel still runs
};

}  // namespace ck_bquant
