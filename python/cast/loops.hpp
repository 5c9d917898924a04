// A cast is one loop into floats and one out of them, so the loops number sources plus targets, not their product.
#pragma once

#include <string_view>

#include "ck_bquant/core.hpp"

namespace ck_bquant::cpu {

// Both convert `count` values, starting at value `first` of the array that is not floats.
using Widen = void (*)(const void* from, i64 first, int count, float* to);
using Narrow = void (*)(const float* from, i64 first, int count, void* to);

// Names are those of the C++ types and of CastRule's values. Null for an unknown one.
Widen find_widen(std::string_view type);
Narrow find_narrow(std::string_view type, std::string_view rule);

}  // namespace ck_bquant::cpu
