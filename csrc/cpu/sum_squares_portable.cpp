#include <algorithm>

#include "cpu/formats.h"
#include "cpu/sum_squares.h"

namespace pymonitor::cpu {
namespace {

// A compiler may not reorder a floating-point sum, so the lanes are spelled out for it.
constexpr int kLanes = 32;

template <typename Format, typename Accumulator>
double sum_range(const void* data, int64_t begin, int64_t end) {
  Accumulator lanes[kLanes] = {};
  for (; begin + kLanes <= end; begin += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
      const Accumulator value = Format::magnitude(data, begin + lane);
      lanes[lane] += value * value;
    }
  }
  double sum = 0;
  for (const Accumulator lane : lanes) sum += lane;
  for (; begin < end; ++begin) {
    const double value = Format::magnitude(data, begin);
    sum += value * value;
  }
  return sum;
}

// See Note [Float blocks].
template <typename Format>
double sum_float_blocks(const void* data, int64_t count) {
  constexpr int64_t kBlock = kLanes * kTermsPerFloatAccumulator;
  double sum = 0;
  for (int64_t begin = 0; begin < count; begin += kBlock) {
    sum += sum_range<Format, float>(data, begin, std::min(begin + kBlock, count));
  }
  return sum;
}

double sum_bfloat16(const void* data, int64_t count) {
  const double sum = sum_float_blocks<BFloat16>(data, count);
  const bool is_trusted = sum >= kSmallestTrustedFloatSum && is_finite(sum);
  return is_trusted ? sum : sum_squares_bfloat16_in_double(data, count);
}

}  // namespace

double sum_squares_bfloat16_in_double(const void* data, int64_t count) {
  // All-zero chunks are common (unused embedding rows) and look like underflow.
  uint16_t any_bits = 0;
  for (int64_t index = 0; index < count; ++index) any_bits |= load<uint16_t>(data, index);
  return (any_bits & 0x7fff) == 0 ? 0 : sum_range<BFloat16, double>(data, 0, count);
}

double sum_squares_portable(Scalar scalar, const void* data, int64_t count) {
  if (scalar == Scalar::kFloat16) return sum_float_blocks<Float16>(data, count);
  if (scalar == Scalar::kBFloat16) return sum_bfloat16(data, count);
  if (scalar == Scalar::kFloat32) return sum_range<Float32, double>(data, 0, count);
  return sum_range<Float64, double>(data, 0, count);
}

}  // namespace pymonitor::cpu
