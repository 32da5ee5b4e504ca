// This file describes a shard's documents, and cuts them into segments that fit in a row.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "../mapped_file.h"
#include "fim.h"

namespace mmdata {

// DamagedIndex is thrown for an index file whose contents cannot be right.
struct DamagedIndex : DataError {
  explicit DamagedIndex(const std::string& path)
      : DataError("The index file " + path + " is damaged. `mmdata index` builds it again.") {}
};

// Siblings says how the documents that come from one record are treated.
enum class Siblings {
  pack,    // all of them are trained on, in the same split
  pair,    // a chosen document is followed by a rejected one, and they share a row
  one_of,  // each epoch draws one of them
  chunks,  // the split of each one is drawn separately
};

// An Item is the range of a shard's tokens that stands for one picture, video or sound. It is never cut.
struct Item {
  int64_t begin, end;
};

// A MediaRecord has the layout of an entry in the index's table of media. Only its first fields are read here.
struct MediaRecord {
  uint32_t document, position, kind, tokens, rest[8];
};

// A Shard is a view of one indexed file. Document d is tokens[offsets[d], offsets[d + 1]). An empty document stands for
// a record that was left out.
struct Shard {
  const void* tokens;
  int64_t token_count;
  int token_bytes;  // 1, 2, 4 or 8
  const int64_t* offsets;
  const uint32_t* limits;  // how many tokens of each document to keep, or null for all
  const uint32_t* records;  // the record of each document, or null if each record has one document
  uint32_t documents;
  uint64_t number;     // the shard's index in its source, on which random masks depend
  uint64_t split_key;  // the key for drawing splits, which comes from the file's name
  bool has_cls_sep;    // whether every document starts with CLS and ends with SEP
  Siblings siblings;
  const Item *items, *items_end;  // in order; they are needed only if documents are split
  const MediaRecord* media;       // in the order of their documents
  size_t media_count;
  std::string path;
  std::shared_ptr<void> owner;  // this keeps alive the arrays that lie in no file
  std::shared_ptr<MappedFile> index_file, token_file;
  // Each document's draw from its content, whose low two bits are the split that its record names. A .bin has none.
  const uint32_t* draws = nullptr;
  uint32_t first_drawn = 0;  // the number in its file of the shard's first record or chunk, for a draw by position

  // Returns a document's stored length, after checking that its offsets make sense.
  int64_t length(uint32_t document) const {
    const int64_t begin = offsets[document], end = offsets[document + 1];
    if (begin < 0 || end < begin || end > token_count || end - begin > INT32_MAX) throw DamagedIndex(path);
    return end - begin;
  }

  // Returns a number that identifies a document within its source.
  uint64_t number_of(uint32_t document) const { return number << 32 | document; }
  uint32_t record(uint32_t document) const { return records ? records[document] : document; }
  bool paired() const { return siblings == Siblings::pair; }
  bool is_chosen(uint32_t document) const {
    return paired() && document + 1 < documents && record(document) == record(document + 1);
  }

  // Returns how many of a document's tokens are used.
  int64_t kept(uint32_t document) const {
    return limits ? std::min<int64_t>(length(document), limits[document]) : length(document);
  }
};

// A Segment is the part of one document that lies in one row.
struct Segment {
  enum Flag : uint8_t {
    kContinued = 1,  // the token after it is the causal label of its last slot
    kOpened = 2,     // its first slot holds the document's first token (CLS)
    kClosed = 4,     // its last slot holds the document's last token, if that is a special one (SEP)
    kFim = 0xf8,     // if it is rearranged, these bits hold the number of slots that this adds to its length
  };
  static constexpr int kFimShift = 3;

  uint32_t shard, document, start, length;
  uint8_t flags;

  // Returns the slots that fill-in-the-middle adds: those of the sentinels, and any spare ones.
  uint32_t sentinels() const { return flags >> kFimShift; }
  uint32_t tokens() const { return length - sentinels(); }
  bool ends_document(const Shard& own) const { return int64_t(start) + tokens() == own.length(document); }
};

// Overlong says what happens to a document that is longer than a row. `crop` keeps a random part of it.
enum class Overlong { split, truncate, drop, crop };

// A Cutter cuts documents into segments. The `length` of a segment that is passed in does not count the sentinels of
// fill-in-the-middle, and that of a finished segment does.
struct Cutter {
  uint32_t seq_length;
  Overlong overlong;
  bool mlm;
  std::optional<Fim> fim;
  uint64_t key;  // the epoch's random key

  // Returns the number of segments that a document gives.
  uint32_t count(const Shard& shard, uint32_t document) const {
    const int64_t length = shard.kept(document);
    if (length <= seq_length) return length > 0;
    if (overlong != Overlong::split) return overlong != Overlong::drop;
    return parts(shard, {0, document, 0, uint32_t(length), drawn(shard, document)});
  }

  // Finishes the segment of a document that fits in a row. It is not rearranged if the sentinels would not fit too.
  void fit(const Shard& shard, Segment& segment) const {
    if (segment.length + fim->added_slots() <= seq_length) segment.flags |= drawn(shard, segment.document);
    segment.length += segment.sentinels();
  }

  // Turns the segment of a whole document that is longer than a row into the `part`-th of its `count` segments.
  void cut(const Shard& shard, uint32_t part, Segment& segment) const {
    if (overlong == Overlong::truncate) {
      segment.length = seq_length;
      segment.flags = closing(shard) | drawn(shard, segment.document);
      return;
    }
    if (overlong == Overlong::crop) {
      const uint32_t whole = std::exchange(segment.length, seq_length);
      segment.flags = drawn(shard, segment.document);
      segment.start = below(draw(derive(key, shard.number_of(segment.document)), 0), whole - segment.tokens() + 1);
      if (closing(shard))
        segment.flags |= Segment::kOpened | Segment::kClosed;
      else if (!segment.flags && segment.start + seq_length < whole)
        segment.flags = Segment::kContinued;
      return;
    }
    segment.flags |= drawn(shard, segment.document) | (overlap(shard) ? Segment::kOpened | Segment::kClosed : 0);
    segment = part_of(shard, segment, part);
  }

  // Returns the number of segments into which any range of a document is split.
  uint32_t parts(const Shard& shard, const Segment& stretch) const {
    if (shard.items) return uint32_t(parts_between_items(shard, stretch).size());
    const uint32_t room = seq_length - stretch.sentinels(), shared = overlap(shard);
    return stretch.length <= room ? 1 : (stretch.length - shared - 1) / (room - shared) + 1;
  }

  // Returns one of those segments.
  Segment part_of(const Shard& shard, const Segment& stretch, uint32_t part) const {
    if (shard.items) return parts_between_items(shard, stretch).at(part);
    const uint32_t room = seq_length - stretch.sentinels(), shared = overlap(shard), before = part * (room - shared);
    Segment found = stretch;
    found.start += before;
    found.length = std::min(room, stretch.length - before) + stretch.sentinels();
    if (part) found.flags = (found.flags & ~Segment::kOpened) | (shared ? Segment::kOpened : 0);
    if (stretch.length - before > room) {
      found.flags &= Segment::kOpened | Segment::kFim;
      found.flags |= shared ? Segment::kClosed : stretch.sentinels() ? 0 : Segment::kContinued;
    }
    return found;
  }

  // Splits a range of a document that has media. A segment ends before an item, so that the item stays with the text
  // after it, unless the two need several rows anyway. An item that is longer than a row is left out.
  std::vector<Segment> parts_between_items(const Shard& shard, const Segment& stretch) const {
    const int64_t origin = shard.offsets[stretch.document], end = origin + stretch.start + stretch.length;
    const auto first_after = [&](int64_t place) {
      return std::partition_point(shard.items, shard.items_end, [=](const Item& item) { return item.begin <= place; });
    };
    std::vector<Segment> found;
    for (int64_t at = origin + stretch.start; at < end;) {
      int64_t stop = std::min(at + seq_length, end);
      if (const Item* next = first_after(stop); stop < end && next != shard.items && next[-1].begin >= at) {
        const Item& last = next[-1];
        if (last.begin == at && last.end > stop) {
          at = last.end;
          continue;
        }
        const int64_t with_text = std::min(next == shard.items_end ? end : next->begin, end) - last.begin;
        if (last.begin > at && (last.end > stop || with_text <= seq_length)) stop = last.begin;
      }
      const uint8_t flags = stop < end ? Segment::kContinued : stretch.flags & Segment::kContinued;
      found.push_back({stretch.shard, stretch.document, uint32_t(at - origin), uint32_t(stop - at), flags});
      at = stop;
    }
    return found;
  }

  // Draws this epoch's document among those of one record, which begin with the document `first`.
  uint32_t drawn_sibling(const Shard& shard, uint32_t first) const {
    uint32_t end = first + 1;
    while (end < shard.documents && shard.record(end) == shard.record(first)) ++end;
    return first + below(draw(derive(key, shard.number_of(first)), 1), end - first);
  }

  // Returns the kFim bits of a document, which are 0 unless it is rearranged in this epoch. Either all of its segments
  // are rearranged or none is, so that each of its tokens is a label exactly once.
  uint8_t drawn(const Shard& shard, uint32_t document) const {
    return fim && fim->is_drawn(shard.number_of(document)) ? fim->added_slots() << Segment::kFimShift : 0;
  }

  // Returns the flags of a truncated segment.
  uint8_t closing(const Shard& shard) const { return mlm || shard.has_cls_sep ? Segment::kClosed : 0; }

  // Returns the number of slots by which consecutive segments overlap. Under MLM, each gets its own CLS and SEP in the
  // two slots that it shares with a neighbour.
  uint32_t overlap(const Shard& shard) const { return mlm && shard.has_cls_sep && seq_length > 2 ? 2 : 0; }
};

}  // namespace mmdata
