// What the LSTM's two passes share: one batch row at a time, as series of vectors.
#pragma once

#include "reference/lstm/lstm.hpp"
#include "reference/textbook/algebra.hpp"

namespace wkvlab::lstm {

using namespace textbook;  // NOLINT(google-build-using-namespace): it is this code's vocabulary

/// The weights of one layer in one direction, or their gradients. b is b_ih + b_hh.
struct Weights {
  Matrix W_ih, W_hh;
  Vector b;
};

struct State {
  Vector h, c;
};

/// Everything that one step reads and computes.
struct Step {
  Vector x;
  State before;
  Vector z;
  State after;
};

/// What one row did in each layer and direction: its steps, in the order of time.
struct Trace {
  std::vector<std::vector<Step>> steps;
  std::vector<State> final_states;
  Series y;
};

Trace run_row(const Call& call, const std::vector<Weights>& weights, Index b);

/// The n-th step that a direction takes through T.
inline Index time_of(Index n, Index direction, Index T) { return direction == 0 ? n : T - 1 - n; }

Vector sigmoid(const Vector& z);

/// Block i of a vector that is made of blocks of H numbers; and such a vector.
Vector block(const Vector& x, Index i, Index H);
Vector joined(const Series& blocks);

/// The dropout factors of row b's step t, after a layer.
Vector dropout_mask(const Call& call, Index layer, Index b, Index t);

/// One entry for each layer and direction.
std::vector<Weights> read_weights(const Call& call);
void write_weight_gradients(const Call& call, const std::vector<Weights>& d);

/// Row b of an array [B,T,C], as far as its length; and the reverse, with zeros after it.
Series read_row(const Call& call, const View& view, Index b);
void write_row(const View& view, Index b, const Series& series);

/// Entry [i, b] of two arrays [N,B,H]. An absent array reads as zeros, and is not written.
State read_state(const Call& call, const View& h, const View& c, Index i, Index b);
void write_state(const View& h, const View& c, Index i, Index b, const State& state);

}  // namespace wkvlab::lstm
