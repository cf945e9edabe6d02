// A wave that prepares chunks. With wide heads it has only some of the channels, and is one of a
// team: the first member adds up their scores and inverts them, and the last fetches the values.
#pragma once

#include "optimized/matrix_state/pipelined/keys.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::pipelined {

template <class Algebra, class Shape>
class Preparer {
  static constexpr int kBands = Shape::kBands;
  using Keys = KeyBand<Algebra, Shape::kFirstReader>;
  using Steps = Walk<T, Shape::kColumns, 1, 1>;

 public:
  WKVLAB_DEVICE Preparer(const Steps& walk, const PlainArrays<Algebra>& op,
                         Ring<Algebra, Shape>& ring)
      : walk_(walk), heads_(walk.sweep.heads), op_(op), ring_(ring) {}

  WKVLAB_DEVICE void run() {
    const int team = (walk_.wave - Shape::kCarriers) / Shape::kTeam;
    Chunk<T> chunk = nth_chunk(team);
    fetch(chunk);
    WKVLAB_NO_UNROLL
    for (int turn = team; turn < walk_.chunks; turn += Shape::kTeams) {
      const auto index = static_cast<unsigned>(turn) % Shape::kSlots;
      const auto lap = static_cast<int>(static_cast<unsigned>(turn) / Shape::kSlots);
      auto& slot = ring_.slots[index];
      const Chunk<T> next = nth_chunk(turn + Shape::kTeams);
      prefetch(next);
      const auto decays =
          Keys::decays(bands_, op_, heads_.decay, chunk, ring_.w_offsets + first_channel());

      ring_.carried[index].wait(lap - 1);
      if (member_ == Shape::kTeam - 1) fetch_values(slot, chunk);
      PairScores scores{};
      bool is_mild = true;
      WKVLAB_UNROLL
      for (int i = 0; i < kBands; ++i) {
        is_mild &= bands_[i].decay_and_score(decays[i], heads_.scale, slot,
                                             first_channel() / kTile + 2 * i, scores);
      }
      if (__builtin_expect(in_any_lane(!is_mild), 0)) scores = score_by_tree(chunk);
      finish_copies();

      if constexpr (Shape::kTeam > 1) {
        if (member_ > 0) {
          slot.put_share(member_ - 1, scores);
          ring_.scored[index].arrive();
        } else {
          ring_.scored[index].wait(lap);
          slot.add_shares(scores);
        }
      }
      if (member_ == 0) slot.put_scores(scores);
      fetch(next);  // the registers are free now, and the inverse hides the wait
      if (member_ == 0) {
        slot.finished.inverse.invert();
        ring_.filled[index].arrive();
      }
      chunk = next;
    }
  }

 private:
  WKVLAB_DEVICE Chunk<T> nth_chunk(int turn) const { return walk_.chunk(walk_.first_chunk(turn)); }
  WKVLAB_DEVICE int first_channel() const { return member_ * kBands * kBand; }
  WKVLAB_DEVICE const Array& values() const { return walk_.sweep.reversed ? op_.y : op_.v; }

  /// Device memory takes longer to answer than the inverse does, so the cache is asked a turn
  /// early.
  WKVLAB_DEVICE void prefetch(const Chunk<T>& chunk) const {
    const int t = lane_index() / 2;
    const int own = lane_index() % 2 * kBand;
    if (!chunk.has(t)) return;
    const unsigned channel = first_channel() + own;
    if (static_cast<int>(channel) < heads_.K) {
      for_each_key<Algebra>([&](Key key) {
        if (key != Key::r || Shape::kHasOutputs)
          WKVLAB_TARGET::prefetch(chunk.pack(op_.key[key], t, channel / 8));
      });
      const bool is_wide = op_.decay.dtype == DType::float32;
      const char* w = chunk.pack(op_.decay, t, channel / (is_wide ? 4 : 8));
      WKVLAB_TARGET::prefetch(w);
      if (is_wide && static_cast<int>(channel) + kTile < heads_.K)
        WKVLAB_TARGET::prefetch(w + kTile * sizeof(float));
    }
    const unsigned column = walk_.first_column + own % Shape::kColumns;
    if (static_cast<int>(column) < values().packed_channels)
      WKVLAB_TARGET::prefetch(chunk.pack(values(), t, column / 8));
  }

  WKVLAB_DEVICE void fetch(const Chunk<T>& chunk) {
    if (__builtin_expect(chunk.fills(first_channel() + (kBands - 1) * kBand, heads_.K), 1)) {
      WKVLAB_UNROLL
      for (int i = 0; i < kBands; ++i)
        bands_[i].template fetch<true>(op_, chunk, first_channel(), i);
    } else {
      WKVLAB_UNROLL
      for (int i = 0; i < kBands; ++i)
        bands_[i].template fetch<false>(op_, chunk, first_channel(), i);
    }
  }

  WKVLAB_DEVICE void fetch_values(Slot<Algebra, Shape>& slot, const Chunk<T>& chunk) const {
    if (lane_index() == 0) {
      slot.exists = chunk.exists;
      slot.active = chunk.active;
    }
    const auto table = [&](int i) {
      return ValueTable<T, kBand>{slot.values[i], chunk, walk_.first_column + i * kBand,
                                  static_cast<int>(heads_.V)};
    };
    if (__builtin_expect(values().dtype == DType::bfloat16, 1)) {
      WKVLAB_UNROLL
      for (int i = 0; i < Shape::kColumns / kBand; ++i) table(i).copy_from_packed(values());
      return;
    }
    WKVLAB_NO_UNROLL
    for (int i = 0; Shape::kHasOutputs && i < Shape::kColumns / kBand; ++i) {  // a float32 dy
      const int first = table(i).first;
      FetchedAny x;
      chunk.for_each_group(first, [&](int g, int t, int column) {
        const bool exists = chunk.is_active(t) && column < heads_.V;
        const char* from = chunk.pack(op_.y, t, column / 4U);
        x.first[g] = load_words_if(exists, from);
        x.second[g] = load_words_if(exists, from + sizeof(Words));
      });
      table(i).put(first, chunk.widen(op_.y, x));
    }
  }

  /// This is rare, so it loads the keys again rather than have them kept.
  WKVLAB_DEVICE PairScores score_by_tree(const Chunk<T>& chunk) const {
    PairScores scores{};
    WKVLAB_NO_UNROLL
    for (int first = first_channel(); first < first_channel() + kBands * kBand; first += kBand) {
      Keys band[1];
      band[0].template fetch<false>(op_, chunk, first, 0);
      const auto [decays] = Keys::decays(band, op_, heads_.decay, chunk, ring_.w_offsets + first);
      band[0].score_by_tree(decays, heads_.scale, scores);
    }
    return scores;
  }

  const Steps& walk_;
  const Heads& heads_;
  const PlainArrays<Algebra>& op_;
  Ring<Algebra, Shape>& ring_;
  const int member_ = (walk_.wave - Shape::kCarriers) % Shape::kTeam;
  Keys bands_[kBands];
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::pipelined
