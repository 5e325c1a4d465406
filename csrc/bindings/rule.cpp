// The rule over a logged run. This is a module of its own, with no torch, OpenMP or CUDA, so that
// reading a log starts quickly. It has no pybind11 either, which would double the build's time.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <algorithm>

#include "core/decide.h"
#include "core/divergence.h"

namespace pymonitor {
namespace {

struct LoggedStep {
  double grad_norm;
  double loss;
  double has_loss;
};

struct LoggedVerdict {
  double action;
  double reason;
  double clip_coef;
};

// What a new guard with the default policy would have made of the steps.
PyObject* replay(PyObject*, PyObject* arguments) {
  Py_buffer steps, verdicts;
  if (!PyArg_ParseTuple(arguments, "y*w*", &steps, &verdicts)) return nullptr;
  const size_t count =
      std::min(steps.len / sizeof(LoggedStep), verdicts.len / sizeof(LoggedVerdict));
  Policy policy{};
  policy.max_norm = HUGE_VAL;
  policy.on_spike = OnSpike::kClip;
  Baseline usual{};
  for (size_t index = 0; index < count; ++index) {
    const LoggedStep& step = static_cast<const LoggedStep*>(steps.buf)[index];
    Measurement now{};
    now.grad_norm = fabs(step.grad_norm);
    now.loss = step.has_loss != 0 ? step.loss : 0;
    now.has_loss = step.has_loss != 0;
    const Verdict verdict = decide(usual, policy, now);
    static_cast<LoggedVerdict*>(verdicts.buf)[index] = {static_cast<double>(verdict.action),
                                                        static_cast<double>(verdict.reason),
                                                        verdict.clip_coef};
  }
  PyBuffer_Release(&steps);
  PyBuffer_Release(&verdicts);
  Py_RETURN_NONE;
}

struct LoggedLoss {
  double loss;
  double grad_norm;
  double rate;
};

// For each row, the Cause that on_divergence would have acted on. After each, the new level is
// accepted, as when a check clears the weights.
PyObject* replay_alarms(PyObject*, PyObject* arguments) {
  Py_buffer steps, causes;
  if (!PyArg_ParseTuple(arguments, "y*w*", &steps, &causes)) return nullptr;
  const int64_t count = std::min(steps.len / sizeof(LoggedLoss), causes.len / sizeof(double));
  LossHistory history{};
  for (int64_t row = 0; row < count; ++row) {
    const LoggedLoss& step = static_cast<const LoggedLoss*>(steps.buf)[row];
    const ObservedStep now{row,       step.loss, true,  step.grad_norm,
                           step.rate, false,     false, -HUGE_VAL};
    const Cause cause = check_loss(history, now).cause;
    static_cast<double*>(causes.buf)[row] = static_cast<double>(cause);
    if (cause != Cause::kNone) accept_level(history);
  }
  PyBuffer_Release(&steps);
  PyBuffer_Release(&causes);
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {{"replay", replay, METH_VARARGS, nullptr},
                           {"replay_alarms", replay_alarms, METH_VARARGS, nullptr},
                           {}};
PyModuleDef definition{
    PyModuleDef_HEAD_INIT, "_rule", nullptr, 0, functions, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace pymonitor

PyMODINIT_FUNC PyInit__rule() { return PyModuleDef_Init(&pymonitor::definition); }
