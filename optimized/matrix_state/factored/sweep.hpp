// The sweep: one block carries one head's state along a sequence, or its gradient back. Each wave
// holds 32 columns in its registers, in float32. Chunks of 16 steps come in rounds, one for each
// wave:
//
//   1. Each wave prepares one chunk, which does not depend on the state.
//   2. Each wave carries its own columns through all those chunks, by the op's algebra, while the
//      keys of the next round are on their way to shared memory.
//
// A `Prepared` chunk has each reader decayed from the chunk's start, and the writer decayed to its
// end. Each is the product of a matrix of keys and a factor for each step.
#pragma once

#include "optimized/gpu/bounds.hpp"
#include "optimized/matrix_state/factored/state.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

/// Heads are padded with zeros to N × N.
template <class Algebra, int N, class Prepared, Pass kPass>
class SweepBlock {
  /// Bands take long enough to prepare for β to arrive meanwhile.
  static constexpr bool kLoadsStepsAhead = Prepared::kRoundsInMemory == 2;
  static constexpr bool kForward = kPass == Pass::forward;
  static constexpr int kStep = kForward ? 1 : -1;
  /// A wave places its chunk of the next round while others may still be in the last one.
  static constexpr int kPlacedRounds = 4;

 public:
  static constexpr int kWaves = N / kBand;

  struct Shared {
    /// These are quicker to get at here than where the compiler would spill them.
    Head head;
    Index first_slot;
    Chunk places[kPlacedRounds][kWaves];
    Prepared chunks[Prepared::kRoundsInMemory][kWaves];
    Rows<kBand> values[kWaves][kWaves];  ///< Each wave's own, for each chunk.
  };

  WKVLAB_DEVICE explicit SweepBlock(const Sweep& sweep)
      : sweep_(sweep), heads_(sweep.keys.heads), shared_(block_shared<Shared>()) {
    if (thread_index() == 0) {
      const auto H = static_cast<unsigned>(heads_.H);
      const unsigned nth = blockIdx.x / H;
      const Sequence own = heads_.sequences.at(sweep.order != nullptr ? sweep.order[nth] : nth);
      shared_.head = heads_.at(own, blockIdx.x % H);
      shared_.first_slot = Segments{}.first_slot(heads_.sequences, own);
    }
    __syncthreads();
    chunks_ = uniform(static_cast<int>(ceil_div(head_.sequence.length, kTile)));
  }

  WKVLAB_DEVICE void run() {
    const Sequence& sequence = head_.sequence;
    const int rounds = (chunks_ + kWaves - 1) / kWaves;
    int round = kForward ? 0 : rounds - 1;
    place(round);
    __syncthreads();
    look_ahead(round);
    if (sequence.poisoned) {
      state_.fill(kNaN<float>);
    } else if (sweep_.start) {
      state_.template pair_with<Prepared>(
          kForward ? of_state_dtype(sweep_.start) : sweep_.start,
          kForward ? sequence.initial_row : sequence.index, head_.h, column(),
          [](float& x, const auto& stored) { x = static_cast<float>(widen(stored)); });
    }

    WKVLAB_NO_UNROLL
    for (; round >= 0 && round < rounds; round += kStep) {
      const int first = round * kWaves;
      const int count = chunks_ - first < kWaves ? chunks_ - first : kWaves;
      finish_copies();
      if constexpr (Prepared::kRoundsInMemory == 1) {
        __syncthreads();
      } else {
        sync_wave();
      }
      WKVLAB_NO_UNROLL
      for (int i = 0; i < count; ++i)
        start_loading(shared_.values[wave_][i], chunk(round, i), sweep_.values, column());
      if (wave_ < count) prepare(round);
      place(round + kStep);
      finish_copies();
      __syncthreads();

      look_ahead(round + kStep);
      keep_checkpoint(first, count);
      WKVLAB_NO_UNROLL
      for (int n = 0; n < count && column() < heads_.V; ++n) {
        const int i = kForward ? n : count - 1 - n;
        advance(chunk(round, i), prepared(round, i), shared_.values[wave_][i]);
      }
    }

    const Index row = kForward ? sequence.final_row : sequence.index;
    if (!sweep_.finish || row < 0) return;
    state_.template pair_with<Prepared>(of_state_dtype(sweep_.finish), row, head_.h, column(),
                                        [](float x, auto& stored) { assign(stored, x); });
  }

 private:
  WKVLAB_DEVICE int column() const { return wave_ * kBand; }

  /// Finds the wave's chunk of that round, for all waves to use after the next barrier.
  WKVLAB_DEVICE void place(int round) const {
    if (!has_chunk(round)) return;
    const Chunk own = Chunk::at(heads_.sequences, head_.sequence, 0, head_.h,
                                Index{round * kWaves + wave_} * kTile);
    if (lane_index() == 0) shared_.places[round & (kPlacedRounds - 1)][wave_] = own;
  }

  WKVLAB_DEVICE Chunk chunk(int round, int i) const {
    const Chunk& x = shared_.places[round & (kPlacedRounds - 1)][i];
    return {uniform(x.batch),  uniform(x.step),  uniform(x.head), 0,
            uniform(x.exists), uniform(x.active)};
  }

  WKVLAB_DEVICE Prepared& prepared(int round, int i) const {
    return shared_.chunks[round & (Prepared::kRoundsInMemory - 1)][i];
  }

  WKVLAB_DEVICE bool has_chunk(int round) const {
    return round >= 0 && round * kWaves + wave_ < chunks_;
  }

  WKVLAB_DEVICE Index slot(int chunk) const { return shared_.first_slot + chunk / kSegmentChunks; }

  WKVLAB_DEVICE void prepare(int round) const {
    const int i = round * kWaves + wave_;
    const Chunk own = chunk(round, wave_);
    const StepLoads loads =
        kLoadsStepsAhead ? StepLoads(loads_) : StepLoads::start(sweep_.keys, own);
    const Norms norms =
        prepared(round, wave_).prepare(sweep_.keys, own, own.at_head(head_.key_head), loads);
    if (!kForward && Algebra::kHasRankOne && sweep_.keys.normalize && lane_index() < kTile)
      sweep_.norms.of(heads_, slot(i), head_.h, i % kSegmentChunks)[own_step()] = norms;
  }

  /// Asks for the chunk that this wave will prepare in that round.
  WKVLAB_DEVICE void look_ahead(int round) {
    if (!has_chunk(round)) return;
    const Chunk own = chunk(round, wave_);
    prepared(round, wave_).start_keys(sweep_.keys, own, own.at_head(head_.key_head));
    if (kLoadsStepsAhead) loads_ = StepLoads::start(sweep_.keys, own);
    prefetch_rows<2 * N>(own, sweep_.values);
  }

  WKVLAB_DEVICE void keep_checkpoint(int first, int count) const {
    const int edge = kForward ? first : first + count;
    if (sweep_.checkpoints.data == nullptr || column() >= heads_.V) return;
    if (edge % kSegmentChunks != 0 && edge != chunks_) return;
    state_.keep(sweep_.checkpoints.template of<N>(heads_, slot(first), head_.h) +
                column() * N * sizeof(Bfloat16));
  }

  WKVLAB_DEVICE void advance(const Chunk& steps, Prepared& keys, Rows<kBand>& rows) {
    const auto store = [&](const Band& x, const Array& array) {
      if (!array) return;
      sync_wave();
      WKVLAB_UNROLL
      for (int half = 0; half < 2; ++half)
        rows.template put<true>(half, round_to<Bfloat16>(x.half[half].at));
      store_rows(rows, steps, array, column());
    };
    const Band values = {as_sums(rows.template transposed_tile<Side::left>(0)),
                         as_sums(rows.template transposed_tile<Side::left>(1))};
    if constexpr (kForward) {
      const auto keep = [&](const Band& errors) { store(errors, sweep_.errors); };
      store(Algebra::forward(keys, state_, values, keep), sweep_.outputs);
    } else {
      store(Algebra::backward(keys, state_, values), sweep_.outputs);
    }
  }

  const Sweep& sweep_;
  const Heads& heads_;
  Shared& shared_;
  const int wave_ = uniform_wave_index();
  const Head& head_ = shared_.head;
  int chunks_ = 0;
  StepLoads loads_;
  WaveState<N> state_;
};

template <class Algebra, int N, class Prepared, Pass kPass>
__global__ void WKVLAB_LAUNCH_BOUNDS(N / kBand * kWaveSize, Prepared::kFewestBlocks)
    factored_sweep(WKVLAB_BY_VALUE const Sweep sweep) {
  if constexpr (arch::kHasMatrixCores) SweepBlock<Algebra, N, Prepared, kPass>(sweep).run();
}

}  // namespace wkvlab::WKVLAB_TARGET::factored
