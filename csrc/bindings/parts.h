// Each file of bindings adds its part to the module.
#pragma once

#include "bindings/dlpack_view.h"

namespace pymonitor::bindings {

void bind_state(py::module_& module);
void bind_ring(py::module_& module);
void bind_rewind(py::module_& module);
void bind_layout(py::module_& module);
void bind_fused(py::module_& module);
void bind_sigterm(py::module_& module);
void bind_weights(py::module_& module);
void bind_host(py::module_& module);
void bind_device(py::module_& module);

}  // namespace pymonitor::bindings
