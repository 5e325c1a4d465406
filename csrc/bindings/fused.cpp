// What an updater needs in order to call torch's fused kernels itself, on every step.
#include <algorithm>

#include "bindings/parts.h"
#include "bindings/tensor_list.h"

namespace pymonitor::bindings {
namespace {

struct FusedFit {
  int64_t first_unfit = -1;  // a parameter that a fused kernel would get wrong
  bool is_complete = true;   // all state exists, and each counter is float32 beside its parameter
  bool has_one_dtype = true;
};

bool is_real(DLDataType dtype) {
  return dtype.lanes == 1 && dtype.bits >= 16 &&
         (dtype.code == kDLFloat || dtype.code == kDLBfloat);
}

bool is_counter(const DLTensor& view, DLDevice device) {
  return view.device == device && view.dtype == DLDataType{kDLFloat, 32, 1} &&
         elements_in(view) == 1;
}

bool is_laid_out_like(const DLTensor& param, py::handle tensor) {
  DLTensor other;
  bool is_alike = try_view(tensor, other) && other.device == param.device &&
                  other.dtype == param.dtype && other.ndim == param.ndim;
  for (int dim = 0; is_alike && dim < param.ndim; ++dim) {
    is_alike = other.shape[dim] == param.shape[dim] &&
               (param.shape[dim] == 1 || other.strides[dim] == param.strides[dim]);
  }
  return is_alike;
}

// `companions` has a list for the gradients and for each moment, with None for missing state.
// `counters` is empty for an optimizer that keeps none.
FusedFit check_fused_fit(const py::list& params, const py::list& companions,
                         const py::list& counters, const py::tuple& plain_types) {
  for (const py::handle column : companions) {
    if (!PyList_Check(column.ptr()) || py::len(column) != params.size()) {
      throw py::value_error("each parameter needs a companion in each list");
    }
  }
  FusedFit fit;
  DLDataType first_dtype{};
  for (size_t index = 0; index < params.size(); ++index) {
    const py::object item = params[index];
    const auto is_its_type = [&](py::handle type) { return type.is(py::type::handle_of(item)); };
    DLTensor param;
    bool fits = std::any_of(plain_types.begin(), plain_types.end(), is_its_type) &&
                try_view(item, param) && is_real(param.dtype) && has_no_gaps(param);
    for (const py::handle column : companions) {
      const py::handle companion = PyList_GET_ITEM(column.ptr(), index);
      fit.is_complete &= !companion.is_none();
      fits = fits && (companion.is_none() || is_laid_out_like(param, companion));
    }
    if (fits && !counters.empty()) {
      const py::object counter = counters[index];
      DLTensor view;
      fits = counter.is_none() || is_tensor(counter);
      fit.is_complete &= try_view(counter, view) && is_counter(view, param.device);
    }
    if (!fits) return {static_cast<int64_t>(index), false, false};
    if (index == 0) first_dtype = param.dtype;
    fit.has_one_dtype &= param.dtype == first_dtype;
  }
  return fit;
}

// On the CPU torch's _foreach_add_ is a loop of whole operators, at microseconds for each counter.
void count_step_on_host(const py::list& counters) {
  for (const py::handle counter : counters) {
    DLTensor view;
    if (!try_view(counter, view) || !is_counter(view, kHost)) {
      throw py::value_error("a step counter must be one float32 element on the CPU");
    }
    *reinterpret_cast<float*>(data_of(view)) += 1;
  }
}

}  // namespace

void bind_fused(py::module_& module) {
  py::class_<FusedFit>(module, "FusedFit")
      .def(py::init(&check_fused_fit))
      .def_readonly("first_unfit", &FusedFit::first_unfit)
      .def_readonly("is_complete", &FusedFit::is_complete)
      .def_readonly("has_one_dtype", &FusedFit::has_one_dtype);
  module.def("count_step_on_host", &count_step_on_host);
}

}  // namespace pymonitor::bindings
