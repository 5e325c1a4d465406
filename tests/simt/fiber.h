#pragma once

#include <stddef.h>

#include <vector>

namespace simt {

// A stack of its own for a function that never returns. ucontext would do, but it makes a system
// call at every switch.
class Fiber {
 public:
  explicit Fiber(void (*entry)());

  void resume();   // from the scheduler
  void suspend();  // from the fiber

 private:
  static void start();

  void (*entry_)();
  std::vector<char> stack_;
  void* stack_pointer_;
  void* scheduler_stack_pointer_ = nullptr;
  // For the sanitizers.
  const void* scheduler_stack_ = nullptr;
  size_t scheduler_stack_size_ = 0;
  void* tsan_fiber_ = nullptr;
};

// Tell ThreadSanitizer that what came before `release` is visible after `acquire`.
void release(void* event);
void acquire(void* event);

}  // namespace simt
