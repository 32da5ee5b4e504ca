// This file rearranges segments for fill-in-the-middle with cuts between characters. The prefix, the middle and the
// suffix get the tokens that each has as a text of its own, though only the words at the cuts are tokenized again.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../plan/fim.h"
#include "mask.h"

namespace mmdata {

inline bool starts_character(char byte) { return (uint8_t(byte) & 0xc0) != 0x80; }

inline bool is_utf8(std::string_view text) {
  for (size_t i = 0; i < text.size();) {
    const uint8_t lead = text[i++];
    if (lead < 0x80) continue;
    const size_t more = lead >= 0xf0 ? 3 : lead >= 0xe0 ? 2 : 1;
    if (lead < 0xc2 || lead > 0xf4 || i + more > text.size()) return false;
    uint32_t code = lead & 0x3f >> more;
    for (const size_t end = i + more; i < end; ++i) {
      if (starts_character(text[i])) return false;
      code = code << 6 | (text[i] & 0x3f);
    }
    const uint32_t smallest = more == 3 ? 0x10000 : more == 2 ? 0x800 : 0x80;
    if (code < smallest || code > 0x10ffff || (code >= 0xd800 && code < 0xe000)) return false;
  }
  return true;
}

// A Speller knows the text that each token stands for, and calls the tokenizer for fragments of text.
class Speller {
 public:
  using Ids = std::vector<uint32_t>;
  using Encode = std::function<std::vector<Ids>(const std::vector<std::string>&)>;

  // A token whose spelling is empty is special. It counts as one character, and is never cut.
  Speller(const std::vector<std::string_view>& spellings, Encode encode) : encode(std::move(encode)), starts_{0} {
    for (const std::string_view spelling : spellings) {
      bytes_ += spelling;
      starts_.push_back(uint32_t(bytes_.size()));
      const auto count = std::count_if(spelling.begin(), spelling.end(), starts_character);
      characters_.push_back(uint8_t(spelling.empty() ? 1 : std::min<ptrdiff_t>(count, UINT8_MAX)));
    }
  }

  const Encode encode;

  bool knows(uint32_t token) const { return (token & kIdBits) < characters_.size(); }
  uint32_t characters(uint32_t token) const { return characters_[token & kIdBits]; }
  std::string_view spelling(uint32_t token) const {
    const uint32_t id = token & kIdBits;
    return {bytes_.data() + starts_[id], starts_[id + 1] - starts_[id]};
  }

  // Returns whether some ids spell a text exactly. They do not if the tokenizer has normalized it.
  bool spell(const Ids& ids, std::string_view text) const {
    for (const uint32_t id : ids) {
      if (!knows(id) || spelling(id).empty() || text.substr(0, spelling(id).size()) != spelling(id)) return false;
      text.remove_prefix(spelling(id).size());
    }
    return text.empty();
  }

 private:
  std::string bytes_;
  std::vector<uint32_t> starts_;
  std::vector<uint8_t> characters_;
};

// A Recut rearranges one segment. Each attempt draws two cuts, asks for the ids of the fragments beside them, and
// succeeds if those fit the slots that the plan has reserved.
class Recut {
 public:
  // `tokens` must all be known to the speller. Its first `head` and last `tail` tokens keep their places.
  Recut(const Speller& speller, const Fim& fim, uint64_t key, Speller::Ids tokens, uint32_t head, uint32_t tail)
      : speller_(&speller), fim_(&fim), key_(key), tokens_(std::move(tokens)), begin_(head) {
    end_ = uint32_t(tokens_.size()) - tail;
    for (uint32_t i = begin_; i < end_; ++i) characters_ += speller.characters(tokens_[i]);
  }

  // Returns the segment's tokens, which are rearranged once `finish` has succeeded or `cut_between_tokens` has run.
  const Speller::Ids& tokens() const { return tokens_; }

  // Draws the cuts of an attempt, and appends the fragments that must be tokenized.
  void begin_attempt(uint32_t attempt, std::vector<std::string>& fragments) {
    const uint32_t count = uint32_t(std::min<uint64_t>(characters_ + 1, UINT32_MAX));
    const uint32_t one = below(draw(key_, Fim::kDraws + 2 * attempt), count);
    const uint32_t two = below(draw(key_, Fim::kDraws + 2 * attempt + 1), count);
    const auto [first, second] = places_of(std::min(one, two), std::max(one, two));
    const size_t before = fragments.size();
    parts_ = {part({begin_, 0}, first, fragments), part(first, second, fragments), part(second, {end_, 0}, fragments)};
    // Stored ids need not be text at all, and a row may end inside a character.
    is_text_ = std::all_of(fragments.begin() + before, fragments.end(), is_utf8);
    if (!is_text_) fragments.resize(before);
  }

  // Rearranges the tokens and returns true, or else leaves them. `ids` are those of all the attempt's fragments.
  bool finish(const std::vector<std::string>& fragments, const std::vector<Speller::Ids>& ids) {
    if (!is_text_) return false;
    size_t length = 0;
    for (const Part& own : parts_) {
      length += own.kept_end - own.kept_begin;
      for (const int fragment : {own.opening, own.closing}) {
        if (fragment == kNoFragment) continue;
        if (!speller_->spell(ids[fragment], fragments[fragment])) return false;
        length += ids[fragment].size();
      }
    }
    if (length > end_ - begin_ + fim_->spare) return false;

    Speller::Ids out;
    out.reserve(tokens_.size() + fim_->added_slots());
    const auto keep = [&](size_t from, size_t to) { out.insert(out.end(), tokens_.data() + from, tokens_.data() + to); };
    const auto put_fragment = [&](int fragment) {
      if (fragment != kNoFragment) out.insert(out.end(), ids[fragment].begin(), ids[fragment].end());
    };
    const auto put = [&](const Part& own) {
      put_fragment(own.opening);
      keep(own.kept_begin, own.kept_end);
      put_fragment(own.closing);
    };
    const auto& [prefix, middle, suffix] = parts_;
    const bool is_spm = fim_->is_spm(key_);
    keep(0, begin_);
    out.push_back(fim_->prefix);
    if (!is_spm) put(prefix);
    out.push_back(fim_->suffix);
    put(suffix);
    out.push_back(fim_->middle);
    if (is_spm) put(prefix);
    put(middle);
    keep(end_, tokens_.size());
    tokens_ = std::move(out);
    return true;
  }

  void cut_between_tokens() {
    const uint32_t length = uint32_t(tokens_.size());
    tokens_.insert(tokens_.begin(), Fim::kSentinels, 0);
    fim_->rearrange(tokens_.data(), key_, length, begin_, length - end_);
  }

 private:
  static constexpr int kNoFragment = -1;
  // A fragment ends after about this many tokens if no word does, as in Chinese. Merges hardly ever reach so far.
  static constexpr uint32_t kReach = 16;

  // A Place lies before one byte of a token's spelling.
  struct Place {
    uint32_t token, byte;
  };

  // A Part is the prefix, the middle or the suffix: a range of tokens that stay, with a fragment on either side.
  struct Part {
    int opening;
    uint32_t kept_begin, kept_end;
    int closing;
  };

  // Returns the places before two characters, of which the second is not the earlier.
  std::pair<Place, Place> places_of(uint32_t first, uint32_t second) const {
    uint32_t token = begin_;
    uint64_t passed = 0;
    const auto go_on_to = [&](uint32_t character) -> Place {
      for (; token < end_ && passed + speller_->characters(tokens_[token]) <= character; ++token)
        passed += speller_->characters(tokens_[token]);
      if (token == end_) return {end_, 0};
      const std::string_view spelling = speller_->spelling(tokens_[token]);
      uint32_t byte = 0;
      for (uint64_t at = passed; byte < spelling.size(); ++byte)
        if (starts_character(spelling[byte]) && at++ == character) break;
      return {token, byte};
    };
    const Place earlier = go_on_to(first);
    return {earlier, go_on_to(second)};
  }

  // Returns whether the text on either side of a token's start is tokenized without regard to the other. The usual
  // pre-tokenizers all split before a space that ends a word, and where ASCII letters give way to punctuation.
  bool is_word_boundary(uint32_t token) const {
    if (token == begin_ || token == end_) return true;
    const std::string_view before = speller_->spelling(tokens_[token - 1]), after = speller_->spelling(tokens_[token]);
    if (before.empty() || after.empty()) return true;
    const uint8_t last = before.back(), next = after.front();
    if (next == ' ') return last > ' ';
    const auto is_letter = [](uint8_t byte) { return uint8_t((byte | 0x20) - 'a') < 26; };
    const bool is_digit = uint8_t(next - '0') < 10;
    return is_letter(last) && next < 0x80 && !is_letter(next) && !is_digit && next != '\'';
  }

  // Returns the nearest token at which a fragment may begin or end, going from `from` in steps of 1 or -1.
  uint32_t nearest_edge(uint32_t from, int step) const {
    uint32_t token = from;
    for (uint32_t steps = 0; !is_word_boundary(token); ++steps, token += step)
      if (steps >= 2 * kReach || (steps >= kReach && starts_character(speller_->spelling(tokens_[token])[0]))) break;
    return token;
  }

  Part part(Place from, Place to, std::vector<std::string>& fragments) const {
    const uint32_t kept_begin = nearest_edge(from.token + (from.byte > 0), 1), kept_end = nearest_edge(to.token, -1);
    if (kept_begin > kept_end) return {add_fragment(from, to, fragments), 0, 0, kNoFragment};
    const int opening = add_fragment(from, {kept_begin, 0}, fragments);
    return {opening, kept_begin, kept_end, add_fragment({kept_end, 0}, to, fragments)};
  }

  // Appends the text between two places, and returns its number.
  int add_fragment(Place from, Place to, std::vector<std::string>& fragments) const {
    if (from.token == to.token && from.byte == to.byte) return kNoFragment;
    std::string text;
    for (uint32_t token = from.token; token < to.token; ++token) text += speller_->spelling(tokens_[token]);
    if (to.byte) text += speller_->spelling(tokens_[to.token]).substr(0, to.byte);
    fragments.push_back(text.substr(from.byte));
    return int(fragments.size()) - 1;
  }

  const Speller* speller_;
  const Fim* fim_;
  uint64_t key_;
  Speller::Ids tokens_;
  uint32_t begin_, end_;  // the range of the tokens that are rearranged
  uint64_t characters_ = 0;
  std::array<Part, 3> parts_{};
  bool is_text_ = false;
};

// Rearranges all the segments of a micro-batch, with one call to the tokenizer for each round of attempts. Nearly all
// succeed in the first. One that never does is no text to this tokenizer, and is cut between its tokens.
inline void recut_all(const Speller& speller, std::vector<Recut>& recuts) {
  constexpr uint32_t kAttempts = 8;
  std::vector<Recut*> pending;
  for (Recut& recut : recuts) pending.push_back(&recut);
  for (uint32_t attempt = 0; attempt < kAttempts && !pending.empty(); ++attempt) {
    std::vector<std::string> fragments;
    for (Recut* recut : pending) recut->begin_attempt(attempt, fragments);
    const std::vector<Speller::Ids> ids = fragments.empty() ? std::vector<Speller::Ids>() : speller.encode(fragments);
    std::vector<Recut*> failed;
    for (Recut* recut : pending)
      if (!recut->finish(fragments, ids)) failed.push_back(recut);
    pending = std::move(failed);
  }
  for (Recut* recut : pending) recut->cut_between_tokens();
}

}  // namespace mmdata
