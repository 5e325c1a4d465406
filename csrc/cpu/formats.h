// Reading the four floating-point formats in plain C++, with no branch that would stop the
// compiler from vectorising.
#pragma once

#include <string.h>

#include "core/tensor_span.h"

namespace pymonitor::cpu {

template <typename T>
inline T load(const void* data, int64_t index) {
  T value;
  memcpy(&value, static_cast<const char*>(data) + index * sizeof(T), sizeof(T));
  return value;
}

inline float float_from_bits(uint32_t bits) { return load<float>(&bits, 0); }

// Each format gives a value's magnitude, since only squares and finiteness are needed.
struct Float16 {
  static float magnitude(const void* data, int64_t index) {
    const int32_t bits = load<uint16_t>(data, index) & 0x7fff;
    // Subnormals borrow the smallest exponent and return its leading 1, so no float subnormal
    // arises for flush-to-zero to erase.
    const int32_t subnormal = -static_cast<int32_t>(bits < 0x0400);
    const int32_t special = -static_cast<int32_t>(bits >= 0x7c00);
    const int32_t widened = (bits << 13) + (112 << 23) + (subnormal & (1 << 23));
    return float_from_bits(widened | (special & 0x7f800000)) -
           float_from_bits(subnormal & (113 << 23));
  }
};

struct BFloat16 {
  static float magnitude(const void* data, int64_t index) {
    return float_from_bits(static_cast<uint32_t>(load<uint16_t>(data, index) & 0x7fff) << 16);
  }
};

struct Float32 {
  static float magnitude(const void* data, int64_t index) {
    return fabsf(load<float>(data, index));
  }
};

struct Float64 {
  static double magnitude(const void* data, int64_t index) {
    return fabs(load<double>(data, index));
  }
};

template <typename Function>
inline auto with_format(Scalar scalar, Function function) {
  if (scalar == Scalar::kFloat16) return function(Float16{});
  if (scalar == Scalar::kBFloat16) return function(BFloat16{});
  if (scalar == Scalar::kFloat32) return function(Float32{});
  return function(Float64{});
}

}  // namespace pymonitor::cpu
