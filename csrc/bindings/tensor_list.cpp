#include "bindings/tensor_list.h"

#include <optional>
#include <string>

namespace pymonitor::bindings {
namespace {

std::optional<Scalar> scalar_of(DLDataType dtype) {
  if (dtype.lanes != 1) return std::nullopt;
  if (dtype.code == kDLBfloat && dtype.bits == 16) return Scalar::kBFloat16;
  if (dtype.code != kDLFloat && dtype.code != kDLComplex) return std::nullopt;
  const int bits = dtype.code == kDLComplex ? dtype.bits / 2 : dtype.bits;
  if (bits == 16) return Scalar::kFloat16;
  if (bits == 32) return Scalar::kFloat32;
  if (bits == 64) return Scalar::kFloat64;
  return std::nullopt;
}

// Orders the dimensions by stride and merges those that continue one another, so that a tensor
// which fills a block of memory ends with a single stride of 1. The tensor must not be empty.
void simplify(const DLTensor& view, StridedLayout& layout) {
  int ndim = 0;
  for (int dim = view.ndim - 1; dim >= 0; --dim) {
    if (view.shape[dim] == 1) continue;
    int place = ndim++;
    for (; place > 0 && layout.strides[place - 1] > view.strides[dim]; --place) {
      layout.sizes[place] = layout.sizes[place - 1];
      layout.strides[place] = layout.strides[place - 1];
    }
    layout.sizes[place] = view.shape[dim];
    layout.strides[place] = view.strides[dim];
  }
  layout.ndim = 0;
  for (int dim = 0; dim < ndim; ++dim) {
    const int64_t last = layout.ndim - 1;
    if (last >= 0 && layout.sizes[last] * layout.strides[last] == layout.strides[dim]) {
      layout.sizes[last] *= layout.sizes[dim];
    } else {
      layout.sizes[layout.ndim] = layout.sizes[dim];
      layout.strides[layout.ndim++] = layout.strides[dim];
    }
  }
}

bool is_adjacent(const StridedLayout& layout) {
  return layout.ndim == 0 || (layout.ndim == 1 && layout.strides[0] == 1);
}

}  // namespace

bool has_no_gaps(const DLTensor& view) {
  if (elements_in(view) <= 1) return true;
  StridedLayout layout;
  simplify(view, layout);
  return is_adjacent(layout);
}

TensorList::TensorList(const py::sequence& items, const py::function& make_readable)
    : tensors_(py::reinterpret_steal<py::list>(PySequence_List(items.ptr()))) {
  if (!tensors_) throw py::error_already_set();
  const size_t count = tensors_.size();
  spans_.reserve(count);
  for (size_t index = 0; index < count; ++index) {
    const py::handle item = PyList_GET_ITEM(tensors_.ptr(), index);
    if (!try_append(item)) {
      const py::object stand_in = make_readable(index, item);
      tensors_[index] = stand_in;
      has_stand_ins_ = true;
      if (!try_append(stand_in)) {
        throw py::value_error("tensor " + std::to_string(index) + " cannot be read");
      }
    }
  }
}

bool TensorList::try_append(py::handle tensor) {
  if (tensor.is_none()) {
    spans_.push_back({nullptr, 0, nullptr, Scalar::kFloat32, false, true});
    return has_absent_ = true;
  }
  DLTensor view;
  if (!try_view(tensor, view)) return false;
  const std::optional<Scalar> scalar = scalar_of(view.dtype);
  if (!scalar) return false;

  TensorSpan span{data_of(view), elements_in(view), nullptr, *scalar, view.dtype.code == kDLComplex,
                  false};
  if (!has_no_gaps(view)) {
    simplify(view, layouts_.emplace_front());
    span.layout = &layouts_.front();
  }
  spans_.push_back(span);
  bytes_ += span.bytes();
  if (first_.is_none()) {
    first_ = tensor;
    device_ = view.device;
  }
  is_mixed_ |= !(view.device == device_);
  return true;
}

}  // namespace pymonitor::bindings
