// This file encodes a text's words, and remembers the ids of recent ones.
#pragma once

#include "bpe.h"

namespace mmdata::tokenize {

// A WordCache holds the ids of recent words for one thread. A new word takes the place of an old one.
class WordCache {
 public:
  // So many ids after the last may be overwritten.
  static constexpr size_t kSpareIds = 4;

  // Writes the ids of the words, and returns the end of what it wrote.
  Id* encode(const Bpe& bpe, const Words& words, Id* ids) {
    // Waiting for memory would take most of the time, so each stage is done for a group of words before the next.
    for (size_t first = 0; first < words.size(); first += kGroup) {
      const size_t count = std::min(kGroup, words.size() - first);
      const size_t miss_count = find_short(&words[first], count);
      encode_misses(bpe, miss_count);
      size_t written = 0;
      for (Miss* miss = misses_; miss < misses_ + miss_count; ++miss) {
        ids = write_found(written, miss->number, ids);
        written = miss->number + 1;
        if (miss->word.size() > kLongBytes) {
          ids += bpe.encode(miss->word, ids);
        } else {
          ids = std::copy_n(miss->ids, miss->count, ids);
        }
      }
      ids = write_found(written, count, ids);
    }
    return ids;
  }

 private:
  static constexpr size_t kGroup = 256;
  static constexpr size_t kShortBytes = 15, kShortIds = 4, kLongBytes = ShortMerge::kMaxBytes, kLongIds = 16;
  static constexpr int kShortBits = 17, kLongBits = 15;

  // A Key has the first kShortBytes of a word, and its length. No longer word is ever stored under it.
  struct Key {
    uint64_t low, high;
    bool operator==(const Key& other) const { return !((low ^ other.low) | (high ^ other.high)); }
  };
  using ShortIds = std::array<Id, kShortIds>;  // Those after the last are kNoId.
  struct ShortWord {
    Key key;
    ShortIds ids;
  };
  struct Pair {
    ShortWord words[2];  // They fill one line of the CPU's cache.
  };
  struct LongWord {
    uint8_t size, count;
    char bytes[kLongBytes];
    Id ids[kLongIds];
  };

  // A Miss is a word of the group that is not among the short ones.
  struct Miss {
    size_t number;
    std::string_view word;
    uint64_t hash;
    size_t count;
    Id ids[kLongBytes];
    ShortMerge merge;
  };

  static Key key_of(std::string_view word) {
    static constexpr uint8_t kOnesThenZeros[32] = {255, 255, 255, 255, 255, 255, 255, 255,
                                                   255, 255, 255, 255, 255, 255, 255};
    static_assert(sizeof(Key) <= kPadding);
    Key key, mask;
    std::memcpy(&key, word.data(), sizeof key);
    std::memcpy(&mask, kOnesThenZeros + kShortBytes - std::min(word.size(), kShortBytes), sizeof mask);
    return {key.low & mask.low, (key.high & mask.high) | uint64_t(std::min(word.size(), kShortBytes + 1)) << 56};
  }

  Pair& pair_of(Key key) const {
    return short_words_[scrambled(key.low ^ scrambled(key.high) >> 7) >> (64 - kShortBits)];
  }
  LongWord& long_word_of(const Miss& miss) const { return long_words_[miss.hash >> (64 - kLongBits)]; }

  // Fills `found_` for the words that are among the short ones. Lists the others in `misses_`, and counts them.
  size_t find_short(const std::string_view* words, size_t count) {
    Key keys[kGroup];
    const Pair* pairs[kGroup];
    for (size_t i = 0; i < count; ++i) {
      keys[i] = key_of(words[i]);
      pairs[i] = &pair_of(keys[i]);
      __builtin_prefetch(pairs[i]);
    }
    size_t numbers[kGroup], miss_count = 0;
    for (size_t i = 0; i < count; ++i) {
      const ShortWord& slot = pairs[i]->words[pairs[i]->words[1].key == keys[i]];
      found_[i] = slot.ids;
      numbers[miss_count] = i;
      miss_count += !(slot.key == keys[i]);
    }
    for (size_t i = 0; i < miss_count; ++i) {
      Miss& miss = misses_[i];
      miss.number = numbers[i];
      miss.word = words[miss.number];
      miss.hash = hash_of(miss.word);
      __builtin_prefetch(&long_word_of(miss));
    }
    return miss_count;
  }

  Id* write_found(size_t first, size_t end, Id* ids) const {
    for (size_t i = first; i < end; ++i) {
      const ShortIds found = found_[i];
      std::memcpy(ids, &found, sizeof found);
      ids += 1 + (found[1] != kNoId) + (found[2] != kNoId) + (found[3] != kNoId);
    }
    return ids;
  }

  // Gives each miss of at most kLongBytes its ids.
  void encode_misses(const Bpe& bpe, size_t miss_count) {
    Miss* merging[kGroup];
    size_t merging_count = 0;
    for (Miss* miss = misses_; miss < misses_ + miss_count; ++miss) {
      if (miss->word.size() > kLongBytes) continue;
      if (const LongWord& slot = long_word_of(*miss); miss->word == std::string_view(slot.bytes, slot.size)) {
        miss->count = slot.count;
        std::copy_n(slot.ids, slot.count, miss->ids);
      } else if ((miss->ids[0] = bpe.whole_token(miss->word, miss->hash)) != kNoId) {
        miss->count = 1;
        remember(*miss);
      } else {
        miss->merge.start(bpe, miss->word);
        merging[merging_count++] = miss;
      }
    }
    while (merging_count > 0) {
      size_t unfinished = 0;
      for (size_t i = 0; i < merging_count; ++i) {
        Miss* miss = merging[i];
        if (miss->merge.step(bpe)) {
          merging[unfinished++] = miss;
        } else {
          miss->count = miss->merge.finish(miss->ids);
          remember(*miss);
        }
      }
      merging_count = unfinished;
    }
  }

  void remember(const Miss& miss) {
    if (miss.word.size() <= kShortBytes && miss.count <= kShortIds) {
      const Key key = key_of(miss.word);
      Pair& pair = pair_of(key);
      if (pair.words[0].key == key) return;  // The group has it twice.
      pair.words[1] = pair.words[0];
      pair.words[0] = {key, {kNoId, kNoId, kNoId, kNoId}};
      std::copy_n(miss.ids, miss.count, pair.words[0].ids.begin());
    } else if (miss.count <= kLongIds) {
      LongWord& slot = long_word_of(miss);
      slot.size = miss.word.copy(slot.bytes, miss.word.size());
      slot.count = miss.count;
      std::copy_n(miss.ids, miss.count, slot.ids);
    }
  }

  ZeroPages<Pair> short_words_{size_t(1) << kShortBits, true};
  ZeroPages<LongWord> long_words_{size_t(1) << kLongBits, true};
  ShortIds found_[kGroup];
  Miss misses_[kGroup];
};

}  // namespace mmdata::tokenize
