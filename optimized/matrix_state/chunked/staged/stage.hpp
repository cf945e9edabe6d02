// The kernels in this folder take what those of fused/ leave, on NVIDIA, for plain bfloat16 arrays
// in packed rows. The keys come through shared memory, by copies that run in the background, and a
// thread takes the 16 steps of one channel. Its decays are then running products in its own
// registers, at any strength, and it needs few enough of those for twice as many waves to be
// resident. They run the same algebra as the general kernels and leave the same trail, so any two
// go together.
#pragma once

#include "optimized/matrix_state/chunked/decays.hpp"
#include "optimized/matrix_state/chunked/plain_arrays.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::staged {

using T = Bfloat16;

/// One number for each step of a chunk, in registers.
using Series = float[kTile];

/// The channel that belongs in row i of the state's tiles.
WKVLAB_DEVICE int channel_of_row(unsigned i) {
  return static_cast<int>(i / kBand * kBand) +
         band::channel(static_cast<int>(i / kTile % 2), static_cast<int>(i % kTile));
}

/// x[t] ← change(x[t], t)
template <class Change>
WKVLAB_DEVICE void update(Series& x, Change change) {
  WKVLAB_UNROLL
  for (int t = 0; t < kTile; ++t) x[t] = change(x[t], t);
}

/// kColumns channels of one chunk's keys and w, or of their gradients. As many threads move them.
template <class Algebra, int kColumns>
struct KeyStage {
  alignas(128) Bfloat16 keys[2 * kPairs<Algebra>][kTile][kColumns];
  union {
    Bfloat16 narrow_w[kTile][kColumns];
    float wide_w[kTile][kColumns];
  };

  WKVLAB_DEVICE void start_fetch(const PlainArrays<Algebra>& op, const Chunk<T>& chunk, int first,
                                 int thread) {
    for_each_pack(op.key, op.decay, chunk, first, thread,
                  [&](Words& words, char* from, int t, bool is_column) {
                    start_copy(&words, from, chunk.is_active(t) && is_column);
                  });
  }

  WKVLAB_DEVICE void flush_gradients(const PlainArrays<Algebra>& op, const Chunk<T>& chunk,
                                     int first, int thread) {
    for_each_pack(op.gradient, op.dw, chunk, first, thread,
                  [&](Words words, char* to, int t, bool is_column) {
                    store_words_if(chunk.has(t) && is_column, to, words, chunk.is_active(t));
                  });
  }

  WKVLAB_DEVICE void read(Key key, int column, Series& x) const {
    update(x, [&](float, int t) { return widen(keys[key][t][column]); });
  }

  WKVLAB_DEVICE void read_w(const Array& w, int column, Series& x) {
    with_w(w,
           [&](auto& table) { update(x, [&](float, int t) { return widen(table[t][column]); }); });
  }

  WKVLAB_DEVICE void write_w(const Array& dw, int column, const Series& x) {
    with_w(dw, [&](auto& table) {
      WKVLAB_UNROLL
      for (int t = 0; t < kTile; ++t) assign(table[t][column], x[t]);
    });
  }

 private:
  template <class Visit>
  WKVLAB_DEVICE void with_w(const Array& w, Visit visit) {
    if (w.dtype == DType::float32) {
      visit(wide_w);
    } else {
      visit(narrow_w);
    }
  }

  /// Deals 16 bytes at a time to the threads: visit(words, their place in the array, step, exist).
  template <class Visit>
  WKVLAB_DEVICE void for_each_pack(const std::array<Array, 4>& arrays, const Array& w,
                                   const Chunk<T>& chunk, unsigned first, unsigned thread,
                                   Visit visit) {
    const auto deal = [&]<class Element>(Element(&table)[kTile][kColumns], const Array& array) {
      constexpr unsigned kWidth = sizeof(Words) / sizeof(Element);
      constexpr unsigned kPerRow = kColumns / kWidth;
      const unsigned column = thread % kPerRow * kWidth;
      WKVLAB_UNROLL
      for (int top = 0; top < kTile; top += kWidth) {
        const int t = top + static_cast<int>(thread / kPerRow);
        visit(reinterpret_cast<Words&>(table[t][column]),
              chunk.pack(array, t, (first + column) / kWidth), t,
              static_cast<int>(first + column) < array.packed_channels);
      }
    };
    for_each_key<Algebra>([&](Key key) { deal(keys[key], arrays[key]); });
    with_w(w, [&](auto& table) { deal(table, w); });
  }
};

/// A decayed key in shared memory, with a row for each channel. Its tiles read as SharedTiles' do.
template <int kChannels>
struct ChannelRows {
  SharedMatrix<T, kChannels, kTile> rows;

  WKVLAB_DEVICE void put(int row, const Series& x) {
    WKVLAB_UNROLL
    for (int half = 0; half < kTile; half += 8) {
      float strip[8];
      WKVLAB_UNROLL
      for (int i = 0; i < 8; ++i) strip[i] = x[half + i];
      rows.put_strip(row, half, strip);
    }
  }

  template <Side kSide>
  WKVLAB_DEVICE Operand<T> tile(int j) {
    return rows.template transposed_tile<kSide>(j, 0);
  }

  template <Side kSide>
  WKVLAB_DEVICE Operand<T> transposed_tile(int j) {
    return rows.template tile<kSide>(j, 0);
  }
};

/// Turns w into λ. A step that is not active does not decay.
WKVLAB_DEVICE void to_decay(Decay form, const Chunk<T>& chunk, Series& w) {
  if (form == Decay::raw) {
    update(w, [](float x, int) { return fast_exp(-fast_exp(x)); });
  } else if (form == Decay::log) {
    update(w, [](float x, int) { return fast_exp(x); });
  } else if (form == Decay::sigmoid) {
    constexpr auto kFactor = static_cast<float>(-1 / (kSigmoidRange * kLog2e));
    update(w, [](float x, int) {
      return fast_exp2(fast_reciprocal(kFactor * fast_exp(-x) + kFactor));
    });
  }
  if (chunk.active != 0xffff)
    update(w, [&](float x, int t) { return chunk.is_active(t) ? x : 1.0F; });
}

/// Turns the gradient of λ into that of w.
WKVLAB_DEVICE void through_decay(Decay form, const Series& w, const Series& lambda,
                                 Series& gradient) {
  if (form == Decay::raw) {
    // By w = 80, λ is long since zero; the cap only keeps exp(w) finite.
    update(gradient,
           [&](float g, int t) { return -g * (lambda[t] * fast_exp(fminf(w[t], 80.0F))); });
  } else if (form == Decay::log) {
    update(gradient, [&](float g, int t) { return g * lambda[t]; });
  } else if (form == Decay::sigmoid) {
    update(gradient, [&](float g, int t) {
      const float small = fast_exp(-fabsf(w[t]));
      const float share = fast_reciprocal(1 + small);
      return g * lambda[t] * (-static_cast<float>(kSigmoidRange) * small * share * share);
    });
  }
}

/// One channel of a chunk.
template <class Algebra>
struct Channel {
  Series keys[2 * kPairs<Algebra>];
  Series decay;

  template <int kColumns>
  WKVLAB_DEVICE void read(KeyStage<Algebra, kColumns>& stage, const Array& w, int column) {
    for_each_key<Algebra>([&](Key key) { stage.read(key, column, keys[key]); });
    stage.read_w(w, column, decay);
  }

  /// Given λ, decays each reader from the start of the chunk and each writer to its end, and scales
  /// r. Returns the whole chunk's decay.
  WKVLAB_DEVICE float decay_keys(float scale) {
    float from_start = 1;
    float to_end = 1;
    WKVLAB_UNROLL
    for (int t = 0; t < kTile; ++t) {
      const float before = from_start;
      from_start *= decay[t];
      for_each_key<Algebra>([&](Key key) {
        if (!is_reader(key)) {
          keys[key][kTile - 1 - t] *= to_end;
        } else {
          keys[key][t] *=
              (reads_after<Algebra>(key) ? from_start : before) * (key == Key::r ? scale : 1);
        }
      });
      to_end *= decay[kTile - 1 - t];
    }
    return from_start;
  }
};

/// Starts filling a table from v or dy. The latter may be of any dtype and layout.
template <int kColumns>
WKVLAB_DEVICE void fetch_values(const ValueTable<T, kColumns>& table, const Array& array) {
  if (!array.is_packed_as(DType::bfloat16)) table.pad();
  table.copy_from(array);
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked::staged
