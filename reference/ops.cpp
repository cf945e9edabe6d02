// The list of ops.

#include <array>
#include <string>

#include "reference/channel_mix/channel_mix.hpp"
#include "reference/conv1d/conv1d.hpp"
#include "reference/core/error.hpp"
#include "reference/core/op.hpp"
#include "reference/cross_entropy/cross_entropy.hpp"
#include "reference/delta_rule/delta_rule.hpp"
#include "reference/gla/gla.hpp"
#include "reference/linear/linear.hpp"
#include "reference/lstm/lstm.hpp"
#include "reference/norm_blend/norm_blend.hpp"
#include "reference/rope/rope.hpp"
#include "reference/rwkv7_time_mix/rwkv7_time_mix.hpp"
#include "reference/sample/sample.hpp"
#include "reference/segment_sum/segment_sum.hpp"
#include "reference/squared_relu/squared_relu.hpp"
#include "reference/token_shift/token_shift.hpp"
#include "reference/wkv4/wkv4.hpp"
#include "reference/wkv5/wkv5.hpp"
#include "reference/wkv6/wkv6.hpp"
#include "reference/wkv7/wkv7.hpp"

namespace wkvlab {

std::span<const Op* const> all_ops() {
  static const std::array ops = {&wkv4::op(),           &wkv5::op(),
                                 &wkv6::op(),           &wkv7::op(),
                                 &delta_rule::op(),     &gla::op(),
                                 &token_shift::op(),    &channel_mix::op(),
                                 &rope::op(),           &conv1d::columns_op(),
                                 &conv1d::op(),         &conv1d::transposed_op(),
                                 &lstm::op(),           &norm_blend::op(),
                                 &rwkv7_time_mix::op(), &squared_relu::op(),
                                 &cross_entropy::op(),  &segment_sum::op(),
                                 &linear::op(),         &linear::projections_op(),
                                 &sample::op()};
  return ops;
}

const Op& find_op(std::string_view name) {
  for (const Op* op : all_ops()) {
    if (op->name == name) return *op;
  }
  std::string known;
  for (const Op* op : all_ops()) known += text(known.empty() ? "" : ", ", op->name);
  throw ValueError(text("unknown op '", name, "'; expected one of ", known));
}

}  // namespace wkvlab
