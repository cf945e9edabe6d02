// Step 2 of split.hip: from each span's map S ↦ M S + E to the state at its start.
#pragma once

#include "optimized/matrix_state/chunked/arguments.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

struct Composition {
  Heads heads;
  Segments spans;
  bool reversed;  ///< The spans then go from last to first, and each map is Mᵀ.
  bool is_diagonal;
  View M;               ///< [spans,H,K,K], or [spans,H,K] if diagonal.
  View E, starts;       ///< [spans,H,K,V]. These three are float32, with contiguous rows.
  View initial, final;  ///< Of whole sequences.
};

void compose_spans(const Context& context, const Composition& job);

}  // namespace wkvlab::WKVLAB_TARGET::chunked
