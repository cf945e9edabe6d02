// The threads of the "cpu" kernels: one pool, which any number of callers may use at once.
#pragma once

#include <functional>
#include <optional>

#include "optimized/runtime/context.hpp"

namespace wkvlab::simd {

inline constexpr Index kMostThreads = 4096;

/// The most threads that one call uses, the caller's included. By default, as many as there are
/// processors that the caller may run on.
int num_threads();

/// Process-wide; std::nullopt restores the default. Throws ValueError outside 1 to kMostThreads.
void set_num_threads(std::optional<Index> count);

/// Somebody else's threads, as the GNU OpenMP interface offers them.
struct Team {
  int (*size)();
  void (*run)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
};

/// While it lives, this thread's jobs go to `team` if that has threads enough. They spin for
/// milliseconds after their owner's work, and the pool would have to compete with them. Null is no
/// team, and a forked child uses none, since it has lost their threads.
class BorrowedTeam {
 public:
  explicit BorrowedTeam(const Team* team);
  ~BorrowedTeam();
  BorrowedTeam(const BorrowedTeam&) = delete;
  BorrowedTeam& operator=(const BorrowedTeam&) = delete;
};

/// How many threads are worth waking for about this many multiply-adds, or their like in time.
int threads_for(double work);

/// Runs task(i, scratch) for each i below `count`, in no fixed order, and waits for all of them.
///
/// Each thread has `scratch_bytes` of its own, aligned to a cache line. They are not part of the
/// call's workspace, whose size must not change with the number of threads between plan and run.
/// A task must not throw. It runs with denormal numbers flushed to zero, since a decaying state
/// passes through them and they can be a hundred times slower.
void parallel_for(int threads, Index count, Index scratch_bytes,
                  const std::function<void(Index, Arena)>& task);

/// Runs task(step, i) for each i below `count`, one step after another: no task starts until all
/// those of the step before have ended. A thread keeps to the same few i, and so to what is in its
/// cache, unless another is late.
void parallel_steps(int threads, Index steps, Index count,
                    const std::function<void(Index, Index)>& task);

}  // namespace wkvlab::simd
