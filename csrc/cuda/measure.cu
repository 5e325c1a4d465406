// Two stages: a block for each chunk, then a block for each tensor to add up its chunks.
#include "cuda/measure.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

#include "cuda/chunk.cuh"

namespace pymonitor::cuda {
namespace {

// Enough loads in flight to fill the memory bus. Asking for no more leaves a thread 64 registers,
// so the compiler has no reason to spill.
constexpr int kMinBlocksPerSm = 4;

struct ChunkRange {
  int32_t begin;
  int32_t end;
};

enum class Access : uint8_t { kReal, kComplex, kAbsent, kStrided };

// The tensors of one launch. See Note [Arguments by value].
struct Table {
  static constexpr int kCapacity = 176;

  const char* data[kCapacity];
  int64_t bytes[kCapacity];
  int32_t first_chunk[kCapacity + 1];
  Scalar scalar[kCapacity];
  Access access[kCapacity];
  int32_t size;
};

__device__ __forceinline__ int entry_holding(const Table& table, int chunk) {
  int low = 0;
  for (int high = table.size; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (table.first_chunk[middle] <= chunk) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

__global__ void __launch_bounds__(kThreads, kMinBlocksPerSm)
    measure_chunks(const __grid_constant__ Table table, ChunkRange* ranges, Totals* chunks) {
  const int chunk = table.first_chunk[0] + blockIdx.x;
  const int entry = entry_holding(table, chunk);
  const int64_t offset = int64_t{chunk - table.first_chunk[entry]} * kChunkBytes;
  if (offset == 0 && threadIdx.x == 0) ranges[entry] = {chunk, table.first_chunk[entry + 1]};

  const Access access = table.access[entry];
  if (access == Access::kStrided) return;
  Totals totals{0, kAbsent};
  if (access != Access::kAbsent) {
    const int64_t left = table.bytes[entry] - offset;
    const int bytes = left < kChunkBytes ? static_cast<int>(left) : kChunkBytes;
    const char* data = table.data[entry] + offset;
    totals = with_format(table.scalar[entry], [&](auto format) {
      return measure_adjacent<decltype(format)>(data, bytes, access == Access::kComplex ? 2 : 1);
    });
  }
  if (threadIdx.x == 0) chunks[chunk] = totals;
}

// Gradients with gaps are rare, so each gets a launch of its own and keeps the table small.
__global__ void __launch_bounds__(kThreads, kMinBlocksPerSm)
    measure_strided_chunks(const TensorSpan tensor, const __grid_constant__ StridedLayout layout,
                           Totals* chunks) {
  const int length = kChunkBytes / tensor.element_bytes();
  const int64_t begin = int64_t{blockIdx.x} * length;
  const int64_t left = tensor.elements - begin;
  const int elements = left < length ? static_cast<int>(left) : length;
  const Totals totals = with_format(tensor.scalar, [&](auto format) {
    return measure_strided<decltype(format)>(tensor.data, layout, begin, elements,
                                             tensor.scalars_per_element());
  });
  if (threadIdx.x == 0) chunks[blockIdx.x] = totals;
}

__global__ void __launch_bounds__(kThreads)
    add_chunks(const ChunkRange* ranges, const Totals* chunks, double* norms, int64_t* nonfinite) {
  const ChunkRange range = ranges[blockIdx.x];
  Totals totals{};
  for (int64_t chunk = int64_t{range.begin} + threadIdx.x; chunk < range.end; chunk += kThreads) {
    totals.merge(chunks[chunk]);
  }
  totals = merge_over_block(totals);
  if (threadIdx.x == 0) {
    norms[blockIdx.x] = sqrt(totals.sum_squares);
    nonfinite[blockIdx.x] = totals.count;
  }
}

// Even an empty tensor has a chunk, so that some block writes its result.
int64_t chunks_in(const TensorSpan& tensor) {
  return std::max<int64_t>(1, (tensor.bytes() + kChunkBytes - 1) / kChunkBytes);
}

Access access_to(const TensorSpan& tensor) {
  if (tensor.is_absent) return Access::kAbsent;
  if (tensor.layout) return Access::kStrided;
  return tensor.is_complex ? Access::kComplex : Access::kReal;
}

}  // namespace

int64_t workspace_words(const std::vector<TensorSpan>& tensors) {
  int64_t chunks = 0;
  for (const TensorSpan& tensor : tensors) {
    chunks += chunks_in(tensor);
    if (reinterpret_cast<uintptr_t>(tensor.data) % bytes_in(tensor.scalar) != 0) {
      throw std::invalid_argument("a tensor's memory is not aligned to its dtype");
    }
  }
  if (chunks > std::numeric_limits<int32_t>::max()) {
    throw std::invalid_argument("more than 128 TiB of tensors cannot be measured in one call");
  }
  return static_cast<int64_t>(tensors.size()) * kWordsIn<ChunkRange> + chunks * kWordsIn<Totals>;
}

void measure(const std::vector<TensorSpan>& tensors, Word* workspace, double* norms,
             int64_t* nonfinite, Stream stream) {
  const int64_t count = static_cast<int64_t>(tensors.size());
  auto* ranges = reinterpret_cast<ChunkRange*>(workspace);
  auto* chunks = reinterpret_cast<Totals*>(ranges + count);

  int32_t next_chunk = 0;
  for (int64_t first = 0; first < count; first += Table::kCapacity) {
    Table table{};
    table.size = static_cast<int32_t>(std::min<int64_t>(Table::kCapacity, count - first));
    for (int entry = 0; entry < table.size; ++entry) {
      const TensorSpan& tensor = tensors[first + entry];
      table.data[entry] = static_cast<const char*>(tensor.data);
      table.bytes[entry] = tensor.bytes();
      table.first_chunk[entry] = next_chunk;
      table.scalar[entry] = tensor.scalar;
      table.access[entry] = access_to(tensor);
      if (tensor.layout) {
        launch(measure_strided_chunks, "launch measure_strided_chunks", chunks_in(tensor), stream,
               tensor, *tensor.layout, chunks + next_chunk);
      }
      next_chunk += static_cast<int32_t>(chunks_in(tensor));
    }
    table.first_chunk[table.size] = next_chunk;
    const int64_t blocks = next_chunk - table.first_chunk[0];
    launch(measure_chunks, "launch measure_chunks", blocks, stream, table, ranges + first, chunks);
  }
  launch(add_chunks, "launch add_chunks", count, stream, ranges, chunks, norms, nonfinite);
}

}  // namespace pymonitor::cuda
