// This file decides which source each row of the stream comes from. Any row is found directly, without replaying the
// rows before it.
#pragma once

#include <cstdint>
#include <queue>
#include <tuple>
#include <vector>

namespace mmdata {

// A Blend is a Huffman tree over the sources' weights. Of the first n rows that reach a node, round(n * share) go to
// its left child. Each rounding is off by at most half a row, and that error shrinks with the shares below it. In a
// Huffman tree, this keeps every source within two rows of its share in every prefix of the stream.
class Blend {
 public:
  // A Range is some consecutive rows of one source.
  using Range = std::tuple<uint32_t, uint64_t, uint64_t>;  // source, first row, count

  explicit Blend(const std::vector<uint64_t>& weights) : sources_(uint32_t(weights.size())) {
    using Entry = std::pair<uint64_t, uint32_t>;
    std::priority_queue<Entry, std::vector<Entry>, std::greater<>> lightest;
    auto add = [&](Node node) {
      lightest.emplace(node.weight, uint32_t(nodes_.size()));
      nodes_.push_back(node);
    };
    auto pop = [&] {
      const Entry entry = lightest.top();
      lightest.pop();
      return entry;
    };
    for (const uint64_t weight : weights) add({weight, 0, 0});
    while (lightest.size() > 1) {
      const Entry left = pop(), right = pop();
      add({left.first + right.first, left.second, right.second});
    }
  }

  // Returns which rows of which sources make up `count` rows of the stream, from the row `first` on.
  std::vector<Range> ranges(uint64_t first, uint64_t count) const {
    std::vector<Range> found;
    for (uint64_t g = first; g < first + count; ++g) {
      const auto [source, row] = locate(g);
      if (!found.empty() && std::get<0>(found.back()) == source)
        ++std::get<2>(found.back());
      else
        found.emplace_back(source, row, 1);
    }
    return found;
  }

  // Returns the source of each of `count` rows of the stream, from the row `first` on.
  std::vector<int32_t> sources(uint64_t first, uint64_t count) const {
    std::vector<int32_t> found(count);
    // The rows that reach a node are consecutive, so a running remainder replaces a division for each row. A row goes
    // left if that raises the left child's rounded share by one.
    std::vector<uint64_t> remainders(nodes_.size()), reached = reaching(first);
    for (size_t at = sources_; at < nodes_.size(); ++at)
      remainders[at] =
          (__uint128_t(reached[at]) * nodes_[nodes_[at].left].weight + nodes_[at].weight / 2) % nodes_[at].weight;
    for (int32_t& source : found) {
      uint32_t at = uint32_t(nodes_.size() - 1);
      while (at >= sources_) {
        const Node& node = nodes_[at];
        const bool left = (remainders[at] += nodes_[node.left].weight) >= node.weight;
        remainders[at] -= left ? node.weight : 0;
        at = left ? node.left : node.right;
      }
      source = int32_t(at);
    }
    return found;
  }

  // Returns how many of the stream's first `rows` rows each source gives.
  std::vector<uint64_t> counts(uint64_t rows) const {
    std::vector<uint64_t> reached = reaching(rows);
    reached.resize(sources_);
    return reached;
  }

 private:
  struct Node {
    uint64_t weight;
    uint32_t left, right;
  };

  // Returns how many of the stream's first `rows` rows reach each node.
  std::vector<uint64_t> reaching(uint64_t rows) const {
    std::vector<uint64_t> reached(nodes_.size());
    reached.back() = rows;
    for (size_t at = nodes_.size(); at-- > sources_;) {
      reached[nodes_[at].left] = gone_left(nodes_[at], reached[at]);
      reached[nodes_[at].right] = reached[at] - reached[nodes_[at].left];
    }
    return reached;
  }

  // Returns the source of one row of the stream, and the row's number within that source.
  std::pair<uint32_t, uint64_t> locate(uint64_t row) const {
    uint32_t at = uint32_t(nodes_.size() - 1);
    while (at >= sources_) {
      const Node& node = nodes_[at];
      const uint64_t before = gone_left(node, row);
      if (gone_left(node, row + 1) > before)
        at = node.left, row = before;
      else
        at = node.right, row -= before;
    }
    return {at, row};
  }

  // Returns how many of the first `rows` rows that reach a node go to its left child.
  uint64_t gone_left(const Node& node, uint64_t rows) const {
    return uint64_t((__uint128_t(rows) * nodes_[node.left].weight + node.weight / 2) / node.weight);
  }

  uint32_t sources_;
  std::vector<Node> nodes_;  // the sources first, the root last
};

}  // namespace mmdata
