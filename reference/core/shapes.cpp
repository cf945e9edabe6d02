#include "reference/core/shapes.hpp"

#include <array>
#include <cstdint>
#include <string>

#include "reference/core/error.hpp"

namespace wkvlab {
namespace {

constexpr std::string_view kLetters = "BTHKVCSDGILNOPRWEFM";
constexpr std::array kSizes = {&Sizes::B, &Sizes::T, &Sizes::H, &Sizes::K, &Sizes::V,
                               &Sizes::C, &Sizes::S, &Sizes::D, &Sizes::G, &Sizes::I,
                               &Sizes::L, &Sizes::N, &Sizes::O, &Sizes::P, &Sizes::R,
                               &Sizes::W, &Sizes::E, &Sizes::F, &Sizes::M};
static_assert(kSizes.size() == kLetters.size() && kSizes.size() == sizeof(Sizes) / sizeof(Index));

/// For each character, its place in kLetters, or one past them all.
constexpr auto kPlaces = [] {
  std::array<std::uint8_t, 256> places{};
  places.fill(kLetters.size());
  for (std::size_t i = 0; i < kLetters.size(); ++i) {
    places[kLetters[i]] = static_cast<std::uint8_t>(i);
  }
  return places;
}();

Index Sizes::* axis_member(char axis) {
  return kSizes.at(kPlaces[static_cast<std::uint8_t>(axis)]);
}

bool is_digit(char axis) { return axis >= '0' && axis <= '9'; }

/// Such as "[B=2, T=16, H=4, V]": a size is shown once some argument has fixed it.
std::string axes_text(const Sizes& sizes, std::string_view axes) {
  std::string joined;
  for (const char axis : axes) {
    joined += text(joined.empty() ? "" : ", ", axis);
    const Index size = axis_size(sizes, axis);
    if (!is_digit(axis) && size != kUnknownSize) joined += text("=", size);
  }
  return "[" + joined + "]";
}

}  // namespace

Sizes unknown_sizes() {
  Sizes sizes;
  for (const auto size : kSizes) sizes.*size = kUnknownSize;
  return sizes;
}

Index axis_size(const Sizes& sizes, char axis) {
  return is_digit(axis) ? axis - '0' : sizes.*axis_member(axis);
}

void match_shape(const Op& op, std::string_view name, const View& view, std::string_view axes,
                 Sizes& sizes, std::string_view hint) {
  Sizes matched = sizes;
  bool fits = view.rank == std::ssize(axes);
  for (int i = 0; fits && i < view.rank; ++i) {
    if (axis_size(matched, axes[i]) == kUnknownSize) matched.*axis_member(axes[i]) = view.shape[i];
    fits = view.shape[i] >= 0 && axis_size(matched, axes[i]) == view.shape[i];
  }
  if (!fits) {
    throw ValueError(text(op.name, ": ", name, " must have shape ", axes_text(sizes, axes),
                          ", got ", shape_text(view.sizes()), hint));
  }
  sizes = matched;
}

}  // namespace wkvlab
