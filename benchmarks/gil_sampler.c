// Samples whether the running thread holds the GIL. `gil_share` in measure.py compiles and loads this file.
//
// The timer counts CPU time, and Linux sends its signal to the thread that is running, so other load on the machine
// does not change the result. A handler in Python could not do this, since it always runs under the GIL.

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <sys/time.h>

int PyGILState_Check(void);

static atomic_long samples, samples_under_gil;

static void take_sample(int signal_number) {
  samples += 1;
  samples_under_gil += PyGILState_Check();
}

void start_sampling(void) {
  samples = samples_under_gil = 0;
  struct sigaction action = {.sa_handler = take_sample, .sa_flags = SA_RESTART};
  sigaction(SIGPROF, &action, NULL);
  struct itimerval every_millisecond = {{0, 1000}, {0, 1000}};
  setitimer(ITIMER_PROF, &every_millisecond, NULL);
}

// Returns the share of the samples that were taken under the GIL.
double stop_sampling(void) {
  struct itimerval never = {{0, 0}, {0, 0}};
  setitimer(ITIMER_PROF, &never, NULL);
  return (double)samples_under_gil / samples;
}
