#pragma once

#include "bindings/dlpack_view.h"
#include "core/ring.h"

namespace pymonitor::bindings {

// A ring over a zeroed host tensor, which it keeps alive.
class HostRing {
 public:
  explicit HostRing(py::handle tensor)
      : memory_(tensor, "ring", kHost, kWordsIn<RingHeader> + kWordsIn<Record>) {}

  const Buffer& memory() const { return memory_; }
  Ring ring() const { return Ring(memory_.as<Word>(), memory_.words()); }

 private:
  Buffer memory_;
};

}  // namespace pymonitor::bindings
