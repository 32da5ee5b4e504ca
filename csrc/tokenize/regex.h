// This file matches a splitting rule's regular expression, which tokenize/patterns.py has compiled into nodes.
#pragma once

#include "alphabet.h"

namespace mmdata::tokenize {

// A Node is one step of a match. The match goes on at the node `next`.
struct Node {
  enum Kind : uint32_t {
    kAccept,     // The match ends here.
    kRun,        // It takes `min` to `max` characters of `set`, as many as the rest of the match allows.
    kBranch,     // If the match fails from `next`, it goes on at `other`.
    kAtomic,     // It takes what matches from `other`, and gives none of it back.
    kAhead,      // There must be a match from `other`, which is not taken.
    kNotAhead,   // There must be none.
    kBehind,     // The character before must be in `set`.
    kNotBehind,  // It must not be.
  };

  static constexpr uint32_t kUnlimited = UINT32_MAX;

  Kind kind;
  uint32_t next, other, min, max;
  Traits set;
  Traits first;  // A match from this node starts with a character that has one of these traits.
};

// A Matcher finds matches within one piece of text, which has kPadding after it. It backtracks in the order in which
// Oniguruma does.
class Matcher {
 public:
  Matcher(const Node* nodes, const Alphabet& alphabet, std::string_view piece)
      : nodes_(nodes), alphabet_(alphabet), begin_(piece.data()), end_(begin_ + piece.size()) {}

  // Returns the first match from the node `start` that begins at or after `at`. Its data is null if there is none.
  std::string_view find(const Node& start, const char* at) {
    for (; (at = skip_while(at, start.first, false)) < end_; at += character_at(at).bytes) {
      retries_left_ = kMaxRetries;
      if (const char* stop = match(&start, at, retries_)) return {at, size_t(stop - at)};
    }
    return {};
  }

 private:
  // A Retry is another way to go on from `node`, if the present one fails. It is tried at `at`, and then at each
  // character back to `earliest`.
  struct Retry {
    const Node* node;
    const char* at;
    const char* earliest;
  };

  // Past these limits the library decides what becomes of the text.
  static constexpr int kMaxWaitingRetries = 512;
  static constexpr int kMaxRetries = 1'000'000;

  // The end of the piece is in no set, but any node that can match nothing may start there.
  static constexpr Traits kEnd = kDiffers;

  Traits traits_at(const char* at) const { return at < end_ ? alphabet_[character_at(at).code] : kEnd; }

  // Returns the end of the run of characters that are all in the set, or all not in it.
  const char* skip_while(const char* at, Traits set, bool are_in_set) const {
    while (at < end_) {
      const Character character = character_at(at);
      if (bool(alphabet_[character.code] & set) != are_in_set) break;
      at += character.bytes;
    }
    return at;
  }

  // Returns what `skip_while` does for the characters in the set. It takes the usual ones 16 at a time, so that there
  // is no branch on the length of a word, which the CPU could not predict.
  const char* skip_run(const char* at, Traits set) const {
    const AsciiRanges& ranges = alphabet_.ascii_ranges(set);
    Bytes16 bytes;
    std::memcpy(&bytes, at, sizeof bytes);
    const auto is_outside = (bytes - ranges.first[0] >= ranges.size[0]) & (bytes - ranges.first[1] >= ranges.size[1]);
    uint64_t halves[2];
    std::memcpy(halves, &is_outside, sizeof halves);
    // The top bit ends the count within a half. At most 15 are taken here.
    const int in_first = __builtin_ctzll(halves[0] | uint64_t(1) << 63) / 8;
    const int in_second = __builtin_ctzll(halves[1] | uint64_t(1) << 63) / 8;
    const int taken = in_first + (-int(halves[0] == 0) & (1 + in_second));
    return skip_while(std::min(at + taken, end_), set, true);
  }

  // Moves `at` past one character of the set, if one comes next.
  bool take_one(const char*& at, Traits set) const {
    if (at == end_) return false;
    const Character character = character_at(at);
    if (!(alphabet_[character.code] & set)) return false;
    at += character.bytes;
    return true;
  }

  // Returns the end of the match from `node` at `at`, or null. It keeps its retries from `bottom` on.
  [[gnu::always_inline]] const char* match(const Node* node, const char* at, Retry* const bottom) {
    Retry* top = bottom;
    const auto keep = [&](Retry retry) {
      if (top == std::end(retries_)) throw Declined();
      *top++ = retry;
    };
    for (;;) {
      bool goes_on = true;
      if (node->kind == Node::kBranch) {
        const Traits traits = traits_at(at);
        while (node->kind == Node::kBranch && !(nodes_[node->next].first & traits)) node = &nodes_[node->other];
        if (node->kind != Node::kBranch) continue;
        keep({&nodes_[node->other], at, at});
      } else if (node->kind == Node::kRun) {
        for (uint32_t count = 0; goes_on && count < node->min; ++count) goes_on = take_one(at, node->set);
        if (goes_on) {
          const char* earliest = at;
          if (node->max == Node::kUnlimited) {
            if (node->min > 0 || take_one(at, node->set)) at = skip_run(at, node->set);
          } else {
            for (uint32_t count = node->min; count < node->max && take_one(at, node->set);) ++count;
          }
          if (nodes_[node->next].kind == Node::kAccept) return at;
          if (at > earliest) keep({&nodes_[node->next], previous_character(at), earliest});
        }
      } else if (node->kind == Node::kAccept) {
        return at;
      } else {
        const char* stop = look_around(*node, at, top);
        goes_on = stop != nullptr;
        at = stop;
      }

      if (goes_on) {
        node = &nodes_[node->next];
        continue;
      }
      if (top == bottom) return nullptr;
      if (--retries_left_ < 0) throw Declined();
      Retry& retry = top[-1];
      node = retry.node;
      at = retry.at;
      if (at == retry.earliest) {
        --top;
      } else {
        retry.at = previous_character(at);
      }
    }
  }

  // Returns where a match goes on after an atomic group or a look ahead or behind, or null if it cannot.
  [[gnu::noinline]] const char* look_around(const Node& node, const char* at, Retry* bottom) {
    if (node.kind == Node::kBehind || node.kind == Node::kNotBehind) {
      const bool is_behind = at > begin_ && (traits_at(previous_character(at)) & node.set);
      return is_behind == (node.kind == Node::kBehind) ? at : nullptr;
    }
    const char* stop = match(&nodes_[node.other], at, bottom);
    if (node.kind == Node::kAtomic) return stop;
    return (stop != nullptr) == (node.kind == Node::kAhead) ? at : nullptr;
  }

  const Node* nodes_;
  const Alphabet& alphabet_;
  const char *begin_, *end_;
  int retries_left_ = 0;
  Retry retries_[kMaxWaitingRetries];
};

}  // namespace mmdata::tokenize
