// Adds up the L rows of x by their ids, into N rows. It is the gradient of an embedding, and its
// own gradient is an embedding.
//
//   y[n] = Σ x[l] over the l with ids[l] = n
#pragma once

#include "reference/core/op.hpp"

namespace wkvlab::segment_sum {

/// Sets the size N from the setting `segments`.
void derive(Call& call);
void check_ids(const Call& call);
void forward(const Call& call);
void backward(const Call& call);

inline const Op& op() {
  static const Op table = define({.name = "segment_sum",
                                  .inputs = {{.name = "x", .axes = "LC"}},
                                  .outputs = {{.name = "y", .axes = "NC"}},
                                  .indices = {{.name = "ids", .axes = "L", .optional = false}},
                                  .settings = {{.name = "segments"}},
                                  .derive = derive,
                                  .check_values = check_ids,
                                  .forward = forward,
                                  .backward = backward,
                                  .independent_axis = "C"});
  return table;
}

}  // namespace wkvlab::segment_sum
