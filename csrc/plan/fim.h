// This file implements fill-in-the-middle (FIM). A segment is cut into a prefix, a middle and a suffix, and the middle
// is moved to the end. Three special tokens, the sentinels, mark the parts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "../random.h"

namespace mmdata {

// A Fim has the settings of fill-in-the-middle for one source and epoch.
struct Fim {
  static constexpr uint32_t kSentinels = 3;
  static constexpr uint32_t kDraws = 3;  // this file uses so many draws of a segment's key

  uint64_t rate, spm;  // the probabilities of FIM and of its SPM order, out of 2^32
  uint32_t prefix, middle, suffix;  // the ids of the sentinels
  int64_t bos, eos;  // each is -1 if there is none
  uint64_t key;      // the epoch's random key
  bool cuts_characters = false;  // whether a cut may lie inside a token
  uint32_t spare = 0;            // the slots that are reserved for the further tokens that such cuts give

  uint32_t added_slots() const { return kSentinels + spare; }

  // Returns whether a document is rearranged in this epoch. `number` identifies the document within its source.
  bool is_drawn(uint64_t number) const { return derive(key, number) >> 32 < rate; }

  // Returns the random key of the segment that begins at `start` in a document.
  uint64_t key_of(uint64_t number, uint32_t start) const { return derive(derive(key, number), start); }
  bool is_spm(uint64_t segment_key) const { return draw(segment_key, 2) < spm; }

  // Rearranges a segment in place, with cuts between its tokens. `slots` has room for the sentinels, followed by the
  // `length` tokens. The first `head` and the last `tail` of those keep their places.
  void rearrange(uint32_t* slots, uint64_t own, uint32_t length, uint32_t head, uint32_t tail) const {
    const uint32_t size = length - head - tail;
    const uint32_t one = below(draw(own, 0), size + 1), two = below(draw(own, 1), size + 1);
    const uint32_t begin = std::min(one, two), end = std::max(one, two);
    // PSM is <prefix> P <suffix> S <middle> M. SPM is <prefix> <suffix> S <middle> P M.
    const uint32_t ahead = is_spm(own) ? 0 : begin;
    uint32_t *body = slots + kSentinels + head, *out = slots;
    std::rotate(body + ahead, body + end, body + size);
    const auto put = [&](const uint32_t* from, uint32_t count, uint32_t sentinel) {
      std::memmove(out, from, 4 * size_t(count));
      out[count] = sentinel, out += count + 1;
    };
    put(body - head, head, prefix);
    put(body, ahead, suffix);
    put(body + ahead, size - end, middle);
  }
};

}  // namespace mmdata
