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

// `sign` is 1 << 31 to negate it, or 0.
inline float flipped(float value, uint32_t sign) {
  return float_from_bits(load<uint32_t>(&value, 0) ^ sign);
}

// Squares and finiteness need only a `magnitude`. A `value` is negated as by flipped().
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
  static float value(const void* data, int64_t index, uint32_t sign) {
    const uint32_t own_sign = (load<uint16_t>(data, index) & 0x8000u) << 16;
    return flipped(magnitude(data, index), sign ^ own_sign);
  }
};

struct BFloat16 {
  static float magnitude(const void* data, int64_t index) {
    return float_from_bits(static_cast<uint32_t>(load<uint16_t>(data, index) & 0x7fff) << 16);
  }
  static float value(const void* data, int64_t index, uint32_t sign) {
    return float_from_bits(uint32_t{load<uint16_t>(data, index)} << 16 ^ sign);
  }
};

struct Float32 {
  static float magnitude(const void* data, int64_t index) {
    return fabsf(load<float>(data, index));
  }
  static float value(const void* data, int64_t index, uint32_t sign) {
    return float_from_bits(load<uint32_t>(data, index) ^ sign);
  }
};

struct Float64 {
  static double magnitude(const void* data, int64_t index) {
    return fabs(load<double>(data, index));
  }
  static double value(const void* data, int64_t index, uint32_t sign) {
    const uint64_t bits = load<uint64_t>(data, index) ^ uint64_t { sign } << 32;
    return load<double>(&bits, 0);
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
