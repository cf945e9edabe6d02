// What norm_blend's two passes share on a GPU.
//
// A block walks a segment of one sequence, a row at a time, and each thread keeps to its own
// channels. So the weights, their gradients and the neighbouring row stay in registers, and every
// array moves through memory once. The norm's sums go across the block. A row that is wider than a
// block is cut into tiles, and then those sums take a launch of their own.
#pragma once

#include <algorithm>

#include "optimized/gpu/block_sum.hpp"
#include "optimized/gpu/nearest_active.hpp"
#include "optimized/gpu/segments.hpp"
#include "optimized/gpu/weight_runs.hpp"
#include "optimized/norm_blend/arrays.hpp"

namespace wkvlab::WKVLAB_TARGET::norm_blend {

using wkvlab::norm_blend::InputViews;
using wkvlab::norm_blend::kMostBlends;
using wkvlab::norm_blend::OutputViews;

inline constexpr int kTile = 2048;     // channels, for each block
inline constexpr int kMostSteps = 64;  // in a segment: a word has a bit for each

WKVLAB_DEVICE int count_bits(std::uint64_t bits) {
#if defined(__CUDA_ARCH__)
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

/// Under mixed precision the residual stream is wider than the branch that adds to it, and than
/// the blends. kMost bounds their number, and so the registers.
template <class BranchLayout, class StreamLayout, int kMost>
struct Variant {
  using Branch = BranchLayout;
  using Stream = StreamLayout;
  using Sum = typename Branch::Sum;
  using Run = typename Branch::Numbers;
  static constexpr int kBlends = kMost;
  static constexpr int kChannels = Branch::kChannels;
  static constexpr int kThreads = kTile / kChannels;
  using Adder = BlockSum<Sum, kThreads>;

  static int threads(Index C) {
    return whole_waves(std::min<Index>(kThreads, ceil_div(C, kChannels)));
  }
};

/// With one blend, the registers have room for twice the channels.
template <class T, class Wide, int kMost, int N = kMost == 1 ? 8 : 4>
using PackedVariant = Variant<runs::PackedLayout<T, N>, runs::PackedLayout<Wide, N>, kMost>;

/// The two terms of s, or their gradients. Without a residual, x is the stream.
struct Terms {
  View branch, stream;

  static Terms of(const Call& call, const InputViews& views) {
    if (call.input("residual")) return {views.x, views.residual};
    return {{}, views.x};
  }
};

/// Calls `visit` with the fastest Variant that suits these arrays, of which some may be absent.
template <class Visit>
void with_variant(const Call& call, const OutputViews& out, const Terms& terms, Visit visit) {
  const DType narrow = out.blends[0].dtype;
  const auto is_packed = [](const View& view, DType dtype) {
    return !view || (view.dtype == dtype && has_packed_rows(view));
  };
  const auto is_like_the_first = [&](const View& y) {
    return !y || (is_packed(y, narrow) && y.strides == out.blends[0].strides);
  };
  const bool packed =
      is_packed(terms.branch, narrow) && std::ranges::all_of(out.blends, is_like_the_first) &&
      is_packed(terms.stream, terms.stream.dtype) && is_packed(out.residual, terms.stream.dtype) &&
      call.dtype != DType::float64 && call.sizes.C % 8 == 0;
  const auto tried = [&]<class T, class Wide>(DType of_branch, T, DType of_stream, Wide) {
    if (!packed || narrow != of_branch || terms.stream.dtype != of_stream) return false;
    if (call.sizes.M == 1) visit(PackedVariant<T, Wide, 1>{});
    if (call.sizes.M > 1) visit(PackedVariant<T, Wide, kMostBlends>{});
    return true;
  };
  using enum DType;
  if (tried(bfloat16, Bfloat16{}, bfloat16, Bfloat16{}) ||
      tried(bfloat16, Bfloat16{}, float32, 0.F) || tried(float16, Float16{}, float16, Float16{}) ||
      tried(float16, Float16{}, float32, 0.F) || tried(float32, 0.F, float32, 0.F)) {
    return;
  }
  with_sum_type(call, [&](auto zero) {
    using Any = runs::AnyLayout<decltype(zero), 4>;
    visit(Variant<Any, Any, kMostBlends>{});
  });
}

/// z = (s − mean) · scale.
template <class Sum>
struct alignas(2 * sizeof(Sum)) Statistics {
  Sum mean, scale;
};

/// What both passes are given.
struct Problem {
  Sequences sequences;
  Segments segments;
  Index C, tiles;
  int blends;
  Terms terms;
  View weight, bias, mixes[kMostBlends], state;
  runs::Packing weights = runs::Packing::none;
  void* statistics;  ///< Of each of the B·T rows; null where nothing needs them.

  Problem(const Call& call, Context& context)
      : sequences(call.sequences()),
        C(call.sizes.C),
        tiles(ceil_div(C, kTile)),
        blends(static_cast<int>(call.sizes.M)) {
    const InputViews in(call.in);
    terms = Terms::of(call, in);
    weight = in.weight;
    bias = in.bias;
    state = in.state;
    std::ranges::copy(in.mixes, mixes);
    const DType narrow =
        OutputViews(call.pass == Pass::forward ? call.out : call.d_out).blends[0].dtype;
    weights = runs::packing_of(
        narrow, {&weight, &bias, &mixes[0], &mixes[1], &mixes[2], &mixes[3], &mixes[4], &mixes[5]});

    // Long segments have fewer edges and partial sums, and short ones fill the card. This is twice
    // the blocks of a whole tile that it holds, so that the last of them do not run alone.
    const Index with_one_blend = call.pass == Pass::forward ? 3 : 2;
    const Index enough_blocks = 2 * (blends > 1 ? 1 : with_one_blend) * card(call).multiprocessors;
    const Index rows = call.sizes.B * call.sizes.T;
    segments.length = std::clamp<Index>(ceil_div(rows, enough_blocks), 4, kMostSteps);
    const bool is_needed = weight && (call.saving || tiles > 1);
    statistics = nullptr;
    if (!is_needed) return;
    Arena& arena = call.saving ? context.saved : context.workspace;
    statistics = arena.take<std::byte>(rows * statistics_bytes(call));
  }

  static Index statistics_bytes(const Call& call) {
    return Index{2} * size_of(sum_dtype(call.dtype));
  }

  /// With no steps, each sequence still needs a block for its state.
  WKVLAB_HOST_DEVICE Index slots() const {
    return sequences.T == 0 ? sequences.S : segments.slots(sequences);
  }
};

/// A row's s on its way from memory.
template <class V>
struct FetchedSum {
  typename V::Branch::Raw branch;
  typename V::Stream::Raw stream;

  WKVLAB_DEVICE typename V::Run widened() const {
    return V::Branch::widened(branch) + V::Stream::widened(stream);
  }
};

/// A thread's place: its block's segment, and its own channels.
template <class V>
struct Position {
  using Sum = typename V::Sum;
  using Run = typename V::Run;
  using Any = runs::AnyLayout<Sum, V::kChannels>;
  using Own =
      std::conditional_t<V::Branch::kIsPacked, runs::PackedLayout<float, V::kChannels>, Any>;

  const Problem& problem;
  Index slot, tile;
  Sequence sequence;
  Index first, end;          ///< The segment's steps.
  std::uint64_t active = 0;  ///< Bit i is set if its step i passes the mask.
  Index c;
  int count;   ///< Of its channels that exist.
  Sum poison;  ///< NaN if the sequence's indices were invalid, or else 0.

  WKVLAB_DEVICE explicit Position(const Problem& p)
      : problem(p), slot(blockIdx.x / p.tiles), tile(blockIdx.x % p.tiles) {
    const Segment segment = p.sequences.T == 0 ? Segment{p.sequences.at(slot), 0, 0}
                                               : p.segments.in_slot(p.sequences, slot);
    sequence = segment.sequence;
    first = segment.first;
    end = first + segment.steps;
    if (!p.sequences.mask && end > first)
      active = ~std::uint64_t{0} >> (kMostSteps - segment.steps);
    WKVLAB_NO_UNROLL
    for (int i = 0; p.sequences.mask && i < segment.steps; ++i) {
      active |= std::uint64_t{p.sequences.is_active(sequence, first + i)} << i;
    }
    c = tile * kTile + Index{thread_index()} * V::kChannels;
    count = static_cast<int>(p.C - c < V::kChannels ? p.C - c : V::kChannels);
    poison = sequence.poisoned ? kNaN<Sum> : 0;
  }

  WKVLAB_DEVICE bool is_active(Index t) const { return (active >> (t - first) & 1U) != 0; }

  // The next two count bits. nvcc 13 compiles a loop that searches the segment for an active step
  // as if it ran only once.

  /// The segment's first active step from t on, or −1. t is not before the segment.
  WKVLAB_DEVICE Index next_active(Index t) const {
    const std::uint64_t later = t < end ? active >> (t - first) : 0;
    return later == 0 ? -1 : t + count_bits((later & (~later + 1)) - 1);
  }
  /// The segment's last active step, or −1.
  WKVLAB_DEVICE Index last_active() const {
    std::uint64_t up_to_it = active;
    WKVLAB_UNROLL
    for (int shift = 1; shift < kMostSteps; shift *= 2) up_to_it |= up_to_it >> shift;
    return active == 0 ? -1 : first + count_bits(up_to_it) - 1;
  }
  WKVLAB_DEVICE Index active_in_sequence(Index t, int direction) const {
    return nearest_active(problem.sequences.mask, sequence, t, direction);
  }
  /// Whether the sequence has no active step, and this block is the one to pass its state on.
  WKVLAB_DEVICE bool passes_state_on() const { return first == 0 && active_in_sequence(0, 1) < 0; }

  WKVLAB_DEVICE Index row(Index t) const {
    return sequence.batch * problem.sequences.T + sequence.begin + t;
  }

  /// An absent array reads as zeros, and is not written. Arrays that take their strides from the
  /// same `layout` share the registers of one offset.
  template <class Layout>
  WKVLAB_DEVICE typename Layout::Raw fetch(const View& view, Index t, const View& layout) const {
    const Index stride = Layout::kIsPacked ? 1 : layout.strides[2];
    const Index offset = layout.offset(sequence.batch, sequence.begin + t) + c * stride;
    typename Layout::Raw raw{};
    if (view && count > 0) raw = Layout::fetch(view, offset, stride, count);
    return raw;
  }
  template <class Layout>
  WKVLAB_DEVICE typename Layout::Raw fetch(const View& view, Index t) const {
    return fetch<Layout>(view, t, view);
  }
  WKVLAB_DEVICE FetchedSum<V> fetch_sum(Index t) const {
    return {fetch<typename V::Branch>(problem.terms.branch, t),
            fetch<typename V::Stream>(problem.terms.stream, t)};
  }
  template <class Layout>
  WKVLAB_DEVICE void write(const View& view, Index t, const Run& run) const {
    if (view && count > 0) Layout::write(view, row(t) * problem.C + c, 1, count, run);
  }

  // These two move a row of a dense array of the kernels' own.
  WKVLAB_DEVICE void write_sums(Sum* rows, Index number, const Run& run) const {
    if (count > 0)
      Own::write({.data = rows, .dtype = dtype_of<Sum>}, number * problem.C + c, 1, count, run);
  }
  WKVLAB_DEVICE Run read_sums(Sum* rows, Index number) const {
    if (count <= 0) return 0;
    return Own::widened(
        Own::fetch({.data = rows, .dtype = dtype_of<Sum>}, number * problem.C + c, 1, count));
  }

  template <class Layout = Any>
  WKVLAB_DEVICE Run read_weight(const View& view) const {
    typename Layout::Raw raw{};
    if (view && count > 0) raw = Layout::fetch(view, view.offset(c), view.strides[0], count);
    return Layout::widened(raw);
  }
  WKVLAB_DEVICE void read_weights(Run& weight, Run& bias, Run (&mixes)[V::kBlends]) const {
    runs::with_weight_layout<typename V::Branch>(problem.weights, [&]<class Layout>(Layout) {
      weight = read_weight<Layout>(problem.weight);
      bias = read_weight<Layout>(problem.bias);
      WKVLAB_UNROLL
      for (int j = 0; j < V::kBlends; ++j) mixes[j] = read_weight<Layout>(problem.mixes[j]);
    });
  }
  WKVLAB_DEVICE Run read_state(const View& view, Index state_row) const {
    if (sequence.poisoned || !view || count <= 0) return poison;
    return Any::fetch(view, view.offset(state_row, c), view.strides[1], count);
  }
  WKVLAB_DEVICE void write_state(const View& view, Index state_row, const Run& run) const {
    if (view && state_row >= 0)
      Any::write(view, view.offset(state_row, c), view.strides[1], count, run);
  }
};

void forward(const Call& call, Context& context);
void backward(const Call& call, Context& context);

}  // namespace wkvlab::WKVLAB_TARGET::norm_blend
