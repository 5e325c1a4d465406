#include "cpu/threads.h"

#include <dlfcn.h>

#include <atomic>

namespace pymonitor::cpu {
namespace {

// What GCC makes of `#pragma omp parallel`. LLVM's and Intel's runtimes have it too.
constexpr char kEntryName[] = "GOMP_parallel";
using Entry = void (*)(void (*run)(void*), void* argument, unsigned threads, unsigned flags);

Entry run_on_team = nullptr;

struct Loop {
  int64_t count;
  int threads;
  Schedule schedule;
  const std::function<void(int64_t)>& work;
  std::atomic<int64_t> next{0};
};

void take_indices(void* argument) {
  Loop& loop = *static_cast<Loop*>(argument);
  for (int64_t begin; (begin = loop.next) < loop.count;) {
    const int64_t share = (loop.count - begin + loop.threads - 1) / loop.threads;
    const int64_t end = begin + (loop.schedule == Schedule::kGuided ? share : 1);
    if (!loop.next.compare_exchange_weak(begin, end)) continue;
    for (int64_t index = begin; index < end; ++index) loop.work(index);
  }
}

}  // namespace

bool find_torch_openmp() {
  // The order in which the loader bound torch's own calls, so a preloaded runtime comes first.
  void* entry = dlsym(RTLD_DEFAULT, kEntryName);
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!entry && torch) entry = dlsym(torch, kEntryName);
  run_on_team = reinterpret_cast<Entry>(entry);
  return entry != nullptr;
}

void parallel_for(int64_t count, int threads, Schedule schedule,
                  const std::function<void(int64_t)>& work) {
  if (threads > 1 && run_on_team) {
    Loop loop{count, threads, schedule, work};
    run_on_team(take_indices, &loop, threads, 0);
  } else {
    for (int64_t index = 0; index < count; ++index) work(index);
  }
}

}  // namespace pymonitor::cpu
