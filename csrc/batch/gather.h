// This file copies the rows of a micro-batch out of their shards into the compact form.
#pragma once

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "../plan/block.h"
#include "../simd.h"
#include "compact.h"

namespace mmdata {

// A Layout says how the rows of a micro-batch are arranged and padded.
struct Layout {
  uint32_t seq_length, align;
  uint32_t multiple;  // a tight length is rounded up to a multiple of this
  bool flat;          // whether the rows are joined into one sequence (thd)
  bool tight;  // whether to pad only as far as the contents need, and not to seq_length
  uint32_t id_limit;             // every valid id is below this
  std::vector<uint32_t> closers;  // the sorted special ids; a truncated document keeps one that ends it
  bool links_documents;           // whether a document's last label is the first token of the next document
};

// A RowRange is some consecutive rows of a window. It holds the window, the first row and the number of rows.
using RowRange = std::tuple<const Window*, uint32_t, uint32_t>;

// A Gather builds one compact micro-batch in two steps. The constructor lays out the spans, which tells the caller how
// large a buffer it needs, and `write` then copies the tokens.
class Gather {
 public:
  std::vector<Span> spans;
  int64_t token_count = 0, slots = 0;
  int32_t width = 0, max_seqlen = 0;
  bool has_gaps = false;        // whether some segment is shorter than its slots
  std::vector<uint32_t> filler_spans;  // the indices of the spans of unused slots
  // These documents have an id outside the vocabulary. Their numbers do not count the spans of unused slots.
  std::vector<uint32_t> invalid;

  // Lays out the rows in `ranges`, followed by `fillers` empty rows.
  Gather(const Layout& layout, const std::vector<RowRange>& ranges, uint32_t fillers) : layout_(layout) {
    size_t segments = 0;
    for (const auto& [window, first, count] : ranges)
      segments += window->bounds(first, count).second - window->rows.starts[first] + count;
    spans.reserve(segments + fillers + 1);
    origins_.reserve(segments);
    const bool joined = layout.flat && layout.tight;
    // If `seq_length` changes within the micro-batch, all of its rows get the longer length.
    uint32_t row_slots = ranges.empty() ? layout.seq_length : 0;
    for (const RowRange& range : ranges) row_slots = std::max(row_slots, std::get<0>(range)->block->seq_length());
    if (layout.tight && !layout.flat) {
      row_slots = 1;
      each_row(ranges, [&](const Window&, const Segment* begin, const Segment* end) {
        uint32_t used = 0;
        for (; begin != end; ++begin) used += round_up(begin->length, layout.align);
        row_slots = std::max(row_slots, used);
      });
      row_slots = round_up(row_slots, layout.multiple);
    }
    each_row(ranges, [&](const Window& window, const Segment* begin, const Segment* end) {
      const int64_t row_end = slots + row_slots;
      for (const Segment* segment = begin; segment != end; ++segment) add_segment(window, *segment);
      if (layout.links_documents) row_ends_.push_back({&window, origins_.size() - 1});
      if (!joined) fill_to(row_end);
    });
    if (joined)
      fill_to((std::max<int64_t>(slots, 1) + layout.multiple - 1) / layout.multiple * layout.multiple);
    else
      for (uint32_t i = 0; i < fillers; ++i) fill_to(slots + row_slots);
    if (slots > INT32_MAX) throw std::invalid_argument("A micro-batch holds 2^31 slots or more. Use fewer rows.");
    width = layout.flat ? 0 : row_slots;
  }

  // Returns the size of the buffer that `write` needs, in 32-bit words.
  size_t words() const { return spans.size() * kSpanWords + token_count; }

  // Writes the spans and the tokens. It throws DataError if a file has changed or is damaged.
  void write(uint32_t* buffer) {
    uint32_t* tokens = buffer + spans.size() * kSpanWords;
    const MappedFile::Reading reading;
    use_files(reading);
    vectorised([&] {
      for (size_t i = 0; i < origins_.size(); ++i) {
        if (i + kAhead < origins_.size()) origins_[i + kAhead].prefetch();
        const Origin& origin = origins_[i];
        const int bytes = origin.shard->token_bytes;
        const bool is_valid = bytes == 1   ? copy<uint8_t>(origin, tokens)
                           : bytes == 2 ? copy<uint16_t>(origin, tokens)
                           : bytes == 4 ? copy<uint32_t>(origin, tokens)
                                        : copy<uint64_t>(origin, tokens);
        if (!is_valid) invalid.push_back(uint32_t(i));
      }
    });
    if (layout_.links_documents) link_documents(reading);
    if (reading.met_fault()) use_files(reading);
    std::memcpy(buffer, spans.data(), spans.size() * sizeof(Span));
  }

 private:
  // The tokens of the segment that lies this far ahead are prefetched.
  static constexpr size_t kAhead = 8;

  // An Origin says where the tokens of one span come from.
  struct Origin {
    const Shard* shard;
    const Segment* segment;
    const Block* block;
    size_t span;

    const char* first_token() const {
      return static_cast<const char*>(shard->tokens) +
             (shard->offsets[segment->document] + segment->start) * shard->token_bytes;
    }

    // Prefetches the first four cache lines. The CPU's own prefetcher takes over in a longer segment. It must be
    // inlined, because GCC drops a call that does nothing but prefetch.
    __attribute__((always_inline)) void prefetch() const {
      const char* first = first_token();
      const size_t last = size_t(segment->tokens()) * shard->token_bytes - 1;
      for (size_t line = 0; line < 4; ++line) __builtin_prefetch(first + std::min(64 * line, last));
    }
  };

  // A RowEnd names the last segment of a row.
  struct RowEnd {
    const Window* window;
    size_t origin;
  };

  // Makes sure that a shard's files are mapped and unchanged.
  static void use_files(const MappedFile::Reading& reading, const Shard& shard) {
    reading.use(shard.index_file.get());
    reading.use(shard.token_file.get());
  }

  void use_files(const MappedFile::Reading& reading) const {
    for (const Origin& origin : origins_) use_files(reading, *origin.shard);
    for (const Shard* shard : shards_of_successors_) use_files(reading, *shard);
  }

  // Gives the last token of each document a label: the next token of its row or, at the end of the row, the first
  // token of a document in a later row.
  void link_documents(const MappedFile::Reading& reading) {
    auto row_end = row_ends_.begin();
    for (size_t i = 0; i < origins_.size(); ++i) {
      const Origin& origin = origins_[i];
      const Segment& segment = *origin.segment;
      const Window* window = i == row_end->origin ? (row_end++)->window : nullptr;
      if (!segment.ends_document(*origin.shard)) continue;
      spans[origin.span].next = window ? first_token_of(*window, window->successor(&segment), reading) : kFollowingSpan;
    }
  }

  // Returns the first token of a segment's document as a label. An id outside the vocabulary gives no label here, and
  // is reported with the row that holds that document.
  uint32_t first_token_of(const Window& window, const Segment& segment, const MappedFile::Reading& reading) {
    const Shard& shard = window.block->shard(segment.shard);
    shards_of_successors_.push_back(&shard);
    use_files(reading, shard);
    if (shard.length(segment.document) == 0) return kUntrained;  // the index has been damaged since it was packed
    uint64_t stored = 0;
    const char* first = static_cast<const char*>(shard.tokens) + shard.offsets[segment.document] * shard.token_bytes;
    std::memcpy(&stored, first, shard.token_bytes);  // tokens are little-endian
    return stored < layout_.id_limit ? uint32_t(stored) : kUntrained;
  }

  // Calls `visit(window, begin, end)` with the segments of each row.
  template <class Visit>
  static void each_row(const std::vector<RowRange>& ranges, Visit visit) {
    for (const auto& [window, first, count] : ranges) {
      const Rows& rows = window->rows;
      for (uint32_t row = first; row < first + count; ++row)
        visit(*window, rows.segments.data() + rows.starts[row], rows.segments.data() + rows.starts[row + 1]);
    }
  }

  void add_segment(const Window& window, const Segment& segment) {
    const Shard& shard = window.block->shard(segment.shard);
    __builtin_prefetch(shard.offsets + segment.document);
    const uint64_t key = derive(window.mask_key, window.number_of(segment));
    origins_.push_back({&shard, &segment, window.block.get(), spans.size()});
    add({int32_t(segment.length), int32_t(round_up(segment.length, layout_.align)), int32_t(token_count), kUntrained,
         segment.start, uint32_t(key), uint32_t(key >> 32)});
    token_count += segment.length;
  }

  // Adds a span of unused slots that reaches up to the slot `end`, if any are left.
  void fill_to(int64_t end) {
    if (end <= slots) return;
    filler_spans.push_back(uint32_t(spans.size()));
    add({int32_t(end - slots), int32_t(end - slots), -1, kUntrained, 0, 0, 0});
  }

  void add(const Span& span) {
    spans.push_back(span);
    slots += span.slots;
    max_seqlen = std::max(max_seqlen, span.slots);
    has_gaps |= span.length != span.slots;
  }

  // Converts a stored token to 32 bits. A 64-bit id that does not fit stays too large to be valid.
  template <class Token>
  static uint32_t narrow(Token token) {
    return sizeof(Token) == 8 && token > kIdBits ? kIdBits : uint32_t(token);
  }

  // Copies the tokens of one segment, and returns whether all of its ids are in the vocabulary. On a GPU, an id outside
  // it would trip an assertion in the embedding.
  template <class Token>
  bool copy(const Origin& origin, uint32_t* tokens) {
    Segment segment = *origin.segment;
    const uint32_t sentinels = segment.sentinels();
    segment.length -= sentinels;
    Span& span = spans[origin.span];
    // The index may have been overwritten since the window was packed.
    const int64_t length = origin.shard->length(segment.document);
    if (length < int64_t(segment.start) + segment.length + (segment.flags & Segment::kContinued))
      throw DamagedIndex(origin.shard->path);
    const Token* __restrict from = reinterpret_cast<const Token*>(origin.first_token());
    uint32_t* __restrict to = tokens + span.offset + sentinels;
    uint32_t largest = 0;
    in_blocks<32>(int(segment.length),
                  [=, &largest](int i) { largest = std::max(largest, (to[i] = narrow(from[i])) & kIdBits); });

    const Token* document = from - segment.start;
    if (segment.flags & Segment::kContinued) span.next = narrow(from[segment.length]);
    if (segment.flags & Segment::kOpened && (origin.shard->has_cls_sep || is_special(narrow(document[0]))))
      to[0] = narrow(document[0]);
    if (segment.flags & Segment::kClosed) {
      const uint32_t last = narrow(document[length - 1]);
      if (is_special(last)) to[segment.length - 1] = last;
    }
    largest = std::max({largest, span.next & kIdBits, to[0] & kIdBits});
    if (span.next == kFollowingSpan) span.next = kUntrained;  // it was a stored id of -1
    if (sentinels) rearrange(origin, length, to - sentinels, span);
    return largest < layout_.id_limit;
  }

  // Rearranges a copied segment for fill-in-the-middle. The tokens that open and end a document keep their places.
  // Every middle is followed by the end token, even if only as the label of its last slot.
  void rearrange(const Origin& origin, int64_t document_length, uint32_t* slots, Span& span) const {
    const Segment& segment = *origin.segment;
    const Fim& fim = origin.block->fim();
    const uint32_t length = segment.tokens(), first = slots[Fim::kSentinels], last = slots[segment.length - 1];
    const bool is_end = segment.start + length == document_length || segment.flags & Segment::kClosed;
    const bool tail = is_end && (last == fim.eos || is_special(last));
    const bool head = segment.start == 0 && length > tail && (first == fim.bos || is_special(first));
    fim.rearrange(slots, origin.shard->number_of(segment.document), segment.start, length, head, tail);
    if (!is_end && fim.eos >= 0) span.next = uint32_t(fim.eos);
  }

  bool is_special(uint32_t id) const { return std::binary_search(layout_.closers.begin(), layout_.closers.end(), id); }

  const Layout& layout_;
  std::vector<Origin> origins_;
  std::vector<RowEnd> row_ends_;
  std::vector<const Shard*> shards_of_successors_;
};

}  // namespace mmdata
