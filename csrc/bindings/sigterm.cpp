// Saves the last records when SIGTERM would end the process at once.
//
// A handler in Python would not do. It would wait for the main thread, so a process that hangs in a
// collective could no longer be ended, and trainers that chain to an earlier handler would see it.
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

#include <chrono>
#include <thread>

#include "bindings/parts.h"

namespace pymonitor::bindings {
namespace {

sem_t arrival;
pid_t watched_process = 0;

void on_sigterm(int) {
  // A forked child has this handler, but no thread behind it.
  if (getpid() == watched_process) {
    sem_post(&arrival);
  } else {
    signal(SIGTERM, SIG_DFL);
    raise(SIGTERM);
  }
}

void end_process() {
  signal(SIGTERM, SIG_DFL);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, SIGTERM);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  kill(getpid(), SIGTERM);
}

// The program would have been dead by now, so it must take no further step.
int stop_main_thread(void*) {
  PyEval_SaveThread();
  for (;;) pause();
}

void wait_for_sigterm(PyObject* save, double seconds) {
  while (sem_wait(&arrival) != 0) {
  }
  // Whatever becomes of the GIL, the disk or the device.
  std::thread([seconds] {
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    end_process();
  }).detach();
  Py_AddPendingCall(stop_main_thread, nullptr);
  PyGILState_Ensure();
  PyObject_CallNoArgs(save);
  end_process();
}

bool handler_is(void (*handler)(int)) {
  struct sigaction current{};
  return sigaction(SIGTERM, nullptr, &current) == 0 && current.sa_handler == handler;
}

// Does nothing unless SIGTERM has its default action. `save` runs on a thread of its own.
void catch_sigterm(const py::function& save, double seconds) {
  // The first process of a container ignores that action.
  if (getpid() == 1 || !(handler_is(SIG_DFL) || handler_is(on_sigterm))) return;
  if (watched_process != getpid()) {
    if (sem_init(&arrival, 0, 0) != 0) return;
    // The thread takes no signal, so one that the program has blocked stays pending.
    sigset_t all, earlier;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &earlier);
    std::thread(wait_for_sigterm, save.inc_ref().ptr(), seconds).detach();
    pthread_sigmask(SIG_SETMASK, &earlier, nullptr);
    watched_process = getpid();
  }
  struct sigaction action{};
  action.sa_handler = on_sigterm;
  action.sa_flags = SA_RESTART;  // and no reset, since a launcher may pass the signal on again
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace

void bind_sigterm(py::module_& module) {
  module.def("catch_sigterm", &catch_sigterm);
  module.def("release_sigterm", [] {
    if (handler_is(on_sigterm)) signal(SIGTERM, SIG_DFL);
  });
}

}  // namespace pymonitor::bindings
