// norm_blend's backward pass, which walks each segment from its end. rows.hpp has the plan.

#include <vector>

#include "optimized/gpu/bounds.hpp"
#include "optimized/gpu/each.hpp"
#include "optimized/gpu/fast_math.hpp"
#include "optimized/gpu/sum_parts.hpp"
#include "optimized/norm_blend/rows.hpp"

namespace wkvlab::WKVLAB_TARGET::norm_blend {
namespace {

/// Of a row's dz: its mean, and the mean of dz ⊙ z. The norm's gradient leaves both out.
template <class Sum>
struct alignas(2 * sizeof(Sum)) Moments {
  Sum shift, stretch;
};

template <class Sum>
struct Gradients {
  Terms terms;
  View state;
  Sum* sums;  ///< [weight, bias and each mix][slot][C]
  // For rows that are wider than a block:
  Sum* dz;                ///< [B·T][C]
  Moments<Sum>* moments;  ///< [B·T][tile], each tile's share
};

/// The gradient of s, without what comes down the residual stream.
template <class Run, class Sum>
WKVLAB_DEVICE Run norm_gradient(const Run& dz, const Run& z, Moments<Sum> moments, Sum scale) {
  return (dz - moments.shift - z * moments.stretch) * scale;
}

/// A row's s and statistics on their way from memory. Without a norm, z is s.
template <class V>
struct FetchedRow {
  using Sum = typename V::Sum;
  FetchedSum<V> s{};
  Statistics<Sum> norm{0, 1};

  WKVLAB_DEVICE void fetch(const Position<V>& place, Index t) {
    s = place.fetch_sum(t);
    const auto* statistics = static_cast<const Statistics<Sum>*>(place.problem.statistics);
    if (statistics != nullptr) norm = statistics[place.row(t)];
  }
  WKVLAB_DEVICE typename V::Run z() const { return (s.widened() - norm.mean) * norm.scale; }
};

template <class V>
WKVLAB_DEVICE void write_ds(const Position<V>& place, const Terms& terms, Index t,
                            const typename V::Run& ds) {
  place.template write<typename V::Branch>(terms.branch, t, ds);
  place.template write<typename V::Stream>(terms.stream, t, ds);
}

/// One thread's way back through its segment.
template <class V>
class Retrace {
  using Sum = typename V::Sum;
  using Run = typename V::Run;
  using Branch = typename V::Branch;
  using Stream = typename V::Stream;

 public:
  WKVLAB_DEVICE Retrace(const Problem& problem, const OutputViews& d_out,
                        const Gradients<Sum>& d_in)
      : problem_(problem), d_out_(d_out), d_in_(d_in), place_(problem) {}

  WKVLAB_DEVICE void run() {
    for (Index t = place_.first; problem_.sequences.mask && t < place_.end; ++t) {
      if (!place_.is_active(t)) write_ds(place_, d_in_.terms, t, 0);
    }
    if (Index t = place_.last_active(); t >= 0) {
      begin(t);
      while (t >= place_.first) t = step(t);
      if (t < 0) add_first_gap();
    } else if (place_.passes_state_on()) {
      const Index row = place_.sequence.index;
      place_.write_state(d_in_.state, row, place_.read_state(d_out_.state, row));
    }

    const Index slots = problem_.slots();
    place_.write_sums(d_in_.sums, place_.slot, d_weight_);
    place_.write_sums(d_in_.sums, slots + place_.slot, d_bias_);
    for_each_blend([&](int j) {
      if (j < problem_.blends)
        place_.write_sums(d_in_.sums, (2 + j) * slots + place_.slot, d_mixes_[j]);
    });
  }

 private:
  WKVLAB_DEVICE static void for_each_blend(auto visit) {
    WKVLAB_UNROLL
    for (int j = 0; j < V::kBlends; ++j) visit(j);
  }

  WKVLAB_DEVICE void fetch_dy(Index t) {
    for_each_blend([&](int j) {
      dy_[j] = place_.template fetch<Branch>(d_out_.blends[j], t,
                                             d_out_.blends[Branch::kIsPacked ? 0 : j]);
    });
  }

  /// All that step t needs: its cotangents, and the row before it.
  WKVLAB_DEVICE void fetch_step(Index t) {
    fetch_dy(t);
    d_residual_ = place_.template fetch<Stream>(d_out_.residual, t);
    before_ = problem_.sequences.mask ? place_.active_in_sequence(t - 1, -1) : t - 1;
    if (before_ >= 0) earlier_.fetch(place_, before_);
  }

  /// What the blends whose cotangents were fetched hand to the active step before theirs.
  WKVLAB_DEVICE Run handed_back() const {
    Run sum = place_.poison;
    for_each_blend([&](int j) { sum += mixes_[j] * Branch::widened(dy_[j]); });
    return sum;
  }

  /// Gets ready for the segment's last active step.
  WKVLAB_DEVICE void begin(Index t) {
    Run unused_bias;
    place_.read_weights(weight_, unused_bias, mixes_);
    if (!problem_.weight) weight_ = 1;
    // As in the forward pass, the block that reads a state also writes the one that may replace it.
    const Index after = place_.active_in_sequence(t + 1, 1);
    earlier_.fetch(place_, t);
    fetch_dy(after >= 0 ? after : place_.active_in_sequence(0, 1));
    carry_ = handed_back();
    z_ = earlier_.z();
    scale_ = earlier_.norm.scale;
    if (after < 0) {
      const Run d_initial = carry_;
      carry_ = place_.read_state(d_out_.state, place_.sequence.index);
      place_.write_state(d_in_.state, place_.sequence.index, d_initial);
    }
    fetch_step(t);
  }

  /// Returns the active step before t, or −1.
  WKVLAB_DEVICE Index step(Index t) {
    const Run z = z_;
    const Sum scale = scale_;
    z_ = earlier_.z();
    scale_ = earlier_.norm.scale;
    const Run gap = (z_ - z) * weight_;
    Run dh = carry_;
    carry_ = handed_back();
    for_each_blend([&](int j) {
      dh += Branch::widened(dy_[j]);
      d_mixes_[j] += gap * Branch::widened(dy_[j]);
    });
    const Run from_later = Stream::widened(d_residual_);
    const Index next = before_;
    if (next >= place_.first) fetch_step(next);  // under way while the block adds up

    dh = dh - carry_;
    if (!problem_.weight) {
      write_ds(place_, d_in_.terms, t, from_later + dh);
      return next;
    }
    d_weight_ += dh * z;
    d_bias_ += dh;
    const Run dz = dh * weight_;
    const Sum share = fast_reciprocal(static_cast<Sum>(problem_.C));
    Moments<Sum> moments{dz.total() * share, (dz * z).total() * share};
    block_sum_(moments.shift, moments.stretch);
    if (problem_.tiles == 1) {
      write_ds(place_, d_in_.terms, t, from_later + norm_gradient(dz, z, moments, scale));
    } else {
      place_.write_sums(d_in_.dz, place_.row(t), dz);
      if (thread_index() == 0)
        d_in_.moments[place_.row(t) * problem_.tiles + place_.tile] = moments;
    }
    return next;
  }

  /// The sequence's first step took itself for the one before, and so had a gap of 0. The loop has
  /// no registers to spare for the state, which belongs there.
  WKVLAB_DEVICE void add_first_gap() {
    const Run state = place_.read_state(problem_.state, place_.sequence.initial_row);
    const Run gap = state - (z_ * weight_ + place_.read_weight(problem_.bias));
    for_each_blend([&](int j) { d_mixes_[j] += gap * Branch::widened(dy_[j]); });
  }

  const Problem& problem_;
  const OutputViews& d_out_;
  const Gradients<Sum>& d_in_;
  const Position<V> place_;
  typename V::Adder block_sum_;
  Run weight_{}, mixes_[V::kBlends] = {};
  Run d_weight_{}, d_bias_{}, d_mixes_[V::kBlends] = {};
  // Of the step that comes next:
  Run z_{}, carry_{};
  Sum scale_ = 0;
  typename Branch::Raw dy_[V::kBlends] = {};
  typename Stream::Raw d_residual_{};
  Index before_ = -1;
  FetchedRow<V> earlier_;
};

template <class V>
__global__ void WKVLAB_LAUNCH_BOUNDS(V::kThreads, V::kBlends == 1 ? 2 : 1)
    blend_gradients(const WKVLAB_BY_VALUE Problem problem, const WKVLAB_BY_VALUE OutputViews d_out,
                    const WKVLAB_BY_VALUE Gradients<typename V::Sum> d_in) {
  Retrace<V>(problem, d_out, d_in).run();
}

/// For rows that are wider than a block: the norm's gradient, now that every tile has its moments.
template <class V>
__global__ void __launch_bounds__(V::kThreads)
    finish_wide_rows(const WKVLAB_BY_VALUE Problem problem, const WKVLAB_BY_VALUE View d_residual,
                     const WKVLAB_BY_VALUE Gradients<typename V::Sum> d_in) {
  using Sum = typename V::Sum;
  const Position<V> place(problem);
  for (Index t = place.first; t < place.end; ++t) {
    if (!place.is_active(t)) continue;
    FetchedRow<V> row;
    row.fetch(place, t);
    const auto from_later = place.template fetch<typename V::Stream>(d_residual, t);
    const auto dz = place.read_sums(d_in.dz, place.row(t));
    Moments<Sum> moments{0, 0};
    for (Index tile = 0; tile < problem.tiles; ++tile) {
      const auto share = d_in.moments[place.row(t) * problem.tiles + tile];
      moments = {moments.shift + share.shift, moments.stretch + share.stretch};
    }
    write_ds(place, d_in.terms, t,
             V::Stream::widened(from_later) + norm_gradient(dz, row.z(), moments, row.norm.scale));
  }
}

struct Fill {
  View number, row;
  WKVLAB_DEVICE void operator()(Index c) const { store(row, c, load<double>(number, 0)); }
};

/// The cotangent of a result that is summed or unused is one number, broadcast. As a row that is
/// broadcast, it can be read in packs.
void widen_to_row(View& cotangent, Index C, Context& context) {
  if (!cotangent) return;
  const View row = context.workspace.take(dense_view(nullptr, cotangent.dtype, {C}));
  if (cotangent.strides != decltype(cotangent.strides){} || cotangent.size() == 0) return;
  launch_each(context, C, Fill{cotangent, row});
  cotangent.data = row.data;
  cotangent.strides[2] = 1;
}

}  // namespace

void backward(const Call& call, Context& context) {
  const Problem problem(call, context);
  const InputViews gradients(call.d_in);
  OutputViews d_out(call.d_out);
  for (View& blend : d_out.blends) widen_to_row(blend, problem.C, context);
  widen_to_row(d_out.residual, problem.C, context);

  with_variant(call, d_out, problem.terms, [&]<class V>(V) {
    using Sum = typename V::Sum;
    const bool is_wide = problem.weight && problem.tiles > 1;
    const Index wide_rows = is_wide ? call.sizes.B * call.sizes.T : 0;
    const Index slots = problem.slots();
    const Gradients<Sum> d_in{Terms::of(call, gradients), gradients.state,
                              context.workspace.take<Sum>((2 + problem.blends) * slots * problem.C),
                              context.workspace.take<Sum>(wide_rows * problem.C),
                              context.workspace.take<Moments<Sum>>(wide_rows * problem.tiles)};
    launch<typename V::Adder::Shared>(context, blend_gradients<V>, slots * problem.tiles,
                                      V::threads(problem.C), problem, d_out, d_in);
    if (is_wide) {
      launch(context, finish_wide_rows<V>, slots * problem.tiles, V::kThreads, problem,
             d_out.residual, d_in);
    }

    if (context.dry_run) return;
    std::vector<Parts<Sum>> sums;
    const auto add = [&](const View& result) {
      sums.push_back({d_in.sums + std::ssize(sums) * slots * problem.C, result});
    };
    add(gradients.weight);
    add(gradients.bias);
    for (int j = 0; j < problem.blends; ++j) add(gradients.mixes[j]);
    sum_parts<Sum>(context, sums, slots);
  });
}

}  // namespace wkvlab::WKVLAB_TARGET::norm_blend
