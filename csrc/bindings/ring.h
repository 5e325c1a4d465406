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

  // Only for a ring in pinned memory that a device writes.
  Word* device_address = nullptr;
  int64_t issued = 0;        // how many steps were queued
  bool is_captured = false;  // a graph may write it at any time

 private:
  Buffer memory_;
};

}  // namespace pymonitor::bindings
