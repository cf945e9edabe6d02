// The decays of 16 channels over one chunk, in a tile with a row for each channel.
//
// Everything is referred to the chunk's end. With E[t] the product of the decays after step t, a
// writer is k[t] E[t], a reader is r[t] / E[t], and the state is decayed by the whole chunk before
// it is read. Each key then has one form, which serves for its scores and for the state alike. The
// quotients are safe because no λ here is below 1/2: see steep_heads.hpp.
#pragma once

#include "optimized/matrix_state/chunked/fused/running.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

struct Decays : DecaysToEnd {
  Tile after;  ///< scale / E[t], for r. a takes `before`.
  Tile slope;  ///< Of log λ with w.

  /// For the sigmoid, raw or log form. It has no branch, so its steps can overlap with others.
  WKVLAB_DEVICE Decays(const Heads& heads, const Tile& w, const PerStep& w_offset) {
    // log₂ λ is 1 / (c e^−w + c) in the sigmoid form, and 1 / (c e^−w) in the raw form.
    const bool is_sigmoid = heads.decay == Decay::sigmoid;
    const float c = is_sigmoid ? static_cast<float>(-1 / (kSigmoidRange * kLog2e)) : -1 / kLog2e;
    Tile lambda;
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; ++e) {
      const float exponent = w.at[e] * kLog2e + w_offset.at[band::own_row(e)] * kLog2e;
      const float odds = fast_exp2(-exponent);
      const float log2_lambda = fast_reciprocal(c * odds + (is_sigmoid ? c : 0));
      // 1 − σ is odds · σ, except that this is inf · 0 where σ is 0. fminf then picks the 1.
      const float of_log = fminf(odds * c * log2_lambda, 1.0F) * log2_lambda * (1 / kLog2e);
      lambda.at[e] = fast_exp2(heads.decay == Decay::log ? +exponent : +log2_lambda);
      slope.at[e] = heads.decay == Decay::log ? 1 : of_log;
    }

    multiply_up(lambda);
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; e += 2) {
      after.at[e] = before.at[e + 1] * heads.scale;
      after.at[e + 1] = after.at[e] * lambda.at[e + 1];
    }
  }

  /// A key times its factor, or the gradient of that product turned into the key's own.
  WKVLAB_DEVICE Tile apply(Key key, const Tile& x) const {
    if (key == Key::r) return x * after;
    if (key == Key::a) return x * before;
    return x * to_end;
  }
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
