#include "cuda/repair.h"

#include <algorithm>

#include "cuda/formats.cuh"
#include "cuda/reduce.cuh"

namespace pymonitor::cuda {
namespace {

// One block takes a piece of this size, so that a large codebook is spread over the card.
constexpr int64_t kPieceElements = 1 << 16;
// One that is not due has work only on a skip, so it is not worth as many launches.
constexpr int64_t kIdlePieceElements = 1 << 22;

// See Note [Arguments by value].
struct Pieces {
  static constexpr int kCapacity = 120;
  SavedBuffer pieces[kCapacity];
};

struct Count {
  int64_t elements;
  __device__ void merge(const Count& other) { elements += other.elements; }
};

__device__ bool is_poisoned(double live, double saved) {
  if (live != live) return saved == saved;
  return is_finite(live) ? fabs(live) > kVastBufferGrowth * (fabs(saved) + 1) : live != saved;
}

template <typename Format>
__device__ void repair_piece(Format, const SavedBuffer& piece, bool skips) {
  auto* live = static_cast<typename Format::Stored*>(piece.live);
  auto* copy = static_cast<typename Format::Stored*>(piece.copy);
  bool repairs = false;
  if (skips) {
    Count unmasked{};
    for (int64_t index = threadIdx.x; index < piece.elements; index += kThreads) {
      const double now = Format::widen(live[index]), saved = Format::widen(copy[index]);
      unmasked.elements += is_poisoned(now, saved) && !(now < 0 && saved == 0);
    }
    repairs = merge_over_block(unmasked).elements > 0;
  }
  if (!repairs && !piece.is_due) return;
  for (int64_t index = threadIdx.x; index < piece.elements; index += kThreads) {
    if (repairs && is_poisoned(Format::widen(live[index]), Format::widen(copy[index]))) {
      live[index] = copy[index];
    } else if (piece.is_due) {
      copy[index] = live[index];
    }
  }
}

template <typename Format>
__device__ void clear_nans(Format, const SavedBuffer& piece) {
  auto* live = static_cast<typename Format::Stored*>(piece.live);
  for (int64_t index = threadIdx.x; index < piece.elements; index += kThreads) {
    const double now = Format::widen(live[index]);
    if (now != now) live[index] = {};
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    repair_and_save(const __grid_constant__ Pieces table, const DeviceVerdict* verdict) {
  const SavedBuffer& piece = table.pieces[blockIdx.x];
  const bool skips = verdict->found_inf != 0;
  if (piece.copy) {
    with_format(piece.scalar, [&](auto format) { repair_piece(format, piece, skips); });
  } else if (skips) {
    with_format(piece.scalar, [&](auto format) { clear_nans(format, piece); });
  }
}

}  // namespace

void repair(const std::vector<SavedBuffer>& buffers, const DeviceVerdict* verdict, Stream stream) {
  Pieces table{};
  int count = 0;
  const auto flush = [&] {
    launch(repair_and_save, "launch repair_and_save", count, stream, table, verdict);
    count = 0;
  };
  for (const SavedBuffer& buffer : buffers) {
    const int64_t length = buffer.is_due ? kPieceElements : kIdlePieceElements;
    for (int64_t first = 0; first < buffer.elements; first += length) {
      const int64_t offset = first * bytes_in(buffer.scalar);
      table.pieces[count++] = {static_cast<char*>(buffer.live) + offset,
                               buffer.copy ? static_cast<char*>(buffer.copy) + offset : nullptr,
                               std::min(length, buffer.elements - first), buffer.scalar,
                               buffer.is_due};
      if (count == Pieces::kCapacity) flush();
    }
  }
  flush();
}

}  // namespace pymonitor::cuda
