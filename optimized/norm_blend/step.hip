// The rung for inference on few rows. A block has one token of decoding, or a few of a prompt, and
// a thread four channels of each. It is all latency, so it starts early, asks for everything that
// it reads at once, and is compiled for each dtype.

#include <string>

#include "optimized/gpu/backend.hpp"
#include "optimized/gpu/bounds.hpp"
#include "optimized/gpu/fast_roots.hpp"
#include "optimized/gpu/quads.hpp"
#include "optimized/norm_blend/arrays.hpp"

namespace wkvlab::WKVLAB_TARGET::norm_blend_step {
namespace {

using namespace ::wkvlab::norm_blend;  // NOLINT(google-build-using-namespace): the op's names

constexpr int kMostThreads = 1024;
constexpr int kPromptSteps = 4;  ///< For each block.
constexpr Index kMostPromptRows = 4096;

/// The arrays with an axis of steps are dense. Those that are absent are null.
template <class T>
struct Arguments {
  Sequences sequences;
  const T *x, *residual, *weight, *bias, *mixes[kMostBlends];
  T *blends[kMostBlends], *stream;
  const float* initial;
  float* final;
  Index initial_stride, final_stride;
  int channels;
  unsigned segments;  ///< The blocks of one sequence.
  float share, eps;   ///< 1 / channels.
};

struct Sums {
  float of_wave[2][kPromptSteps + 1][kMostThreads / 32];
};

/// Each `turn` has its own shared memory, so one barrier does.
template <int kRows>
WKVLAB_DEVICE void sum_over_block(float (&sums)[kRows], int turn) {
  auto& of_wave = block_shared<Sums>().of_wave[turn];
  WKVLAB_UNROLL
  for (float& sum : sums) sum = sum_over_lanes(sum, kWaveSize);
  WKVLAB_UNROLL
  for (int i = 0; i < kRows; ++i) {
    if (lane_index() == 0) of_wave[i][wave_index()] = sums[i];
  }
  __syncthreads();
  const bool is_a_wave = lane_index() < static_cast<int>(blockDim.x) / kWaveSize;
  WKVLAB_UNROLL
  for (int i = 0; i < kRows; ++i) {
    sums[i] = sum_over_lanes(is_a_wave ? of_wave[i][lane_index()] : 0, kWaveSize);
  }
}

template <class T, int kRows>
WKVLAB_DEVICE void normalize(const Arguments<T>& p, Quad (&h)[kRows], bool inside,
                             const Quad& weight, const Quad& bias) {
  float sums[kRows];
  WKVLAB_UNROLL
  for (int n = 0; n < kRows; ++n) sums[n] = total([&](int i) { return h[n].at[i]; });
  sum_over_block(sums, 0);
  WKVLAB_UNROLL
  for (int n = 0; n < kRows; ++n) {
    h[n] = quad_of([&](int i) { return h[n].at[i] - sums[n] * p.share; });
    sums[n] = inside ? total([&](int i) { return h[n].at[i] * h[n].at[i]; }) : 0;
  }
  sum_over_block(sums, 1);
  WKVLAB_UNROLL
  for (int n = 0; n < kRows; ++n) {
    const float scale = fast_rsqrt(sums[n] * p.share + p.eps);
    h[n] = quad_of([&](int i) { return h[n].at[i] * scale * weight.at[i] + bias.at[i]; });
  }
}

/// Row 0 of a prompt's block is the step before its own. A sequence's first block has the state
/// for that, and takes the last step instead. So the block that reads a state also writes it.
template <class T, int kSteps>
__global__ void __launch_bounds__(kMostThreads) step(WKVLAB_BY_VALUE const Arguments<T> p) {
  constexpr int kOwn = kSteps > 1 ? 1 : 0, kRows = kOwn + kSteps;
  let_next_kernel_start();
  const Index row = kSteps > 1 ? blockIdx.x / p.segments : blockIdx.x;
  const int first = kSteps > 1 ? static_cast<int>(blockIdx.x % p.segments) * kSteps : 0;
  const int length = kSteps > 1 ? static_cast<int>(p.sequences.T) : 1;
  const int c = 4 * thread_index();
  const bool inside = c < p.channels;
  const Index at = (row * length + first) * p.channels + c;
  if (first == 0 && thread_index() == 0) {
    // Read this early, the slot may be out of date, which does a hint no harm.
    if (const Sequence guess = p.sequences.at(row); p.initial && !guess.poisoned) {
      prefetch_range(p.initial + guess.initial_row * p.initial_stride, 4 * p.channels);
    }
  }
  if (blockIdx.x == 0 && thread_index() < 2 + kMostBlends) {
    const int i = thread_index();
    const T* weights = i < kMostBlends ? p.mixes[i] : i == kMostBlends ? p.weight : p.bias;
    if (weights) prefetch_range(weights, p.channels * static_cast<int>(sizeof(T)));
  }
  wait_for_earlier_kernels();

  QuadOf<T> x[kRows], residual[kRows], mixes[kMostBlends];
  WKVLAB_UNROLL
  for (int n = 0; n < kRows; ++n) {
    const int t = n >= kOwn || first > 0 ? n - kOwn : length - 1;
    x[n] = fetch_quad(p.x, at + t * p.channels, inside && first + t < length);
    residual[n] = fetch_quad(p.residual, at + t * p.channels, inside && first + t < length);
  }
  const QuadOf<T> weight = fetch_quad(p.weight, c, inside), bias = fetch_quad(p.bias, c, inside);
  WKVLAB_UNROLL
  for (int j = 0; j < kMostBlends; ++j) mixes[j] = fetch_quad(p.mixes[j], c, inside);
  const Sequence sequence = p.sequences.at(row);
  const QuadOf<float> initial = fetch_quad(p.initial, sequence.initial_row * p.initial_stride + c,
                                           inside && first == 0 && !sequence.poisoned);

  const float poison = sequence.poisoned ? kNaN<float> : 0;
  Quad h[kRows];
  WKVLAB_UNROLL
  for (int n = 0; n < kRows; ++n) {
    h[n] = quad_of([&, x = widened<T>(x[n]), residual = widened<T>(residual[n])](int i) {
      return x.at[i] + residual.at[i] + poison;
    });
    if (n >= kOwn && inside && p.stream && first + n - kOwn < length) {
      store_quad(p.stream + at + (n - kOwn) * p.channels, h[n]);
    }
  }
  if (p.weight) normalize(p, h, inside, widened<T>(weight), widened<T>(bias));
  if (!inside) return;

  Quad previous = h[0];
  if (first == 0) {
    previous = widened<float>(initial);
    if (p.final && sequence.final_row >= 0) {
      store_quad(p.final + sequence.final_row * p.final_stride + c, h[0]);
    }
  }
  WKVLAB_UNROLL
  for (int t = 0; t < kSteps; ++t) {
    if (first + t >= length) break;
    const Quad& own = h[kOwn + t];
    const Quad gap = quad_of([&](int i) { return p.mixes[0] ? previous.at[i] - own.at[i] : 0; });
    WKVLAB_UNROLL
    for (int j = 0; j < kMostBlends; ++j) {
      if (!p.blends[j]) break;
      store_quad(p.blends[j] + at + t * p.channels, quad_of([&, mix = widened<T>(mixes[j])](int i) {
                   return own.at[i] + mix.at[i] * gap.at[i];
                 }));
    }
    previous = own;
  }
}

template <class T>
T* data_of(const View& view) {
  return view ? view.as<T>() : nullptr;
}

template <class T>
void run_as(const Call& call, const Context& context) {
  const Sizes& n = call.sizes;
  const InputViews in(call.in);
  const OutputViews out(call.out);
  Arguments<T> arguments{.sequences = call.sequences(),
                         .x = data_of<T>(in.x),
                         .residual = data_of<T>(in.residual),
                         .weight = data_of<T>(in.weight),
                         .bias = data_of<T>(in.bias),
                         .stream = data_of<T>(out.residual),
                         .initial = data_of<float>(in.state),
                         .final = data_of<float>(out.state),
                         .initial_stride = in.state.strides[0],
                         .final_stride = out.state.strides[0],
                         .channels = static_cast<int>(n.C),
                         .segments = static_cast<unsigned>(ceil_div(n.T, kPromptSteps)),
                         .share = 1 / static_cast<float>(n.C),
                         .eps = static_cast<float>(call.setting("eps"))};
  for (int j = 0; j < kMostBlends; ++j) {
    arguments.mixes[j] = data_of<T>(in.mixes[j]);
    arguments.blends[j] = data_of<T>(out.blends[j]);
  }
  const auto threads = static_cast<int>(ceil_div(n.C, Index{4} * 64) * 64);
  constexpr int kSteps = sizeof(T) == 2 ? kPromptSteps : 1;
  launch_early<Sums>(context, n.T == 1 ? step<T, 1> : step<T, kSteps>, n.B * arguments.segments,
                     threads, arguments);
}

void run(const Call& call, Context& context) {
  if (call.dtype == DType::bfloat16) return run_as<Bfloat16>(call, context);
  if (call.dtype == DType::float16) return run_as<Float16>(call, context);
  run_as<float>(call, context);
}

bool has_dense_rows(const View& view) {
  const auto& shape = view.shape;
  return view.rank != 3 || ((shape[0] <= 1 || view.strides[0] == shape[1] * shape[2]) &&
                            (shape[1] <= 1 || view.strides[1] == shape[2]));
}

std::string refusal(const Call& call) {
  const Sizes& n = call.sizes;
  if (std::string reason = refuse_all_but_quads(call); !reason.empty()) return reason;
  if (n.T != 1 && size_of(call.dtype) != 2) return "in float32 it takes one token in each row";
  if (n.T == 0 || n.T > kMostPromptRows) {
    return text("it takes 1 to ", kMostPromptRows, " steps, got ", n.T);
  }
  if (n.C == 0 || n.C > Index{4} * kMostThreads) {
    return text("it takes 1 to ", 4 * kMostThreads, " channels, got ", n.C);
  }
  const auto is_alike = [&](const auto& fields, const auto& arrays) {
    return std::ranges::all_of(fields, [&](const auto& field) {
      const View& view = arrays[field];
      const DType dtype = field.name == "state" ? DType::float32 : call.dtype;
      return !view || (view.dtype == dtype && has_dense_rows(view));
    });
  };
  if (is_alike(call.op->inputs, call.in) && is_alike(call.op->outputs, call.out)) return "";
  return "it needs dense arrays of one dtype, and a float32 state";
}

bool suits(const Call& call) {
  return call.sizes.T == 1 || call.sizes.B * call.sizes.T <= kMostPromptRows;
}

const Registration registration(backend(), {.op = "norm_blend",
                                            .run = run,
                                            .refusal = refusal,
                                            .suits = suits,
                                            .name = "step",
                                            .rank = 100});

}  // namespace
}  // namespace wkvlab::WKVLAB_TARGET::norm_blend_step
