// This file turns words into ids by byte-pair encoding.
#pragma once

#include <array>
#include <functional>
#include <queue>
#include <string>

#include "alphabet.h"

namespace mmdata::tokenize {

using Id = uint32_t;
using Words = std::vector<std::string_view>;

constexpr Id kNoId = UINT32_MAX;

inline uint64_t scrambled(uint64_t value) { return value * 0x9E3779B97F4A7C15; }
inline uint64_t hash_of(std::string_view word) { return scrambled(std::hash<std::string_view>()(word)); }

// A Bpe is a vocabulary with its merges. It merges the pair of the lowest rank first, and of those the leftmost.
class Bpe {
 public:
  struct Merge {
    Id left, right, merged;
    uint32_t rank;
  };

  struct Settings {
    bool is_byte_level;        // A word starts as its bytes, and not as its characters.
    bool ignores_merges;       // A word that is a token is that token.
    std::vector<Id> byte_ids;  // These spell a character that is no token. There are 256, or none.
  };

  // The token with the id `i` lies between `offsets[i]` and `offsets[i + 1]` of `spellings`.
  Bpe(std::string spellings, std::vector<int64_t> offsets, const std::vector<Merge>& merges, Settings settings)
      : settings_(std::move(settings)),
        spellings_(std::move(spellings)),
        offsets_(std::move(offsets)),
        whole_tokens_(settings_.ignores_merges ? 2 * offsets_.size() : 0),
        slot_bits_(bits_for(merges.size())),
        slots_(size_t(1) << slot_bits_, true) {
    for (Id id = 0; id + 1 < offsets_.size(); ++id) add_token(spelling(id), id);
    for (Merge merge : merges) {
      const std::string_view left = spelling(merge.left), right = spelling(merge.right);
      if (!left.empty() && !right.empty()) can_join_[uint8_t(left.back())][uint8_t(right.front())] = true;
      ++merge.rank;  // An empty slot has the rank 0.
      slot_of(merge.left, merge.right) = merge;
    }
  }

  // A tokenizer that is not byte-level may have no rule for splitting, so that a whole text is one word.
  bool wants_cuts() const { return !settings_.is_byte_level && !settings_.ignores_merges; }

  // Appends the parts of a word, cut wherever no merge can join the two sides. That changes no id.
  void cut(std::string_view word, Words& parts) const {
    size_t start = 0;
    for (size_t i = 1; i < word.size(); ++i) {
      if (can_join_[uint8_t(word[i - 1])][uint8_t(word[i])] | is_continuation(word[i])) continue;
      parts.emplace_back(word.data() + start, i - start);
      start = i;
    }
    parts.push_back(word.substr(start));
  }

  struct Candidate {
    uint32_t rank;  // This is kNoRank if the pair does not merge.
    Id merged;
  };
  static constexpr uint32_t kNoRank = UINT32_MAX;

  Candidate candidate(Id left, Id right) const {
    const Merge& merge = slot_of(left, right);
    return {merge.rank - 1, merge.merged};
  }

  void prefetch(Id left, Id right) const { __builtin_prefetch(&slots_[first_slot(left, right)]); }

  // Returns the token that a word is without any merge, or kNoId. `hash` is `hash_of(word)`.
  Id whole_token(std::string_view word, uint64_t hash) const {
    if (!settings_.ignores_merges) return kNoId;
    return whole_tokens_[whole_slot(word, hash)].id;
  }

  // Writes the ids that a word has before any merge. What becomes of an unknown symbol is left to the library.
  size_t spell(std::string_view word, Id* ids) const {
    size_t count = 0;
    for (const char *at = word.data(), *end = at + word.size(); at < end;) {
      const Character symbol = symbol_at(at);
      if (symbol.code < ids_of_symbols_.size() && ids_of_symbols_[symbol.code] != kNoId) {
        ids[count++] = ids_of_symbols_[symbol.code];
      } else {
        for (uint32_t i = 0; i < symbol.bytes; ++i) {
          if (settings_.byte_ids.empty() || settings_.byte_ids[uint8_t(at[i])] == kNoId) throw Declined();
          ids[count++] = settings_.byte_ids[uint8_t(at[i])];
        }
      }
      at += symbol.bytes;
    }
    return count;
  }

  // Writes the ids of a word of any length, and returns how many they are. `ids` must have room for one for each byte.
  size_t encode(std::string_view word, Id* ids) const {
    ids[0] = whole_token(word, hash_of(word));
    return ids[0] != kNoId ? 1 : merge_by_queue(ids, spell(word, ids));
  }

 private:
  struct WholeToken {
    Id id = kNoId;
    uint32_t hash = 0;
  };

  static int bits_for(size_t merges) {
    int bits = 8;
    while ((size_t(1) << bits) < 2 * merges) ++bits;
    return bits;
  }

  std::string_view spelling(Id id) const {
    return std::string_view(spellings_).substr(offsets_.at(id), offsets_.at(size_t(id) + 1) - offsets_[id]);
  }

  // Returns the slot of `whole_tokens_` that holds a token, or the empty one in which it belongs.
  size_t whole_slot(std::string_view word, uint64_t hash) const {
    for (size_t slot = (hash >> 32) * whole_tokens_.size() >> 32;; slot = (slot + 1) % whole_tokens_.size()) {
      const WholeToken& token = whole_tokens_[slot];
      if (token.id == kNoId || (token.hash == uint32_t(hash) && spelling(token.id) == word)) return slot;
    }
  }

  void add_token(std::string_view token, Id id) {
    if (token.empty()) return;
    if (settings_.ignores_merges) whole_tokens_[whole_slot(token, hash_of(token))] = {id, uint32_t(hash_of(token))};
    if (!settings_.is_byte_level && !for_each_non_ascii(token, [](uint32_t) {})) return;
    const Character symbol = symbol_at(token.data());
    if (symbol.bytes != token.size()) return;
    if (symbol.code >= ids_of_symbols_.size()) ids_of_symbols_.resize(symbol.code + 1, kNoId);
    ids_of_symbols_[symbol.code] = id;
  }

  Character symbol_at(const char* at) const {
    return settings_.is_byte_level ? Character{uint8_t(*at), 1} : character_at(at);
  }

  size_t first_slot(Id left, Id right) const { return scrambled(uint64_t(left) << 32 | right) >> (64 - slot_bits_); }

  // Returns the slot that holds the merge of a pair, or the empty one in which it belongs.
  Merge& slot_of(Id left, Id right) const {
    const size_t mask = (size_t(1) << slot_bits_) - 1;
    for (size_t slot = first_slot(left, right);; slot = (slot + 1) & mask) {
      Merge& merge = slots_[slot];
      if ((merge.rank == 0) | ((merge.left == left) & (merge.right == right))) return merge;
    }
  }

  size_t merge_by_queue(Id* ids, size_t count) const {
    if (count >= UINT32_MAX) throw Declined();
    std::vector<uint32_t> before(count + 1), after(count);
    std::vector<Candidate> pairs(count);
    std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> queue;
    const auto consider = [&](size_t place) {
      pairs[place] = after[place] < count ? candidate(ids[place], ids[after[place]]) : Candidate{kNoRank, 0};
      if (pairs[place].rank != kNoRank) queue.push(uint64_t(pairs[place].rank) << 32 | place);
    };
    for (size_t place = 0; place < count; ++place) {
      after[place] = place + 1;
      before[place + 1] = place;
      consider(place);
    }
    while (!queue.empty()) {
      const uint32_t rank = queue.top() >> 32, place = uint32_t(queue.top());
      queue.pop();
      if (pairs[place].rank != rank) continue;  // One of the two symbols has been merged since.
      ids[place] = pairs[place].merged;
      pairs[after[place]].rank = kNoRank;
      after[place] = after[after[place]];
      before[after[place]] = place;
      consider(place);
      if (place > 0) consider(before[place]);
    }
    size_t kept = 0;
    for (size_t place = 0; place < count; place = after[place]) ids[kept++] = ids[place];
    return kept;
  }

  Settings settings_;
  std::string spellings_;
  std::vector<int64_t> offsets_;
  std::vector<WholeToken> whole_tokens_;
  std::vector<Id> ids_of_symbols_;
  std::array<std::array<bool, 256>, 256> can_join_{};  // by the last byte of the left and the first of the right
  int slot_bits_;
  ZeroPages<Merge> slots_;
};

// A ShortMerge merges one short word, a step at a time. Each step starts to fetch from memory what the next will need,
// so several words that take turns hide each other's waits. Those are most of what merging one word alone takes.
class ShortMerge {
 public:
  static constexpr size_t kMaxBytes = 62;

  void start(const Bpe& bpe, std::string_view word) {
    count_ = bpe.spell(word, ids_);
    changed_count_ = 0;
    for (size_t place = 0; place < count_; ++place) {
      after_[place] = place + 1;
      before_[place + 1] = place;
      mark_changed(bpe, place);
    }
  }

  // Makes one merge, and returns false if there was none left to make.
  bool step(const Bpe& bpe) {
    for (size_t i = 0; i < changed_count_; ++i) {
      const size_t place = changed_[i];
      const Bpe::Candidate pair = bpe.candidate(ids_[place], ids_[after_[place]]);
      order_[place] = uint64_t(pair.rank) << 32 | place;
      merged_[place] = pair.merged;
    }
    changed_count_ = 0;
    uint64_t best = UINT64_MAX;
    for (size_t place = 0; place < count_; ++place) best = std::min(best, order_[place]);
    if (best >> 32 == Bpe::kNoRank) return false;

    const size_t place = uint32_t(best);
    ids_[place] = merged_[place];
    order_[after_[place]] = UINT64_MAX;
    after_[place] = after_[after_[place]];
    before_[after_[place]] = place;
    mark_changed(bpe, place);
    if (place > 0) mark_changed(bpe, before_[place]);
    return true;
  }

  // Writes the ids, and returns how many they are.
  size_t finish(Id* ids) const {
    size_t kept = 0;
    for (size_t place = 0; place < count_; place = after_[place]) ids[kept++] = ids_[place];
    return kept;
  }

 private:
  // Notes that the pair which starts at this place must be looked up.
  void mark_changed(const Bpe& bpe, size_t place) {
    order_[place] = UINT64_MAX;
    if (after_[place] == count_) return;
    changed_[changed_count_++] = place;
    bpe.prefetch(ids_[place], ids_[after_[place]]);
  }

  // A symbol stays in its place. One that has been merged into its left neighbour is skipped by the links.
  size_t count_, changed_count_;
  uint8_t before_[kMaxBytes + 1], after_[kMaxBytes], changed_[kMaxBytes];
  Id ids_[kMaxBytes], merged_[kMaxBytes];
  uint64_t order_[kMaxBytes];  // This has the rank of the pair that starts here, and below it the place.
};

}  // namespace mmdata::tokenize
