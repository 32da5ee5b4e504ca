// This file turns words into ids by byte-pair encoding, and remembers the ids of recent words.
#pragma once

#include <array>
#include <functional>
#include <queue>
#include <string>
#include <unordered_map>

#include "alphabet.h"

namespace mmdata::tokenize {

using Id = uint32_t;
using Words = std::vector<std::string_view>;

constexpr Id kNoId = UINT32_MAX;
// So many bytes after the end of a word must be readable.
constexpr size_t kPadding = 16;

inline uint64_t scrambled(uint64_t value) { return value * 0x9E3779B97F4A7C15; }

// A Bpe is a vocabulary with its merges. It merges the pair of the lowest rank first, and of those the leftmost.
class Bpe {
 public:
  struct Merge {
    Id left, right, merged;
    uint32_t rank;
  };

  struct Settings {
    bool is_byte_level;           // A word starts as its bytes, and not as its characters.
    bool ignores_merges;          // A word that is a token is that token.
    std::vector<Id> byte_ids;     // These spell a character that is no token. There are 256, or none.
  };

  // The token with the id `i` lies between `offsets[i]` and `offsets[i + 1]` of `spellings`.
  Bpe(std::string spellings, const std::vector<int64_t>& offsets, const std::vector<Merge>& merges, Settings settings)
      : settings_(std::move(settings)),
        spellings_(std::move(spellings)),
        slot_bits_(bits_for(merges.size())),
        slots_(size_t(1) << slot_bits_, true) {
    const auto token = [&](Id id) {
      return std::string_view(spellings_).substr(offsets.at(id), offsets.at(size_t(id) + 1) - offsets[id]);
    };
    for (Id id = 0; id + 1 < offsets.size(); ++id) add_token(token(id), id);
    for (Merge merge : merges) {
      const std::string_view left = token(merge.left), right = token(merge.right);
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

  // Writes the ids of a word, and returns how many they are. `ids` must have room for one for each byte.
  size_t encode(std::string_view word, Id* ids) const {
    if (settings_.ignores_merges) {
      if (const auto found = ids_of_tokens_.find(word); found != ids_of_tokens_.end()) {
        *ids = found->second;
        return 1;
      }
    }
    const size_t count = spell(word, ids);
    return count <= kMaxScanned ? merge_by_scanning(ids, count) : merge_by_queue(ids, count);
  }

 private:
  // Up to so many symbols, looking at every pair for each merge is faster than keeping a queue.
  static constexpr size_t kMaxScanned = 64;
  static constexpr uint32_t kNoRank = UINT32_MAX;

  static int bits_for(size_t merges) {
    int bits = 8;
    while ((size_t(1) << bits) < merges * 3 / 2) ++bits;
    return bits;
  }

  void add_token(std::string_view token, Id id) {
    if (token.empty()) return;
    if (settings_.ignores_merges) ids_of_tokens_[token] = id;
    if (!settings_.is_byte_level && !for_each_non_ascii(token, [](uint32_t) {})) return;
    const Character symbol = symbol_at(token.data());
    if (symbol.bytes != token.size()) return;
    if (symbol.code >= ids_of_symbols_.size()) ids_of_symbols_.resize(symbol.code + 1, kNoId);
    ids_of_symbols_[symbol.code] = id;
  }

  Character symbol_at(const char* at) const {
    return settings_.is_byte_level ? Character{uint8_t(*at), 1} : character_at(at);
  }

  // Returns the slot that holds the merge of a pair, or the empty one in which it belongs.
  Merge& slot_of(Id left, Id right) const {
    const size_t mask = (size_t(1) << slot_bits_) - 1;
    for (size_t slot = scrambled(uint64_t(left) << 32 | right) >> (64 - slot_bits_);; slot = (slot + 1) & mask) {
      Merge& merge = slots_[slot];
      if ((merge.rank == 0) | ((merge.left == left) & (merge.right == right))) return merge;
    }
  }

  struct Candidate {
    uint32_t rank;  // This is kNoRank if the pair does not merge.
    Id merged;
  };

  Candidate candidate(Id left, Id right) const {
    const Merge& merge = slot_of(left, right);
    return {merge.rank - 1, merge.merged};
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

  size_t merge_by_scanning(Id* ids, size_t count) const {
    // A symbol stays in its place. One that has been merged into its left neighbour is skipped by the links.
    uint8_t before[kMaxScanned + 1], after[kMaxScanned];
    Id merged[kMaxScanned];
    uint64_t order[kMaxScanned];  // This has the rank of the pair that starts here, and below it the place.
    const auto consider = [&](size_t place) {
      const Candidate pair = after[place] < count ? candidate(ids[place], ids[after[place]]) : Candidate{kNoRank, 0};
      order[place] = uint64_t(pair.rank) << 32 | place;
      merged[place] = pair.merged;
    };
    for (size_t place = 0; place < count; ++place) {
      after[place] = place + 1;
      before[place + 1] = place;
      consider(place);
    }
    for (;;) {
      uint64_t best = UINT64_MAX;
      for (size_t place = 0; place < count; ++place) best = std::min(best, order[place]);
      if (best >> 32 == kNoRank) break;
      const size_t place = uint32_t(best);
      ids[place] = merged[place];
      order[after[place]] = UINT64_MAX;
      after[place] = after[after[place]];
      before[after[place]] = place;
      consider(place);
      if (place > 0) consider(before[place]);
    }
    size_t kept = 0;
    for (size_t place = 0; place < count; place = after[place]) ids[kept++] = ids[place];
    return kept;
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
  std::unordered_map<std::string_view, Id> ids_of_tokens_;
  std::vector<Id> ids_of_symbols_;
  std::array<std::array<bool, 256>, 256> can_join_{};  // by the last byte of the left and the first of the right
  int slot_bits_;
  ZeroPages<Merge> slots_;
};

// A WordCache holds the ids of recent words for one thread. A new word takes the place of an old one.
class WordCache {
 public:
  // So many ids after the last may be overwritten.
  static constexpr size_t kSpareIds = 4;

  // Writes the ids of the words, and returns the end of what it wrote.
  Id* encode(const Bpe& bpe, const Words& words, Id* ids) {
    // The slots of several words are fetched from memory at once, since waiting for each would take most of the time.
    constexpr size_t kGroup = 64;
    Key keys[kGroup];
    Pair* pairs[kGroup];
    for (size_t first = 0; first < words.size(); first += kGroup) {
      const size_t count = std::min(kGroup, words.size() - first);
      for (size_t i = 0; i < count; ++i) {
        keys[i] = key_of(words[first + i]);
        pairs[i] = &short_words_[scrambled(keys[i].low ^ scrambled(keys[i].high) >> 7) >> (64 - kShortBits)];
        __builtin_prefetch(pairs[i]);
      }
      for (size_t i = 0; i < count; ++i) {
        Pair& pair = *pairs[i];
        const ShortWord& slot = pair.words[pair.words[1].key == keys[i]];
        if (slot.key == keys[i]) {
          std::memcpy(ids, slot.ids, sizeof slot.ids);
          ids += (slot.ids[0] != kNoId) + (slot.ids[1] != kNoId) + (slot.ids[2] != kNoId) + (slot.ids[3] != kNoId);
        } else {
          ids += encode_new(bpe, words[first + i], keys[i], pair, ids);
        }
      }
    }
    return ids;
  }

 private:
  static constexpr size_t kShortBytes = 15, kShortIds = 4, kLongBytes = 62, kLongIds = 16;
  static constexpr int kShortBits = 17, kLongBits = 15;

  // A Key has the first kShortBytes of a word, and its length. No longer word is ever stored under it.
  struct Key {
    uint64_t low, high;
    bool operator==(const Key& other) const { return !((low ^ other.low) | (high ^ other.high)); }
  };
  struct ShortWord {
    Key key;
    Id ids[kShortIds];  // The rest is kNoId.
  };
  struct Pair {
    ShortWord words[2];  // They fill one line of the CPU's cache.
  };
  struct LongWord {
    uint8_t size, count;
    char bytes[kLongBytes];
    Id ids[kLongIds];
  };

  static Key key_of(std::string_view word) {
    static constexpr uint8_t kOnesThenZeros[32] = {255, 255, 255, 255, 255, 255, 255, 255,
                                                   255, 255, 255, 255, 255, 255, 255};
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(Key) <= kPadding);
    Key key, mask;
    std::memcpy(&key, word.data(), sizeof key);
    std::memcpy(&mask, kOnesThenZeros + kShortBytes - std::min(word.size(), kShortBytes), sizeof mask);
    return {key.low & mask.low, (key.high & mask.high) | uint64_t(std::min(word.size(), kShortBytes + 1)) << 56};
  }

  // Encodes a word that is not among the short ones.
  size_t encode_new(const Bpe& bpe, std::string_view word, Key key, Pair& pair, Id* ids) {
    if (word.size() > kLongBytes) return bpe.encode(word, ids);
    LongWord& slot = long_words_[scrambled(std::hash<std::string_view>()(word)) >> (64 - kLongBits)];
    if (word == std::string_view(slot.bytes, slot.size)) {
      std::copy_n(slot.ids, slot.count, ids);
      return slot.count;
    }
    const size_t count = bpe.encode(word, ids);
    if (word.size() <= kShortBytes && count <= kShortIds) {
      pair.words[1] = pair.words[0];
      pair.words[0] = {key, {kNoId, kNoId, kNoId, kNoId}};
      std::copy_n(ids, count, pair.words[0].ids);
    } else if (count <= kLongIds) {
      slot.size = word.copy(slot.bytes, word.size());
      slot.count = count;
      std::copy_n(ids, count, slot.ids);
    }
    return count;
  }

  ZeroPages<Pair> short_words_{size_t(1) << kShortBits, true};
  ZeroPages<LongWord> long_words_{size_t(1) << kLongBits, true};
};

}  // namespace mmdata::tokenize
