// This file balances work between ranks. It assigns items of unequal cost to groups of equal size and similar total
// cost. It uses only integers, so all ranks get the same result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

namespace mmdata {

// A Load is the work of an item or a group. The work of the language model and of the encoder are each balanced too,
// and not only their sum. They may run on different pipeline stages, and a frozen encoder costs a third of a trained
// one.
struct Load {
  int64_t text = 0, media = 0;

  int64_t total() const { return text + media; }
  Load operator+(Load other) const { return {text + other.text, media + other.media}; }
  Load operator-(Load other) const { return {text - other.text, media - other.media}; }
};

// A Deal is one assignment of items to groups. It assigns them greedily, and then improves the result by swaps.
class Deal {
 public:
  // A cost is at most 2^kCostBits, so that no product below overflows.
  static constexpr int kCostBits = 18;

  Deal(const Load* items, size_t count, size_t groups)
      : size_(count / groups), members_(count), sums_(groups), by_sum_(groups) {
    std::iota(by_sum_.begin(), by_sum_.end(), 0);
    std::vector<uint64_t> by_cost(count);
    for (size_t i = 0; i < count; ++i) by_cost[i] = uint64_t((2 << kCostBits) - items[i].total()) << 32 | i;
    std::sort(by_cost.begin(), by_cost.end());
    // Each round gives every group one of the most expensive items that are left. The most expensive of those goes to
    // the group with the least work so far.
    for (size_t round = 0; round < size_; ++round) {
      for (size_t place = 0; place < groups; ++place) {
        const uint32_t item = uint32_t(by_cost[round * groups + place]), group = by_sum_[place];
        members_[group * size_ + round] = {items[item], item};
        sums_[group] = sums_[group] + items[item];
      }
      sort_groups();
    }
    // An item that is far more expensive than the rest of its round needs the cheapest items beside it. So groups with
    // much work swap items with groups that have little.
    const size_t sweeps = std::min(kMaxSweeps, kMaxTrials / (count * size_ / 2 + 1));
    for (size_t sweep = 0; sweep < sweeps && !is_even(); ++sweep) {
      const size_t half = groups / 2, shift = sweep % 2 ? sweep * 7 % half : 0;
      for (size_t i = 0; i < half; ++i) swap_best(by_sum_[groups - 1 - i], by_sum_[(i + shift) % half]);
      sort_groups();
    }
  }

  // Returns the items as [groups, items of a group]. Each group has its most expensive item first, so that items of
  // similar cost run at the same time.
  std::vector<int64_t> groups() {
    for (auto group = members_.begin(); group != members_.end(); group += size_)
      std::sort(group, group + size_, [](const Member& a, const Member& b) {
        return a.load.total() != b.load.total() ? a.load.total() > b.load.total() : a.item < b.item;
      });
    std::vector<int64_t> items(members_.size());
    std::transform(members_.begin(), members_.end(), items.begin(), [](const Member& member) { return member.item; });
    return items;
  }

 private:
  static constexpr size_t kMaxSweeps = 32, kMaxTrials = 1 << 18;
  // No swap is needed once no group exceeds the mean by more than 1 / kEven of it.
  static constexpr int64_t kEven = 256;

  struct Member {
    Load load;
    uint32_t item;
  };

  void sort_groups() {
    std::sort(by_sum_.begin(), by_sum_.end(), [&](uint32_t a, uint32_t b) {
      return sums_[a].total() != sums_[b].total() ? sums_[a].total() < sums_[b].total() : a < b;
    });
  }

  bool is_even() const {
    const Load all = std::accumulate(sums_.begin(), sums_.end(), Load{});
    const int64_t groups = sums_.size(), slack = all.total() / kEven;
    return std::all_of(sums_.begin(), sums_.end(), [&](Load sum) {
      return std::max({sum.text * groups - all.text, sum.media * groups - all.media,
                       sum.total() * groups - all.total()}) <=
             slack;
    });
  }

  // Swaps the two items, one of each group, whose exchange lowers the sum of the groups' squared loads the furthest.
  void swap_best(uint32_t high, uint32_t low) {
    const Load gap = sums_[high] - sums_[low];
    Member *ours = &members_[high * size_], *theirs = &members_[low * size_], *given = nullptr, *taken = nullptr;
    int64_t best = 0;
    for (Member* a = ours; a < ours + size_; ++a)
      for (Member* b = theirs; b < theirs + size_; ++b) {
        const Load moved = a->load - b->load, left = gap - moved;
        const int64_t gain = 2 * moved.total() * left.total() + moved.text * left.text + moved.media * left.media;
        if (gain > best) best = gain, given = a, taken = b;
      }
    if (!given) return;
    const Load moved = given->load - taken->load;
    sums_[high] = sums_[high] - moved, sums_[low] = sums_[low] + moved;
    std::swap(*given, *taken);
  }

  size_t size_;
  std::vector<Member> members_;
  std::vector<Load> sums_;
  std::vector<uint32_t> by_sum_;  // the groups, in ascending order of their work
};

}  // namespace mmdata
