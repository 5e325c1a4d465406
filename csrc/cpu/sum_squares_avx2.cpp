// Only this file is compiled for AVX2. It calls no inline function shared with the others, because
// the linker could pick the AVX2 copy for them too.
#include <immintrin.h>

#include "cpu/sum_squares.h"

namespace pymonitor::cpu {
namespace {

// Enough independent sums to cover the latency of a multiply-add.
constexpr int kAccumulators = 8;

// The processor's prefetcher stops at the end of each page. Reading the quarters of a range side by
// side keeps more loads in flight, which gains more than prefetch instructions do.
constexpr int kStreams = 4;
constexpr int kLineBytes = 64;

double add_lanes(__m256d sums) {
  const __m128d pair = _mm_add_pd(_mm256_castpd256_pd128(sums), _mm256_extractf128_pd(sums, 1));
  return _mm_cvtsd_f64(_mm_add_sd(pair, _mm_unpackhi_pd(pair, pair)));
}

template <typename Vector>
Vector add_accumulators(const Vector (&sums)[kAccumulators]) {
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

// A loader turns kBytes of input into one vector of values.
struct Float32Loader {
  static constexpr int kBytes = 16;
  static __m256d load(const char* at) {
    return _mm256_cvtps_pd(_mm_loadu_ps(reinterpret_cast<const float*>(at)));
  }
};

struct Float64Loader {
  static constexpr int kBytes = 32;
  static __m256d load(const char* at) {
    return _mm256_loadu_pd(reinterpret_cast<const double*>(at));
  }
};

// These turn 32 bytes into two vectors of floats, in any order.
struct Float16Loader {
  static void load(const char* at, __m256& first, __m256& second) {
    first = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)));
    second = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at + 16)));
  }
};

struct BFloat16Loader {
  static void load(const char* at, __m256& first, __m256& second) {
    const __m256i pairs = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
    first = _mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16));
    second = _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(-0x10000)));
  }
};

// Both loops take whole strides and leave the rest to the portable code.
constexpr int64_t kStrideBytes = kStreams * kLineBytes;

template <typename Loader>
double sum_in_double(const char* at, const char* end) {
  __m256d sums[kAccumulators] = {};
  constexpr int kLoadsALine = kLineBytes / Loader::kBytes;
  const int64_t quarter = (end - at) / kStreams;
  for (end = at + quarter; at < end; at += kLineBytes) {
#pragma GCC unroll 16
    for (int load = 0; load < kStreams * kLoadsALine; ++load) {
      const __m256d values =
          Loader::load(at + load / kLoadsALine * quarter + load % kLoadsALine * Loader::kBytes);
      __m256d& sum = sums[load % kAccumulators];
      sum = _mm256_fmadd_pd(values, values, sum);
    }
  }
  return add_lanes(add_accumulators(sums));
}

// See Note [Float blocks].
template <typename Loader>
double sum_float_blocks(const char* at, const char* end) {
  __m256d total = _mm256_setzero_pd();
  const int64_t quarter = (end - at) / kStreams;
  for (end = at + quarter; at < end;) {
    __m256 sums[kAccumulators] = {};
    for (int term = 0; term < kTermsPerFloatAccumulator && at < end; ++term, at += 32) {
      for (int pair = 0; pair < 2 * kStreams; pair += 2) {
        __m256 first, second;
        Loader::load(at + pair / 2 * quarter, first, second);
        sums[pair] = _mm256_fmadd_ps(first, first, sums[pair]);
        sums[pair + 1] = _mm256_fmadd_ps(second, second, sums[pair + 1]);
      }
    }
    const __m256 block = add_accumulators(sums);
    total += _mm256_cvtps_pd(_mm256_castps256_ps128(block)) +
             _mm256_cvtps_pd(_mm256_extractf128_ps(block, 1));
  }
  return add_lanes(total);
}

double sum_strides(Scalar scalar, const char* begin, const char* end) {
  if (scalar == Scalar::kFloat32) return sum_in_double<Float32Loader>(begin, end);
  if (scalar == Scalar::kFloat64) return sum_in_double<Float64Loader>(begin, end);
  if (scalar == Scalar::kFloat16) return sum_float_blocks<Float16Loader>(begin, end);
  const double sum = sum_float_blocks<BFloat16Loader>(begin, end);
  const bool is_trusted = sum >= kSmallestTrustedFloatSum && sum < HUGE_VAL;
  return is_trusted ? sum : sum_squares_bfloat16_in_double(begin, (end - begin) / 2);
}

}  // namespace

double sum_squares_avx2(Scalar scalar, const void* data, int64_t count) {
  const int64_t width = scalar == Scalar::kFloat64 ? 8 : scalar == Scalar::kFloat32 ? 4 : 2;
  const int64_t rest = count * width % kStrideBytes;
  const char* begin = static_cast<const char*>(data);
  const char* end = begin + count * width - rest;
  const double sum = begin == end ? 0 : sum_strides(scalar, begin, end);
  return rest == 0 ? sum : sum + sum_squares_portable(scalar, end, rest / width);
}

}  // namespace pymonitor::cpu
