// norm_blend's forward pass. rows.hpp has the plan.

#include "optimized/gpu/bounds.hpp"
#include "optimized/gpu/fast_roots.hpp"
#include "optimized/norm_blend/rows.hpp"

namespace wkvlab::WKVLAB_TARGET::norm_blend {
namespace {

/// For rows that are wider than a block: a block for each, which reads it twice.
template <class V>
__global__ void __launch_bounds__(V::kThreads)
    find_statistics(const WKVLAB_BY_VALUE Problem problem, typename V::Sum eps) {
  using Sum = typename V::Sum;
  const Index b = blockIdx.x / problem.sequences.T;
  const Index t = blockIdx.x % problem.sequences.T;
  const View& branch = problem.terms.branch;
  const View& stream = problem.terms.stream;
  typename V::Adder block_sum;
  const auto average = [&](auto term) {
    Sum sum = 0;
    for (Index c = Index{thread_index()} * V::kChannels; c < problem.C; c += kTile) {
      const int count =
          static_cast<int>(problem.C - c < V::kChannels ? problem.C - c : V::kChannels);
      FetchedSum<V> s{{},
                      V::Stream::fetch(stream, stream.offset(b, t, c), stream.strides[2], count)};
      if (branch)
        s.branch = V::Branch::fetch(branch, branch.offset(b, t, c), branch.strides[2], count);
      sum += term(s.widened()).first(count).total();
    }
    block_sum(sum);
    return sum / static_cast<Sum>(problem.C);
  };
  const Sum mean = average([](const auto& s) { return s; });
  const Sum variance = average([&](const auto& s) { return (s - mean) * (s - mean); });
  if (thread_index() != 0) return;
  static_cast<Statistics<Sum>*>(problem.statistics)[blockIdx.x] = {mean,
                                                                   fast_rsqrt(variance + eps)};
}

template <class V>
__global__ void WKVLAB_LAUNCH_BOUNDS(V::kThreads, V::kBlends == 1 ? 3 : 1)
    blend_rows(const WKVLAB_BY_VALUE Problem problem, const WKVLAB_BY_VALUE OutputViews out,
               typename V::Sum eps) {
  using Sum = typename V::Sum;
  using Run = typename V::Run;
  const Position<V> place(problem);
  const Sequence& sequence = place.sequence;
  const auto write_stream = [&](Index t, const Run& s) {
    place.template write<typename V::Stream>(out.residual, t, s);
  };
  const auto write_blend = [&](int j, Index t, const Run& y) {
    place.template write<typename V::Branch>(out.blends[j], t, y);
  };
  for (Index t = place.first; problem.sequences.mask && t < place.end; ++t) {
    if (place.is_active(t)) continue;
    write_stream(t, 0);
    for (int j = 0; j < problem.blends; ++j) write_blend(j, t, 0);
  }

  const Index first_active = place.next_active(place.first);
  if (first_active < 0) {
    if (!place.passes_state_on()) return;
    return place.write_state(out.state, sequence.final_row,
                             place.read_state(problem.state, sequence.initial_row));
  }
  // The block that reads a state also writes it, so a pool that is written in place has no race.
  // For that it computes the sequence's last row too. The others start a row early.
  const Index before = place.active_in_sequence(first_active - 1, -1);
  const Index last = before < 0 ? place.active_in_sequence(sequence.length - 1, -1) : -1;
  Run previous = before < 0 ? place.read_state(problem.state, sequence.initial_row) : 0;
  Run weight, bias, mixes[V::kBlends];
  place.read_weights(weight, bias, mixes);
  auto* statistics = static_cast<Statistics<Sum>*>(problem.statistics);
  const Sum share = 1 / static_cast<Sum>(problem.C);
  typename V::Adder block_sum;

  Index t = before < 0 ? first_active : before;
  FetchedSum<V> fetched = place.fetch_sum(t);
  while (t >= 0) {
    const bool is_own = t >= place.first && t < place.end;
    Index next = t < place.first ? first_active : place.next_active(t + 1);
    if (next < 0 && t < last) next = last;
    Run h = fetched.widened() + place.poison;
    if (next >= 0) fetched = place.fetch_sum(next);
    if (is_own) write_stream(t, h);

    if (problem.weight) {
      Statistics<Sum> norm{};
      if (problem.tiles > 1) {
        norm = statistics[place.row(t)];
      } else {
        norm.mean = h.total() * share;
        block_sum(norm.mean);
        Sum variance = ((h - norm.mean) * (h - norm.mean)).first(place.count).total() * share;
        block_sum(variance);
        norm.scale = fast_rsqrt(variance + eps);
        if (statistics != nullptr && is_own && thread_index() == 0) statistics[place.row(t)] = norm;
      }
      h = (h - norm.mean) * norm.scale * weight + bias;
    }

    const Run gap = problem.mixes[0] ? previous - h : 0;
    WKVLAB_UNROLL
    for (int j = 0; j < V::kBlends; ++j) {
      if (is_own) write_blend(j, t, h + mixes[j] * gap);
    }
    previous = h;
    t = next;
  }
  if (before < 0) place.write_state(out.state, sequence.final_row, previous);
}

void run(const Call& call, Context& context) {
  (call.pass == Pass::forward ? forward : backward)(call, context);
}

Kept keeps(const Call& call) { return {.per_step = Problem::statistics_bytes(call)}; }

const Registration registration(
    backend(), {.op = "norm_blend", .run = run, .name = "registers", .rank = 30, .keeps = keeps});

}  // namespace

void forward(const Call& call, Context& context) {
  const Problem problem(call, context);
  const OutputViews out(call.out);
  with_variant(call, out, problem.terms, [&]<class V>(V) {
    using Sum = typename V::Sum;
    using Shared = typename V::Adder::Shared;
    const auto eps = static_cast<Sum>(call.setting("eps"));
    if (problem.weight && problem.tiles > 1) {
      launch<Shared>(context, find_statistics<V>, call.sizes.B * call.sizes.T, V::kThreads, problem,
                     eps);
    }
    launch<Shared>(context, blend_rows<V>, problem.slots() * problem.tiles, V::threads(problem.C),
                   problem, out, eps);
  });
}

}  // namespace wkvlab::WKVLAB_TARGET::norm_blend
