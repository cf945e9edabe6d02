// The chunked engine, as an op sees it. The op is a struct of arrays that goes to the kernels by
// value, and plain_arrays.hpp is the simplest. It names its `Algebra`, and has hooks by
// which a wave computes a chunk's operands as it loads them, and finishes results as it stores
// them:
//
//   summarize(chunk)                        a Summary: what needs a whole row first, such as a norm
//   fetch_keys(chunk, channel)              Loads for one band, which may be asked for early
//   w(...), keys(...)                       that band's operands, from the Summary and the Loads
//   load_values, load_output_gradients      fill a ValueTable, which may be a slice of V
//   store_outputs, store_value_gradients    empty one, once for each chunk
//   store_key_gradients(...)                once for each band, in order; it may add to the Summary
//   finish_key_gradients(chunk, summary)    after a chunk's last band
//   prefetch_keys(chunk)                    a hint
//
// Only the stores may have effects, since the others are called again where that is cheaper than
// keeping their results. The stores of values see all of V if V ≤ 64 and K ≤ 64, or if V ≤ 128 and
// 64 < K ≤ 128. Operands and gradients are cleared at masked steps, unless the op has
// `kKeepsZeros`.
#pragma once

#include "optimized/matrix_state/chunked/algebra.hpp"
#include "optimized/matrix_state/chunked/memory/channel_sums.hpp"
#include "optimized/matrix_state/chunked/memory/values.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

/// One op's kernels, for one call.
class Kernels {
 public:
  virtual ~Kernels() = default;
  virtual bool has_rank_one_term() const = 0;
  virtual void sweep(Context& context, const Sweep& sweep) const = 0;
  virtual void key_gradients(Context& context, const KeyGradients& pass) const = 0;
  /// Does the work of a reversed sweep and the key gradients in one launch, or returns false
  /// with the heads that remain selected in `sweep`. That has the forward pass's trail.
  virtual bool try_backward(Context& /*context*/, Sweep& /*sweep*/) const { return false; }
};

/// Defined in kernels.hpp.
template <class Op>
class KernelsOf final : public Kernels {
 public:
  KernelsOf(const Problem& problem, const Op& op) : problem_(problem), op_(op) {}
  bool has_rank_one_term() const override { return Op::Algebra::kRankOne; }
  void sweep(Context& context, const Sweep& whole) const override;
  void key_gradients(Context& context, const KeyGradients& pass) const override;
  bool try_backward(Context& context, Sweep& sweep) const override;

 private:
  const Problem& problem_;
  const Op& op_;
};

/// Decides what each block of a sweep walks, and may launch kernels to make that possible.
using Planner = void (*)(const Problem&, Context&, const Kernels&, Sweep&);
void plan_whole_sequences(const Problem& problem, Context& context, const Kernels& kernels,
                          Sweep& sweep);
void plan_spans(const Problem& problem, Context& context, const Kernels& kernels, Sweep& sweep);

void run_pass(const Problem& problem, Context& context, const Kernels& kernels, Planner plan);

/// A forward or backward call, on the `chunked` or the `split` rung.
template <class Op>
void run_chunked(const Problem& problem, Context& context, const Op& op) {
  run_pass(problem, context, KernelsOf<Op>(problem, op), plan_whole_sequences);
}

template <class Op>
void run_split(const Problem& problem, Context& context, const Op& op) {
  run_pass(problem, context, KernelsOf<Op>(problem, op), plan_spans);
}

/// A trail lies as one family's lanes hold it, and the emulator can change its family.
void keep_to_one_family(const Call& call, Context& context);

std::string refusal(const Call& call);
bool suits_chunked(const Call& call);
bool suits_split(const Problem& problem, bool has_rank_one_term);
Kept kept_by_chunked(const Problem& problem, bool has_rank_one_term);
Kept kept_by_split(const Problem& problem, bool has_rank_one_term);

}  // namespace wkvlab::WKVLAB_TARGET::chunked
