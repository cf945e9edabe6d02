#include "optimized/gpu/runner/observer.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <limits>

#include "optimized/gpu/emulator/emulator.hpp"

namespace wkvlab::runner {

Observer observer;

namespace {

using emulator::position;

std::uint64_t flat(emulator::Dim3 index, emulator::Dim3 size) {
  return index.x + size.x * (index.y + std::uint64_t{size.y} * index.z);
}

std::uint16_t this_thread() { return flat(position.thread, position.block_size); }

std::uint64_t mix(std::uint64_t hash, std::uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
  return hash ^ hash >> 29;
}

bool is_poison(const void* address, std::size_t bytes) {
  const auto* first = static_cast<const unsigned char*>(address);
  return std::all_of(first, first + bytes, [](int byte) { return byte == emulator::kPoison; });
}

}  // namespace

void Observer::start(int wave_size, std::uintptr_t image) {
  image_ = image;
  wave_size_ = wave_size;
  clock_ = Clock(wave_size);
  emulator::watcher = this;
}

void Observer::begin_block() {
  const emulator::Dim3 size = position.block_size;
  const std::uint32_t threads = size.x * size.y * size.z;
  block_ = flat(position.block, position.grid_size);
  first_thread_ = flat(position.block, position.grid_size) * threads;
  for (std::uint32_t i = 0; i < threads; ++i) calls_[i].depth = 0;
  memory.begin_block();
}

void Observer::pass_barrier() {
  clock_.pass_barrier();
  close_requests();
}

void Observer::enter(std::uintptr_t call) {
  Calls& calls = calls_[this_thread()];
  if (calls.depth < Calls::kDepth) {
    calls.instructions[calls.depth] = call;
    calls.hashes[calls.depth + 1] = mix(calls.hashes[calls.depth], call);
  }
  ++calls.depth;
}

void Observer::leave() {
  int& depth = calls_[this_thread()].depth;
  depth = std::max(depth - 1, 0);
}

bool Observer::is_deep_in_calls() const { return calls_[this_thread()].depth > 4 * Calls::kDepth; }

Access Observer::access_by_this_thread(std::uintptr_t instruction, const Region* region, Use use) {
  const std::uint16_t thread = this_thread();
  const Calls& calls = calls_[thread];
  const int depth = std::min(calls.depth, Calls::kDepth);
  const std::uint64_t what =
      (region != nullptr ? region->index + 1 : 0) * 4 + static_cast<int>(use);
  const std::uint64_t hash = mix(mix(calls.hashes[depth], instruction), what);
  auto known = site_by_hash_.find(hash);
  if (known == site_by_hash_.end()) {
    // Only a branching recursion has so many sites. Its last ones then count as one.
    if (sites_.size() <= std::numeric_limits<std::uint16_t>::max()) {
      Site& site =
          sites_.emplace_back(Site{{instruction}, region, use, in_atomic && in_compare_and_swap});
      for (int i = depth; i-- > 0;) site.instructions.push_back(calls.instructions[i]);
    }
    known = site_by_hash_.emplace(hash, sites_.size() - 1).first;
  }
  return {block_, clock_.now(), thread, known->second};
}

/// A loop around atomicCAS starts from a plain read, and tries again if that was stale.
bool Observer::is_guess_for_swap(Access one, Access other) const {
  return sites_[one.site].use == Use::read && sites_[other.site].is_compare_and_swap;
}

void Observer::count(Fault fault) {
  const auto key = std::tuple(fault.kind, fault.access.site, fault.rival.site);
  const auto [known, is_new] = fault_by_sites_.try_emplace(key, faults_.size());
  if (is_new) faults_.push_back(fault);
  Fault& example = faults_[known->second];
  fault.count = ++example.count;
  // The lowest thread makes the plainest example.
  const auto rank = [](const Fault& f) { return std::pair(f.access.block, f.access.thread); };
  if (rank(fault) < rank(example)) example = std::move(fault);
}

void Observer::note(std::string_view kind, std::uintptr_t instruction, std::string detail) {
  count(
      {kind, access_by_this_thread(instruction, nullptr, Use::read), {}, 0, 0, std::move(detail)});
}

void Observer::access(std::uintptr_t instruction, const void* address, std::size_t bytes, Use use,
                      std::size_t alignment) {
  last_instruction = instruction;
  stop_if_pending(instruction);
  Region* region = memory.find(address);
  if (region == nullptr || bytes == 0) return;  // the thread's own variables
  if (in_atomic) {
    if (use == Use::write) return;  // its read stands for both
    use = Use::atomic;
    clock_.note_atomic(block_);
  }
  const Access access = access_by_this_thread(instruction, region, use);
  const std::int64_t offset = static_cast<const std::byte*>(address) - region->data;
  if (offset % static_cast<std::int64_t>(alignment) != 0) {
    count({"misaligned", access, {}, offset, bytes});
    stop();
  }
  if (offset < 0 || bytes > region->bytes ||
      static_cast<std::size_t>(offset) > region->bytes - bytes) {
    count({"outside", access, {}, offset, bytes});
    if (!memory.cushion(address, bytes)) stop();
    return;
  }
  const auto [rival, was_written] = region->history.add(offset, bytes, use, access, clock_);
  if (rival && !is_guess_for_swap(access, rival) && !is_guess_for_swap(rival, access))
    count({"race", access, rival, offset, bytes});
  if (use != Use::write && !was_written &&
      (region->is_shared() || (region->is_floating && is_poison(address, bytes))))
    count({"unwritten", access, {}, offset, bytes});
  count_traffic(access, offset, bytes);
}

void Observer::count_traffic(Access access, std::size_t offset, std::size_t bytes) {
  if (const int wave = access.thread / wave_size_; wave != wave_) {
    close_requests();
    wave_ = wave;
  }
  Site& site = sites_[access.site];
  if (!site.traffic.has_open_requests()) open_sites_.push_back(&site);
  site.traffic.add(position.lane, offset, bytes);

  const std::uint64_t thread = first_thread_ + access.thread;
  if (thread >= kDrawnThreads || site.drawn[thread] == kDrawnAccesses) return;
  touches_.push_back({access.site, static_cast<std::int64_t>(thread), site.drawn[thread]++,
                      static_cast<std::int64_t>(offset), static_cast<std::int64_t>(bytes)});
}

void Observer::close_requests() {
  for (Site* site : open_sites_) site->traffic.close_requests(site->region->is_shared());
  open_sites_.clear();
}

void Observer::stop_if_pending(std::uintptr_t instruction) {
  if (const char* kind = pending_stop.load(std::memory_order_relaxed)) {
    note(kind, instruction);
    stop();
  }
}

void Observer::stop() {
  write_report(false);
  std::fflush(stdout);
  std::_Exit(0);
}

}  // namespace wkvlab::runner
