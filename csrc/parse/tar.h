// This file reads the headers of a tar archive, in the ustar, GNU and PAX formats.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace mmdata {

// A TarScanner is fed whatever pieces of the archive the caller has, and says which bytes it needs next.
class TarScanner {
 public:
  // A Place is where a scan can begin: at a member's first header, in an archive that `cat` may have joined to others.
  struct Place {
    int64_t header = 0, archive = 0;
  };
  struct Member {
    std::string name;
    int64_t offset = 0, size = 0;
    Place place;
  };

  static constexpr int64_t kBlock = 512, kMaxExtension = 1 << 20, kMaxRecord = 1 << 22, kPage = 4096;
  static constexpr int64_t kMaxKeyNumber = 1'000'000'000'000'000;

  int64_t position = 0;     // the offset of the next byte that it needs
  int64_t wanted = kBlock;  // the number of bytes that it needs from there
  bool ended = false;       // whether it has seen the end marker

  TarScanner() = default;
  explicit TarScanner(Place from) : position(from.header), archive_(from.archive) {}

  // Checks the end of the file. A tar fills its last record with zeros, so any further zeros are data that was never
  // written.
  void finish() const {
    if (ended && !is_padding(true)) fail_at_zeros(position);
  }

  // Scans a piece that starts at `position`, and returns the regular files whose headers lie in it. It stops early
  // after the first one that lies at or beyond `stop`.
  std::vector<Member> scan(std::string_view piece, int64_t stop = INT64_MAX) {
    std::vector<Member> members;
    for (const int64_t start = position; position - start + wanted <= int64_t(piece.size());) {
      step(piece.substr(position - start, wanted), members);
      if (!members.empty() && members.back().place.header >= stop) break;
    }
    return members;
  }

 private:
  [[noreturn]] void fail(const char* cause) const {
    throw std::invalid_argument(std::string(cause) + " at byte " + std::to_string(position));
  }

  [[noreturn]] void fail_at_zeros(int64_t end, const char* advice = "") const {
    throw std::invalid_argument("it has a stretch of " + std::to_string(end - zeros_) + " zero bytes at byte " +
                                std::to_string(zeros_) + advice);
  }

  // Returns the last number in a member's key, or -1 if it has none.
  static int64_t number_in(std::string_view name) {
    const std::string_view key = name.substr(0, name.find('.', name.rfind('/') + 1));
    const size_t end = key.find_last_of("0123456789") + 1;
    if (end == 0) return -1;
    const size_t start = key.find_last_not_of("0123456789", end - 1) + 1;
    int64_t value = 0;
    for (const char digit : key.substr(start, end - start)) value = (value * 10 + (digit - '0')) % kMaxKeyNumber;
    return value;
  }

  // Zeros that have replaced whole members can look just like the end of an archive that `cat` has joined to the next.
  // They count as a loss if the keys skip as many numbers as fit there, or if they fill whole pages or records.
  void check_join(std::string_view next_name) const {
    const int64_t before = number_in(last_name_), step = number_in(next_name) - before;
    const int64_t length = archive_ - zeros_;
    if (before >= 0 && step == 1) return;
    const bool skips_keys = before >= 0 && step > 1 && step - 1 <= length / kBlock;
    const bool fills_pages = zeros_ % kPage == 0 && length % kPage == 0;
    if (skips_keys || fills_pages || length % (20 * kBlock) == 0 || zeros_ == 0)
      fail_at_zeros(archive_, "; if it is several archives that were joined with cat, keep them apart");
  }

  // Returns whether the zeros up to here are just an end marker and the rest of its record. A record has 20 blocks, or
  // one. The records of the file's last archive may also have a power of two. Earlier in the file, such padding could
  // not be told from a lost page.
  bool is_padding(bool is_last) const {
    const int64_t end = position - archive_, rest = position - zeros_ - 2 * kBlock, usual = 20 * kBlock;
    if (is_last) return rest < std::max(usual, std::min(end & -end, kMaxRecord));
    return rest == 0 || (rest > 0 && rest < usual && end % usual == 0);
  }

  static int64_t padded(int64_t size) { return (size + kBlock - 1) / kBlock * kBlock; }
  static std::string_view text(std::string_view field) { return field.substr(0, field.find('\0')); }

  int64_t digits(std::string_view field, int base) const {
    int64_t value = 0;
    for (const char digit : field) {
      if (digit < '0' || digit >= '0' + base || value >> 52) fail("a header has a bad number");
      value = value * base + (digit - '0');
    }
    return value;
  }

  // Parses a number in a header. It is octal, or binary for GNU's files of more than 8 GiB.
  int64_t number(std::string_view field) const {
    if (uint8_t(field[0]) == 0x80) {
      int64_t value = 0;
      for (const char byte : field.substr(1)) {
        if (value >> 48) fail("a header has a bad number");
        value = value << 8 | uint8_t(byte);
      }
      return value;
    }
    field = text(field);
    field.remove_prefix(std::min(field.find_first_not_of(' '), field.size()));
    return digits(field.substr(0, field.find_last_not_of(' ') + 1), 8);
  }

  void check_sum(std::string_view header) const {
    int32_t plain = 0, with_sign = 0;  // some old tars add signed bytes
    for (const char byte : header) plain += uint8_t(byte), with_sign += int8_t(byte);
    for (const char byte : header.substr(148, 8)) plain += ' ' - uint8_t(byte), with_sign += ' ' - int8_t(byte);
    const int64_t stored = number(header.substr(148, 8));
    if (stored != plain && stored != with_sign) fail("a header has a wrong checksum");
  }

  // Reads PAX records, which have the form "LENGTH key=value\n", and keeps the next member's name and size.
  void read_pax(std::string_view records) {
    while (!records.empty() && records[0] != '\0') {
      const size_t space = records.find(' '), equals = records.find('=');
      const size_t length = space == records.npos ? 0 : digits(records.substr(0, space), 10);
      if (length > records.size() || equals < space || equals >= length || equals + 2 > length)
        fail("a bad PAX record");
      const std::string_view key = records.substr(space + 1, equals - space - 1);
      const std::string_view value = records.substr(equals + 1, length - equals - 2);
      if (key == "path") name_ = value;
      if (key == "size") size_ = digits(value, 10);
      if (key.substr(0, 11) == "GNU.sparse.") fail("a sparse member");
      records.remove_prefix(length);
    }
  }

  // Handles one header, and advances `position` past its data.
  void step(std::string_view bytes, std::vector<Member>& members) {
    const std::string_view header = bytes.substr(0, kBlock);
    // Reading goes on after an end marker. Archives that were joined with `cat` have more members after it, and so does
    // an archive in which a block was overwritten with zeros.
    if (header.find_first_not_of('\0') == header.npos) {
      if (!ended) zeros_ = position;
      ended = true, position += kBlock;
      return;
    }
    if (ended && !is_padding(false)) fail_at_zeros(position);
    check_sum(header);
    if (ended) archive_ = position, is_after_join_ = true;
    ended = false;
    if (!first_header_) first_header_ = position;
    const char type = header[156];
    int64_t size = number(header.substr(124, 12));
    if (type == 'x' || type == 'X' || type == 'L') {  // an extension, which describes the next member
      if (size > kMaxExtension) throw std::length_error("an extended header is larger than the limit of 1 MiB");
      if (wanted != kBlock + padded(size)) {
        wanted = kBlock + padded(size);
        return;
      }
      if (type == 'L')
        name_ = text(bytes.substr(kBlock, size));
      else
        read_pax(bytes.substr(kBlock, size));
    } else if (type != 'g' && type != 'K') {
      if (type == 'S') fail("a sparse member");
      size = type >= '1' && type <= '6' ? 0 : size_.value_or(size);  // links, devices and folders hold no data
      if (type == '0' || type == '\0' || type == '7') {
        std::string member_name = name(header);
        if (std::exchange(is_after_join_, false)) check_join(member_name);
        last_name_ = member_name;
        members.push_back({std::move(member_name), position + kBlock, size, {*first_header_, archive_}});
      }
      name_.reset(), size_.reset(), first_header_.reset();
    }
    if (position >> 61) fail("an archive of more than 2^61 bytes");
    position += kBlock + padded(size), wanted = kBlock;
  }

  std::string name(std::string_view header) const {
    if (name_) return *name_;
    const bool posix = header.substr(257, 6) == std::string_view("ustar\0", 6);
    const std::string folder(posix ? text(header.substr(345, 155)) : "");
    return (folder.empty() ? "" : folder + "/") + std::string(text(header.substr(0, 100)));
  }

  int64_t archive_ = 0, zeros_ = 0;  // the offsets of the current archive and of the latest run of zeros
  std::optional<std::string> name_;  // this and `size_` come from an extension, and apply to the next member
  std::optional<int64_t> size_;
  std::optional<int64_t> first_header_;  // where the next member's extensions began
  std::string last_name_;
  bool is_after_join_ = false;  // whether an end marker lies between the last member and the next
};

}  // namespace mmdata
