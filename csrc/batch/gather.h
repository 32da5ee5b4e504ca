// This file copies the rows of a micro-batch out of their shards into the compact form.
#pragma once

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "../plan/block.h"
#include "../simd.h"
#include "compact.h"
#include "recut.h"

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

// A PadRule says which tokens are padding in a shard that is read in place. An index has none left in it.
struct PadRule {
  uint32_t id;
  bool is_never_a_token;  // whether every one is padding; otherwise only a run at an end of a document is
  bool may_be_delimiter;  // whether the first of a run that ends a document is its end token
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

  // Lays out the rows in `ranges`, followed by `fillers` empty rows. Fill-in-the-middle needs the `speller` to cut
  // between characters.
  Gather(const Layout& layout, const std::vector<RowRange>& ranges, uint32_t fillers, const Speller* speller = nullptr,
         const PadRule* pad_rule = nullptr)
      : layout_(layout), pad_rule_(pad_rule) {
    // A recut segment seldom needs all of its slots. Its row is closed up, which needs its length before the layout.
    if (speller) recut(ranges, *speller);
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
        for (; begin != end; ++begin) used += round_up(length_of(*begin, recut_of(*begin)), layout.align);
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
        Span& span = spans[origin.span];
        uint32_t* to = tokens + span.offset;
        if (origin.recut) {
          std::copy(origin.recut->tokens().begin(), origin.recut->tokens().end(), to);
        } else {
          const bool is_fim = origin.segment->sentinels() > 0;
          if (!copy(origin, is_fim ? to + Fim::kSentinels : to, span.next)) invalid.push_back(uint32_t(i));
          if (!is_fim) continue;
          const auto [head, tail] = fixed_ends(origin, to + Fim::kSentinels);
          origin.block->fim().rearrange(to, origin.fim_key(), origin.segment->tokens(), head, tail);
        }
        // Every middle is followed by the end token, even if only as the label of its last slot.
        if (!origin.is_end() && origin.block->fim().eos >= 0) span.next = uint32_t(origin.block->fim().eos);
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
    const Recut* recut;  // this has the finished tokens, if the segment has been cut between characters

    bool is_end() const { return segment->ends_document(*shard) || segment->flags & Segment::kClosed; }
    uint64_t fim_key() const { return block->fim().key_of(shard->number_of(segment->document), segment->start); }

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

  // Reads and rearranges the segments that fill-in-the-middle cuts between characters. One with an id outside the
  // vocabulary is left to `write`, which reports it.
  void recut(const std::vector<RowRange>& ranges, const Speller& speller) {
    {
      const MappedFile::Reading reading;
      std::vector<const Shard*> shards;
      each_row(ranges, [&](const Window& window, const Segment* begin, const Segment* end) {
        for (const Segment* segment = begin; segment != end; ++segment) {
          if (!segment->sentinels() || !window.block->fim().cuts_characters) continue;
          const Origin origin{&window.block->shard(segment->shard), segment, window.block.get(), 0, nullptr};
          use_files(reading, *shards.emplace_back(origin.shard));
          Speller::Ids tokens(segment->tokens());
          uint32_t next = kUntrained;
          if (!copy(origin, tokens.data(), next)) continue;
          if (!std::all_of(tokens.begin(), tokens.end(), [&](uint32_t token) { return speller.knows(token); })) continue;
          auto [head, tail] = fixed_ends(origin, tokens.data());
          while (head && head + tail < tokens.size() && is_special(tokens[head])) ++head;  // a BOS may be several tokens
          recut_numbers_[segment] = recuts_.size();
          recuts_.emplace_back(speller, window.block->fim(), origin.fim_key(), std::move(tokens), head, tail);
        }
      });
      if (reading.met_fault())
        for (const Shard* shard : shards) use_files(reading, *shard);
    }
    recut_all(speller, recuts_);
  }

  const Recut* recut_of(const Segment& segment) const {
    if (recuts_.empty()) return nullptr;
    const auto found = recut_numbers_.find(&segment);
    return found == recut_numbers_.end() ? nullptr : &recuts_[found->second];
  }

  // Returns the number of tokens that a segment has in the micro-batch.
  static uint32_t length_of(const Segment& segment, const Recut* recut) {
    if (recut) return uint32_t(recut->tokens().size());
    return segment.sentinels() ? segment.tokens() + Fim::kSentinels : segment.length;
  }

  void add_segment(const Window& window, const Segment& segment) {
    const Shard& shard = window.block->shard(segment.shard);
    __builtin_prefetch(shard.offsets + segment.document);
    const uint64_t key = derive(window.mask_key, window.number_of(segment));
    const Recut* recut = recut_of(segment);
    const uint32_t length = length_of(segment, recut);
    origins_.push_back({&shard, &segment, window.block.get(), spans.size(), recut});
    add({int32_t(length), int32_t(round_up(length, layout_.align)), int32_t(token_count), kUntrained, segment.start,
         uint32_t(key), uint32_t(key >> 32)});
    token_count += length;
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

  // Copies the tokens of one segment, sets the label of its last slot if it has one, and returns whether all of its ids
  // are in the vocabulary. On a GPU, an id outside it would trip an assertion in the embedding.
  bool copy(const Origin& origin, uint32_t* to, uint32_t& next) const {
    const int bytes = origin.shard->token_bytes;
    return bytes == 1   ? copy_as<uint8_t>(origin, to, next)
           : bytes == 2 ? copy_as<uint16_t>(origin, to, next)
           : bytes == 4 ? copy_as<uint32_t>(origin, to, next)
                        : copy_as<uint64_t>(origin, to, next);
  }

  template <class Token>
  bool copy_as(const Origin& origin, uint32_t* __restrict to, uint32_t& next) const {
    const Segment& segment = *origin.segment;
    const Shard& shard = *origin.shard;
    const uint32_t count = segment.tokens();
    // The index may have been overwritten since the window was packed.
    const int64_t length = shard.length(segment.document);
    if (length < int64_t(segment.start) + count + (segment.flags & Segment::kContinued)) throw DamagedIndex(shard.path);
    const Token* __restrict from = reinterpret_cast<const Token*>(origin.first_token());
    const bool may_be_padded = pad_rule_ && shard.token_file != shard.index_file;
    uint32_t largest = 0;
    if (may_be_padded && pad_rule_->is_never_a_token) {
      in_blocks<32>(int(count), [=, pad = pad_rule_->id, &largest](int i) {
        const uint32_t token = narrow(from[i]);
        largest = std::max(largest, token & kIdBits);
        to[i] = token == pad ? token | kUntrained : token;
      });
    } else {
      in_blocks<32>(int(count),
                    [=, &largest](int i) { largest = std::max(largest, (to[i] = narrow(from[i])) & kIdBits); });
    }

    const Token* document = from - segment.start;
    if (segment.flags & Segment::kContinued) next = narrow(from[count]);
    if (segment.flags & Segment::kOpened && (shard.has_cls_sep || is_special(narrow(document[0]))))
      to[0] = narrow(document[0]);
    if (segment.flags & Segment::kClosed) {
      const uint32_t last = narrow(document[length - 1]);
      if (is_special(last)) to[count - 1] = last;
    }
    largest = std::max({largest, next & kIdBits, to[0] & kIdBits});
    if (next == kFollowingSpan) next = kUntrained;  // it was a stored id of -1
    if (may_be_padded) mask_padding(document, length, segment, to, next);
    return largest < layout_.id_limit;
  }

  // Takes the labels from the runs of padding at the ends of a document, as far as they lie in a copied segment. The
  // rest of the document is read only if the segment has the pad id at that end.
  template <class Token>
  void mask_padding(const Token* document, int64_t length, const Segment& segment, uint32_t* to, uint32_t& next) const {
    const uint32_t pad = pad_rule_->id;
    const int64_t start = segment.start, end = start + segment.tokens();
    const auto mask = [&](int64_t first, int64_t last) {
      for (int64_t i = std::max(first, start); i < std::min(last, end); ++i) to[i - start] |= kUntrained;
      if (first <= end && end < last) next = kUntrained;
    };
    if (next == pad && pad_rule_->is_never_a_token) next = kUntrained;
    if (to[0] == pad) {
      int64_t text_start = 0;
      while (text_start < length && document[text_start] == pad) ++text_start;
      if (text_start > 1) mask(0, text_start);
    }
    if (to[end - start - 1] == pad || next == pad) {
      int64_t text_end = length;
      while (text_end > 0 && document[text_end - 1] == pad) --text_end;
      if (length - text_end > 1) mask(text_end + pad_rule_->may_be_delimiter, length);
    }
  }

  // Returns how many tokens at the start and at the end of a copied segment keep their places under fill-in-the-middle.
  // They are those that open and end its document.
  std::pair<uint32_t, uint32_t> fixed_ends(const Origin& origin, const uint32_t* tokens) const {
    const Fim& fim = origin.block->fim();
    const uint32_t length = origin.segment->tokens(), first = tokens[0] & kIdBits, last = tokens[length - 1];
    const bool tail = origin.is_end() && (last == fim.eos || is_special(last));
    const bool head = origin.segment->start == 0 && length > tail && (first == fim.bos || is_special(first));
    return {head, tail};
  }

  bool is_special(uint32_t id) const { return std::binary_search(layout_.closers.begin(), layout_.closers.end(), id); }

  const Layout& layout_;
  const PadRule* pad_rule_;
  std::vector<Recut> recuts_;
  std::unordered_map<const Segment*, size_t> recut_numbers_;
  std::vector<Origin> origins_;
  std::vector<RowEnd> row_ends_;
  std::vector<const Shard*> shards_of_successors_;
};

}  // namespace mmdata
