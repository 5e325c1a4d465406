// Two stages: a thread for each bucket, then a block for each weight to add up its tiles.
#include "cuda/sketch.h"

#include "cuda/formats.cuh"
#include "cuda/reduce.cuh"
#include "cuda/table.cuh"

namespace pymonitor::cuda {
namespace {

static_assert(Sketch::kTile == kThreads);

// In a graph nearly every launch finds nothing to do, so the grid only fills a large card.
constexpr int kMaxBlocks = 1024;
constexpr int kRowsInFlight = 8;

// See Note [Arguments by value].
struct WeightTable {
  static constexpr int kCapacity = 128;

  const void* data[kCapacity];
  const void* gradient[kCapacity];
  int64_t scalars[kCapacity];
  int32_t first_tile[kCapacity + 1];
  Scalar scalar[kCapacity];
  bool is_absent[kCapacity];
  int32_t size;
};

struct Work {
  const GuardState* state;
  WeightSchedule schedule;
  Phase phase;
  double* scratch;
  SketchTotals* tiles;

  // The step is counted between the two phases.
  __device__ WeightChecks checks() const {
    return schedule.at(state->steps() - (phase == Phase::kAfterUpdate));
  }
};

template <typename Format>
__device__ __forceinline__ double read(const void* data, int64_t index) {
  return Format::widen(static_cast<const typename Format::Stored*>(data)[index]);
}

template <typename Format>
__device__ __forceinline__ SketchTotals sketch_bucket(const void* data, Sketch sketch, int bucket,
                                                      Phase phase, double& kept) {
  const int64_t buckets = sketch.buckets();
  double sum = 0, squares = 0;
  uint32_t signs = 0;
  for (int64_t row = 0; row * buckets < sketch.scalars; row += kRowsInFlight) {
    if (row % Sketch::kRowsPerGroup == 0) {
      signs = Sketch::signs(bucket, static_cast<uint32_t>(row / Sketch::kRowsPerGroup));
    }
    // All the loads come before any use, so that their latencies overlap.
    typename Format::Stored loaded[kRowsInFlight] = {};
    for (int load = 0; load < kRowsInFlight; ++load) {
      const int64_t index = (row + load) * buckets + bucket;
      if (index < sketch.scalars) {
        loaded[load] = static_cast<const typename Format::Stored*>(data)[index];
      }
    }
    for (const auto stored : loaded) {
      const double value = Format::widen(stored);
      sum += signs & 1 ? -value : value;
      squares += value * value;
      signs >>= 1;
    }
  }
  SketchTotals totals{};
  totals.add_bucket(phase, sum, squares, kept);
  return totals;
}

__global__ void __launch_bounds__(kThreads, kMinBlocksPerSm)
    sketch_tiles(const __grid_constant__ WeightTable table, const Work work) {
  if (!reads_every_weight(work.checks(), work.phase)) return;
  int entry = 0;
  for (int tile = table.first_tile[0] + blockIdx.x; tile < table.first_tile[table.size];
       tile += gridDim.x) {
    while (tile >= table.first_tile[entry + 1]) ++entry;
    const Sketch sketch{table.scalars[entry]};
    const int first_bucket = (tile - table.first_tile[entry]) * kThreads;
    if (first_bucket >= sketch.buckets()) continue;  // such as a tile of probes
    SketchTotals totals{};
    if (const int bucket = first_bucket + threadIdx.x; bucket < sketch.buckets()) {
      double& kept = work.scratch[int64_t{tile} * kThreads + threadIdx.x];
      totals = with_format(table.scalar[entry], [&](auto format) {
        return sketch_bucket<decltype(format)>(table.data[entry], sketch, bucket, work.phase, kept);
      });
    }
    totals = merge_over_block(totals);
    if (threadIdx.x == 0) work.tiles[tile] = totals;
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    add_tiles(const __grid_constant__ WeightTable table, const Work work, WeightStats* stats) {
  const WeightChecks checks = work.checks();
  if (!checks.any()) return;
  const int entry = blockIdx.x, thread = threadIdx.x;
  const Sketch sketch{table.scalars[entry]};
  const int64_t first_tile = table.first_tile[entry];
  const int tiles = reads_every_weight(checks, work.phase) ? sketch.bucket_tiles() : 0;
  SketchTotals totals{};
  for (int tile = thread; tile < tiles; tile += kThreads)
    totals.merge(work.tiles[first_tile + tile]);
  if (checks.rounding && thread < sketch.probes()) {
    with_format(table.scalar[entry], [&](auto format) {
      totals.add_probe(work.phase, sketch, thread, table.data[entry], table.gradient[entry],
                       work.scratch + first_tile * kThreads, [](const void* data, int64_t index) {
                         return read<decltype(format)>(data, index);
                       });
    });
  }
  totals = merge_over_block(totals);
  if (thread == 0) totals.store(work.phase, table.is_absent[entry], stats[entry]);
}

}  // namespace

void sketch(const std::vector<SketchedWeight>& weights, const GuardState* state,
            WeightSchedule schedule, Phase phase, double* scratch, SketchTotals* tiles,
            WeightStats* stats, Stream stream) {
  const Work work{state, schedule, phase, scratch, tiles};
  for (size_t first = 0; first < weights.size(); first += WeightTable::kCapacity) {
    WeightTable table{};
    table.size = static_cast<int>(std::min<size_t>(WeightTable::kCapacity, weights.size() - first));
    for (int entry = 0; entry < table.size; ++entry) {
      const SketchedWeight& of = weights[first + entry];
      const Sketch sketch = sketch_of(of.weight);
      table.data[entry] = of.weight.data;
      table.gradient[entry] = of.gradient;
      table.scalars[entry] = sketch.scalars;
      table.first_tile[entry] = static_cast<int32_t>(of.first_tile);
      table.first_tile[entry + 1] = table.first_tile[entry] + sketch.tiles();
      table.scalar[entry] = of.weight.scalar;
      table.is_absent[entry] = of.weight.is_absent;
    }
    const int blocks = std::min(table.first_tile[table.size] - table.first_tile[0], kMaxBlocks);
    launch(sketch_tiles, "launch sketch_tiles", blocks, stream, table, work);
    launch(add_tiles, "launch add_tiles", table.size, stream, table, work, stats + first);
  }
}

}  // namespace pymonitor::cuda
