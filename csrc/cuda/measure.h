#pragma once

#include <vector>

#include "core/tensor_span.h"
#include "cuda/runtime.h"

namespace pymonitor::cuda {

// How much device memory `measure` needs for these tensors. It need not be initialised.
int64_t workspace_words(const std::vector<TensorSpan>& tensors);

// Queues the kernels that write each tensor's norm and its count of non-finite elements.
void measure(const std::vector<TensorSpan>& tensors, Word* workspace, double* norms,
             int64_t* nonfinite, Stream stream);

}  // namespace pymonitor::cuda
