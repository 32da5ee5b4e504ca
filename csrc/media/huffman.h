// This file decodes the Huffman codes of an ordinary, sequential JPEG into coefficients, which is half of libjpeg's
// time. It is faster than libjpeg because it removes the stuffed bytes first, and has fewer branches. It gives up on
// anything irregular, which libjpeg's own decoder then judges.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "../memory.h"
#include "../parse/image.h"

namespace mmdata::huffman {

using Block = int16_t[64];

// A Symbol says what one code and the bits of a value after it stand for.
struct Symbol {
  uint8_t bits;     // the length of both together, or 0 in a table that is too small for the code
  uint8_t advance;  // the distance from the last coefficient to this one
  uint16_t mask;    // the bits of the value
};

// These are advances. Both lead past the end of any block, and the second one further than any other can.
inline constexpr uint8_t kInvalid = 64, kEndOfBlock = 128;

// A Table finds the symbol with which some bits start.
class Table {
 public:
  // `definition` has the number of codes of each length from 1 to 16, and then their meanings. Returns false if the
  // codes do not fit their lengths.
  bool define(std::string_view definition, bool is_ac) {
    std::fill(std::begin(short_), std::end(short_), Symbol{});
    long_.clear();
    uint32_t code = 0;  // the next code, followed by zeros up to 16 bits
    for (int length = 1, at = 16; length <= 16; ++length) {
      for (int left = uint8_t(definition[length - 1]); left > 0; --left) {
        const int meaning = uint8_t(definition[at++]), zeros = meaning >> 4, size = meaning & 15;
        const uint32_t next = code + (1 << (16 - length));
        if (next > 1 << 16 || (zeros && !is_ac)) return false;
        const uint8_t advance = is_ac && size == 0 && zeros != 15 ? kEndOfBlock : zeros + 1;
        const Symbol symbol{uint8_t(length + size), advance, uint16_t((1 << size) - 1)};
        if (length <= kShortBits)
          std::fill(short_ + (code >> (16 - kShortBits)), short_ + (next >> (16 - kShortBits)), symbol);
        else
          long_.push_back({next, symbol});
        code = next;
      }
    }
    return true;
  }

  Symbol find(uint64_t bits) const {
    const Symbol symbol = short_[bits >> (64 - kShortBits)];
    return __builtin_expect(symbol.bits, 1) ? symbol : find_long(bits >> 48);
  }

 private:
  static constexpr int kShortBits = 11;

  __attribute__((noinline)) Symbol find_long(uint32_t bits) const {
    for (const auto& [end, symbol] : long_)
      if (bits < end) return symbol;
    return {1, kInvalid, 0};
  }

  Symbol short_[1 << kShortBits];
  std::vector<std::pair<uint32_t, Symbol>> long_;  // each has the code that follows its own
};

// A BitReader reads bytes from their highest bit on. It loads up to 16 bytes ahead of the bits that were taken.
class BitReader {
 public:
  explicit BitReader(const uint8_t* bytes = nullptr) : next_(bytes) {
    if (bytes) refill();
  }

  // Reads a symbol of `table` and its value.
  std::pair<Symbol, int> take(const Table& table) {
    // A symbol leaves enough bits for the next code, so the look-up need not wait for the refill.
    const Symbol symbol = table.find(bits_);
    refill();
    const int value = bits_ >> (-symbol.bits & 63) & symbol.mask;
    bits_ <<= symbol.bits, count_ -= symbol.bits;
    return {symbol, value - (symbol.mask & (2 * value - symbol.mask) >> 31)};  // the lower half is negative
  }

  bool is_past(const uint8_t* end) const { return 8 * (next_ - end) > int64_t(count_); }

 private:
  void refill() {
    uint64_t word;
    std::memcpy(&word, next_, 8);
    bits_ |= __builtin_bswap64(word) >> count_;
    next_ += (count_ ^ 63) >> 3, count_ |= 56;
  }

  const uint8_t* next_;
  uint64_t bits_ = 0, count_ = 0;
};

// A Scan decodes the only scan of a JPEG, one MCU after another. An MCU is the blocks of one patch of the picture.
class Scan {
 public:
  // Reads the headers, and returns whether the file is an ordinary one that can be decoded.
  bool open(std::string_view bytes) {
    std::string_view frame, definitions[2][4];
    for (uint64_t at = 2; image::integer(bytes, at, 1) == 0xff;) {
      const uint32_t marker = image::integer(bytes, at + 1, 1), length = image::integer(bytes, at + 2, 2);
      if (length < 2 || at + 2 + length > bytes.size()) return false;
      const std::string_view segment = bytes.substr(at + 4, length - 2);
      at += 2 + length;
      if (marker == kStartOfScan) return read_components(frame, segment, definitions) && unstuff(bytes, at);
      if (marker == kBaselineFrame || marker == kExtendedFrame) {
        frame = segment;
      } else if (marker == kRestartInterval) {
        interval_ = image::integer(segment, 0, 2);
      } else if (marker == kHuffmanTables) {
        if (!split_tables(segment, definitions)) return false;
      } else if (marker != kQuantisation && marker != kComment && marker >> 4 != kApplication >> 4) {
        return false;
      }
    }
    return false;
  }

  // Decodes the next MCU into blocks of zeros, or skips it if `blocks` is null. Returns false if it is irregular.
  bool decode(Block* const* blocks) {
    if (left_in_interval_ == 0) {
      if (started_ + 1 == bounds_.size()) return false;
      reader_ = BitReader(bounds_[started_++]);
      left_in_interval_ = interval_ ? interval_ : INT64_MAX;
      for (Component& component : components_) component.last_dc = 0;
    }
    --left_in_interval_;
    BitReader reader = reader_;  // a local copy stays in registers
    Block skipped;
    for (Component& component : components_)
      for (int block = 0; block < component.blocks; ++block)
        if (!decode_block(reader, component, blocks ? **blocks++ : skipped)) return false;
    reader_ = reader;
    return !reader.is_past(bounds_[started_]);
  }

  // Returns where the marker after the scan starts in the file.
  size_t end() const { return end_; }

  // Returns whether every restart interval has been reached.
  bool is_complete() const { return started_ + 1 == bounds_.size(); }

 private:
  enum Marker : uint32_t {
    kBaselineFrame = 0xc0,
    kExtendedFrame = 0xc1,
    kHuffmanTables = 0xc4,
    kRestart = 0xd0,
    kEndOfImage = 0xd9,
    kStartOfScan = 0xda,
    kQuantisation = 0xdb,
    kRestartInterval = 0xdd,
    kApplication = 0xe0,
    kComment = 0xfe
  };
  static constexpr int kMaxBlocks = 10;
  // The end is checked only after each MCU, so an MCU of the longest symbols must be readable after it.
  static constexpr size_t kPadding = kMaxBlocks * 64 * 4 + 16;

  struct Component {
    const Table *dc, *ac;
    int blocks;  // its number of blocks in an MCU
    uint16_t last_dc;
  };

  static bool decode_block(BitReader& reader, Component& component, int16_t* block) {
    static constexpr uint8_t kZigzag[] = {0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,
                                          12, 19, 26, 33, 40, 48, 41, 34, 27, 20, 13, 6,  7,  14, 21, 28,
                                          35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23, 30, 37, 44, 51,
                                          58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};
    const Table& ac = *component.ac;
    const auto [first, difference] = reader.take(*component.dc);
    if (first.advance == kInvalid) return false;
    block[0] = component.last_dc += difference;
    for (size_t at = 0;;) {
      const auto [symbol, value] = reader.take(ac);
      at += symbol.advance;
      if (at >= 63) {
        if (at == 63) block[63] = value;
        return at == 63 || at >= kEndOfBlock;
      }
      block[kZigzag[at]] = value;
    }
  }

  // Files the tables of one segment under their kind and their number.
  static bool split_tables(std::string_view segment, std::string_view (&definitions)[2][4]) {
    while (!segment.empty()) {
      const int kind = uint8_t(segment[0]) >> 4, number = segment[0] & 15;
      size_t size = 17;
      for (int length = 1; length <= 16; ++length) size += image::integer(segment, length, 1);
      if (kind > 1 || number > 3 || size > segment.size()) return false;
      definitions[kind][number] = segment.substr(1, size - 1);
      segment.remove_prefix(size);
    }
    return true;
  }

  // Reads the headers of the frame and of the scan, which must list the same components in the same order.
  bool read_components(std::string_view frame, std::string_view scan, const std::string_view (&definitions)[2][4]) {
    const size_t count = image::integer(scan, 0, 1);
    if (count < 1 || count > 3 || scan.size() != 4 + 2 * count || frame.size() != 6 + 3 * count) return false;
    auto table = [&](int kind, int number) -> const Table* {
      if (number > 3 || definitions[kind][number].empty()) return nullptr;
      std::unique_ptr<Table>& made = tables_[kind][number];
      if (made) return made.get();
      made.reset(new Table);
      return made->define(definitions[kind][number], kind) ? made.get() : nullptr;
    };
    int total = 0;
    for (size_t i = 0; i < count; ++i) {
      const uint8_t sampling = frame[7 + 3 * i], numbers = scan[2 + 2 * i];
      const int blocks = count == 1 ? 1 : (sampling >> 4) * (sampling & 15);
      const Component component{table(0, numbers >> 4), table(1, numbers & 15), blocks, 0};
      if (frame[6 + 3 * i] != scan[1 + 2 * i] || !component.dc || !component.ac) return false;
      components_.push_back(component);
      total += blocks;
    }
    return total <= kMaxBlocks;
  }

  // Copies the scan that starts at `at` without its restart markers, and without the zero that follows each 0xff.
  // Returns whether the picture ends where the scan does.
  bool unstuff(std::string_view bytes, size_t at) {
    plain_ = Pooled(bytes.size() - at + kPadding);
    uint8_t* to = static_cast<uint8_t*>(plain_.get());
    bounds_ = {to};
    for (size_t stop; (stop = bytes.find('\xff', at)) < bytes.size() - 1; at = stop + 2) {
      std::memcpy(to, &bytes[at], stop - at + 1);
      const uint8_t marker = bytes[stop + 1];
      to += stop - at + (marker == 0);
      if (marker == 0) continue;
      const bool is_next_restart = marker == kRestart + (bounds_.size() - 1) % 8;
      bounds_.push_back(to);
      if (is_next_restart) continue;
      std::memset(to, 0, kPadding);
      end_ = stop;
      return marker == kEndOfImage;
    }
    return false;
  }

  std::unique_ptr<Table> tables_[2][4];
  std::vector<Component> components_;
  size_t end_ = 0;
  Pooled plain_;
  std::vector<const uint8_t*> bounds_;  // where each restart interval starts in `plain_`, and where the last one ends
  size_t started_ = 0;                  // the number of restart intervals that have been started
  int64_t interval_ = 0, left_in_interval_ = 0;  // both count MCUs
  BitReader reader_;
};

}  // namespace mmdata::huffman
