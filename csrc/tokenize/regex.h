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

  Kind kind;
  uint32_t next, other, min, max;
  Traits set;
  Traits first;  // A match from this node starts with a character that has one of these traits.
};

// A Matcher finds matches within one piece of text. It backtracks in the order in which Oniguruma does.
class Matcher {
 public:
  Matcher(const Node* nodes, const Alphabet& alphabet, std::string_view piece)
      : nodes_(nodes), alphabet_(alphabet), begin_(piece.data()), end_(begin_ + piece.size()) {}

  // Returns the first match from the node `start` that begins at or after `at`. Its data is null if there is none.
  std::string_view find(const Node& start, const char* at) {
    while (at < end_) {
      const Character character = character_at(at);
      if (alphabet_[character.code] & start.first) {
        retries_left_ = kMaxRetries;
        if (const char* stop = match(&start, at, 0)) return {at, size_t(stop - at)};
      }
      at += character.bytes;
    }
    return {};
  }

 private:
  // Past these limits the library decides what becomes of the text.
  static constexpr int kMaxDepth = 500;
  static constexpr int kMaxRetries = 1'000'000;

  // The end of the piece is in no set, but any node that can match nothing may start there.
  static constexpr Traits kEnd = kDiffers;

  Traits traits_at(const char* at) const { return at < end_ ? alphabet_[character_at(at).code] : kEnd; }

  // Returns the end of the match from `node` at `at`, or null.
  const char* match(const Node* node, const char* at, int depth) {
    if (depth > kMaxDepth || --retries_left_ < 0) throw Declined();
    for (;; node = &nodes_[node->next]) {
      if (node->kind == Node::kBranch) {
        const Traits traits = traits_at(at);
        for (; node->kind == Node::kBranch; node = &nodes_[node->other]) {
          const Node* preferred = &nodes_[node->next];
          if (!(preferred->first & traits)) continue;
          if (const char* stop = match(preferred, at, depth + 1)) return stop;
        }
      }
      if (node->kind == Node::kAccept) return at;
      if (node->kind == Node::kRun) {
        uint32_t count = take_run(*node, at);
        if (count < node->min) return nullptr;
        const Node* next = &nodes_[node->next];
        if (next->kind == Node::kAccept) return at;
        for (; count > node->min; --count, at = previous_character(at)) {
          if (!(next->first & traits_at(at))) continue;
          if (const char* stop = match(next, at, depth + 1)) return stop;
        }
      } else if (node->kind == Node::kBehind || node->kind == Node::kNotBehind) {
        const bool is_behind = at > begin_ && (traits_at(previous_character(at)) & node->set);
        if (is_behind != (node->kind == Node::kBehind)) return nullptr;
      } else {
        const char* stop = match(&nodes_[node->other], at, depth + 1);
        if (bool(stop) == (node->kind == Node::kNotAhead)) return nullptr;
        if (node->kind == Node::kAtomic) at = stop;
      }
    }
  }

  // Moves `at` past the longest run that the node allows, and returns the number of its characters.
  uint32_t take_run(const Node& node, const char*& at) const {
    const Traits set = node.set;
    uint32_t count = 0;
    for (const uint32_t max = node.max; count < max && at < end_; ++count) {
      const Character character = character_at(at);
      if (!(alphabet_[character.code] & set)) break;
      at += character.bytes;
    }
    return count;
  }

  const Node* nodes_;
  const Alphabet& alphabet_;
  const char *begin_, *end_;
  int retries_left_ = 0;
};

}  // namespace mmdata::tokenize
