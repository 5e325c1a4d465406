#include "bindings/dlpack_view.h"

#include <string>

namespace pymonitor::bindings {
namespace {

// Both live as long as the process, like torch itself.
PyTypeObject* tensor_type = nullptr;
const DLPackExchangeAPI* torch_api = nullptr;

// A view into freed storage points at null plus its offset. Asking torch for the offset is slow,
// so only addresses low enough to be an offset are looked into.
bool points_into_null(py::handle tensor, const DLTensor& view) {
  constexpr uint64_t kLargestOffset = uint64_t{1} << 40;
  const uint64_t address = reinterpret_cast<uintptr_t>(view.data);
  if (address == 0) return true;
  if (address > kLargestOffset) return false;
  return address == tensor.attr("storage_offset")().cast<uint64_t>() * (view.dtype.bits / 8);
}

}  // namespace

void connect_to_torch() {
  py::object type = py::module_::import("torch").attr("Tensor");
  const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    throw py::import_error("pymonitor needs torch 2.10 or newer");
  }
  auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  if (!header) {
    throw py::import_error("this torch has another major version of DLPack: reinstall pymonitor");
  }
  torch_api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

bool is_tensor(py::handle object) { return PyObject_TypeCheck(object.ptr(), tensor_type); }

bool try_view(py::handle tensor, DLTensor& view) {
  if (!is_tensor(tensor)) return false;
  if (torch_api->dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  return elements_in(view) == 0 || !points_into_null(tensor, view);
}

Buffer::Buffer(py::handle tensor, const char* name, DLDevice device, int64_t min_words)
    : owner_(py::reinterpret_borrow<py::object>(tensor)) {
  DLTensor view;
  const bool fits =
      try_view(tensor, view) && view.device == device && view.dtype.bits == 64 &&
      (view.ndim == 0 || (view.ndim == 1 && (view.shape[0] <= 1 || view.strides[0] == 1))) &&
      elements_in(view) >= min_words &&
      reinterpret_cast<uintptr_t>(data_of(view)) % alignof(Word) == 0;
  if (!fits) {
    throw py::value_error(std::string(name) + " must be a contiguous vector of at least " +
                          std::to_string(min_words) + " 8-byte elements on the device in use");
  }
  data_ = data_of(view);
  words_ = elements_in(view);
}

}  // namespace pymonitor::bindings
