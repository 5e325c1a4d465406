#pragma once

#include <forward_list>
#include <vector>

#include "bindings/dlpack_view.h"
#include "core/tensor_span.h"

namespace pymonitor::bindings {

// Whether the elements fill a block of memory, in any order of the dimensions.
bool has_no_gaps(const DLTensor& view);

// A list of tensors, checked and ready to measure. It keeps them alive, so the GIL can be
// released, but holds their addresses of this moment: use it at once and drop it.
class TensorList {
 public:
  // `None` is an absent gradient. Whatever cannot be read in place goes to
  // `make_readable(index, item)`, which returns a stand-in or `None`, or raises an error.
  TensorList(const py::sequence& items, const py::function& make_readable);
  TensorList(const TensorList&) = delete;

  const std::vector<TensorSpan>& spans() const { return spans_; }
  int64_t size() const { return static_cast<int64_t>(spans_.size()); }
  int64_t bytes() const { return bytes_; }

  bool has_absent() const { return has_absent_; }
  // Whether every tensor is measured as itself, and fills a block of memory.
  bool is_plain() const { return layouts_.empty() && !has_stand_ins_; }
  // Whether the tensors are on more than one device.
  bool is_mixed() const { return is_mixed_; }
  // The first tensor that is not absent, or None.
  py::handle first() const { return first_; }

  // True for a list with no tensor, which any device can measure.
  bool is_all_on(DLDevice device) const {
    return !is_mixed_ && (first_.is_none() || device_ == device);
  }

  // The tensors as they are measured, stand-ins included.
  const py::list& tensors() const { return tensors_; }

 private:
  bool try_append(py::handle tensor);

  py::list tensors_;
  std::vector<TensorSpan> spans_;
  std::forward_list<StridedLayout> layouts_;
  int64_t bytes_ = 0;
  DLDevice device_{};
  py::handle first_ = Py_None;
  bool is_mixed_ = false;
  bool has_absent_ = false;
  bool has_stand_ins_ = false;
};

}  // namespace pymonitor::bindings
