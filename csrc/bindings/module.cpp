#include "bindings/parts.h"
#include "bindings/tensor_list.h"

PYBIND11_MODULE(_native, module) {
  using namespace pymonitor::bindings;
  connect_to_torch();

  py::class_<TensorList>(module, "TensorList")
      .def(py::init<const py::sequence&, const py::function&>())
      .def("__len__", &TensorList::size)
      .def_property_readonly("tensors", &TensorList::tensors)
      .def_property_readonly("has_absent", &TensorList::has_absent)
      .def_property_readonly("is_plain", &TensorList::is_plain)
      .def_property_readonly("is_mixed", &TensorList::is_mixed)
      .def_property_readonly("first", &TensorList::first);

  bind_state(module);
  bind_ring(module);
  bind_rewind(module);
  bind_layout(module);
  bind_fused(module);
  bind_sigterm(module);
  bind_weights(module);
  bind_host(module);
  module.attr("CUDA_PROBLEM") =
#include "cuda_problem.inc"
      ;
#ifdef PYMONITOR_CUDA_ARCHITECTURES
  bind_device(module);
#else
  module.attr("CUDA_VERSION") = py::none();
#endif
}
