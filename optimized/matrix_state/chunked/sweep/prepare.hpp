// All that a chunk needs and that does not depend on the state, by one wave: its decayed keys, and
// the scores of its readers against its writers.
#pragma once

#include "optimized/matrix_state/chunked/decays.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

/// Element (t, s) of `of[n][m]` scores pair n's reader at step t against pair m's writer at step s.
template <class Algebra>
struct Scores {
  Tile of[kPairs<Algebra>][kPairs<Algebra>];
  PerStep bonus;
};

struct NoScores {};

/// Calls put(key, half, tile) with each reader decayed from the start of the chunk, and each writer
/// decayed to its end. `decay` gets the whole chunk's, for each of the band's 32 columns.
template <class Op, class T, class Put, class AnyScores>
class BandPreparation {
  using Algebra = typename Op::Algebra;
  static constexpr int N = kPairs<Algebra>;
  static constexpr bool kScores = !std::is_same_v<AnyScores, NoScores>;

 public:
  WKVLAB_DEVICE BandPreparation(const BandSource<Op, T>& source, Put put, float* decay,
                                AnyScores& scores)
      : source_(source), put_(put), decay_(decay), scores_(scores) {}

  WKVLAB_DEVICE void run() {
    if constexpr (kHasFewRegisters) {
      run<0, 1>();
      run<1, 2>();
    } else {
      run<0, 2>();
    }
  }

 private:
  /// The halves that are taken together overlap in time.
  template <int kFirst, int kEnd>
  WKVLAB_DEVICE void run() {
    const LogDecay decay = source_.decay();
    const MildDecays<T> first(decay, kFirst);
    const MildDecays<T> last = kEnd - kFirst == 2 ? MildDecays<T>(decay, 1) : first;
    const Decay form = source_.heads.decay;
    const bool is_mild = first.is_mild(form, decay, kFirst) && last.is_mild(form, decay, kEnd - 1);
    if (is_mild) {
      with_one_anchor(first, kFirst);
      if constexpr (kEnd - kFirst == 2) with_one_anchor(last, 1);
    }
    if (anew(!is_mild)) {
      WKVLAB_UNROLL
      for (int half = kFirst; half < kEnd; ++half)
        with_a_tree(SteepDecays(kHasFewRegisters ? source_.decay() : decay, half), half);
    }
  }

  WKVLAB_DEVICE auto keys(int half) {
    const auto x = source_.keys(half);
    if constexpr (kScores && Algebra::kBonus)
      scores_.bonus = scores_.bonus + row_sums(x.of[Key::r] * x.u * x.of[Key::k]);
    return x;
  }

  WKVLAB_DEVICE void put_decay(int half, Tile from_start) {
    from_start.for_each([&](float x, int t, int column) {
      store_if(t == kTile - 1, decay_ + half * kTile + column, x);  // NOLINT(*-widening-*)
    });
  }

  WKVLAB_DEVICE void with_one_anchor(const MildDecays<T>& decays, int half) {
    const auto x = keys(half);
    const Tile before = decays.before();
    put_decay(half, exp2_of(decays.after));
    RoundedTile<T> readers[N];
    WKVLAB_UNROLL
    for (int n = 0; n < N; ++n) {
      // Not exp2_of(c ? a : b), which nvcc 13.0 miscompiles: see docs/extending.md.
      const Tile from_start =
          reads_after<Algebra>(reader(n)) ? exp2_of(decays.after) : exp2_of(before);
      readers[n] = round_to<T>((x.of[reader(n)] * from_start).at);
      put_(reader(n), half, readers[n]);
    }
    const Tile to_end = exp2_of(decays.to_end());
    const Tile to_start = exp2_of(-decays.after);
    WKVLAB_UNROLL
    for (int m = kFirstWriter<Algebra>; m < N; ++m) {
      put_(writer(m), half, round_to<T>((x.of[writer(m)] * to_end).at));
      if constexpr (kScores) {
        const auto undecayed = to_operand<T>(x.of[writer(m)] * to_start);
        WKVLAB_UNROLL
        for (int n = 0; n < N; ++n)
          multiply_add(scores_.of[n][m], to_operand_anew<T>(readers[n]), undecayed);
      }
    }
    pin_order();
  }

  /// Adds the scores of x ⊙ factor against itself, for the pairs of steps that `wanted(t, s)`
  /// picks.
  template <class Wanted>
  WKVLAB_DEVICE void add_scores(const Tile (&x)[2 * N], const auto& factor, bool own_step,
                                Wanted wanted) {
    RoundedTile<T> rounded[2 * N];
    for_each_key<Algebra>([&](Key key) { rounded[key] = round_to<T>((x[key] * factor).at); });
    for_each_score<Algebra>([&](int n, int m) {
      if (own_step && !sees_own_step<Algebra>(reader(n))) return;
      Tile product{};
      multiply_add_pieces<T>(product, pieces_of<T>(rounded[reader(n)]),
                             pieces_of<T>(rounded[writer(m)]));
      WKVLAB_UNROLL
      for (int e = 0; e < arch::kElements; ++e) {
        if (wanted(arch::row(e), arch::column(e))) scores_.of[n][m].at[e] += product.at[e];
      }
      pin(scores_.of[n][m]);
      pin_order();
    });
  }

  WKVLAB_DEVICE void with_a_tree(const SteepDecays& decays, int half) {
    auto tiles = keys(half);
    auto& x = tiles.of;
    Tile& first_writer = x[writer(kFirstWriter<Algebra>)];
    first_writer = decays.spoil(first_writer);
    if constexpr (kScores) add_scores(x, 1.0F, true, [](int t, int s) { return s == t; });

    // From here on, a reader that comes after its own step's decay has that in it.
    const Tile from_start = decays.product_over(earlier_steps());
    const Tile to_end = decays.product_over(later_steps());
    put_decay(half, from_start * decays.own);
    for_each_key<Algebra>([&](Key key) {
      if (reads_after<Algebra>(key)) x[key] = x[key] * decays.own;
      const Tile decayed = is_reader(key) ? x[key] * from_start : x[key] * to_end;
      put_(key, half, round_to<T>(decayed.at));
    });
    if constexpr (kScores) {
      WKVLAB_NO_UNROLL
      for (int h = 1; h < kTile; h *= 2) {
        const Steps steps = ones_where([&](int t, int j) { return is_towards_anchor(t, j, h); });
        add_scores(x, decays.product_over(steps), false,
                   [&](int t, int s) { return meet_at_level(t, s, h); });
      }
    }
  }

  const BandSource<Op, T>& source_;
  Put put_;
  float* decay_;
  AnyScores& scores_;
};

/// z depends on the chunk's earlier z through the scores L of a against b. This holds (I − L)⁻¹,
/// transposed, and always in two pieces: where a key repeats, it takes small differences of sums.
union Inverse {
  SharedMatrix<float, kTile, kTile> L;
  SharedTiles<float, kTile> transposed;

  WKVLAB_DEVICE void find(const Tile& scores) {
    L.put_tile(0, 0, scores);
    sync_wave();
    invert();
  }

  /// Each lane finds a column by substitution in float32: a series in L blows up on repeated keys.
  /// It reads only what lies below the diagonal.
  WKVLAB_DEVICE void invert() {
    const int column = pinned(fresh_lane_index()) % kTile;
    float x[kTile];
    WKVLAB_UNROLL
    for (int t = 0; t < kTile; ++t) {
      x[t] = t == column ? 1 : 0;
      WKVLAB_UNROLL
      for (int s = 0; s < t; s += 4) {
        const auto run = load_pack<4>(&L(t, s));
        WKVLAB_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (s + i < t) x[t] += run.at[i] * x[s + i];
        }
      }
      if (t % 4 == 3) pin_order();
    }
    sync_wave();
    const int first = pinned_lane() / kTile % 2 * 8;  // two lanes have each column, and store half
    float mine[8];
    WKVLAB_UNROLL
    for (int i = 0; i < 8; ++i) mine[i] = first == 0 ? x[i] : x[i + 8];
    const auto pieces = round_to<float>(mine);
    if (pinned_lane() >= 2 * kTile) return;
    WKVLAB_UNROLL
    for (int p = 0; p < 2; ++p) transposed.group(p, column, first) = pieces.piece[p];
  }
};

/// A prepared chunk, in shared memory.
template <class Algebra, class T, int K>
struct Prepared {
  static constexpr int N = kPairs<Algebra>;

  SharedTiles<T, K> keys[2 * N];
  SharedTiles<T, kTile> scores[2 * N - 1];  ///< At n + m · N. The inverse stands for the last.
  std::conditional_t<Algebra::kRankOne, Inverse, Words> inverse;
  alignas(16) float decay[K];

  template <class Op>
  WKVLAB_DEVICE void add_band(const BandSource<Op, T>& source, Scores<Algebra>& sums) {
    const int first_tile = source.channel / kTile;
    const auto put = [&](Key key, int half, const RoundedTile<T>& x) {
      keys[key].put(first_tile + half, x);
    };
    BandPreparation(source, put, decay + source.channel, sums).run();
  }

  WKVLAB_DEVICE void put_scores(const Scores<Algebra>& sums) {
    for_each_score<Algebra>([&](int n, int m) {
      Tile visible = only_visible<Algebra>(sums.of[n][m], reader(n));
      if constexpr (Algebra::kBonus) {
        visible =
            visible + only_where(spread(sums.bonus).half[0], [](int t, int s) { return s == t; });
      }
      if (n + m < 2) {
        scores[n + m * N].put(0, round_to<T>(visible.at));
      } else if constexpr (Algebra::kRankOne) {
        inverse.find(visible);
      }
    });
  }
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked
