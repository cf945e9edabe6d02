// Runs one job in the emulator, and turns a crash or an endless loop into a report.
#include "optimized/gpu/runner/library.hpp"

#include <dlfcn.h>
#include <sys/time.h>
#include <unistd.h>

#include <csignal>
#include <ctime>
#include <exception>

#include "optimized/gpu/emulator/emulator.hpp"
#include "optimized/gpu/runner/observer.hpp"
#include "reference/core/error.hpp"

namespace wkvlab::runner {
namespace {

constexpr off_t kMostOutputBytes = off_t{1} << 24;

std::uintptr_t program_image;
double seconds_allowed;

std::uintptr_t image_of(std::uintptr_t instruction) {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(instruction), &info);  // NOLINT(performance-no-int-to-ptr)
  return reinterpret_cast<std::uintptr_t>(info.dli_fbase);
}

/// The next access or barrier stops the kernel, since those have a source line and many other
/// instructions have none. A loop with neither is stopped by a later tick, once that interrupts the
/// learner's own code: elsewhere a handler may not allocate or write files.
void on_tick(int /*signal*/, siginfo_t* /*info*/, void* context) {
  const bool is_late = static_cast<double>(std::clock()) > seconds_allowed * CLOCKS_PER_SEC;
  if (!is_late && lseek(STDOUT_FILENO, 0, SEEK_CUR) < kMostOutputBytes) return;
  const std::uintptr_t instruction = interrupted_instruction(context);
  if (image_of(instruction) == program_image) observer.stop_if_pending(instruction);
  observer.pending_stop = is_late ? "late" : "flood";
}

void on_crash(int signal, siginfo_t* info, void* context) {
  std::uintptr_t instruction = interrupted_instruction(context);
  if (image_of(instruction) != program_image) instruction = observer.last_instruction;
  if (signal == SIGABRT) {
    observer.note("abort", instruction);
  } else if (signal == SIGSEGV || signal == SIGBUS) {
    observer.note(observer.is_deep_in_calls() ? "recursion" : "address", instruction,
                  text(reinterpret_cast<std::uintptr_t>(info->si_addr)));
  } else {
    observer.note("trap", instruction);
  }
  observer.stop();
}

void handle(int signal, void (*handler)(int, siginfo_t*, void*)) {
  struct sigaction action{};
  action.sa_sigaction = handler;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  sigfillset(&action.sa_mask);
  sigaction(signal, &action, nullptr);
}

/// The limit is on the processor's time, so a busy machine does not make a sound kernel late.
void guard(double seconds) {
  static char spare_stack[1 << 18];  // the thread's own may be what has run out
  stack_t stack{};
  stack.ss_sp = spare_stack;
  stack.ss_size = sizeof(spare_stack);
  sigaltstack(&stack, nullptr);
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE, SIGABRT})
    handle(signal, on_crash);

  seconds_allowed = seconds + static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
  handle(SIGPROF, on_tick);
  const itimerval every{{0, 2000}, {0, 2000}};
  setitimer(ITIMER_PROF, &every, nullptr);
}

Region& dynamic_region() {
  static Region& region = observer.memory.add(0, 4);
  region.is_dynamic = true;
  return region;
}

}  // namespace

void* static_shared(const char* name, std::size_t element_bytes, const std::size_t* extents) {
  Region& region = observer.memory.add(0, element_bytes);
  std::size_t bytes = element_bytes;
  for (; *extents != 0; ++extents) bytes *= region.extents.emplace_back(*extents);
  Memory::resize(region, bytes);
  region.name = name;
  return region.data;
}

void* dynamic_shared(const char* name, std::size_t element_bytes) {
  Region& region = dynamic_region();
  region.name = name;
  region.element_bytes = element_bytes;
  return region.data;
}

int run_emulated(char** words, Kernels kernels, int wave_size) {
  Job job(words, kernels);
  for (int i = 0; i < job.array_count; ++i) {
    Job::Array& array = job.arrays[i];
    Region& region = observer.memory.add(array.header.bytes, array.header.element_bytes);
    region.array = i;
    region.is_floating = array.header.is_floating != 0;
    array.read(array.on_device = region.data);
  }
  Memory::resize(dynamic_region(), job.shared_bytes);

  program_image = image_of(reinterpret_cast<std::uintptr_t>(job.kernel->function));
  observer.start(wave_size, program_image);
  guard(job.seconds);
  try {
    emulator::launch({.grid = {job.grid[0], job.grid[1], job.grid[2]},
                      .block = {job.block[0], job.block[1], job.block[2]},
                      .wave_size = wave_size},
                     [&] { job.kernel->call(job.kernel->function, job.arguments); });
  } catch (const std::exception& error) {
    observer.note("divergence", observer.last_instruction, error.what());
    observer.stop();
  }
  std::signal(SIGPROF, SIG_IGN);
  for (int i = 0; i < job.array_count; ++i) {
    if (job.arrays[i].header.is_writable != 0) job.arrays[i].write(job.arrays[i].on_device);
  }
  observer.write_report(true);
  return 0;
}

}  // namespace wkvlab::runner
