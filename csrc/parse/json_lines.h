// This file extracts one string field from JSON Lines. It accepts only lines for which Python's `json` is sure to give
// the same string, and leaves all other input to Python.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>
#include <vector>

namespace mmdata {

// JsonStrings has the extracted strings, as one buffer of UTF-8 with offsets.
struct JsonStrings {
  std::vector<uint8_t> text;
  std::vector<int64_t> offsets{0};      // where each line's string starts; null counts as an empty string
  std::vector<std::string_view> names;  // the names of all fields, in the lines whose string is not empty
};

// A JsonScanner is a recursive-descent parser. Each private method consumes one piece of syntax, and returns false if
// the input is not what it expects.
class JsonScanner {
 public:
  // Returns nothing unless each line is one object that has `field` exactly once, as a string or null. `lines` must be
  // valid UTF-8.
  static std::optional<JsonStrings> strings(std::string_view lines, std::string_view field) {
    JsonScanner scanner;
    scanner.found_.text.reserve(lines.size());
    while (!lines.empty()) {
      const size_t size = std::min(lines.find('\n'), lines.size());
      scanner.at_ = lines.data(), scanner.end_ = lines.data() + size;
      if (!scanner.record(field)) return std::nullopt;
      lines.remove_prefix(std::min(size + 1, lines.size()));
    }
    return std::move(scanner.found_);
  }

 private:
  static constexpr int kMaxDepth = 32, kMaxDigits = 64;  // Python has limits too, far above these
  static constexpr size_t kMaxNames = 256;

  // Parses one line, and keeps the value of `field`.
  bool record(std::string_view field) {
    int times = 0;
    names_.clear();
    const auto member = [&] {
      if (!take('"')) return false;
      const char* start = at_;
      if (!string(false)) return false;
      const std::string_view name = names_.emplace_back(start, at_ - 1 - start);
      if (name.find('\\') != name.npos || !take(':')) return false;
      if (name != field) return value(1);
      return ++times == 1 && (take('"') ? string(true) : take("null"));
    };
    if (!take('{') || !items('}', member) || !times || (skip_blanks(), at_ != end_)) return false;
    const bool is_empty = found_.offsets.back() == int64_t(found_.text.size());
    found_.offsets.push_back(found_.text.size());
    return is_empty || note_names();
  }

  // Adds the names of this line's fields to those found so far. It returns false if there are too many.
  bool note_names() {
    auto& known = found_.names;
    for (size_t i = 0; i < names_.size() && known.size() <= kMaxNames; ++i) {
      const bool is_in_place = i < known.size() && known[i] == names_[i];
      if (!is_in_place && std::find(known.begin(), known.end(), names_[i]) == known.end()) known.push_back(names_[i]);
    }
    return known.size() <= kMaxNames;
  }

  bool value(int depth) {
    if (depth > kMaxDepth) return false;
    if (take('"')) return string(false);
    if (take('[')) return items(']', [&] { return value(depth + 1); });
    if (take('{')) return items('}', [&] { return take('"') && string(false) && take(':') && value(depth + 1); });
    return take("null") || take("true") || take("false") || take("NaN") || number();
  }

  // Parses the comma-separated items of an array or an object, and its closing bracket.
  template <class Item>
  bool items(char closing, Item item) {
    if (take(closing)) return true;
    do {
      if (!item()) return false;
    } while (take(','));
    return take(closing);
  }

  bool number() {
    take("-");
    if (!take("0") && !digits()) return false;
    if (take(".") && !digits()) return false;
    if (!take("e") && !take("E")) return true;
    if (!take("+")) take("-");
    return digits();
  }

  bool digits() {
    const char* start = at_;
    while (at_ < end_ && *at_ >= '0' && *at_ <= '9') ++at_;
    return at_ > start && at_ - start <= kMaxDigits;
  }

  // Parses a string from just after its opening quote. If `keep`, it appends the decoded string to the result.
  bool string(bool keep) {
    for (const char* quote = nullptr;;) {
      if ((!quote || quote < at_) && !(quote = find('"', end_))) return false;
      const char* backslash = find('\\', quote);
      const char* stop = backslash ? backslash : quote;
      if (keep) append(at_, stop - at_);
      at_ = stop + 1;
      if (!backslash) return true;
      if (!escape(keep)) return false;  // there is at least the quote after it
    }
  }

  // Parses an escape from just after its backslash.
  bool escape(bool keep) {
    static constexpr std::string_view letters = "n\"t\\/rbf", meanings = "\n\"\t\\/\r\b\f";
    if (const char letter = *at_++; letter != 'u') {
      const size_t which = std::find(letters.begin(), letters.end(), letter) - letters.begin();
      if (keep && which < letters.size()) found_.text.push_back(meanings[which]);
      return which < letters.size();
    }
    uint32_t code, low;
    if (!hex(code)) return false;
    if (!keep) return true;
    if (code >> 11 == 0xD800 >> 11) {  // half of a pair, which is no text by itself
      if (code >= 0xDC00 || !take("\\u") || !hex(low) || low >> 10 != 0xDC00 >> 10) return false;
      code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
    }
    const int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    found_.text.push_back(more ? (0xFF80 >> more & 0xFF) | code >> 6 * more : code);
    for (int shift = 6 * (more - 1); shift >= 0; shift -= 6) found_.text.push_back(0x80 | (code >> shift & 0x3F));
    return true;
  }

  bool hex(uint32_t& code) {
    if (end_ - at_ < 4) return false;
    code = 0;
    for (const char* stop = at_ + 4; at_ < stop; ++at_) {
      const unsigned digit = uint8_t(*at_) - '0', letter = (uint8_t(*at_) | 0x20) - 'a';
      if (digit > 9 && letter > 5) return false;
      code = code << 4 | (digit <= 9 ? digit : letter + 10);
    }
    return true;
  }

  // Consumes a punctuation mark, after any blanks.
  bool take(char sign) {
    skip_blanks();
    return take(std::string_view(&sign, 1));
  }

  // Consumes a word, which must come next with no blanks before it.
  bool take(std::string_view word) {
    const bool is_next = size_t(end_ - at_) >= word.size() && !std::memcmp(at_, word.data(), word.size());
    at_ += is_next ? word.size() : 0;
    return is_next;
  }

  void skip_blanks() {
    while (at_ < end_ && (*at_ == ' ' || *at_ == '\t')) ++at_;
  }

  const char* find(char byte, const char* stop) const {
    return static_cast<const char*>(std::memchr(at_, byte, stop - at_));
  }

  void append(const char* start, size_t size) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(start);
    found_.text.insert(found_.text.end(), bytes, bytes + size);
  }

  const char *at_ = nullptr, *end_ = nullptr;
  std::vector<std::string_view> names_;
  JsonStrings found_;
};

}  // namespace mmdata
