// The rung for decoding: the whole time mix of one token, in one read and one write of the state.
//
// A block has a head of a sequence, and a thread 8 rows of 4 columns of its state. While those are
// on their way, the block brings the head's other inputs into shared memory, and then a thread
// prepares each channel of the keys and of the values. The output is found from the old state, so
// that it and z take one pass together:
//
//   z = aᵀS      y = (r ⊙ λ)ᵀS + (r·b) z + (r·k) v      S ← diag(λ) S + b zᵀ + k vᵀ

#include <string>

#include "optimized/gpu/backend.hpp"
#include "optimized/gpu/bounds.hpp"
#include "optimized/gpu/copy.hpp"
#include "optimized/gpu/decay.hpp"
#include "optimized/gpu/fast_math.hpp"
#include "optimized/gpu/fast_roots.hpp"
#include "optimized/gpu/quads.hpp"
#include "reference/rwkv7_time_mix/rwkv7_time_mix.hpp"

namespace wkvlab::WKVLAB_TARGET::rwkv7_step {
namespace {

constexpr auto kLeastLength = static_cast<float>(::wkvlab::rwkv7_time_mix::kLeastLength);
constexpr int kRows = 8;

/// The inputs besides the state. Those before kV have K channels, and the others V.
enum Input : std::uint8_t {
  kR,
  kK,
  kW,
  kA,
  kW0,
  kA0,
  kKK,
  kKA,
  kRK,
  kV,
  kG,
  kVFirst,
  kVGate,
  kV0,
  kNormWeight,
  kNormBias,
  kInputs
};
constexpr const char* kNames[kInputs] = {
    "r",   "k", "w", "a",       "w0",     "a0", "k_k",         "k_a",
    "r_k", "v", "g", "v_first", "v_gate", "v0", "norm_weight", "norm_bias"};

/// An array [B,1,H,N] or [H,N] of any dtype. An absent one has no channels.
struct Heads {
  char* data;
  Index row_bytes, head_bytes;
  int channels;
  DType dtype;

  static Heads of(const View& view) {
    if (!view) return {};
    const Index size = size_of(view.dtype);
    return {view.as<char>(), view.rank == 4 ? view.strides[0] * size : 0,
            view.strides[view.rank - 2] * size, static_cast<int>(view.shape[view.rank - 1]),
            view.dtype};
  }

  /// Null past the last channel.
  WKVLAB_DEVICE char* address(Index row, int h, int c) const {
    const int within = c * (dtype == DType::float32 ? 4 : 2);
    return c < channels ? data + row * row_bytes + h * head_bytes + within : nullptr;
  }
};

/// States [S,H,K,V], counted in quads.
struct Pool {
  Quad* data;
  Index slot_stride, head_stride, row_stride;

  static Pool of(const View& view) {
    if (!view) return {};
    return {view.as<Quad>(), view.strides[0] / 4, view.strides[1] / 4, view.strides[2] / 4};
  }

  WKVLAB_DEVICE Quad* row(Index slot, int h, int k) const {
    return data + slot * slot_stride + h * head_stride + k * row_stride;
  }
};

struct Arguments {
  Sequences sequences;
  Heads inputs[kInputs], y;
  Pool initial, final;
  int H, K, V;
  float share, eps;  ///< 1 / V.
};

WKVLAB_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }

/// K and V are at most kHead.
template <int kHead>
struct Step {
  static constexpr int kQuads = kHead / 4, kGroups = kHead / kRows, kThreads = kQuads * kGroups;
  static constexpr int kFetches = (kInputs + kGroups - 1) / kGroups;

  union Vector {
    float at[kHead];
    Quad quads[kQuads];
  };
  /// κ and b are not yet divided by κ's length, which takes a sum over several waves.
  struct Shared {
    Vector in[kInputs], decayed_r, lambda, k, kappa, b, v;
    Quad z_parts[kGroups][kQuads], y_parts[kGroups][kQuads];
    Quad key_sums[kHead / 32];  ///< Each wave's κ·κ, r·b, r·k and bonus.
  };

  const Arguments& p;
  Shared& shared;
  Index row;
  int h;
  int quad = threadIdx.x % kQuads, group = threadIdx.x / kQuads;

  /// A quad of an input on its way. Nothing branches on the dtype until it has come.
  struct Fetch {
    const char* from;
    DType dtype;
    Pack<std::uint32_t, 2> low{}, high{};

    WKVLAB_DEVICE void start() {
      const auto* words = reinterpret_cast<const std::uint32_t*>(from);
      if (from) low = load_pack<2>(words);
      if (from && dtype == DType::float32) high = load_pack<2>(words + 2);
    }
    WKVLAB_DEVICE Quad result() const {
      if (dtype == DType::bfloat16) return widened<Bfloat16>(low);
      if (dtype == DType::float16) return widened<Float16>(low);
      return widened<float>({{low.at[0], low.at[1], high.at[0], high.at[1]}});
    }
  };

  WKVLAB_DEVICE void prepare_key(int c) const {
    const auto in = [&](Input input) { return shared.in[input].at[c]; };
    const float lambda = nearest_decay_factor(Decay::sigmoid, in(kW) + in(kW0));
    const float eta = sigmoid(in(kA) + in(kA0));
    const float r = in(kR), kappa = in(kK)*in(kKK), b = kappa * eta;
    const float k = in(kK) * (1 + (eta - 1) * in(kKA));
    const Quad terms{{kappa * kappa, r * b, r * k, r * k * in(kRK)}};
    const Quad sums = quad_of([&](int i) { return sum_over_lanes(terms.at[i], kWaveSize); });
    shared.decayed_r.at[c] = r * lambda;
    shared.lambda.at[c] = lambda;
    shared.k.at[c] = k;
    shared.kappa.at[c] = kappa;
    shared.b.at[c] = b;
    if (lane_index() == 0) shared.key_sums[wave_index()] = sums;
  }

  WKVLAB_DEVICE void prepare_value(int c) const {
    const auto in = [&](Input input) { return shared.in[input].at[c]; };
    const float mixed = in(kV) + (in(kVFirst)-in(kV)) * sigmoid(in(kVGate) + in(kV0));
    shared.v.at[c] = p.inputs[kVFirst].channels > 0 ? mixed : in(kV);
  }

  template <int kCount, class Part>
  WKVLAB_DEVICE static Quad sum_of(Part part) {
    Quad sum = part(0);
    WKVLAB_UNROLL
    for (int n = 1; n < kCount; ++n) {
      sum = quad_of([&, own = part(n)](int i) { return sum.at[i] + own.at[i]; });
    }
    return sum;
  }

  /// The norm over the head, the bonus and the gate. The whole of the first wave calls it.
  WKVLAB_DEVICE void write_output(const Quad& key_sums, const Quad& z, const Quad& v) const {
    const float r_b = key_sums.at[1], r_k = key_sums.at[2], bonus = key_sums.at[3];
    const bool inside = 4 * quad < p.V;
    const auto mean_of = [&](auto element) {
      return sum_over_lanes(inside ? total(element) : 0, kQuads) * p.share;
    };
    Quad y = sum_of<kGroups>([&](int n) { return shared.y_parts[n][quad]; });
    WKVLAB_UNROLL
    for (int i = 0; i < 4; ++i) y.at[i] += r_b * z.at[i] + r_k * v.at[i];
    const float mean = mean_of([&](int i) { return y.at[i]; });
    y = quad_of([&](int i) { return y.at[i] - mean; });
    const float scale = fast_rsqrt(mean_of([&](int i) { return y.at[i] * y.at[i]; }) + p.eps);
    if (group > 0 || !inside) return;
    const Quad g = shared.in[kG].quads[quad], weight = shared.in[kNormWeight].quads[quad];
    const Quad bias = shared.in[kNormBias].quads[quad];
    WKVLAB_UNROLL
    for (int i = 0; i < 4; ++i) {
      y.at[i] = (y.at[i] * scale * weight.at[i] + bias.at[i] + bonus * v.at[i]) * g.at[i];
    }
    char* to = p.y.address(row, h, 4 * quad);
    if (p.y.dtype == DType::bfloat16) return store_quad(reinterpret_cast<Bfloat16*>(to), y);
    if (p.y.dtype == DType::float16) return store_quad(reinterpret_cast<Float16*>(to), y);
    store_quad(reinterpret_cast<float*>(to), y);
  }

  /// Read this early, the slot may be out of date, which does a hint no harm.
  WKVLAB_DEVICE void prefetch_state() const {
    const Sequence guess = p.sequences.at(row);
    if (p.initial.data && !guess.poisoned && 4 * p.initial.row_stride == p.V) {
      prefetch_range(p.initial.row(guess.initial_row, h, 0), 4 * p.K * p.V);
    }
  }

  WKVLAB_DEVICE void run() const {
    constexpr unsigned kEarlyBlocks = 1024;  // later ones start when there is no more to wait for
    Fetch fetches[kFetches];
    WKVLAB_UNROLL
    for (int i = 0; i < kFetches; ++i) {
      const Heads& input = p.inputs[(i * kGroups + group) % kInputs];
      fetches[i] = {input.address(row, h, 4 * quad), input.dtype};
      if (row == 0 && input.row_bytes == 0 && fetches[i].from) prefetch(fetches[i].from);
    }
    if (thread_index() == 0 && blockIdx.x < kEarlyBlocks) prefetch_state();
    wait_for_earlier_kernels();

    WKVLAB_UNROLL
    for (Fetch& fetch : fetches) fetch.start();
    const Sequence sequence = p.sequences.at(row);
    const int rows = 4 * quad < p.V ? p.K - group * kRows : 0;  // of the patch, within the state
    const int rows_read = p.initial.data && !sequence.poisoned ? rows : 0;
    const Quad* initial = p.initial.row(rows_read > 0 ? sequence.initial_row : 0, h, group * kRows);
    Quad S[kRows] = {};
    WKVLAB_UNROLL
    for (int i = 0; i < kRows; ++i, initial += p.initial.row_stride) {
      if (i < rows_read) S[i] = initial[quad];
    }
    WKVLAB_UNROLL
    for (int i = 0; i < kFetches; ++i) {
      const int input = i * kGroups + group;
      if (input < kInputs) shared.in[input].quads[quad] = fetches[i].result();
    }
    __syncthreads();
    if (thread_index() < kHead) {
      prepare_key(thread_index());
    } else if (thread_index() < 2 * kHead) {
      prepare_value(thread_index() - kHead);
    }
    __syncthreads();

    const auto key = [&](const Vector& keys, int i) {
      const Quad four = keys.quads[2 * group + i / 4];
      return four.at[i % 4];
    };
    const auto read = [&](const Vector& keys) {
      Quad part{};
      WKVLAB_UNROLL
      for (int i = 0; i < kRows; ++i) {
        part = quad_of([&](int j) { return part.at[j] + key(keys, i) * S[i].at[j]; });
      }
      return part;
    };
    shared.z_parts[group][quad] = read(shared.kappa);
    shared.y_parts[group][quad] = read(shared.decayed_r);
    __syncthreads();

    // z takes both divisions by the length, a's and b's, and any poison.
    const Quad key_sums = sum_of<kHead / kWaveSize>([&](int n) { return shared.key_sums[n]; });
    constexpr float kLeast = kLeastLength * kLeastLength;
    const float squared = key_sums.at[0] < kLeast ? kLeast : key_sums.at[0];
    const float factor = sequence.poisoned ? kNaN<float> : -fast_reciprocal(squared);
    Quad z = sum_of<kGroups>([&](int n) { return shared.z_parts[n][quad]; });
    z = quad_of([&](int i) { return z.at[i] * factor; });
    const Quad v = shared.v.quads[quad];
    if (wave_index() == 0) write_output(key_sums, z, v);
    if (sequence.final_row < 0) return;
    Quad* final = p.final.row(sequence.final_row, h, group * kRows) + quad;
    WKVLAB_UNROLL
    for (int i = 0; i < kRows; ++i, final += p.final.row_stride) {
      const Quad updated = quad_of([&](int j) {
        return key(shared.lambda, i) * S[i].at[j] + key(shared.b, i) * z.at[j] +
               key(shared.k, i) * v.at[j];
      });
      if (i < rows) *final = updated;
    }
  }
};

template <int kHead>
__global__ void WKVLAB_LAUNCH_BOUNDS(Step<kHead>::kThreads, kHead == 64 ? 6 : 1)
    step(WKVLAB_BY_VALUE const Arguments p) {
  let_next_kernel_start();
  Step<kHead>{p, block_shared<typename Step<kHead>::Shared>(), blockIdx.x / p.H,
              static_cast<int>(blockIdx.x % p.H)}
      .run();
}

template <int kHead>
void launch_for(const Context& context, Index blocks, const Arguments& arguments) {
  launch_early<typename Step<kHead>::Shared>(context, step<kHead>, blocks, Step<kHead>::kThreads,
                                             arguments);
}

void run(const Call& call, Context& context) {
  const Sizes& n = call.sizes;
  Arguments arguments{.sequences = call.sequences(),
                      .y = Heads::of(call.out.y),
                      .initial = Pool::of(call.in.state),
                      .final = Pool::of(call.out.state),
                      .H = static_cast<int>(n.H),
                      .K = static_cast<int>(n.K),
                      .V = static_cast<int>(n.V),
                      .share = 1 / static_cast<float>(n.V),
                      .eps = static_cast<float>(call.setting("eps"))};
  for (int i = 0; i < kInputs; ++i) arguments.inputs[i] = Heads::of(call.input(kNames[i]));
  (std::max(n.K, n.V) <= 64 ? launch_for<64> : launch_for<128>)(context, n.B * n.H, arguments);
}

std::string refusal(const Call& call) {
  if (std::string reason = refuse_all_but_quads(call); !reason.empty()) return reason;
  if (call.sizes.T != 1) return "it takes one token in each batch row";
  if (call.in.state && call.in.state.dtype != DType::float32) return "it needs a float32 state";
  const Sizes& n = call.sizes;
  if (std::max(n.K, n.V) <= 128) return "";
  return text("it takes K and V up to 128, got K=", n.K, " and V=", n.V);
}

const Registration registration(
    backend(),
    {.op = "rwkv7_time_mix", .run = run, .refusal = refusal, .name = "fused_step", .rank = 100});

}  // namespace
}  // namespace wkvlab::WKVLAB_TARGET::rwkv7_step
