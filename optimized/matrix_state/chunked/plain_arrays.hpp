// The hooks of an op whose operands are its arguments r, k, v, w, and a and b or u, just as they
// are.
#pragma once

#include "optimized/matrix_state/chunked/passes.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

template <class OfOp>
struct PlainArrays : PlainValues {
  using Algebra = OfOp;
  static constexpr int kLargestHead = chunked::kLargestHead;
  static constexpr bool kKeepsZeros = true;

  struct Summary {};
  struct Loads {
    FetchedAny w, u;
    Fetched keys[2 * kPairs<Algebra>];
  };

  PlainArrays(const Problem& problem, Context& context)
      : PlainValues(problem.call), decay(problem.call.in.w), dw(problem.call.d_in.w) {
    const auto list = [](const Inputs& x) {
      return std::array{Array(x.r), Array(x.k), Array(x.a), Array(x.b)};
    };
    key = list(problem.call.in);
    gradient = list(problem.call.d_in);
    (Algebra::kBonus ? u : w_offset) = Array::per_channel(problem.call.in.u);
    if (Algebra::kBonus) du = ChannelSums(problem, context, problem.K);
  }

  /// A sweep that only carries the state has no use for the key that reads its outputs.
  void skip_outputs(bool reversed) { u = key[reversed ? Key::k : Key::r] = {}; }

  /// One element of u or of w_offset, or zero past its end.
  static WKVLAB_DEVICE float element(const Array& weights, Index head, int channel) {
    if (channel >= weights.channels) return 0;
    return load<float>(
        weights.element(weights.data + head * weights.bytes[2] + channel * weights.bytes[3]), 0);
  }
  WKVLAB_DEVICE float bonus(Index head, int channel) const { return element(u, head, channel); }

  WKVLAB_DEVICE Summary summarize(const auto& /*chunk*/) const { return {}; }

  WKVLAB_DEVICE void prefetch_keys(const auto& chunk) const {
    chunk.prefetch(decay);
    for_each_key<Algebra>([&](Key i) { chunk.prefetch(key[i]); });
  }

  WKVLAB_DEVICE Loads fetch_keys(const auto& chunk, int channel) const {
    Loads x{chunk.fetch_any(decay, channel)};
    if constexpr (Algebra::kBonus) x.u = chunk.fetch_any(u, channel);
    for_each_key<Algebra>([&](Key i) { x.keys[i] = chunk.fetch(key[i], channel); });
    return x;
  }

  WKVLAB_DEVICE Band w(const auto& chunk, Summary /*summary*/, const Loads& x, int channel) const {
    const Band given = chunk.widen(decay, x.w);
    return Algebra::kRankOne && w_offset ? given + chunk.load(w_offset, channel) : given;
  }

  WKVLAB_DEVICE Keys keys(const auto& chunk, Summary /*summary*/, const Loads& x,
                          int /*channel*/) const {
    Keys wide{};
    if constexpr (Algebra::kBonus) wide.u = chunk.widen(u, x.u);
    for_each_key<Algebra>([&](Key i) { wide[i] = chunk.widen(v, x.keys[i]); });  // all of one dtype
    return wide;
  }

  WKVLAB_DEVICE void store_key_gradients(const auto& chunk, Summary /*summary*/, const Loads& /*x*/,
                                         int channel, Keys d, const Band& of_w) const {
    for_each_key<Algebra>([&](Key i) { chunk.store(gradient[i], channel, d[i]); });
    chunk.store(dw, channel, of_w);
    if constexpr (Algebra::kBonus) du.put(chunk, channel, d.u);
  }

  WKVLAB_DEVICE void finish_key_gradients(const auto& /*chunk*/, Summary /*summary*/) const {}

  std::array<Array, 4> key, gradient;  ///< By Key.
  Array decay, u, dw;
  /// wkv7 has no bonus, so a call to it from rwkv7_time_mix uses `u` for weights to add to w.
  Array w_offset;
  ChannelSums du;
};

/// A whole call of such an op.
template <class Algebra, Planner kPlan>
void run_plain(const Call& call, Context& context) {
  const Problem problem(call);
  const PlainArrays<Algebra> arrays(problem, context);
  run_pass(problem, context, KernelsOf(problem, arrays), kPlan);
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked
