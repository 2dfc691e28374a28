// The expert pass, one expert at a time and in any order.
#pragma once

#include <span>
#include <vector>

#include "expert_pass.h"

namespace hm {

// Each expert's output is added in double precision, where a token's few floats sum exactly. So the
// result does not depend on what was cached, or on which read came first.
class SinglePass {
 public:
  SinglePass(const Kernels& kernels, Team& team, const PassShape& shape,
             std::atomic<uint32_t>& progress);

  // `pairs` are those of the round that name one expert.
  bool add(const Layer& layer, const Round& round, std::span<const int32_t> pairs);
  // Writes the round's y, and starts afresh.
  void finish(const Round& round, int tokens);
  int64_t take_unread_bytes() { return pass_.take_unread_bytes(); }

 private:
  // Calls body(first, count) for ranges of the hidden size.
  template <class Body>
  void share_columns(size_t rows, const Body& body);
  void gather(const Round& round, std::span<const int32_t> pairs);

  Team& team_;
  const PassShape shape_;
  const size_t rows_, hidden_, partial_floats_;
  ExpertPass pass_;
  // A round of one pair for each token.
  std::vector<float> x_, y_, gates_, prices_, partial_;
  std::vector<int32_t> experts_, blocks_;
  std::vector<Work> work_;
  std::vector<double> sums_;
};

}  // namespace hm
