// Sampling with no sort. A block takes a row. Each question that sampling asks has one form: which
// token lies at this distance along the line? A histogram of the tokens' places in the line tells
// the bucket, and that bucket's few tokens are then ranked against each other.
//
// Probabilities are held in units of 2⁻³¹, so that their sums are exact in any order, and the same
// call always draws the same token. One that rounds to zero is never drawn.

#include "optimized/gpu/each.hpp"
#include "optimized/gpu/fast_math.hpp"
#include "optimized/runtime/element_types.hpp"
#include "reference/sample/sample.hpp"

namespace wkvlab::WKVLAB_TARGET::sample {
namespace {

using namespace ::wkvlab::sample;  // NOLINT(google-build-using-namespace): the same op's names

constexpr int kBucketBits = 10;
constexpr int kThreads = 1 << kBucketBits;  ///< A thread has a bucket.
constexpr int kScoreBits = 30;
constexpr int kFarthest = 24;  ///< e⁻²⁴ rounds to zero.

using Amount = std::uint32_t;
/// A token's place in the line: how far its score is below the highest, followed by its id.
using Key = std::uint64_t;

struct Arguments {
  View scores, uniform;
  Token* tokens;
  Rules rules;
  int id_bits;
};

/// A stretch of the line, and the key, or the first bits of the keys, that it holds.
struct Stretch {
  Key key;
  Amount begin, end;
};

struct Shared {
  double of_wave[kThreads / 32];
  Amount amounts[kThreads];  ///< Of the buckets, or of the members of one.
  Key keys[kThreads];
  Amount members;
  Stretch found;
};

/// Returns what was there before.
WKVLAB_DEVICE Amount add_atomically(Amount& sum, Amount x) {
#if defined(WKVLAB_EMULATED)
  return __atomic_fetch_add(&sum, x, __ATOMIC_RELAXED);
#else
  return atomicAdd(&sum, x);
#endif
}

/// Combines the values of all threads, and gives each the result.
template <class Number, class Combine>
WKVLAB_DEVICE Number over_block(Number value, Combine combine) {
  auto* of_wave = reinterpret_cast<Number*>(block_shared<Shared>().of_wave);
  constexpr int kWaves = kThreads / kWaveSize;
  for (int d = kWaveSize / 2; d > 0; d /= 2) value = combine(value, shuffle_xor(value, d));
  __syncthreads();
  if (lane_index() == 0) of_wave[wave_index()] = value;
  __syncthreads();
  value = of_wave[lane_index() % kWaves];
  for (int d = kWaves / 2; d > 0; d /= 2) value = combine(value, shuffle_xor(value, d));
  return value;
}

/// The sum of the amounts of this thread and those before it.
WKVLAB_DEVICE Amount running_sum(Amount own) {
  auto* of_wave = reinterpret_cast<Amount*>(block_shared<Shared>().of_wave);
  Amount total = own;
  for (int d = 1; d < kWaveSize; d *= 2) {
    const Amount other = shuffle_xor(total, d);
    if ((lane_index() & d) != 0) own += other;
    total += other;
  }
  __syncthreads();
  if (lane_index() == 0) of_wave[wave_index()] = total;
  __syncthreads();
  return own + sum_over_lanes(lane_index() < wave_index() ? of_wave[lane_index()] : 0, kWaveSize);
}

template <class T>
struct Line {
  using Sum = SumOf<T>;

  const T* scores;
  Index stride;
  int size, id_bits;
  int key_bits = 0;
  Sum highest = 0, coldness = 0, places_per_score = 0, units_per_weight = 0;
  bool counts_tokens = false;  ///< Each token's stretch is 1 long, whatever its weight.
  Key last = ~Key{0};          ///< The line is cut after this key.

  /// Calls visit(id, score) for this thread's tokens.
  template <class Visit>
  WKVLAB_DEVICE void for_each_score(Visit visit) const {
    constexpr int kPack = 16 / sizeof(T);
    using Words = Pack<std::uint32_t, 4>;
    const auto* packs = reinterpret_cast<const Words*>(scores);
    const bool is_packed = stride == 1 && reinterpret_cast<std::uintptr_t>(scores) % 16 == 0;
    const int count = is_packed ? size / kPack : 0;
    Words next = thread_index() < count ? packs[thread_index()] : Words{};
    WKVLAB_NO_UNROLL
    for (int i = thread_index(); i < count; i += kThreads) {
      const auto pack = bits_as<Pack<T, kPack>>(next);
      if (i + kThreads < count) next = packs[i + kThreads];
      WKVLAB_UNROLL
      for (int e = 0; e < kPack; ++e) visit(i * kPack + e, widen(pack.at[e]));
    }
    WKVLAB_NO_UNROLL
    for (int id = count * kPack + thread_index(); id < size; id += kThreads) {
      visit(id, widen(scores[id * stride]));
    }
  }

  WKVLAB_DEVICE Sum weight(Sum score) const { return fast_exp((score - highest) * coldness); }

  /// Calls visit(key, amount) for those whose keys, without their last `bits`, are `prefix`.
  template <class Visit>
  WKVLAB_DEVICE void for_each_token(Key prefix, int bits, Visit visit) const {
    // Most tokens can be passed over by their scores alone, which is far cheaper than their keys.
    const auto nearest = static_cast<Sum>(prefix << bits >> id_bits);
    const auto farthest = static_cast<Sum>(((prefix + 1) << bits >> id_bits) + 1);
    for_each_score([&](int id, Sum score) {
      constexpr Sum kLastPlace = (1 << kScoreBits) - 64;
      const Sum place = std::fmin((highest - score) * places_per_score, kLastPlace);
      if (place < nearest || place > farthest) return;
      const Key key = Key{static_cast<Amount>(place)} << id_bits | id;
      if (key >> bits != prefix || key > last) return;
      const auto amount = static_cast<Amount>(weight(score) * units_per_weight + Sum{0.5});
      if (amount > 0) visit(key, counts_tokens ? 1 : amount);
    });
  }

  WKVLAB_DEVICE static int bits_within_bucket(int bits) {
    return bits > kBucketBits ? bits - kBucketBits : 0;
  }

  /// Cuts a stretch whose keys differ in their last `bits` into buckets. Returns this thread's.
  WKVLAB_DEVICE Stretch bucket(const Stretch& whole, int bits) const {
    Amount* amounts = block_shared<Shared>().amounts;
    const int rest = bits_within_bucket(bits);
    const Key first = whole.key << (bits - rest);
    __syncthreads();
    amounts[thread_index()] = 0;
    __syncthreads();
    for_each_token(whole.key, bits, [&](Key key, Amount amount) {
      add_atomically(amounts[(key >> rest) - first], amount);
    });
    __syncthreads();
    const Amount own = amounts[thread_index()];
    const Amount end = whole.begin + running_sum(own);
    return {first + thread_index(), end - own, end};
  }

  /// Of the threads' stretches, the one that holds this point.
  WKVLAB_DEVICE static Stretch holder(const Stretch& own, Amount point) {
    Shared& shared = block_shared<Shared>();
    __syncthreads();
    if (own.begin <= point && point < own.end) shared.found = own;
    if (thread_index() == 0) shared.members = 0;
    __syncthreads();
    return shared.found;
  }

  /// The stretch of the token at this point. `own` is this thread's bucket of the whole line.
  WKVLAB_DEVICE Stretch token_at(Stretch own, Amount point) const {
    Shared& shared = block_shared<Shared>();
    for (int bits = bits_within_bucket(key_bits);; bits = bits_within_bucket(bits)) {
      const Stretch found = holder(own, point);
      for_each_token(found.key, bits, [&](Key key, Amount amount) {
        const Amount seat = add_atomically(shared.members, 1);
        if (seat >= kThreads) return;
        shared.keys[seat] = key;
        shared.amounts[seat] = amount;
      });
      __syncthreads();
      const auto members = static_cast<int>(shared.members);
      if (members > kThreads) {  // many tokens with much the same score
        own = bucket(found, bits);
        continue;
      }
      own = {};
      if (thread_index() < members) {
        own = {shared.keys[thread_index()], found.begin, 0};
        for (int i = 0; i < members; ++i)
          own.begin += shared.keys[i] < own.key ? shared.amounts[i] : 0;
        own.end = own.begin + shared.amounts[thread_index()];
      }
      return holder(own, point);
    }
  }
};

template <class T>
WKVLAB_DEVICE Index draw(Line<T> line, const Rules& rules, double uniform) {
  using Sum = SumOf<T>;
  constexpr Sum kInfinity = std::numeric_limits<Sum>::infinity();
  const auto larger = [](auto x, auto y) { return x > y ? x : y; };
  const auto smaller = [](auto x, auto y) { return x < y ? x : y; };

  Sum highest = -kInfinity;
  Sum lowest = kInfinity;
  int best = 0;
  line.for_each_score([&](int id, Sum score) {
    if (!(score <= highest)) {  // a NaN counts as infinite
      highest = score < kInfinity ? score : kInfinity;
      best = id;
    }
    if (score > -kInfinity) lowest = smaller(score, lowest);
  });
  line.highest = over_block(highest, larger);
  if (std::abs(line.highest) == kInfinity) return kNoToken;
  if (rules.temperature == 0)
    return over_block(highest == line.highest ? best : line.size, smaller);

  const auto temperature = static_cast<Sum>(larger(smaller(rules.temperature, 1e30), 1e-30));
  line.coldness = 1 / temperature;
  line.key_bits = line.id_bits;
  if (rules.by_score) {
    const Sum range = smaller(line.highest - over_block(lowest, smaller), kFarthest * temperature);
    line.places_per_score = (1 << kScoreBits) / larger(range, Sum{1e-29});
    line.key_bits += kScoreBits;
  }
  Sum weight = 0;
  line.for_each_score([&](int /*id*/, Sum score) { weight += line.weight(score); });
  line.units_per_weight = Sum{0x1p31} / over_block(weight, [](Sum x, Sum y) { return x + y; });

  // The line is measured in tokens to cut it after top_k, and then by weight.
  line.counts_tokens = rules.top_k < line.size;
  Stretch own = line.bucket({}, line.key_bits);
  Amount length = over_block(own.end, larger);
  if (line.counts_tokens) {
    line.last = line.token_at(own, smaller(static_cast<Amount>(rules.top_k), length) - 1).key;
    line.counts_tokens = false;
    own = line.bucket({}, line.key_bits);
    length = over_block(own.end, larger);
  }
  if (rules.top_p < 1) {
    length =
        line.token_at(own, static_cast<Amount>(larger(std::ceil(rules.top_p * length) - 1, 0.0)))
            .end;
  }
  const auto point = static_cast<Amount>(smaller(larger(uniform * length, 0.0), length - 1.0));
  return static_cast<Index>(line.token_at(own, point).key & ((Key{1} << line.id_bits) - 1));
}

template <class T>
__global__ void __launch_bounds__(kThreads) select(const Arguments arguments) {
  const View& scores = arguments.scores;
  const Index row = blockIdx.x;
  const Index token =
      draw<T>({.scores = scores.as<T>() + scores.offset(row),
               .stride = scores.strides[1],
               .size = static_cast<int>(scores.shape[1]),
               .id_bits = arguments.id_bits},
              arguments.rules, load<double>(arguments.uniform, arguments.uniform.offset(row)));
  if (thread_index() == 0) arguments.tokens[row] = static_cast<Token>(token);
}

template <class Sum>
struct Penalize {
  View logits, counts;
  Sum* scores;
  Sum presence, frequency;
  Divider by_row;

  WKVLAB_DEVICE void operator()(Index i) const {
    const auto [row, id] = by_row(i);
    const auto count = load<Sum>(counts, counts.offset(row, id));
    scores[i] =
        load<Sum>(logits, logits.offset(row, id)) - (count > 0 ? presence : 0) - frequency * count;
  }
};

void run(const Call& call, Context& context) {
  const Sizes& n = call.sizes;
  const Rules rules = rules_of(call);
  View scores = call.input("logits");
  if (const View& counts = call.input("counts")) {
    scores = context.workspace.take(dense_view(nullptr, sum_dtype(call.dtype), {n.B, n.N}));
    with_sum_type(call, [&]<class Sum>(Sum /*zero*/) {
      launch_each(context, n.B * n.N,
                  Penalize<Sum>{call.input("logits"), counts, scores.as<Sum>(),
                                static_cast<Sum>(rules.presence_penalty),
                                static_cast<Sum>(rules.frequency_penalty), Divider(n.N)});
    });
  }
  // Outside the lambda, where nvcc 12.1 would garble the designators.
  const Arguments arguments{.scores = scores,
                            .uniform = call.input("uniform"),
                            .tokens = call.output("token").as<Token>(),
                            .rules = rules,
                            .id_bits = static_cast<int>(std::bit_width(static_cast<Key>(n.N - 1)))};
  with_element_type(scores.dtype, [&]<class T>(T /*zero*/) {
    launch<Shared>(context, select<T>, n.B, kThreads, arguments);
  });
}

const Registration registration(backend(),
                                {.op = "sample", .run = run, .name = "select", .rank = 30});

}  // namespace
}  // namespace wkvlab::WKVLAB_TARGET::sample
