// How one wave decays and scores some channels of a chunk, without leaving its registers. Lane
// 4g + q has steps 2g and 2g + 1, and 8 channels of each band.
#pragma once

#include "optimized/matrix_state/chunked/plain_arrays.hpp"
#include "optimized/matrix_state/pipelined/slot.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::pipelined {

/// A band of a chunk's keys and w, as they came from memory.
template <class Algebra, int kFirstReader>
class KeyBand {
  /// A key is divided by a chunk's decay only if that leaves it two thirds of float32's range.
  static constexpr float kLargestQuotient = 0x1p40F;
  /// The lanes with the same channels lie this far apart.
  static constexpr int kStepLanes = 4;

 public:
  /// With kIsFull, the caller knows that each step is active and each channel exists.
  template <bool kIsFull>
  WKVLAB_DEVICE void fetch(const PlainArrays<Algebra>& op, const Chunk<T>& chunk, int first,
                           int band) {
    const unsigned channel = first + band::first_channel(0);
    const bool is_wide = op.decay.dtype == DType::float32;
    WKVLAB_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const int t = own_step(odd);
      const bool exists = kIsFull || (chunk.is_active(t) &&
                                      static_cast<int>(channel) + band * kBand < op.decay.channels);
      const char* w =
          chunk.pack(op.decay, t, channel / 8 << is_wide) + (band * kBand * 2 << is_wide);
      w_.first[odd] = load_words_if(exists, w);
      w_.second[odd] = load_words_if(exists && is_wide, w + sizeof(Words));
      for_each_key<Algebra>([&](Key key) {
        keys_[key].groups[odd] =
            load_words_if(exists && (key != Key::r || kFirstReader == 0),
                          chunk.pack(op.key[key], t, channel / 8) + band * kBand * 2);
      });
    }
  }

  /// λ of neighbouring bands. A step that is not active does not decay. `offsets` are theirs, to be
  /// added to w.
  template <int N>
  static WKVLAB_DEVICE std::array<Band, N> decays(const KeyBand (&bands)[N],
                                                  const PlainArrays<Algebra>& op, Decay form,
                                                  const Chunk<T>& chunk, const float* offsets) {
    std::array<Band, N> all;
    const auto update = [&](auto change) {  // change(x, band, odd, channel among the lane's 8)
      WKVLAB_UNROLL
      for (int i = 0; i < 16 * N; ++i) {
        float& x = all[i / 16].in_group(i / 8 % 2, i % 8);
        x = change(x, i / 16, i / 8 % 2, i % 8);
      }
    };
    if (op.decay.dtype == DType::float32) {
      update([&](float, int n, int odd, int i) {
        return bits_as<float>(i < 4 ? bands[n].w_.first[odd].at[i % 4]
                                    : bands[n].w_.second[odd].at[i % 4]);
      });
    } else {
      WKVLAB_UNROLL
      for (int n = 0; n < N; ++n)
        all[n] = {{widened(bands[n].w_.first, 0), widened(bands[n].w_.first, 1)}};
    }
    if (op.w_offset) {
      update([&](float w, int n, int, int i) {
        const int first = n * kBand + band::first_channel(0) + i / 4 * 4;
        return w + load_pack<4>(offsets + first).at[i % 4];
      });
    }
    if (form == Decay::sigmoid) {
      constexpr auto kFactor = static_cast<float>(-1 / (kSigmoidRange * kLog2e));
      update([](float w, int, int, int) {
        return fast_exp2(fast_reciprocal(kFactor * fast_exp(-w) + kFactor));
      });
    } else if (form != Decay::factor) {
      if (form == Decay::raw) update([](float w, int, int, int) { return -fast_exp(w); });
      update([](float w, int, int, int) { return fast_exp(w); });
    }
    if (chunk.active != 0xffff)
      update([&](float x, int, int odd, int) { return chunk.is_active(own_step(odd)) ? x : 1; });
    return all;
  }

  /// Puts the decayed keys into the slot's tiles from `first_tile` on, and adds their scores with
  /// one anchor at the start of the chunk. Returns whether the decays were mild enough for that.
  WKVLAB_DEVICE bool decay_and_score(const Band& decays, float scale, auto& slot, int first_tile,
                                     PairScores& scores) const {
    float quotients = 0;
    WKVLAB_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Products products(decays.half[half], scale);
      if (lane_index() < kStepLanes) {
        float* of_tile = slot.decay + (first_tile + half) * kTile;
        WKVLAB_UNROLL
        for (int e = 0; e < arch::kElements; e += 4)
          store_pack(of_tile + arch::column(e),
                     Pack<float, 2>{{products.whole.at[e], products.whole.at[e + 1]}});
      }
      Operand<T> readers[2];
      WKVLAB_UNROLL
      for (int n = kFirstReader; n < 2; ++n) {
        readers[n] = to_operand<T>(widened(keys_[reader(n)].groups, half) * products.from_start[n]);
        slot.keys[reader(n)].put(first_tile + half, readers[n]);
      }
      WKVLAB_UNROLL
      for (int m = 0; m < 2; ++m) {
        const Tile decayed = widened(keys_[writer(m)].groups, half) * products.to_end;
        slot.keys[writer(m)].put(first_tile + half, round_to<T>(decayed.at));
        const auto undecayed = to_operand<T>(decayed * products.inverse);
        WKVLAB_UNROLL
        for (int n = kFirstReader; n < 2; ++n) multiply_add(scores.of[n][m], readers[n], undecayed);
      }
      for_each_channel([&](int even, int) { quotients += fabsf(products.inverse.at[even]); });
    }
    return quotients < kLargestQuotient;
  }

  /// Adds the scores at any decay, by the tree of anchors of decays.hpp.
  WKVLAB_DEVICE void score_by_tree(const Band& decays, float scale, PairScores& scores) const {
    Tile x[2][4];
    WKVLAB_UNROLL
    for (int half = 0; half < 2; ++half) {
      for_each_key<Algebra>([&](Key key) { x[half][key] = widened(keys_[key].groups, half); });
      x[half][Key::r] = x[half][Key::r] * scale;
    }
    add_level(x, 0, scores);
    Band of_block = decays;
    WKVLAB_UNROLL
    for (int half = 0; half < 2; ++half) x[half][Key::r] = x[half][Key::r] * decays.half[half];
    WKVLAB_UNROLL
    for (int h = 1; h < kTile; h *= 2) {
      add_level(x, h, scores);
      if (2 * h == kTile) break;
      climb(x[0], of_block.half[0], h);
      climb(x[1], of_block.half[1], h);
    }
  }

 private:
  static WKVLAB_DEVICE int own_step(int odd) { return lane_index() / kStepLanes * 2 + odd; }

  /// Calls visit(even, odd) with the two elements that a lane has of each channel of a tile.
  template <class Visit>
  static WKVLAB_DEVICE void for_each_channel(Visit visit) {
    WKVLAB_UNROLL
    for (int i = 0; i < 4; ++i) visit(band::element(0, i), band::element(1, i));
  }

  static WKVLAB_DEVICE Tile widened(const Words (&groups)[2], int half) {
    Tile x;
    WKVLAB_UNROLL
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t pair = groups[i / 4].at[2 * half + i % 4 / 2];
      x.at[band::element(i / 4, i % 4)] =
          bits_as<float>(i % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
    }
    return x;
  }

  /// The products of a tile's decays.
  struct Products {
    Tile from_start[2];  ///< For r, with its scale, and for a.
    Tile to_end, whole, inverse;

    WKVLAB_DEVICE Products(const Tile& decays, float scale) {
      for_each_channel([&](int even, int odd) {
        float earlier = 1;
        float later = 1;
        float product = decays.at[even] * decays.at[odd];
        WKVLAB_UNROLL
        for (int distance = kStepLanes; distance < kWaveSize; distance *= 2) {
          const float other = shuffle_xor(product, distance);
          const bool is_later = (lane_index() & distance) != 0;
          earlier = is_later ? earlier * other : earlier;
          later = is_later ? later : later * other;
          product *= other;
        }
        from_start[1].at[even] = earlier;
        from_start[1].at[odd] = earlier * decays.at[even];
        from_start[0].at[even] = from_start[1].at[odd] * scale;
        from_start[0].at[odd] = from_start[0].at[even] * decays.at[odd];
        to_end.at[odd] = later;
        to_end.at[even] = later * decays.at[odd];
        whole.at[even] = whole.at[odd] = product;
        inverse.at[even] = inverse.at[odd] = fast_reciprocal(product);
      });
    }
  };

  /// Level 0 is r against its own step. Scores above the diagonal are added too, and `put_scores`
  /// drops them.
  static WKVLAB_DEVICE void add_level(const Tile (&x)[2][4], int h, PairScores& scores) {
    for_each_score<Algebra>([&](int n, int m) {
      if (n < kFirstReader || (h == 0 && !sees_own_step<Algebra>(reader(n)))) return;
      Tile product{};
      WKVLAB_UNROLL
      for (const auto& half : x)
        multiply_add(product, to_operand<T>(half[reader(n)]), to_operand<T>(half[writer(m)]));
      WKVLAB_UNROLL
      for (int e = 0; e < arch::kElements; ++e) {
        const int t = step_of(arch::row(e));
        const int s = step_of(arch::column(e));
        if (h == 0 ? t == s : meet_at_level(t, s, h)) scores.of[n][m].at[e] += product.at[e];
      }
    });
  }

  /// From level h to level 2h. `of_block` has the decay of each step's block of h steps.
  static WKVLAB_DEVICE void climb(Tile (&x)[4], Tile& of_block, int h) {
    for_each_channel([&](int even, int odd) {
      const float across = shuffle_xor(of_block.at[even], h / 2 * kStepLanes);
      const float others[] = {h == 1 ? of_block.at[odd] : across, across};
      WKVLAB_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int e = i == 0 ? even : odd;
        const bool is_later = (own_step(i) & h) != 0;
        for_each_key<Algebra>([&](Key key) {
          if (is_reader(key) == is_later) x[key].at[e] *= others[i];
        });
        of_block.at[e] *= others[i];
      }
    });
  }

  Fetched keys_[4];
  FetchedAny w_;
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::pipelined
