// Follows every load and store of a launch, and keeps what the report will say.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "optimized/gpu/emulator/watcher.hpp"
#include "optimized/gpu/runner/memory.hpp"
#include "optimized/gpu/runner/races.hpp"
#include "optimized/gpu/runner/traffic.hpp"

namespace wkvlab::runner {

/// The picture of a launch shows its first threads, and their first accesses at each site.
inline constexpr int kDrawnThreads = 256, kDrawnAccesses = 64;

/// One load or store of the source, as reached by one chain of calls, and the region that it uses.
struct Site {
  std::vector<std::uintptr_t> instructions;  ///< The access, and then each call that led to it.
  const Region* region;                      ///< Null for a fault that is no access.
  Use use;
  bool is_compare_and_swap;
  Traffic traffic;
  std::array<std::uint8_t, kDrawnThreads> drawn{};
};

/// An example of the faults of one kind at one site, or pair of sites.
struct Fault {
  std::string_view kind;
  Access access, rival;
  std::int64_t offset = 0;
  std::size_t bytes = 0;
  std::string detail;
  std::uint64_t count = 0;
};

struct Touch {
  std::int64_t site, thread, turn, offset, bytes;
};

class Observer : public emulator::Watcher {
 public:
  /// `image` is where the program lies in memory.
  void start(int wave_size, std::uintptr_t image);

  void begin_block() override;
  void reach_barrier(std::uintptr_t instruction) override { stop_if_pending(instruction); }
  void pass_barrier() override;
  void sync_lanes(emulator::LaneSet lanes) override { clock_.sync_lanes(lanes); }
  void fence() override { clock_.fence(block_); }

  void enter(std::uintptr_t call);
  void leave();
  bool is_deep_in_calls() const;
  void access(std::uintptr_t instruction, const void* address, std::size_t bytes, Use use,
              std::size_t alignment);

  /// Notes a fault of the running thread that is no access to a region.
  void note(std::string_view kind, std::uintptr_t instruction, std::string detail = {});

  /// Writes the report and ends the process. The arrays' files keep what they held at the start.
  [[noreturn]] void stop();
  void stop_if_pending(std::uintptr_t instruction);
  void write_report(bool finished);

  /// The kind of fault that `stop_if_pending` stops with. A signal's handler sets it.
  std::atomic<const char*> pending_stop = nullptr;
  Memory memory;
  std::uintptr_t last_instruction = 0;  ///< Of the latest hook: close to whatever happens next.

 private:
  /// The calls that a thread is in. Past kDepth they are only counted.
  struct Calls {
    static constexpr int kDepth = 16;
    int depth = 0;
    std::array<std::uintptr_t, kDepth> instructions;
    std::array<std::uint64_t, kDepth + 1> hashes{};
  };

  Access access_by_this_thread(std::uintptr_t instruction, const Region* region, Use use);
  bool is_guess_for_swap(Access one, Access other) const;
  void count(Fault fault);
  void count_traffic(Access access, std::size_t offset, std::size_t bytes);
  void close_requests();

  std::uintptr_t image_ = 0;
  Clock clock_{32};
  int wave_size_ = 32, wave_ = 0;
  std::uint32_t block_ = 0;
  std::uint64_t first_thread_ = 0;  ///< Of this block, counted through the grid.
  std::array<Calls, 1024> calls_;

  std::deque<Site> sites_;
  std::unordered_map<std::uint64_t, std::uint16_t> site_by_hash_;
  std::vector<Site*> open_sites_;
  std::vector<Touch> touches_;
  std::vector<Fault> faults_;
  std::map<std::tuple<std::string_view, int, int>, std::size_t> fault_by_sites_;
};

/// Made as the library loads, and so before any variable of the learner's program.
extern Observer observer;

}  // namespace wkvlab::runner
