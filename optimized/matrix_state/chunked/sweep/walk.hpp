// Which steps and columns of which head a block of a sweep has, and its first and last state.
#pragma once

#include "optimized/matrix_state/chunked/sweep/state.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

/// The block has V columns, kSlabs · 16 for each wave, and takes its chunks in rounds of kRound.
template <class T, int V, int kRound, int kSlabs>
struct Walk {
  const Sweep& sweep;
  const int wave = uniform_wave_index();
  Segment span;
  Index head, row;
  Index first_slot, first_segment;  ///< The numbers of the sequence's first chunk and segment.
  int first_column, chunks, rounds;

  WKVLAB_DEVICE explicit Walk(const Sweep& given) : sweep(given) {
    const auto slices = static_cast<unsigned>(sweep.columns + V - 1) / V;
    const auto heads = static_cast<unsigned>(sweep.heads.H);
    first_column = uniform(static_cast<int>(blockIdx.x % slices) * V);
    head = uniform(blockIdx.x / slices % heads);
    row = blockIdx.x / slices / heads;
    if (is_split()) {
      span = sweep.spans.in_slot(sweep.heads.sequences, row);
    } else {
      if (sweep.order != nullptr) row = sweep.order[row];
      const Sequence sequence = sweep.heads.sequences.at(row);
      span = {sequence, 0, sequence.length};
    }
    Sequence& sequence = span.sequence;
    const auto to_scalars = [](auto&... x) { ((x = uniform(x)), ...); };
    to_scalars(row, span.first, span.steps, sequence.index, sequence.batch, sequence.begin,
               sequence.length, sequence.final_row);
    first_slot = Segments{kTile}.first_slot(sweep.heads.sequences, sequence);
    first_segment = Segments{}.first_slot(sweep.heads.sequences, sequence);
    chunks = static_cast<int>(ceil_div(span.steps, kTile));
    rounds = (chunks + kRound - 1) / kRound;
  }

  WKVLAB_DEVICE bool is_split() const { return sweep.spans.length > 0; }
  WKVLAB_DEVICE bool is_idle() const {
    return (is_split() && span.steps <= 0) || sweep.heads.leaves_out(span.sequence, head);
  }
  WKVLAB_DEVICE int wave_column() const { return first_column + wave * kSlabs * kTile; }

  /// The first chunk of a round, counted from the start of the span.
  WKVLAB_DEVICE int first_chunk(int round) const {
    return (sweep.reversed ? rounds - 1 - round : round) * kRound;
  }
  WKVLAB_DEVICE Index first_step(int chunk) const { return span.first + Index{chunk} * kTile; }

  WKVLAB_DEVICE Chunk<T> chunk(int i) const {
    const Index first = i >= 0 && i < chunks ? first_step(i) : span.sequence.length;
    return Chunk<T>::at(sweep.heads.sequences, span.sequence, first_slot, head, first);
  }

  /// The one that this wave prepares, if any.
  WKVLAB_DEVICE Chunk<T> own_chunk(int round) const {
    return chunk(wave < kRound ? first_chunk(round) + wave : -1);
  }

  WKVLAB_DEVICE Checkpoint<T> checkpoint(const Trail& trail, int chunk) const {
    const auto segment = static_cast<std::uint64_t>(first_step(chunk)) / Segments::kCheckpointSteps;
    return Checkpoint<T>::of(trail, sweep.heads, first_segment + static_cast<Index>(segment), head);
  }

  WKVLAB_DEVICE Feedback<T> feedback(int chunk) const {
    const auto slot = static_cast<std::uint64_t>(first_step(chunk)) / kTile;
    return Feedback<T>::of(sweep.trail, sweep.heads, first_slot + static_cast<Index>(slot), head);
  }

  template <class State>
  WKVLAB_DEVICE void begin(State& state) const {
    const bool is_poisoned = uses_pool() && span.sequence.poisoned;
    if (is_poisoned || sweep.identity_column >= 0) {
      const int diagonal = wave_column() - static_cast<int>(sweep.identity_column);
      state.for_each([&](auto for_each_element) {
        for_each_element([&](float& x, int key, int column) {
          x = is_poisoned ? kNaN<float> : key == diagonal + column ? 1 : 0;
        });
      });
    } else if (sweep.initial) {
      for_each_element(state, sweep.initial, uses_pool() ? span.sequence.initial_row : row,
                       [](float& x, const auto& stored) { x = static_cast<float>(widen(stored)); });
    }
  }

  template <class State>
  WKVLAB_DEVICE void end(State& state) const {
    const Index to = uses_pool() ? span.sequence.final_row : row;
    if (sweep.final && to >= 0)
      for_each_element(state, sweep.final, to, [](float x, auto& stored) { assign(stored, x); });
  }

 private:
  /// Whether the rows of the initial and final states are those that state_map and inplace choose.
  WKVLAB_DEVICE bool uses_pool() const { return !is_split() && !sweep.reversed; }

  template <class State, class Visit>
  WKVLAB_DEVICE void for_each_element(State& state, const View& view, Index at, Visit visit) const {
    const int keys = static_cast<int>(view.shape[2]);
    const int columns = static_cast<int>(view.shape[3]) - wave_column();
    const Index origin = view.offset(at, head, 0, wave_column());
#if defined(WKVLAB_NVIDIA)
    // Over a short sequence, moving the state is much of a block's time. Where no element is to be
    // left out, nothing branches and all of them are under way at once.
    if (columns <= 0) return;
    if (keys % kBand == 0 && columns >= kSlabs * kTile) {
      return visit_data(view, [&](auto* data) {
        const int key_0 = band::channel(0, arch::column(0));
        const int column_0 = arch::row(0);
        data += origin + view.offset(0, 0, key_0, column_0);
        state.for_each_in_bands(keys / kBand, [&](float& x, int key, int column) {
          visit(x, data[view.offset(0, 0, key - key_0, column - column_0)]);
        });
      });
    }
#endif
    state.for_each([&](auto for_each_in_tile) {
      visit_data(view, [&](auto* data) {
        for_each_in_tile([&](float& x, int key, int column) {
          if (key < keys && column < columns)
            visit(x, data[origin + view.offset(0, 0, key, column)]);
        });
      });
    });
  }

  template <class Visit>
  static WKVLAB_DEVICE void visit_data(const View& view, Visit visit) {
    if (view.dtype == DType::float32) {
      visit(view.as<float>());
    } else if (kPieces<T> == 2 && view.dtype == DType::float16) {
      visit(view.as<Float16>());
    } else {
      visit(view.as<Bfloat16>());
    }
  }
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked
