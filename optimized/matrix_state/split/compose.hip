// The spans of a head follow one another, so what counts is the time of one. Nothing that is loaded
// depends on the state, and so each load is started before its turn.

#include "optimized/matrix_state/split/compose.hpp"

#include <algorithm>

#include "optimized/gpu/bounds.hpp"
#include "optimized/gpu/pins.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {
namespace {

constexpr int kThreads = 256;

/// The spans of one head of one sequence, in the order in which the state crosses them.
struct Spans {
  const Composition& job;
  Index head;
  Sequence sequence;
  Index first, count;

  WKVLAB_DEVICE Spans(const Composition& job, Index nth_head)
      : job(job),
        head(nth_head % job.heads.H),
        sequence(job.heads.sequences.at(nth_head / job.heads.H)),
        first(job.spans.first_slot(job.heads.sequences, sequence)),
        count(ceil_div(sequence.length, job.spans.length)) {}

  /// Where the i-th span has its matrix.
  WKVLAB_DEVICE float* of(const View& view, Index i) const {
    return view.as<float>() + view.offset(first + (job.reversed ? count - 1 - i : i), head);
  }

  WKVLAB_DEVICE float initial(int key, int column) const {
    if (sequence.poisoned && !job.reversed) return kNaN<float>;
    const Index row = job.reversed ? sequence.index : sequence.initial_row;
    return job.initial ? load<float>(job.initial, job.initial.offset(row, head, key, column)) : 0;
  }

  WKVLAB_DEVICE void put_final(int key, int column, float x) const {
    const Index row = job.reversed ? sequence.index : sequence.final_row;
    if (job.final && row >= 0) store(job.final, job.final.offset(row, head, key, column), x);
  }
};

/// A thread has one element of the state.
__global__ void __launch_bounds__(kThreads)
    compose_diagonal(WKVLAB_BY_VALUE const Composition job) {
  constexpr int kInFlight = 8;
  const auto V = static_cast<int>(job.heads.V);
  const auto blocks = static_cast<unsigned>(ceil_div(job.heads.K * V, kThreads));
  const int element = static_cast<int>(blockIdx.x % blocks) * kThreads + thread_index();
  const int key = element / V;
  const int column = element % V;
  if (key >= job.heads.K) return;
  const Spans spans(job, blockIdx.x / blocks);
  float x = spans.initial(key, column);
  for (Index first = 0; first < spans.count; first += kInFlight) {
    float decays[kInFlight];
    float terms[kInFlight];
    WKVLAB_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      const Index i = std::min(first + n, spans.count - 1);
      decays[n] = spans.of(job.M, i)[key];
      terms[n] = spans.of(job.E, i)[key * job.E.strides[2] + column];
    }
    WKVLAB_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      if (first + n >= spans.count) continue;
      spans.of(job.starts, first + n)[key * job.starts.strides[2] + column] = x;
      x = decays[n] * x + terms[n];
    }
  }
  spans.put_final(key, column, x);
}

/// A block has kColumns of the state, since those are independent, and takes M in squares. A thread
/// finds kRun neighbouring rows of one column.
template <bool kReversed>
class FullComposition {
  static constexpr int kSide = 64, kRun = 4;
  static constexpr int kRowsAtOnce = kThreads / kSide;  ///< Of a square, as it is loaded.

 public:
  static constexpr int kColumns = kThreads * kRun / kSide;

  /// The gaps keep neighbouring rows out of each other's banks.
  struct Shared {
    alignas(16) float square[kSide][kSide + kRun];
    alignas(16) float states[2][kColumns][kLargestHead + kRun];
  };

  WKVLAB_DEVICE FullComposition(const Composition& job, unsigned groups, Shared& shared)
      : job_(job),
        shared_(shared),
        spans_(job, blockIdx.x / groups),
        column_(static_cast<int>(blockIdx.x % groups) * kColumns + local_) {}

  WKVLAB_DEVICE void run() {
    if (spans_.count > 0) fetch({});
    WKVLAB_NO_UNROLL
    for (int key = thread_index() / kColumns; key < ceil_div(K_, kSide) * kSide;
         key += kThreads / kColumns)
      state(0)[key] = exists(key) ? spans_.initial(key, column_) : 0;

    Pack<float, kRun> sums{};
    for (Place now{}; now.span < spans_.count;) {
      __syncthreads();
      WKVLAB_UNROLL
      for (int n = 0; n < kSide / kRowsAtOnce; ++n)
        shared_.square[n * kRowsAtOnce + thread_index() / kSide][thread_index() % kSide] =
            square_[n];
      if (now.left == 0) sums = terms_;
      __syncthreads();
      const Place next = after(now);
      if (next.span < spans_.count) fetch(next);
      add_product(sums, state(now.span) + now.left);
      if (next.left == 0) finish_rows(now, sums);
      now = next;
    }

    __syncthreads();
    WKVLAB_NO_UNROLL
    for (int key = thread_index() / kColumns; exists(key); key += kThreads / kColumns)
      spans_.put_final(key, column_, state(spans_.count)[key]);
  }

 private:
  /// A square of a span's map.
  struct Place {
    Index span;
    int top, left;
  };

  WKVLAB_DEVICE Place after(Place now) const {
    if (now.left + kSide < K_) return {now.span, now.top, now.left + kSide};
    if (now.top + kSide < K_) return {now.span, now.top + kSide, 0};
    return {now.span + 1, 0, 0};
  }

  WKVLAB_DEVICE bool exists(int key) const { return key < K_ && column_ < job_.heads.V; }

  /// This thread's column of the state at the start of a span.
  WKVLAB_DEVICE float* state(Index span) const { return shared_.states[span % 2][local_]; }

  /// The square comes as it lies in M, so in reversed time it is still to be transposed.
  WKVLAB_DEVICE void fetch(Place place) {
    const int row = (kReversed ? place.left : place.top) + thread_index() / kSide;
    const int column = (kReversed ? place.top : place.left) + thread_index() % kSide;
    const auto stride = static_cast<int>(job_.M.strides[2]);
    const float* M = spans_.of(job_.M, place.span) + (row * stride + column);
    WKVLAB_UNROLL
    for (int n = 0; n < kSide / kRowsAtOnce; ++n) {
      const int below = n * kRowsAtOnce;
      square_[n] = row + below < K_ && column < K_ ? M[Index{below} * stride] : 0;
    }
    if (place.left > 0) return;
    const float* E = spans_.of(job_.E, place.span) + column_;
    WKVLAB_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const int key = place.top + first_row_ + i;
      terms_.at[i] = exists(key) ? E[key * job_.E.strides[2]] : 0;
    }
  }

  WKVLAB_DEVICE void add_product(Pack<float, kRun>& sums, const float* state) const {
    WKVLAB_UNROLL_UNLESS_AMD_AND(true)
    for (int first = 0; first < kSide; first += kRun) {
      const auto x = load_pack<kRun>(state + first);
      WKVLAB_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const auto m = load_pack<kRun>(kReversed ? &shared_.square[first + i][first_row_]
                                                 : &shared_.square[first_row_ + i][first]);
        WKVLAB_UNROLL
        for (int j = 0; j < kRun; ++j)
          sums.at[kReversed ? j : i] += m.at[j] * x.at[kReversed ? i : j];
      }
    }
  }

  WKVLAB_DEVICE void finish_rows(Place place, const Pack<float, kRun>& sums) const {
    float* start = spans_.of(job_.starts, place.span) + column_;
    WKVLAB_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const int key = place.top + first_row_ + i;
      if (!exists(key)) {
        state(place.span + 1)[key] = 0;
        continue;
      }
      start[key * job_.starts.strides[2]] = state(place.span)[key];
      state(place.span + 1)[key] = sums.at[i];
    }
  }

  const Composition& job_;
  Shared& shared_;
  const int K_ = static_cast<int>(job_.heads.K);
  const int local_ = thread_index() % kColumns;
  const int first_row_ = thread_index() / kColumns * kRun;
  const Spans spans_;
  const int column_;
  float square_[kSide / kRowsAtOnce] = {};  ///< This thread's share of the next square,
  Pack<float, kRun> terms_{};               ///< and of E.
};

template <class Block>
__global__ void __launch_bounds__(kThreads)
    compose_full(WKVLAB_BY_VALUE const Composition job, unsigned groups) {
  Block(job, groups, block_shared<typename Block::Shared>()).run();
}

template <class Block>
void launch_full(const Context& context, const Composition& job) {
  const Index groups = ceil_div(job.heads.V, Block::kColumns);
  launch<typename Block::Shared>(context, compose_full<Block>,
                                 job.heads.sequences.S * job.heads.H * groups, kThreads, job,
                                 static_cast<unsigned>(groups));
}

}  // namespace

void compose_spans(const Context& context, const Composition& job) {
  const Heads& n = job.heads;
  if (job.is_diagonal) {
    launch(context, compose_diagonal, n.sequences.S * n.H * ceil_div(n.K * n.V, kThreads), kThreads,
           job);
  } else if (job.reversed) {
    launch_full<FullComposition<true>>(context, job);
  } else {
    launch_full<FullComposition<false>>(context, job);
  }
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked
