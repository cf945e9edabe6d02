// One unit of one batch row, in either pass. Both passes have the same shape, so a rung is written
// once for the two. In each of T + 1 turns,
//
//   1. a matrix multiplies the numbers that the row's cells handed on in the turn before;
//   2. each cell takes its sums, does its own arithmetic, and hands on new numbers.
//
// Forward, the matrix is W_hh and a cell hands on h. Backward, it is W_hhᵀ and a cell hands on dz.
// Turn 0 has no product. One turn has no step, and only hands on h₀ or collects its gradient.
#pragma once

#include "optimized/gpu/copy.hpp"
#include "optimized/gpu/fast_math.hpp"
#include "optimized/lstm/layer.hpp"

namespace wkvlab::WKVLAB_TARGET::recurrent {

/// σ(z) and its slope σ(z)σ(−z), which stays exact where 1 − σ would not.
template <class Sum>
struct Sigmoid {
  Sum value, slope;

  WKVLAB_DEVICE explicit Sigmoid(Sum z) {
    const Odds<Sum> odds(z);
    const Sum scale = fast_reciprocal(odds.first + odds.second);
    value = odds.first * scale;
    slope = value * odds.second * scale;
  }
};

template <class Sum>
struct Tanh {
  Sum value, slope;
  WKVLAB_DEVICE explicit Tanh(Sum z) : value(std::tanh(z)), slope(4 * Sigmoid<Sum>(2 * z).slope) {}
};

template <class Sum>
struct Gates {
  Sigmoid<Sum> input, forget;
  Tanh<Sum> cell;
  Sigmoid<Sum> output;

  WKVLAB_DEVICE explicit Gates(const Sum (&z)[kGates])
      : input(z[lstm::kInputGate]),
        forget(z[lstm::kForgetGate]),
        cell(z[lstm::kCellGate]),
        output(z[lstm::kOutputGate]) {}

  WKVLAB_DEVICE Sum c_after(Sum c) const { return forget.value * c + input.value * cell.value; }
};

template <class SumType, Pass kPass>
class Cell {
 public:
  using Sum = SumType;
  static constexpr bool kIsForward = kPass == Pass::forward;
  static constexpr int kSums = kIsForward ? kGates : 1;
  static constexpr int kHanded = kIsForward ? 1 : kGates;
  using Sums = Pack<Sum, kSums>;
  using Handed = Pack<Sum, kHanded>;

  /// What a turn reads from device memory. None of it waits for the turn before.
  struct Fetched {
    Sum z[kGates], c_before, dy;
  };

  /// An element of the matrix, which is [kSums · width, kHanded · width].
  WKVLAB_DEVICE static Sum weight(const Layer& layer, Index direction, Index row, Index column) {
    const Index start = direction == 0 ? layer.offsets[0].w_hh : layer.offsets[1].w_hh;
    return layer.weight<Sum>(start, layer.H, kIsForward ? row : column, kIsForward ? column : row);
  }

  WKVLAB_DEVICE Cell(const Layer& layer, Index direction, Index row, Index unit, Index turn)
      : layer_(layer),
        unit_(unit),
        length_(unit < layer.H ? layer.lengths(row) : 0),
        time_step_((direction == 0) == kIsForward ? 1 : -1),
        line_step_(time_step_ * layer.B * layer.D * layer.width),
        state_(static_cast<Sum*>(layer.states) + (direction * layer.B + row) * layer.width + unit),
        h_(state_[0]),
        c_(state_[layer.D * layer.B * layer.width]) {
    const Index step = kIsForward ? turn - 1 : layer.T - 1 - turn;
    time_ = direction == 0 ? step : layer.T - 1 - step;
    line_ = ((time_ * layer.B + row) * layer.D + direction) * layer.width;
  }

  /// For the turn that is `ahead` turns after this one.
  WKVLAB_DEVICE Fetched fetch(int ahead = 0) const {
    Fetched fetched{};
    for_each_input(ahead, fetched, [](Sum& to, const Sum* from) { to = *from; });
    return fetched;
  }

  WKVLAB_DEVICE void warm_cache(int ahead) const {
    Fetched unused;
    for_each_input(ahead, unused, [](Sum& /*to*/, const Sum* from) { prefetch(from); });
  }

  WKVLAB_DEVICE Handed take_turn(const Fetched& fetched, const Sums& sums) {
    Handed handed;
    if constexpr (kIsForward) {
      handed = forward(fetched, sums);
    } else {
      handed = backward(fetched, sums);
    }
    time_ += time_step_;
    line_ += line_step_;
    return handed;
  }

  WKVLAB_DEVICE void put_state_back() const {
    state_[0] = h_;
    state_[layer_.D * layer_.B * layer_.width] = c_;
  }

 private:
  WKVLAB_DEVICE static bool is_within(Index time, Index end) {
    return static_cast<std::uint64_t>(time) < static_cast<std::uint64_t>(end);
  }

  WKVLAB_DEVICE Index gate_at(Index line, int gate) const {
    return kGates * line + gate * layer_.width + unit_;
  }

  template <class Visit>
  WKVLAB_DEVICE void for_each_input(int ahead, Fetched& fetched, Visit visit) const {
    if (!is_within(time_ + ahead * time_step_, length_)) return;
    const Index line = line_ + ahead * line_step_;
    WKVLAB_UNROLL
    for (int gate = 0; gate < kGates; ++gate)
      visit(fetched.z[gate], static_cast<const Sum*>(layer_.z) + gate_at(line, gate));
    if constexpr (!kIsForward) {
      visit(fetched.c_before, static_cast<const Sum*>(layer_.c_before) + line + unit_);
      visit(fetched.dy, static_cast<const Sum*>(layer_.h) + line + unit_);
    }
  }

  WKVLAB_DEVICE void put_operand(void* array, Index at, Sum value) const {
    if (layer_.operands == DType::bfloat16) {
      assign(static_cast<Bfloat16*>(array)[at], value);
    } else {
      static_cast<Sum*>(array)[at] = value;
    }
  }

  WKVLAB_DEVICE Handed forward(const Fetched& fetched, const Sums& sums) {
    const bool is_active = is_within(time_, length_);
    Sum z[kGates];
    WKVLAB_UNROLL
    for (int gate = 0; gate < kGates; ++gate) z[gate] = fetched.z[gate] + sums.at[gate];
    if (layer_.c_before != nullptr && is_within(time_, layer_.T)) {
      WKVLAB_UNROLL
      for (int gate = 0; gate < kGates; ++gate)
        static_cast<Sum*>(layer_.z)[gate_at(line_, gate)] = z[gate];
      static_cast<Sum*>(layer_.c_before)[line_ + unit_] = c_;
      put_operand(layer_.h_before, line_ + unit_, is_active ? h_ : 0);
    }
    if (is_active) {
      const Gates<Sum> gates(z);
      c_ = gates.c_after(c_);
      h_ = gates.output.value * std::tanh(c_);
      static_cast<Sum*>(layer_.h)[line_ + unit_] = h_;
    }
    return {{h_}};
  }

  /// h_ holds what of dh did not come through the product: all of it, while the row is idle.
  WKVLAB_DEVICE Handed backward(const Fetched& fetched, const Sums& sums) {
    h_ += sums.at[0];
    Handed dz{};
    if (is_within(time_, length_)) {
      const Gates<Sum> gates(fetched.z);
      const Tanh<Sum> squashed(gates.c_after(fetched.c_before));
      const Sum dh = h_ + fetched.dy;
      const Sum dc = c_ + dh * gates.output.value * squashed.slope;
      dz.at[lstm::kInputGate] = dc * gates.cell.value * gates.input.slope;
      dz.at[lstm::kForgetGate] = dc * fetched.c_before * gates.forget.slope;
      dz.at[lstm::kCellGate] = dc * gates.input.value * gates.cell.slope;
      dz.at[lstm::kOutputGate] = dh * squashed.value * gates.output.slope;
      c_ = dc * gates.forget.value;
      h_ = 0;
    }
    if (is_within(time_, layer_.T)) {
      WKVLAB_UNROLL
      for (int gate = 0; gate < kGates; ++gate)
        put_operand(layer_.dz, gate_at(line_, gate), dz.at[gate]);
    }
    return dz;
  }

  const Layer& layer_;
  Index unit_, length_, time_step_, line_step_;
  Sum* state_;
  Sum h_, c_;
  Index time_;
  Index line_;  ///< Where this turn's units start in an array [T,B,D,width].
};

/// Calls `visit` with the std::type_identity of the call's cell.
template <class Sum, class Visit>
void with_cell_type(const Call& call, Visit visit) {
  if (call.pass == Pass::forward) {
    visit(std::type_identity<Cell<Sum, Pass::forward>>{});
  } else {
    visit(std::type_identity<Cell<Sum, Pass::backward>>{});
  }
}

}  // namespace wkvlab::WKVLAB_TARGET::recurrent
