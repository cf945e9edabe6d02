// The stages around wkv7 on a GPU, which are bound by the memory. channels.hpp has the plan.

#include <algorithm>
#include <bit>
#include <vector>

#include "optimized/gpu/bounds.hpp"
#include "optimized/gpu/sum_parts.hpp"
#include "optimized/rwkv7_time_mix/channels.hpp"

namespace wkvlab::WKVLAB_TARGET::stages {
namespace {

using namespace rwkv7_time_mix;  // NOLINT(google-build-using-namespace): the op's own names

constexpr int kGradientBlocks = 3;  // that a multiprocessor holds

template <class Run>
WKVLAB_DEVICE Run sigmoid(const Run& x) {
  return Run::of([&](int i) { return fast_reciprocal(1 + fast_exp(-x.at[i])); });
}

template <class Sum>
constexpr auto kLeastSquares = static_cast<Sum>(kLeastLength * kLeastLength);

template <class Sum>
WKVLAB_DEVICE Sum inverse_length(Sum squares) {
  return fast_rsqrt(squares < kLeastSquares<Sum> ? kLeastSquares<Sum> : squares);
}

template <class Layout>
constexpr bool kIsNarrow = sizeof(typename Layout::Raw) == 2 * Layout::kChannels;

template <class Layout, bool kIsBackward>
__global__ void __launch_bounds__(kThreads)
    prepare(const WKVLAB_BY_VALUE Problem problem, const Recurrence inner) {
  using Sum = typename Layout::Sum;
  using Run = typename Layout::Numbers;
  Channels<Layout> at(problem);
  const auto& in = problem.in;
  const auto own = at.weights();
  const auto step = [&](Run r, Run k, Run v, Run w, Run a, Run v_first, Run v_gate, Run g, Run dy,
                        Run z) {
    if constexpr (!Layout::kIsPacked) at.write(inner.r, r);  // else it is the call's own
    const Run eta = sigmoid(a + own.a0);
    const Run key = k * own.k_k;
    const Run kappa = key * inverse_length(at.sum(key * key));
    at.write(inner.k, k * (1 + (eta - 1) * own.k_a));
    at.write(inner.a, 0 - kappa);
    at.write(inner.b, kappa * eta);
    if constexpr (!kIsNarrow<Layout>) at.write(inner.w, w + own.w0);  // else wkv7 adds them
    at.write(inner.v, in.v_first ? v + sigmoid(v_gate + own.v0) * (v_first - v) : v);
    if constexpr (kIsBackward) {
      const Run dz = dy * g * own.norm_weight;
      const Sum scale = at.standardize(z);
      at.write(inner.y, (dz - at.mean_over_values(dz) - z * at.mean_over_values(dz * z)) * scale);
    }
  };
  at.for_each_step(step, in.r, in.k, in.v, in.w, in.a, in.v_first, in.v_gate, in.g, problem.dy,
                   problem.read);
}

/// `problem.in.k` and `problem.in.v` are k̃ and ṽ here.
template <class Layout>
__global__ void __launch_bounds__(kThreads)
    finish(const WKVLAB_BY_VALUE Problem problem, const Dense y) {
  using Run = typename Layout::Numbers;
  Channels<Layout> at(problem);
  const auto& in = problem.in;
  const auto own = at.weights();
  const auto step = [&](Run r, Run k, Run v, Run g, Run z) {
    at.standardize(z);
    at.write(y, (z * own.norm_weight + own.norm_bias + at.sum(r * k * own.r_k) * v) * g);
  };
  at.for_each_step(step, in.r, in.k, in.v, in.g, problem.read);
}

/// `sums` is [weight][part][H][its own channels], with `stride` between the weights.
template <class Layout>
__global__ void WKVLAB_LAUNCH_BOUNDS(kThreads, Layout::kIsPacked ? kGradientBlocks : 1)
    find_gradients(const WKVLAB_BY_VALUE Problem problem, const Recurrence found,
                   const ForInputs<Dense> d, typename Layout::Sum* sums, Index stride) {
  using Sum = typename Layout::Sum;
  using Run = typename Layout::Numbers;
  Channels<Layout> at(problem);
  const auto& in = problem.in;
  const auto own = at.weights();
  Run d_weights[kWeights] = {};
  const auto step = [&](Run r, Run k, Run v, Run a, Run g, Run v_first, Run v_gate, Run dy, Run z,
                        Run dr, Run dk, Run dv, Run dw, Run d_minus_kappa, Run db) {
    const Run eta = sigmoid(a + own.a0);
    const Run factor = 1 + (eta - 1) * own.k_a;
    const Run share = in.v_first ? sigmoid(v_gate + own.v0) : 0;
    const Run mixed = v + share * (v_first - v);
    const Sum bonus = at.sum(r * k * factor * own.r_k);
    at.standardize(z);

    // The gate, the norm's weights and the bonus
    const Run d_ungated = dy * g;
    const Sum d_bonus = at.sum(d_ungated * mixed);
    at.write(d.g, dy * (z * own.norm_weight + own.norm_bias + bonus * mixed));
    at.write(d.r, dr + d_bonus * k * factor * own.r_k);
    d_weights[kNormWeight] += d_ungated * z;
    d_weights[kNormBias] += d_ungated;
    d_weights[kRK] += d_bonus * r * k * factor;
    dk += d_bonus * r * own.r_k;
    dv += bonus * d_ungated;

    // The value residual
    const Run d_gate = dv * share * (v_first - mixed);
    at.write(d.v, dv - dv * share);
    at.write(d.v_first, dv * share);
    at.write(d.v_gate, d_gate);
    d_weights[kV0] += d_gate;

    // The two keys
    const Run key = k * own.k_k;
    const Sum squares = at.sum(key * key);
    const Sum inverse = inverse_length(squares);
    const Run kappa = key * inverse;
    const Run d_kappa = db * eta - d_minus_kappa;
    const Sum along = at.sum(d_kappa * kappa);
    const Run d_key = (d_kappa - (squares > kLeastSquares<Sum> ? along : 0) * kappa) * inverse;
    const Run da = (db * kappa + dk * k * own.k_a) * eta * (1 - eta);
    at.write(d.k, dk * factor + d_key * own.k_k);
    at.write(d.a, da);
    d_weights[kKK] += d_key * k;
    d_weights[kKA] += dk * k * (eta - 1);
    d_weights[kA0] += da;

    if (d.w.data != found.w.data) at.write(d.w, dw);
    d_weights[kW0] += dw;
  };
  // With so many registers there are few threads, and they must not wait for the memory in turn.
  at.template for_each_step<kIsNarrow<Layout>>(step, in.r, in.k, in.v, in.a, in.g, in.v_first,
                                               in.v_gate, problem.dy, problem.read, found.r,
                                               found.k, found.v, found.w, found.a, found.b);

  if (at.part >= problem.parts) return;
  WKVLAB_UNROLL
  for (int i = 0; i < kWeights; ++i) {
    const int size = i < kNormWeight ? problem.K : problem.V;
    Sum* to = sums + i * stride + (at.part * problem.H + at.h) * size + at.c;
    WKVLAB_UNROLL
    for (int j = 0; j < Layout::kChannels; ++j) {
      if (at.c + j < size) to[j] = d_weights[i].at[j];
    }
  }
}

/// Whether all of a call's arrays that have steps are alike, and can move in wide accesses.
bool is_packed(const Call& call, const Call& inner) {
  const Sizes& n = call.sizes;
  const auto fits = [&](const View& view) {
    return view.rank != 4 || (view.dtype == call.dtype && view.is_dense() && has_packed_rows(view));
  };
  const auto input_fits = [&](const auto& field) {
    return field.role == Role::state || (fits(call.in[field]) && fits(call.d_in[field]));
  };
  return n.K == n.V && n.K <= kLargestPackedHead && inner.dtype == call.dtype &&
         inner.in.w.dtype == call.dtype &&
         fits(call.pass == Pass::forward ? call.out.y : call.d_out.y) &&
         std::ranges::all_of(call.op->inputs, input_fits);
}

/// Calls visit(layout, launch), where launch(kernel, its arguments after the problem) starts a
/// stage. A thread takes kNarrow channels of a packed 16-bit call.
template <int kNarrow, class Visit>
void with_layout(const Call& call, const Call& inner, const Context& context, Problem problem,
                 Visit visit) {
  const auto visit_as = [&]<class Layout>(Layout layout) {
    const Index runs = ceil_div(std::max(problem.K, problem.V), Layout::kChannels);
    problem.lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(runs)));
    const Index blocks = ceil_div(problem.parts * problem.H * problem.lanes, kThreads);
    visit(layout, [&](auto kernel, const auto&... arguments) {
      launch(context, kernel, blocks, kThreads, problem, arguments...);
    });
  };
  if (call.dtype == DType::float64) return visit_as(runs::AnyLayout<double, 8>{});
  if (!is_packed(call, inner)) return visit_as(runs::AnyLayout<float, 8>{});
  if (call.dtype == DType::float32) return visit_as(runs::PackedLayout<float, 4>{});
  if (call.dtype == DType::float16) return visit_as(runs::PackedLayout<Float16, kNarrow>{});
  visit_as(runs::PackedLayout<Bfloat16, kNarrow>{});
}

/// Four steps for each thread are enough to make up for reading the weights.
Index short_parts(const Call& call) { return ceil_div(call.sizes.B * call.sizes.T, 4); }

/// As many as fill the card once, since each leaves partial sums.
Index long_parts(const Call& call) {
  const Sizes& n = call.sizes;
  const Index channels = Index{card(call).multiprocessors} * kGradientBlocks * kThreads * 4;
  const auto head = static_cast<Index>(std::bit_ceil<std::size_t>(std::max(n.K, n.V)));
  return std::min(std::max<Index>(channels / (std::max<Index>(n.H, 1) * head), 1), n.B * n.T);
}

void before(const Call& call, const Call& inner, Context& context) {
  Problem problem(call, inner, short_parts(call));
  Recurrence written = Recurrence::of(inner.in, inner.d_out.y);
  const auto skip_if_shared = [](View& given, Dense& made) {
    if (given.data != made.data) return;
    given = {};
    made = {};
  };
  skip_if_shared(problem.in.r, written.r);
  skip_if_shared(problem.in.v, written.v);
  skip_if_shared(problem.in.w, written.w);
  if (call.pass == Pass::forward) {
    problem.in.g = {};
    problem.read = {};
  }
  with_layout<8>(call, inner, context, problem, [&]<class Layout>(Layout, auto start) {
    start(call.pass == Pass::forward ? prepare<Layout, false> : prepare<Layout, true>, written);
  });
}

void after(const Call& call, const Call& inner, Context& context) {
  if (call.pass == Pass::forward) {
    Problem problem(call, inner, short_parts(call));
    problem.in.k = inner.in.k;
    problem.in.v = inner.in.v;
    return with_layout<8>(call, inner, context, problem, [&]<class Layout>(Layout, auto start) {
      start(finish<Layout>, Dense::of(call.out.y));
    });
  }
  const Problem problem(call, inner, long_parts(call));
  with_layout<4>(call, inner, context, problem, [&]<class Layout>(Layout, auto start) {
    using Sum = typename Layout::Sum;
    const Index stride = problem.parts * problem.H * std::max(problem.K, problem.V);
    Sum* sums = context.workspace.take<Sum>(kWeights * stride);
    if (context.dry_run) return;
    start(find_gradients<Layout>, Recurrence::of(inner.d_in, {}),
          ForInputs<Dense>::of(call.d_in, Dense::of), sums, stride);
    std::vector<Parts<Sum>> parts;
    parts.reserve(kWeights);
    for (const auto name : kWeightNames) {
      parts.push_back({sums + std::ssize(parts) * stride, call.gradient(name)});
    }
    sum_parts<Sum>(context, parts, problem.parts);
  });
}

const StagesRegistration registration(backend(), {before, after, kLargestHead});

}  // namespace
}  // namespace wkvlab::WKVLAB_TARGET::stages
