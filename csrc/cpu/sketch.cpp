#include "cpu/sketch.h"

#include <algorithm>

#include "cpu/formats.h"
#include "cpu/measure.h"
#include "cpu/threads.h"

namespace pymonitor::cpu {
namespace {

// A strip's sums stay in the first-level cache, and each of its rows is a long run of memory.
constexpr int kStripBuckets = 1024;

struct Strip {
  const SketchedWeight* of;
  int first_bucket;
  SketchTotals totals;
};

template <typename Format>
SketchTotals sketch_strip(const Strip& strip, Phase phase, double* scratch) {
  const Sketch sketch = sketch_of(strip.of->weight);
  const void* data = strip.of->weight.data;
  const int buckets = sketch.buckets();
  const int width = std::min(kStripBuckets, buckets - strip.first_bucket);
  double sums[kStripBuckets], squares[kStripBuckets];
  uint32_t signs[kStripBuckets];
  std::fill_n(sums, width, 0.0);
  std::fill_n(squares, width, 0.0);

  int64_t row = 0;
  for (int64_t first = strip.first_bucket; first < sketch.scalars; first += buckets, ++row) {
    const int length = static_cast<int>(std::min<int64_t>(width, sketch.scalars - first));
    const int bit = static_cast<int>(row % Sketch::kRowsPerGroup);
    if (bit == 0) {
      const auto group = static_cast<uint32_t>(row / Sketch::kRowsPerGroup);
#pragma omp simd
      for (int lane = 0; lane < length; ++lane) {
        signs[lane] = Sketch::signs(strip.first_bucket + lane, group);
      }
    }
#pragma omp simd
    for (int lane = 0; lane < length; ++lane) {
      const double value = Format::value(data, first + lane, signs[lane] >> bit << 31);
      sums[lane] += value;
      squares[lane] += value * value;
    }
  }

  SketchTotals totals{};
  double* kept = scratch + strip.of->first_tile * Sketch::kTile + strip.first_bucket;
  for (int lane = 0; lane < width; ++lane) {
    totals.add_bucket(phase, sums[lane], squares[lane], kept[lane]);
  }
  return totals;
}

void add_probes(const SketchedWeight& of, Phase phase, double* scratch, SketchTotals& totals) {
  const Sketch sketch = sketch_of(of.weight);
  with_format(of.weight.scalar, [&](auto format) {
    const auto read = [&](const void* data, int64_t index) { return format.value(data, index, 0); };
    for (int probe = 0; probe < sketch.probes(); ++probe) {
      totals.add_probe(phase, sketch, probe, of.weight.data, of.gradient,
                       scratch + of.first_tile * Sketch::kTile, read);
    }
  });
}

}  // namespace

void sketch(const std::vector<SketchedWeight>& weights, WeightChecks checks, Phase phase,
            int threads, double* scratch, WeightStats* stats) {
  std::vector<Strip> strips;
  int64_t bytes = 0;
  for (const SketchedWeight& of : weights) {
    if (!reads_every_weight(checks, phase)) break;
    for (int first = 0; first < sketch_of(of.weight).buckets(); first += kStripBuckets) {
      strips.push_back({&of, first, {}});
    }
    bytes += of.weight.bytes();
  }

  if (bytes < kParallelBytes) threads = 1;
  parallel_for(strips.size(), threads, Schedule::kDynamic, [&](int64_t index) {
    Strip& strip = strips[index];
    strip.totals = with_format(strip.of->weight.scalar, [&](auto format) {
      return sketch_strip<decltype(format)>(strip, phase, scratch);
    });
  });

  auto strip = strips.begin();
  for (const SketchedWeight& of : weights) {
    SketchTotals totals{};
    for (; strip != strips.end() && strip->of == &of; ++strip) totals.merge(strip->totals);
    if (checks.rounding) add_probes(of, phase, scratch, totals);
    totals.store(phase, of.weight.is_absent, *stats++);
  }
}

}  // namespace pymonitor::cpu
