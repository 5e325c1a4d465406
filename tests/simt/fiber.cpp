// Build the emulator's own files without -fsanitize=thread, so that only the kernels' accesses are
// watched. The sanitizers' functions are weak, and null unless their runtime is loaded.
#include "fiber.h"

#include <stdint.h>

#define WEAK __attribute__((weak, visibility("default")))
extern "C" {
WEAK void __sanitizer_start_switch_fiber(void** fake_stack, const void* stack, size_t size);
WEAK void __sanitizer_finish_switch_fiber(void* fake_stack, const void** stack, size_t* size);
WEAK void* __tsan_get_current_fiber();
WEAK void* __tsan_create_fiber(unsigned flags);
WEAK void __tsan_switch_to_fiber(void* fiber, unsigned flags);
WEAK void __tsan_release(void* address);
WEAK void __tsan_acquire(void* address);

// Saves the callee-saved registers on this stack and restores them from the other.
void simt_switch_stack(void** save, void* load);
}

#if defined(__x86_64__)
constexpr int kFrameWords = 8;
constexpr int kReturnAddressWord = 6;
asm(R"(
  .pushsection .text
  .globl simt_switch_stack
  .hidden simt_switch_stack
simt_switch_stack:
  .irp saved, rbp, rbx, r12, r13, r14, r15
  pushq %\saved
  .endr
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  .irp saved, r15, r14, r13, r12, rbx, rbp
  popq %\saved
  .endr
  ret
  .popsection
)");
#elif defined(__aarch64__)
constexpr int kFrameWords = 20;
constexpr int kReturnAddressWord = 11;
asm(R"(
  .pushsection .text
  .macro callee_saved move
  \move x19, x20, [sp, #0]
  \move x21, x22, [sp, #16]
  \move x23, x24, [sp, #32]
  \move x25, x26, [sp, #48]
  \move x27, x28, [sp, #64]
  \move x29, x30, [sp, #80]
  \move d8, d9, [sp, #96]
  \move d10, d11, [sp, #112]
  \move d12, d13, [sp, #128]
  \move d14, d15, [sp, #144]
  .endm
  .balign 4
  .globl simt_switch_stack
  .hidden simt_switch_stack
simt_switch_stack:
  sub sp, sp, #160
  callee_saved stp
  mov x9, sp
  str x9, [x0]
  mov sp, x1
  callee_saved ldp
  add sp, sp, #160
  ret
  .popsection
)");
#else
#error "the emulator runs on x86-64 and 64-bit Arm"
#endif

namespace simt {
namespace {

constexpr size_t kStackBytes = 256 * 1024;
// Stacks that began at the same place in a page would all compete for the same lines of the cache.
constexpr size_t kStaggerBytes = 7 * 64;
constexpr size_t kPageBytes = 4096;
constexpr unsigned kSwitchOrdersNothing = 1;

Fiber* running;
void* tsan_scheduler;

}  // namespace

Fiber::Fiber(void (*entry)()) : entry_(entry), stack_(kStackBytes) {
  static size_t made = 0;
  const size_t stagger = made++ * kStaggerBytes % kPageBytes;
  const uintptr_t top =
      reinterpret_cast<uintptr_t>(stack_.data() + kStackBytes - stagger) / 16 * 16;
  void** frame = reinterpret_cast<void**>(top) - kFrameWords;
  frame[kReturnAddressWord] = reinterpret_cast<void*>(&start);
  stack_pointer_ = frame;
  if (__tsan_create_fiber) tsan_fiber_ = __tsan_create_fiber(0);
}

void Fiber::start() {
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(nullptr, &running->scheduler_stack_,
                                    &running->scheduler_stack_size_);
  }
  running->entry_();
}

void Fiber::resume() {
  running = this;
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber) {
    __sanitizer_start_switch_fiber(&fake_stack, stack_.data(), kStackBytes);
  }
  if (tsan_fiber_) {
    tsan_scheduler = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(tsan_fiber_, kSwitchOrdersNothing);
  }
  simt_switch_stack(&scheduler_stack_pointer_, stack_pointer_);
  if (__sanitizer_finish_switch_fiber)
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void Fiber::suspend() {
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber) {
    __sanitizer_start_switch_fiber(&fake_stack, scheduler_stack_, scheduler_stack_size_);
  }
  if (tsan_fiber_) __tsan_switch_to_fiber(tsan_scheduler, kSwitchOrdersNothing);
  simt_switch_stack(&stack_pointer_, scheduler_stack_pointer_);
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(fake_stack, &scheduler_stack_, &scheduler_stack_size_);
  }
}

void release(void* event) {
  if (__tsan_release) __tsan_release(event);
}

void acquire(void* event) {
  if (__tsan_acquire) __tsan_acquire(event);
}

}  // namespace simt
