// gla on the matrix cores: reference/gla/chunked.cpp again, with r for q, and its gradient. The
// engine in optimized/matrix_state/chunked/ moves the data, decays the keys and finds their scores.
#pragma once

#include "optimized/matrix_state/grouped/rows.hpp"
#include "optimized/matrix_state/sizes.hpp"
#include "optimized/wkv6/chunked.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

/// wkv6's algebra, but r sees its own step as it sees the others, through the state.
struct Gla : Wkv6 {
  static constexpr bool kBonus = false;
  static WKVLAB_HOST_DEVICE constexpr Reads reads(Key /*key*/) { return Reads::after; }
};

/// The engine's heads are the value heads.
inline Problem grouped_problem(const Call& call) {
  Problem problem(call);
  problem.H = call.sizes.G;
  problem.decay = decay_form(call);
  return problem;
}

/// The op's hooks: q and k come from the head's group, and w may be one number for the whole head.
struct GlaArrays : PlainValues {
  using Algebra = Gla;
  static constexpr int kLargestHead = 128;

  struct Summary {
    PerStep head_w, d_head_w;
  };
  struct Loads {
    FetchedAny w;
    Fetched q, k;
  };

  GlaArrays(const Call& call, const grouped::Gradients& d)
      : PlainValues(call),
        q(call.input("q")),
        k(call.in.k),
        dq(d.q),
        dk(d.k),
        group(static_cast<unsigned>(group_size(call))) {
    (call.in.w.rank == 4 ? decay : head_decay) = Array(call.in.w);
    (call.in.w.rank == 4 ? dw : d_head_w) = Array(d.w);
  }

  /// A sweep that only carries the state has no use for the key that reads its outputs.
  void skip_outputs(bool reversed) { (reversed ? k : q) = {}; }

  WKVLAB_DEVICE auto of_keys(const auto& chunk) const {
    return chunk.at_head(group == 1 ? chunk.head : static_cast<unsigned>(chunk.head) / group);
  }

  WKVLAB_DEVICE Summary summarize(const auto& chunk) const {
    return {chunk.load_steps(head_decay), {}};
  }

  WKVLAB_DEVICE void prefetch_keys(const auto& chunk) const {
    chunk.prefetch(decay, head_decay);
    of_keys(chunk).prefetch(q, k);
  }

  WKVLAB_DEVICE Loads fetch_keys(const auto& chunk, int channel) const {
    return {chunk.fetch_any(decay, channel), of_keys(chunk).fetch(q, channel),
            of_keys(chunk).fetch(k, channel)};
  }

  WKVLAB_DEVICE Band w(const auto& chunk, const Summary& summary, const Loads& x,
                       int /*channel*/) const {
    return decay ? chunk.widen(decay, x.w) : spread(summary.head_w);
  }

  WKVLAB_DEVICE Keys keys(const auto& chunk, const Summary& /*summary*/, const Loads& x,
                          int /*channel*/) const {
    return {.r = chunk.widen(q, x.q), .k = chunk.widen(k, x.k)};
  }

  WKVLAB_DEVICE void store_key_gradients(const auto& chunk, Summary& summary, const Loads& /*x*/,
                                         int channel, const Keys& d, const Band& of_w) const {
    chunk.store(dq, channel, d.r);
    chunk.store(dk, channel, d.k);
    if (dw) chunk.store(dw, channel, of_w);
    if (d_head_w) summary.d_head_w = summary.d_head_w + row_sums(of_w);
  }

  WKVLAB_DEVICE void finish_key_gradients(const auto& chunk, const Summary& summary) const {
    chunk.store_steps(d_head_w, summary.d_head_w);
  }

  Array q, k, decay, head_decay;
  Array dq, dk, dw, d_head_w;
  unsigned group;
};

extern template class KernelsOf<GlaArrays>;

inline std::string grouped_refusal(const Call& call) {
  if (call.sizes.K <= GlaArrays::kLargestHead) return refusal(call);
  return text("K must be at most ", GlaArrays::kLargestHead, ", got ", call.sizes.K);
}

/// The planner makes this the chunked or the split rung.
template <Planner kPlan>
void run_gla(const Call& call, Context& context) {
  const Problem problem = grouped_problem(call);
  const auto d = grouped::take_gradients(call, context, {});
  const GlaArrays arrays(call, d);
  run_pass(problem, context, KernelsOf<GlaArrays>(problem, arrays), kPlan);
  grouped::finish(call, context, d);
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked
