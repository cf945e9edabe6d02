#include "optimized/gpu/emulator/emulator.hpp"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <bitset>
#include <cstdint>
#include <cstring>
#include <deque>
#include <exception>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "optimized/gpu/emulator/card.hpp"
#include "optimized/gpu/emulator/fiber.hpp"
#include "optimized/gpu/emulator/lanes.hpp"
#include "optimized/gpu/emulator/order.hpp"
#include "optimized/gpu/emulator/waiting.hpp"
#include "reference/core/error.hpp"

namespace wkvlab::emulator {

constinit Position position;
constinit Watcher* watcher = nullptr;

namespace {

constexpr int kCopyBytes = 16;
constexpr std::uint64_t kMostThreads = 1024;

std::uint64_t volume(Dim3 size) { return std::uint64_t{size.x} * size.y * size.z; }

Dim3 nth_index(std::uint64_t i, Dim3 size) {
  return {static_cast<unsigned>(i % size.x), static_cast<unsigned>(i / size.x % size.y),
          static_cast<unsigned>(i / size.x / size.y)};
}

std::string name_of(Dim3 index, Dim3 size) {
  if (size.y == 1 && size.z == 1) return text(index.x);
  return text("(", index.x, ", ", index.y, ", ", index.z, ")");
}

std::string block_name() { return name_of(position.block, position.grid_size); }

struct Barrier {
  const char* file = nullptr;  ///< None stands for the end of the kernel.
  int line = 0;

  bool operator==(const Barrier& other) const {
    return line == other.line && (file == other.file || std::strcmp(file, other.file) == 0);
  }
};

struct Thread {
  Fiber fiber;
  Dim3 index;
  int lane = 0;
  Thread* next = nullptr;                 ///< The lane whose turn comes after this one's.
  Exchange* exchange = nullptr;           ///< What it waits at;
  WaveInstruction instruction = nullptr;  ///< or else this; or else `barrier`.
  Barrier barrier;
  void** offer = nullptr;
  std::vector<std::pair<void*, const void*>> copies;
};

/// Fibers are dear to make, so they are kept between launches. They are never freed, since another
/// host thread may be running on them while the process exits.
Thread& pooled_thread(std::size_t i) {
  static auto* const pool = new std::deque<Thread>;
  while (pool->size() <= i) pool->emplace_back();
  return (*pool)[i];
}

class Block {
 public:
  Block(const Grid& grid, const std::function<void()>& body, Order& order)
      : grid_(grid),
        body_(body),
        order_(order),
        shared_((grid.shared_bytes + sizeof(Line) - 1) / sizeof(Line)),
        offers_(volume(grid.block)) {
    for (std::size_t i = 0; i < offers_.size(); ++i) {
      Thread& thread = *threads_.emplace_back(&pooled_thread(i));
      thread.index = nth_index(i, grid.block);
      thread.lane = static_cast<int>(i % grid.wave_size);
      thread.offer = &offers_[i];
    }
  }

  void run();

  Thread& current() { return *current_; }

  void wait_at(Barrier barrier) {
    current_->instruction = nullptr;
    current_->barrier = barrier;
    pass_turn(current_->fiber, current_->next);
  }

  void wait_at(WaveInstruction instruction, void* operands) {
    current_->instruction = instruction;
    *current_->offer = operands;
    pass_turn(current_->fiber, current_->next);
  }

  void wait_at(Exchange& exchange) {
    Thread& thread = *current_;
    thread.exchange = &exchange;
    ++exchanging_;
    pass_turn(thread.fiber, thread.next);
    thread.exchange = nullptr;
    --exchanging_;
  }

  void give_way(bool has_signalled) {
    gives_way_ = true;
    has_news_ |= has_signalled;
  }

  void* shared(std::size_t bytes) {
    if (bytes > static_cast<std::size_t>(grid_.shared_bytes)) {
      throw RuntimeError(text("the kernel uses ", bytes, " bytes of shared memory, and its launch ",
                              "asked for ", grid_.shared_bytes));
    }
    return shared_.data();
  }

 private:
  struct alignas(128) Line {};

  /// Lanes switch straight to each other, and the last one back to the scheduler.
  void pass_turn(Fiber& from, Thread* to) {
    if (to == nullptr) return from.switch_to(scheduler_);
    current_ = to;
    position.thread = to->index;
    position.lane = to->lane;
    from.switch_to(to->fiber);
  }

  static void enter();
  void poison();
  void run_wave(std::size_t wave);
  void run_waves();
  static LaneSet complete_exchange(std::span<Thread* const> lanes);
  Barrier common_barrier() const;

  const Grid& grid_;
  const std::function<void()>& body_;
  Order& order_;
  std::vector<Line> shared_;
  std::vector<void*> offers_;
  std::vector<Thread*> threads_;
  Thread* current_ = nullptr;
  int exchanging_ = 0;      ///< How many lanes wait at an Exchange.
  bool gives_way_ = false;  ///< The running wave's turn has ended before a barrier.
  bool has_news_ = false;   ///< Since each wave last had a turn, one has signalled.
  Fiber scheduler_;
  std::exception_ptr failure_;
};

constinit Block* block = nullptr;

void Block::enter() {
  try {
    block->body_();
  } catch (...) {  // an exception cannot unwind past the end of a fiber's stack
    block->failure_ = std::current_exception();
    block->current_->next = nullptr;
  }
  block->wait_at(Barrier{});
}

void Block::poison() {
  std::fill_n(reinterpret_cast<char*>(shared_.data()), shared_.size() * sizeof(Line), kPoison);
  std::fill(grid_.variables_begin, grid_.variables_end, kPoison);
}

LaneSet Block::complete_exchange(std::span<Thread* const> lanes) {
  std::array<Exchange*, 64> waiting{};
  LaneSet returned = 0;
  for (const Thread* thread : lanes) {
    waiting[thread->lane] = thread->exchange;
    if (thread->exchange == nullptr && thread->instruction == nullptr &&
        thread->barrier.file == nullptr)
      returned |= LaneSet{1} << thread->lane;
  }
  return complete_one_exchange(waiting.data(), static_cast<int>(lanes.size()), returned);
}

/// Runs one wave until each of its lanes is at a barrier or done. That puts it as far ahead of the
/// waves after it as a GPU ever could.
void Block::run_wave(std::size_t wave) {
  const std::size_t first = wave * grid_.wave_size;
  const std::span lanes(&threads_[first],
                        std::min<std::size_t>(grid_.wave_size, threads_.size() - first));
  LaneSet awake = kAllLanes;
  while (true) {
    Thread* leader = nullptr;
    Thread** link = &leader;
    order_.for_each(lanes.size(), [&](std::size_t lane) {
      if ((awake >> lane & 1U) == 0) return;
      *link = lanes[lane];
      link = &lanes[lane]->next;
    });
    *link = nullptr;
    pass_turn(scheduler_, leader);
    if (failure_) std::rethrow_exception(failure_);
    if (exchanging_ > 0) {
      awake = complete_exchange(lanes);
      continue;
    }
    awake = kAllLanes;

    const WaveInstruction instruction = lanes[0]->instruction;
    for (const Thread* thread : lanes) {
      if (thread->instruction == instruction) continue;
      throw RuntimeError(text("lanes 0 and ", thread->lane, " of wave ", wave, " in block ",
                              block_name(), " did not reach the same wave instruction"));
    }
    if (instruction == nullptr) return;
    instruction(&offers_[first], static_cast<int>(lanes.size()));
    if (gives_way_) return;
  }
}

/// Gives the waves turns until each is at a barrier or done.
void Block::run_waves() {
  const std::size_t waves = (threads_.size() + grid_.wave_size - 1) / grid_.wave_size;
  std::bitset<kMostThreads> is_there;
  do {
    has_news_ = false;
    order_.for_each(waves, [&](std::size_t wave) {
      if (is_there[wave]) return;
      run_wave(wave);
      is_there[wave] = !std::exchange(gives_way_, false);
    });
  } while (has_news_);
  for (std::size_t wave = 0; wave < waves; ++wave) {
    if (!is_there[wave])
      throw RuntimeError(text("wave ", wave, " in block ", block_name(), " waits for ever"));
  }
}

Barrier Block::common_barrier() const {
  const auto describe = [&](const Thread& thread) {
    const auto [file, line] = thread.barrier;
    return text("thread ", name_of(thread.index, grid_.block),
                file == nullptr ? " has returned" : text(" waits at ", file, ":", line));
  };
  const Thread& first = *threads_[0];
  for (const Thread* other : threads_) {
    if (other->barrier == first.barrier) continue;
    const Barrier missed = first.barrier.file != nullptr ? first.barrier : other->barrier;
    throw RuntimeError(text("only ", std::ranges::count(threads_, missed, &Thread::barrier),
                            " of the ", threads_.size(), " threads of block ", block_name(),
                            " reached a barrier: ", describe(first), ", but ", describe(*other)));
  }
  return first.barrier;
}

void Block::run() {
  poison();
  for (Thread* thread : threads_) {
    thread->fiber.restart(enter);
    thread->copies.clear();
    thread->exchange = nullptr;
  }
  if (watcher != nullptr) watcher->begin_block();
  do {
    run_waves();
    if (watcher != nullptr) watcher->pass_barrier();
  } while (common_barrier().file != nullptr);
}

/// There is one emulated card: that keeps threadIdx and __shared__ variables plain globals. A fork
/// waits for its turn too, or the child would find the card taken for ever.
std::mutex in_use;
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { in_use.lock(); }, [] { in_use.unlock(); }, [] { in_use.unlock(); });

}  // namespace

void launch(const Grid& grid, const std::function<void()>& thread) {
  if (volume(grid.block) == 0 || volume(grid.block) > kMostThreads) {
    throw RuntimeError(
        text("a block must have 1 to ", kMostThreads, " threads, got ", volume(grid.block)));
  }
  const Card limits = card();
  if (grid.shared_bytes > limits.shared_bytes) {
    throw RuntimeError(text("a block asks for ", grid.shared_bytes,
                            " bytes of shared memory, and the emulated card has ",
                            limits.shared_bytes));
  }
  if (!limits.runs_kernels) return;
  const std::scoped_lock turn(in_use);
  Order order(seed());
  Block running(grid, thread, order);
  block = &running;
  position.block_size = grid.block;
  position.grid_size = grid.grid;
  order.for_each(volume(grid.grid), [&](std::uint64_t i) {
    position.block = nth_index(i, grid.grid);
    running.run();
  });
}

void sync_block(const char* file, int line) {
  if (watcher != nullptr)
    watcher->reach_barrier(reinterpret_cast<std::uintptr_t>(__builtin_return_address(0)) - 1);
  block->wait_at(Barrier{file, line});
}

void sync_wave() {
  const WaveInstruction meet = [](void* const*, int) {
    if (watcher != nullptr) watcher->sync_lanes(kAllLanes);
  };
  block->wait_at(meet, nullptr);
}

void give_way(bool has_signalled) {
  block->wait_at([](void* const* offers, int) { block->give_way(*static_cast<bool*>(offers[0])); },
                 &has_signalled);
}

void exchange(Exchange& mine) { block->wait_at(mine); }

void execute_as_wave(WaveInstruction execute, void* offer) { block->wait_at(execute, offer); }

void* shared_memory(std::size_t bytes) { return block->shared(bytes); }

void start_copy(void* to, const void* from) {
  if ((reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from)) %
          kCopyBytes !=
      0) {
    throw RuntimeError("a 16-byte copy is misaligned");
  }
  std::memset(to, kPoison, kCopyBytes);
  block->current().copies.emplace_back(to, from);
}

void finish_copies() {
  for (const auto& [to, from] : block->current().copies) {
    if (from == nullptr) {
      std::memset(to, 0, kCopyBytes);
    } else {
      std::memcpy(to, from, kCopyBytes);
    }
  }
  block->current().copies.clear();
}

}  // namespace wkvlab::emulator
