// Note [Count sketch]
// The norm of an update needs the old weights, and a copy of them would not fit. So each tensor's
// scalars are given random signs and added up in a few buckets, before the update and after it.
// The sums are linear, so their difference is the sketch of the update, whose norm is the update's
// own to within 1 / sqrt(2 * buckets). It is exact for a tensor with a bucket for each scalar. The
// sums are in float64, since an update can be 1e-7 of its weight.
#pragma once

#include "core/tensor_span.h"
#include "core/weight_checks.h"

namespace pymonitor {

enum class Phase : int { kBeforeUpdate, kAfterUpdate };

PM_HOST_DEVICE uint32_t scramble(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x7feb352du;
  bits = (bits ^ bits >> 15) * 0x846ca68bu;
  return bits ^ bits >> 16;
}

// Scalar `row * buckets() + bucket` goes into `bucket`. A tensor's scratch memory is its buckets in
// whole tiles, then a tile of probed weights, and one of their gradients.
struct Sketch {
  static constexpr int kTile = 256;
  static constexpr int kRowsPerGroup = 32;

  int64_t scalars;

  // Primes, so that a matrix's column spreads over all of them. A huge tensor has more, to give a
  // device enough threads.
  PM_HOST_DEVICE int buckets() const {
    if (scalars <= 16384) return static_cast<int>(scalars);
    return scalars < int64_t{1} << 25 ? 16381 : 131071;
  }
  PM_HOST_DEVICE int bucket_tiles() const { return (buckets() + kTile - 1) / kTile; }
  PM_HOST_DEVICE int tiles() const { return bucket_tiles() + 2; }

  // A bit for each row of the group, which is set for a minus.
  PM_HOST_DEVICE static uint32_t signs(uint32_t bucket, uint32_t group) {
    return scramble(scramble(group + 1) + bucket);
  }

  PM_HOST_DEVICE int probes() const { return scalars < kTile ? static_cast<int>(scalars) : kTile; }
  PM_HOST_DEVICE int64_t probed_scalar(int probe) const {
    const int64_t spacing = scalars / probes();
    return probe * spacing + scramble(probe) % spacing;
  }
};

PM_HOST_DEVICE Sketch sketch_of(const TensorSpan& tensor) {
  return {tensor.elements * tensor.scalars_per_element()};
}

// What one phase adds up over a tensor.
struct SketchTotals {
  double squares;
  double sum;
  double gradient;
  double unmoved_gradient;

  PM_HOST_DEVICE void merge(const SketchTotals& other) {
    squares += other.squares;
    sum += other.sum;
    gradient += other.gradient;
    unmoved_gradient += other.unmoved_gradient;
  }

  // `squares_in_it` are those of the bucket's scalars.
  PM_HOST_DEVICE void add_bucket(Phase phase, double now, double squares_in_it, double& kept) {
    if (phase == Phase::kAfterUpdate) {
      squares += (now - kept) * (now - kept);
      return;
    }
    squares += squares_in_it;
    sum += kept = now;
  }

  // `read(data, index)` gives a scalar. Only the first phase reads the gradient, which may be null.
  template <typename Read>
  PM_HOST_DEVICE void add_probe(Phase phase, Sketch sketch, int probe, const void* weights,
                                const void* gradients, double* scratch, Read read) {
    double& kept_weight = scratch[sketch.bucket_tiles() * Sketch::kTile + probe];
    double& kept_gradient = (&kept_weight)[Sketch::kTile];
    const int64_t index = sketch.probed_scalar(probe);
    if (phase == Phase::kBeforeUpdate) {
      kept_weight = read(weights, index);
      kept_gradient = gradients ? fabs(read(gradients, index)) : 0;
      return;
    }
    const double share = kept_gradient * static_cast<double>(sketch.scalars) / sketch.probes();
    gradient += share;
    if (read(weights, index) == kept_weight) unmoved_gradient += share;
  }

  PM_HOST_DEVICE void store(Phase phase, bool is_absent, WeightStats& stats) const {
    if (phase == Phase::kBeforeUpdate) {
      stats = {
          is_absent ? WeightStats::kNotRead : squares, squares, WeightStats::kNotRead, sum, 0, 0};
    } else if (!is_absent) {
      stats.update_squares = squares;
      stats.gradient = gradient;
      stats.unmoved_gradient = unmoved_gradient;
    }
  }
};

PM_HOST_DEVICE bool reads_every_weight(WeightChecks checks, Phase phase) {
  return phase == Phase::kBeforeUpdate ? checks.norms : checks.ratios;
}

// A dense weight, as both phases see it.
struct SketchedWeight {
  TensorSpan weight;
  const void* gradient;  // laid out as the weight is, or null
  int64_t first_tile;    // of its scratch memory
};

}  // namespace pymonitor
