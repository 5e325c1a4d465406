#include "bindings/parts.h"

namespace pymonitor::bindings {
namespace {

// A hash of everything about these objects but their values and addresses. While it stays the
// same, a check of their layouts that takes milliseconds in Python need not be repeated.
uint64_t layout_signature(const py::list& items) {
  uint64_t signature = 0;
  const auto mix = [&](uint64_t word) {
    signature = (signature ^ word) * 0x9e3779b97f4a7c15 + 1;
    signature ^= signature >> 32;
  };
  for (const py::handle item : items) {
    mix(reinterpret_cast<uintptr_t>(Py_TYPE(item.ptr())));
    DLTensor view;
    if (!try_view(item, view)) continue;
    for (const int word : {static_cast<int>(view.device.device_type), view.device.device_id,
                           int{view.dtype.code}, int{view.dtype.bits}, view.ndim}) {
      mix(word);
    }
    for (int dim = 0; dim < view.ndim; ++dim) {
      mix(view.shape[dim]);
      mix(view.strides[dim]);
    }
  }
  return signature;
}

}  // namespace

void bind_layout(py::module_& module) { module.def("layout_signature", &layout_signature); }

}  // namespace pymonitor::bindings
