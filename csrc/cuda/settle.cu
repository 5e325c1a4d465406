#include "cuda/settle.h"

#include <algorithm>

#include "cuda/launch.cuh"

namespace pymonitor::cuda {
namespace {

// See Note [Arguments by value].
struct Table {
  static constexpr int kCapacity = 120;
  Saved pairs[kCapacity];
};

__global__ void __launch_bounds__(kThreads)
    restore_or_save(const __grid_constant__ Table table, const DeviceVerdict* verdict) {
  const Saved& pair = table.pairs[blockIdx.x];
  const bool restores = verdict->restores_statistics;
  const JumpAction jump = verdict->jump_action;
  // Statistics are a few kilobytes, so the narrowest dtype's width serves for all.
  auto* live = static_cast<uint16_t*>(pair.live);
  auto* copy = static_cast<uint16_t*>(pair.copy);
  auto* earlier = static_cast<uint16_t*>(pair.earlier);
  for (int64_t index = threadIdx.x; index < pair.bytes / 2; index += kThreads) {
    if (jump == JumpAction::kBegin) earlier[index] = copy[index];
    if (jump == JumpAction::kTakeBack) live[index] = earlier[index];
    if (restores) {
      live[index] = copy[index];
    } else {
      copy[index] = live[index];
    }
  }
}

}  // namespace

void settle(const std::vector<Saved>& pairs, const DeviceVerdict* verdict, Stream stream) {
  for (size_t first = 0; first < pairs.size(); first += Table::kCapacity) {
    const size_t count = std::min<size_t>(Table::kCapacity, pairs.size() - first);
    Table table{};
    std::copy_n(pairs.begin() + first, count, table.pairs);
    launch(restore_or_save, "launch restore_or_save", count, stream, table, verdict);
  }
}

}  // namespace pymonitor::cuda
