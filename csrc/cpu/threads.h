// Note [torch's threads]
// A second OpenMP runtime would start a second pool, whose threads spin while torch's work. So the
// module links none, and calls the one that torch has loaded. It then also imports on a machine
// that has no runtime of its own, whatever torch's is named and whichever is imported first.
#pragma once

#include <cstdint>
#include <functional>

namespace pymonitor::cpu {

// How many indices a thread takes at a time. These are OpenMP's schedules of the same names.
enum class Schedule {
  kDynamic,  // one, for work of unequal sizes
  kGuided,   // its share of what is left
};

// Call it once torch is imported. If it is false, all work stays on the calling thread.
bool find_torch_openmp();

// Calls `work`, which must not throw, with each index below `count`.
void parallel_for(int64_t count, int threads, Schedule schedule,
                  const std::function<void(int64_t)>& work);

}  // namespace pymonitor::cpu
