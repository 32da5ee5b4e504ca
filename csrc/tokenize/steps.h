// This file has what a tokenizer does before BPE: it finds added tokens, and then rewrites and splits the rest.
// Each part does what its namesake in `tokenizers` does. tokenize/rules.py makes them from a tokenizer.json.
#pragma once

#include <unordered_map>
#include <variant>

#include "regex.h"
#include "word_cache.h"

namespace mmdata::tokenize {

// A Buffer holds rewritten text, with kPadding after it.
class Buffer {
 public:
  // Returns room for so many bytes. What the Buffer held is lost.
  char* room_for(size_t bytes) {
    if (bytes_.size() < bytes + kPadding) bytes_.resize(bytes + kPadding);
    return bytes_.data();
  }

  std::string_view copy_of(std::string_view text) {
    char* room = room_for(text.size());
    return {room, text.copy(room, text.size())};
  }

 private:
  std::vector<char> bytes_;
};

inline size_t bytes_in(const Words& pieces) {
  size_t bytes = 0;
  for (const std::string_view piece : pieces) bytes += piece.size();
  return bytes;
}

// A Context is what a step may need besides its pieces. No piece is ever empty.
struct Context {
  const Alphabet& alphabet;
  bool starts_text;  // The first piece is the start of the whole text.
  Buffer& buffer;
};

// Translate puts a string in the place of each byte.
class Translate {
 public:
  explicit Translate(const std::vector<std::string>& strings) {
    if (strings.size() != 256) throw std::invalid_argument("each byte needs a string");
    for (size_t byte = 0; byte < 256; ++byte) {
      if (strings[byte].empty() || strings[byte].size() > kMaxBytes) throw std::invalid_argument("bad replacement");
      sizes_[byte] = strings[byte].copy(strings_[byte], kMaxBytes);
    }
  }

  void apply(const Words& pieces, Context context, Words& results) const {
    char* written = context.buffer.room_for(bytes_in(pieces) * kMaxBytes);
    for (const std::string_view piece : pieces) {
      const char* start = written;
      for (const uint8_t byte : piece) {
        std::memcpy(written, strings_[byte], kMaxBytes);
        written += sizes_[byte];
      }
      results.emplace_back(start, written - start);
    }
  }

 private:
  static constexpr size_t kMaxBytes = 4;
  char strings_[256][kMaxBytes] = {};
  uint8_t sizes_[256];
};

// Prefix puts a string before pieces.
struct Prefix {
  std::string prefix;
  bool unless_present;
  bool only_at_start;

  void apply(const Words& pieces, Context context, Words& results) const {
    char* written = context.buffer.room_for(bytes_in(pieces) + pieces.size() * prefix.size());
    for (const std::string_view piece : pieces) {
      const bool is_present = piece.substr(0, prefix.size()) == prefix;
      const bool is_start = context.starts_text && results.empty();
      const char* start = written;
      if (!(unless_present && is_present) && (is_start || !only_at_start))
        written += prefix.copy(written, prefix.size());
      written += piece.copy(written, piece.size());
      results.emplace_back(start, written - start);
    }
  }
};

// Split cuts pieces at the matches of a regular expression.
struct Split {
  enum Behavior { kIsolated, kRemoved, kMergedWithPrevious, kMergedWithNext, kContiguous };

  std::vector<Node> nodes;
  uint32_t start;
  Behavior behavior;
  bool inverts;  // The delimiters are what lies between the matches.

  [[gnu::flatten]] void apply(const Words& pieces, Context context, Words& results) const {
    for (const std::string_view piece : pieces) {
      if (behavior == kIsolated) {
        for_each_part(piece, context.alphabet,
                      [&](const char* at, size_t size, bool) { results.emplace_back(at, size); });
        continue;
      }
      bool follows_delimiter = false;
      for_each_part(piece, context.alphabet, [&](const char* at, size_t size, bool is_match) {
        const bool is_delimiter = is_match != inverts;
        if (at != piece.data() && joins(follows_delimiter, is_delimiter)) {
          results.back() = {results.back().data(), results.back().size() + size};
        } else if (behavior != kRemoved || !is_delimiter) {
          results.emplace_back(at, size);
        }
        follows_delimiter = is_delimiter;
      });
    }
  }

 private:
  // Returns whether two neighbouring parts stay one piece.
  bool joins(bool left_is_delimiter, bool right_is_delimiter) const {
    if (behavior == kMergedWithPrevious) return !left_is_delimiter && right_is_delimiter;
    if (behavior == kMergedWithNext) return left_is_delimiter && !right_is_delimiter;
    return behavior == kContiguous && left_is_delimiter == right_is_delimiter;
  }

  // Calls `visit(start, size, is_match)` for the matches and for what lies between them. An empty match is only a cut.
  template <class Visit>
  void for_each_part(std::string_view piece, const Alphabet& alphabet, Visit visit) const {
    Matcher matcher(nodes.data(), alphabet, piece);
    const char *visited = piece.data(), *end = visited + piece.size();
    for (const char* at = visited;;) {
      const std::string_view match = matcher.find(nodes[start], at);
      if (!match.data()) break;
      if (match.data() > visited) visit(visited, match.data() - visited, false);
      at = visited = match.data() + match.size();
      if (match.empty()) {
        at += character_at(at).bytes;
      } else {
        visit(match.data(), match.size(), true);
      }
    }
    if (visited < end) visit(visited, end - visited, false);
  }
};

using Step = std::variant<Translate, Prefix, Split>;

struct AddedToken {
  std::string string;
  Id id;
  bool is_text;  // It stays text, but still hides any token that overlaps it from the right.
  bool strips_left, strips_right, is_single_word;
};

// AddedTokens finds the leftmost of its tokens in a text, and of those the longest.
class AddedTokens {
 public:
  explicit AddedTokens(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
    for (size_t number = 0; number < tokens_.size(); ++number) {
      const std::string& string = tokens_[number].string;
      if (string.empty()) throw std::invalid_argument("an added token is empty");
      is_first_byte_[uint8_t(string[0])] = true;
      size_t node = 0;
      for (const uint8_t byte : string)
        node = children_.try_emplace(node << 8 | byte, children_.size() + 1).first->second;
      token_at_node_.resize(children_.size() + 1, -1);
      token_at_node_[node] = number;
    }
  }

  // Calls `on_token(id)` for each token, and `on_text(stretch)` for each stretch between them that is not empty.
  template <class OnText, class OnToken>
  void split(std::string_view text, OnText on_text, OnToken on_token) const {
    const char *visited = text.data(), *end = visited + text.size();
    for (const char* at = tokens_.empty() ? end : visited;;) {
      at = std::find_if(at, end, [&](uint8_t byte) { return is_first_byte_[byte]; });
      if (at == end) break;
      const AddedToken* token = longest_at(at, end);
      const char* start = at;
      at += token ? token->string.size() : 1;
      // Versions of the library differ on a token in white space that the one before has absorbed.
      if (token && start < visited) throw Declined();
      if (!token || token->is_text) continue;
      if (token->is_single_word) throw Declined();  // The library's idea of a word is not known here.
      while (token->strips_left && start > visited && is_space(previous_character(start)))
        start = previous_character(start);
      if (start > visited) on_text(std::string_view(visited, start - visited));
      on_token(token->id);
      visited = at;
      while (token->strips_right && visited < end && is_space(visited)) visited += character_at(visited).bytes;
    }
    if (visited < end) on_text(std::string_view(visited, end - visited));
  }

 private:
  // Unicode's White_Space has had these characters since version 6.3.
  static bool is_space(const char* at) {
    const uint32_t code = character_at(at).code;
    return (code >= 9 && code <= 13) || code == ' ' || code == 0x85 || code == 0xA0 || code == 0x1680 ||
           (code >= 0x2000 && code <= 0x200A) || code == 0x2028 || code == 0x2029 || code == 0x202F || code == 0x205F ||
           code == 0x3000;
  }

  const AddedToken* longest_at(const char* at, const char* end) const {
    const AddedToken* longest = nullptr;
    for (size_t node = 0; at < end; ++at) {
      const auto child = children_.find(node << 8 | uint8_t(*at));
      if (child == children_.end()) break;
      node = child->second;
      if (token_at_node_[node] >= 0) longest = &tokens_[token_at_node_[node]];
    }
    return longest;
  }

  std::vector<AddedToken> tokens_;
  std::array<bool, 256> is_first_byte_{};
  std::unordered_map<size_t, size_t> children_;  // This is a trie, by a node's number and the next byte.
  std::vector<int64_t> token_at_node_;
};

}  // namespace mmdata::tokenize
