// Jobs for `launch_each` that carry numbers between a call's arrays and a layer's own.
#pragma once

#include "optimized/gpu/each.hpp"
#include "optimized/lstm/layer.hpp"

namespace wkvlab::WKVLAB_TARGET::recurrent {

/// A layer's input ends in two channels of ones, and its W_ih in the columns b_ih and b_hh. So the
/// products add the biases and find their gradients.
inline constexpr Index kBiases = 2;

/// An array [B,T,C] that may have `gap` unused channels after every `run`.
struct Steps {
  View view;
  Divider run = Divider();
  Index gap = 0;

  /// From the start of a step.
  WKVLAB_DEVICE Index offset(Index channel) const {
    return (gap == 0 ? channel : channel + run(channel).whole * gap) * view.strides[2];
  }
};

/// Copies `channels` channels, with dropout and with zeros past each row's length. If more are
/// `covered`, those get the ones for the biases, and then zeros. The low pieces may follow.
template <class Sum>
struct MoveSteps {
  /// For each thread, which takes every `apart`-th channel of one step.
  static constexpr int kChannels = 4;

  Steps from, to;
  Index channels, covered, apart;
  bool with_low_pieces;
  Lengths lengths;
  lstm::Dropout dropout;
  Unravel unravel;

  WKVLAB_DEVICE void operator()(Index thread) const {
    const Place place = unravel(thread);
    const Index t = place.i;
    const Index b = place.j;
    const Index live = t < lengths(b) ? channels : 0;
    Sum values[kChannels];
    const auto for_each_channel = [&](auto visit) {
      WKVLAB_UNROLL
      for (int n = 0; n < kChannels; ++n) visit(values[n], place.k + n * apart);
    };
    with_typed_data(from.view, [&](const auto* data) {
      for_each_channel([&](Sum& value, Index channel) {
        value = channel >= channels && channel < channels + kBiases ? 1 : 0;
        if (channel < live)
          value = static_cast<Sum>(widen(data[from.view.offset(b, t) + from.offset(channel)]));
      });
    });
    if (dropout.probability > 0) {
      for_each_channel([&](Sum& value, Index channel) {
        if (channel < live) value *= static_cast<Sum>(dropout.factor(b, t, channel));
      });
    }
    with_typed_data(to.view, [&](auto* data) {
      for_each_channel([&](Sum value, Index channel) {
        if (channel >= covered) return;
        auto* element = data + to.view.offset(b, t) + to.offset(channel);
        assign(*element, value);
        if (with_low_pieces) assign(element[covered], low_piece(static_cast<float>(value)));
      });
    });
  }
};

/// A call's h and c [N,B,H], or their gradients, and which of the N rows are this layer's.
struct StateRows {
  View h, c;
  Index first;
};

/// Over the elements of Layer::states, to it or from it.
template <class Sum, bool kToLayer>
struct MoveStates {
  Layer layer;
  StateRows rows;
  Unravel unravel;

  WKVLAB_DEVICE void operator()(Index element) const {
    const auto [plane, b, unit] = unravel(element);
    if (plane < layer.D) {
      move(rows.h, plane, b, unit, element);
    } else {
      move(rows.c, plane - layer.D, b, unit, element);
    }
  }

 private:
  WKVLAB_DEVICE void move(const View& view, Index direction, Index b, Index unit,
                          Index element) const {
    Sum& state = static_cast<Sum*>(layer.states)[element];
    const Index offset = view.offset(rows.first + direction, b, unit);
    const bool exists = view && unit < layer.H;
    if constexpr (kToLayer) {
      state = exists ? load<Sum>(view, offset) : 0;
      if (layer.lengths.is_bad(b)) state = kNaN<Sum>;
    } else if (exists) {
      store(view, offset, state);
    }
  }
};

/// W_ih and the biases, as [D, 4 · width, columns].
template <class Sum>
struct GatherInputWeights {
  Layer layer;
  View to;
  Unravel unravel;

  WKVLAB_DEVICE void operator()(Index element) const {
    const auto [direction, row, column] = unravel(element);
    const lstm::Offsets at = direction == 0 ? layer.offsets[0] : layer.offsets[1];
    const Index bias = column - at.inputs;
    const bool is_bias = bias >= 0 && bias < kBiases;
    store(to, element,
          is_bias ? layer.weight<Sum>(bias == 0 ? at.b_ih : at.b_hh, 1, row, 0)
                  : layer.weight<Sum>(at.w_ih, at.inputs, row, column));
  }
};

/// Adds up the parts [count, 4 · width, columns] of the gradient of one direction's W_hh, or of its
/// W_ih and biases, over [4, H, the columns that count].
template <class Sum>
struct ScatterWeightGradient {
  View parts, result;
  Index H, width;
  Index start, columns, b_ih, b_hh;
  Unravel unravel;

  WKVLAB_DEVICE void operator()(Index element) const {
    const auto [gate, unit, column] = unravel(element);
    const Sum* from = parts.as<Sum>() + parts.offset(0, gate * width + unit, column);
    Sum sum = 0;
    for (Index part = 0; part < parts.shape[0]; ++part) sum += from[part * parts.strides[0]];
    const Index row = gate * H + unit;
    const Index bias = column == columns ? b_ih : b_hh;
    store(result, column < columns ? start + row * columns + column : bias + row, sum);
  }
};

}  // namespace wkvlab::WKVLAB_TARGET::recurrent
