#pragma once

#include "core/portability.h"

namespace pymonitor {

enum class Scalar : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

PM_HOST_DEVICE int bytes_in(Scalar scalar) {
  return scalar == Scalar::kFloat64 ? 8 : scalar == Scalar::kFloat32 ? 4 : 2;
}

// Where the elements of a tensor with gaps or repeats lie. The first dimension varies fastest.
struct StridedLayout {
  // Every dimension kept has two elements or more, so a 64-bit element count bounds their number.
  static constexpr int kMaxDims = 63;

  int64_t ndim;
  int64_t sizes[kMaxDims];
  int64_t strides[kMaxDims];

  PM_HOST_DEVICE int64_t offset_of(int64_t element) const {
    int64_t offset = 0;
    for (int dim = 0; dim < ndim; ++dim) {
      offset += element % sizes[dim] * strides[dim];
      element /= sizes[dim];
    }
    return offset;
  }
};

// A tensor as the kernels see it. Order does not matter to a norm, so any tensor that fills a
// block of memory (transposed, channels_last) is simply that block.
struct TensorSpan {
  const void* data;
  int64_t elements;
  const StridedLayout* layout;  // null when the elements are adjacent
  Scalar scalar;
  bool is_complex;  // each element is then two scalars
  bool is_absent;   // a parameter with no gradient

  PM_HOST_DEVICE int scalars_per_element() const { return is_complex ? 2 : 1; }
  PM_HOST_DEVICE int element_bytes() const { return scalars_per_element() * bytes_in(scalar); }
  PM_HOST_DEVICE int64_t bytes() const { return elements * element_bytes(); }
};

// Stands in for the count of non-finite elements of a parameter that has no gradient.
constexpr int64_t kAbsent = -1;

}  // namespace pymonitor
