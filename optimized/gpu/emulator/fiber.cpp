#include "optimized/gpu/emulator/fiber.hpp"

#include <sys/mman.h>

#include <new>

#include "optimized/runtime/sanitizer.hpp"

#if !defined(WKVLAB_PORTABLE_FIBERS)
// swapcontext makes a system call each time; saving the six callee-saved registers does not.
extern "C" void wkvlab_switch_stack(void** save, void* load);
asm(R"(
  .pushsection .text
  .globl wkvlab_switch_stack
  .hidden wkvlab_switch_stack
  .type wkvlab_switch_stack, @function
wkvlab_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rcx
  jmp *%rcx
  .popsection
)");
#endif

namespace wkvlab::emulator {
namespace {

constexpr std::size_t kStackBytes = std::size_t{256} * 1024;
constexpr std::size_t kGuardBytes = std::size_t{64} * 1024;  // an overflow faults here

Fiber* running = nullptr;
#if defined(WKVLAB_ASAN)
Fiber* previous = nullptr;
#endif

std::byte* map_stack() {
  void* mapping = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mprotect(mapping, kGuardBytes, PROT_NONE);
  return static_cast<std::byte*>(mapping);
}

}  // namespace

Fiber::~Fiber() {
  if (mapping_ != nullptr) munmap(mapping_, kGuardBytes + kStackBytes);
}

void Fiber::restart(void (*entry)()) {
  if (mapping_ == nullptr) mapping_ = map_stack();
  std::byte* stack = mapping_ + kGuardBytes;
  stack_ = stack;
  stack_bytes_ = kStackBytes;
  entry_ = entry;
  allow_access(stack_, stack_bytes_);  // to the frames that never returned
#if defined(WKVLAB_PORTABLE_FIBERS)
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack;
  context_.uc_stack.ss_size = kStackBytes;
  makecontext(&context_, start, 0);
#else
  // Stacks that all began at the same page offset would fight over the same few cache sets.
  const std::size_t stagger = reinterpret_cast<std::size_t>(stack_) / kGuardBytes % 61 * 64;
  auto** top = reinterpret_cast<void**>(stack + kStackBytes - stagger);
  top[-1] = nullptr;  // where start's return address would be
  top[-2] = reinterpret_cast<void*>(start);
  context_ = static_cast<void*>(top - 8);  // below the six registers that the first switch pops
#endif
}

void Fiber::switch_to(Fiber& next) {
  running = &next;
#if defined(WKVLAB_ASAN)
  previous = this;
  __sanitizer_start_switch_fiber(&fake_stack_, next.stack_, next.stack_bytes_);
#endif
#if defined(WKVLAB_PORTABLE_FIBERS)
  swapcontext(&context_, &next.context_);
#else
  wkvlab_switch_stack(&context_, next.context_);
#endif
  arrive();
}

void Fiber::start() {
  running->arrive();
  running->entry_();
}

void Fiber::arrive() {
#if defined(WKVLAB_ASAN)
  // This is also how the bounds of the host thread's stack become known.
  __sanitizer_finish_switch_fiber(fake_stack_, &previous->stack_, &previous->stack_bytes_);
#endif
}

}  // namespace wkvlab::emulator
