// What a race detector has to know of a launch: the events that order one thread after another.
#pragma once

#include <cstdint>

namespace wkvlab::emulator {

/// One bit for each lane of a wave.
using LaneSet = std::uint64_t;
inline constexpr LaneSet kAllLanes = ~LaneSet{0};

class Watcher {
 public:
  virtual ~Watcher() = default;
  virtual void begin_block() = 0;
  /// The running thread has come to a barrier. `instruction` lies inside the call.
  virtual void reach_barrier(std::uintptr_t instruction) = 0;
  virtual void pass_barrier() = 0;
  /// These lanes of the running wave have met.
  virtual void sync_lanes(LaneSet lanes) = 0;
  virtual void fence() = 0;

  /// Whether the running thread is inside an atomic function, and whether that is atomicCAS.
  bool in_atomic = false, in_compare_and_swap = false;
};

/// Null unless somebody is watching.
extern constinit Watcher* watcher;

}  // namespace wkvlab::emulator
