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
      .def_property_readonly("has_repeats", &TensorList::has_repeats)
      .def_property_readonly("on_host",
                             [](const TensorList& list) { return list.is_all_on(kHost); });

  bind_state(module);
  bind_ring(module);
  bind_host(module);
}
