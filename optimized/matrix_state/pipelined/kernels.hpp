// The engine's kernels, with the pipelined sweep wherever it is the faster.
#pragma once

#include <algorithm>

#include "optimized/matrix_state/pipelined/choice.hpp"
#include "optimized/matrix_state/pipelined/sweep.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::pipelined {

// The rings are as long as fits the 99 KiB that every card from Ampere on gives a block.
using HalfHead = BlockShape<64, 32, 6, 8>;
using WholeHead = BlockShape<64, 64, 4, 7>;
using SpanMap = BlockShape<64, 128, 6, 6, false>;  ///< [E | M], from keys that are prepared once.
using MediumHead = BlockShape<128, 64, 4, 4>;
using WideHead = BlockShape<256, 64, 2, 2>;

template <class Algebra>
class PipelinedKernels final : public Kernels {
  static_assert(Algebra::kRankOne && !Algebra::kBonus);

 public:
  PipelinedKernels(const Problem& problem, const PlainArrays<Algebra>& op)
      : problem_(problem), op_(op), others_(problem, op) {}

  bool has_rank_one_term() const override { return true; }

  void sweep(Context& context, const Sweep& sweep) const override {
    if (!is_faster(problem_, sweep) || !can_launch(context, sweep))
      return others_.sweep(context, sweep);
    if (problem_.K > 128) return launch_as<WideHead>(context, sweep);
    if (problem_.K > 64) return launch_as<MediumHead>(context, sweep);
    // A block's pace hardly depends on its columns, so they are cut as finely as the card has room.
    const Index room = card(problem_.call).multiprocessors;
    if (blocks<HalfHead>(sweep) <= room) return launch_as<HalfHead>(context, sweep);
    if (blocks<WholeHead>(sweep) > room && sweep.identity_column >= 0)
      return launch_as<SpanMap>(context, sweep);
    launch_as<WholeHead>(context, sweep);
  }

  void key_gradients(Context& context, const KeyGradients& pass) const override {
    others_.key_gradients(context, pass);
  }

  bool try_backward(Context& context, Sweep& sweep) const override {
    if (is_faster_in_two_launches(problem_, sweep) && can_launch(context, sweep)) return false;
    return others_.try_backward(context, sweep);
  }

 private:
  /// A dry run does not know the layout, and so takes the workspace that the others would need.
  bool can_launch(const Context& context, const Sweep& sweep) const {
    if (context.dry_run) return false;
    const auto has_packs = [](const Array& array) { return array.is_packed; };
    const auto is_wide_or_narrow = [](const Array& array) {
      return array.is_packed_as(DType::bfloat16) || array.is_packed_as(DType::float32);
    };
    return std::ranges::all_of(op_.key, has_packs) && is_wide_or_narrow(op_.decay) &&
           is_wide_or_narrow(op_.y) && has_packs(sweep.reversed ? op_.dv : op_.v);
  }

  template <class Shape>
  Index blocks(const Sweep& sweep) const {
    return sweep.rows() * problem_.H * ceil_div(sweep.columns, Shape::kColumns);
  }

  template <class Shape>
  void launch_as(const Context& context, const Sweep& sweep) const {
    launch<Ring<Algebra, Shape>>(context, pipelined_sweep<Algebra, Shape>, blocks<Shape>(sweep),
                                 Shape::kThreads, sweep, op_);
  }

  const Problem& problem_;
  const PlainArrays<Algebra>& op_;
  const KernelsOf<PlainArrays<Algebra>> others_;
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::pipelined
