// A call on the chunked engine, as a sequence of launches.

#include <array>

#include "optimized/gpu/longest_first.hpp"
#include "optimized/gpu/sum_parts.hpp"
#include "optimized/matrix_state/chunked/passes.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {
namespace {

constexpr Segments kChunks{kChunkSteps};

/// Of one row of all heads' states, or one step of their z.
Index row_bytes(const Problem& problem) {
  return problem.H * problem.value_bands() * kBand * (problem.is_precise() ? 4 : 2);
}

Index checkpoint_bytes(const Problem& problem) {
  return row_bytes(problem) * problem.key_bands() * kBand;
}

Trail take_trail(const Problem& problem, const Kernels& kernels, Arena& arena) {
  Trail trail{
      arena.take<std::byte>(Segments{}.slots(problem.sequences) * checkpoint_bytes(problem))};
  if (kernels.has_rank_one_term())
    trail.feedback =
        arena.take<std::byte>(kChunks.slots(problem.sequences) * kChunkSteps * row_bytes(problem));
  return trail;
}

constexpr int kClearingThreads = 256;

__global__ void clear(float* numbers, Index count) {
  const Index i = Index{blockIdx.x} * kClearingThreads + thread_index();
  if (i < count) numbers[i] = 0;
}

}  // namespace

void keep_to_one_family([[maybe_unused]] const Call& call, [[maybe_unused]] Context& context) {
#if defined(WKVLAB_EMULATED)
  using Name = std::array<char, 8>;
  Name family{};
  backend().family().copy(family.data(), family.size() - 1);
  Name* saver = context.saved.take<Name>(1);
  if (context.dry_run) return;
  if (call.pass == Pass::forward) *saver = family;
  if (*saver == family) return;
  throw RuntimeError(text(call.op->name, ": the emulator follows ", family.data(),
                          ", but the forward pass ran under another family"));
#endif
}

Problem::Problem(const Call& call)
    : Heads{call.sequences(), call.sizes.H, call.sizes.K,
            call.sizes.V,     call.decay,   static_cast<float>(call.scale)},
      call(call) {}

/// One bfloat16 piece is enough for bfloat16 inputs, as long as its rounding errors have many
/// numbers to average over. float16 needs more digits, and float16 operands would lack the range
/// that a state can reach.
bool Problem::is_precise() const {
  return call.precision() == Precision::high || call.dtype != DType::bfloat16 || K < 32 || V < 32 ||
         sequences.B * sequences.T * H < 64;
}

ChannelSums::ChannelSums(const Problem& problem, Context& context, Index channels)
    : heads_(problem.H), channels_(channels) {
  if (problem.call.pass == Pass::forward) return;
  slots_ = kChunks.slots(problem.sequences);
  const Index count = slots_ * heads_ * channels_;
  parts_ = context.workspace.take<float>(count);
  // Between packed sequences lie slots that hold no chunk.
  if (problem.sequences.cu_seqlens)
    launch(context, clear, ceil_div(count, kClearingThreads), kClearingThreads, parts_, count);
}

void ChannelSums::add_up(const Context& context, const View& result, Index slots) const {
  if (result) sum_parts(context, parts_, slots, result);
}

void plan_whole_sequences(const Problem& problem, Context& context, const Kernels& /*kernels*/,
                          Sweep& sweep) {
  sweep.order = longest_first(problem.call, context);
}

void run_pass(const Problem& problem, Context& context, const Kernels& kernels, Planner plan) {
  const Call& call = problem.call;
  const bool reversed = call.pass == Pass::backward;
  Trail forward;
  if (call.saving) {
    keep_to_one_family(call, context);
    forward = take_trail(problem, kernels, context.saved);
  }
  Sweep sweep{.heads = problem,
              .reversed = reversed,
              .trail = reversed ? Trail{} : forward,
              .initial = reversed ? call.d_out.state : call.in.state,
              .final = reversed ? call.d_in.state : call.out.state,
              .columns = problem.V};
  plan(problem, context, kernels, sweep);
  if (!reversed) return kernels.sweep(context, sweep);
  // It is taken either way, since the arrays' layout decides whether it is needed.
  const Trail backward = take_trail(problem, kernels, context.workspace);
  sweep.trail = forward;
  if (kernels.try_backward(context, sweep)) return;
  sweep.trail = backward;
  kernels.sweep(context, sweep);
  kernels.key_gradients(context, {sweep.heads, forward, backward});
}

std::string refusal(const Call& call) {
  const Sizes& n = call.sizes;
  if (size_of(call.dtype) != 2) {
    return text("the matrix cores take bfloat16 or float16 inputs, got ", name_of(call.dtype));
  }
  if (n.K > kLargestHead || n.V > kLargestHead) {
    return text("K and V must be at most ", kLargestHead, ", got ", n.K, " and ", n.V);
  }
  return "";
}

/// The matrix cores have nothing to offer a sequence of a step or two.
bool suits_chunked(const Call& call) { return call.sizes.B * call.sizes.T >= 3 * call.sizes.S; }

Kept kept_by_chunked(const Problem& problem, bool has_rank_one_term) {
  // B and T must not matter, so they are those of a call that is large enough for one piece. A
  // smaller one has under 64 steps of all heads together, in two pieces.
  Problem large = problem;
  large.sequences.B = large.sequences.T = Segments::kCheckpointSteps;
  const Index z_bytes = has_rank_one_term ? row_bytes(large) : 0;
  Kept kept = Segments{}.kept(checkpoint_bytes(large));
  kept.per_step += z_bytes;
  kept.per_sequence += kChunkSteps * z_bytes;
  if (!large.is_precise() && problem.H < 64) {
    kept.fixed = kept.per_step * ceil_div(64, std::max<Index>(problem.H, 1));
    kept.per_sequence *= 2;
  }
  return kept;
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked
