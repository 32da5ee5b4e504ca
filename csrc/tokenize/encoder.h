// This file joins the parts of the fast tokenizing engine. tokenize/fast.py says when it is used.
#pragma once

#include <memory>
#include <mutex>
#include <utility>

#include "steps.h"

namespace mmdata::tokenize {

// NormalizeClusters returns the library's Unicode normal form of each string.
using NormalizeClusters = std::function<std::vector<std::string>(const std::vector<std::string>&)>;

// A UnicodeNormalizer has the library normalize each distinct cluster once. A cluster is a run of unstable characters
// with the character before it. Normalizing never reaches across the start of a stable character.
class UnicodeNormalizer {
 public:
  std::string_view apply(std::string_view text, const Alphabet& alphabet, const NormalizeClusters& ask_library) {
    if (known_.size() > kMaxKnown) known_.clear();
    const Words clusters = clusters_of(text, alphabet);
    std::vector<std::string> unknown;
    for (const std::string_view cluster : clusters)
      if (!known_.count(std::string(cluster))) unknown.emplace_back(cluster);
    if (!unknown.empty()) {
      std::sort(unknown.begin(), unknown.end());
      unknown.erase(std::unique(unknown.begin(), unknown.end()), unknown.end());
      const std::vector<std::string> answers = ask_library(unknown);
      for (size_t i = 0; i < unknown.size(); ++i) known_[unknown[i]] = answers.at(i);
    }

    result_.clear();
    const char* copied = text.data();
    for (const std::string_view cluster : clusters) {
      result_.append(copied, cluster.data()).append(known_.at(std::string(cluster)));
      copied = cluster.data() + cluster.size();
    }
    result_.append(copied, text.data() + text.size());
    alphabet.check(result_);
    return result_;
  }

 private:
  static constexpr size_t kMaxKnown = 1 << 15;

  static Words clusters_of(std::string_view text, const Alphabet& alphabet) {
    Words clusters;
    const char* start = text.data();
    bool is_unstable = false;
    for (const char *at = start, *end = at + text.size(); at < end;) {
      const Character character = character_at(at);
      const bool was_unstable = std::exchange(is_unstable, alphabet[character.code] & kUnstable);
      if (was_unstable && !is_unstable) clusters.emplace_back(start, at - start);
      if (!is_unstable) start = at;
      at += character.bytes;
    }
    if (is_unstable) clusters.emplace_back(start, text.data() + text.size() - start);
    return clusters;
  }

  std::unordered_map<std::string, std::string> known_;
  std::string result_;
};

// A Model is a Bpe with the memory that threads need to run it. Encoders that differ only in added tokens share one.
class Model {
 public:
  Model(std::string spellings, std::vector<int64_t> offsets, const std::vector<Bpe::Merge>& merges,
        Bpe::Settings settings)
      : bpe(std::move(spellings), std::move(offsets), merges, std::move(settings)) {}

  struct Caches {
    WordCache words;
    UnicodeNormalizer normalizer;
  };

  // Returns caches that no other thread is using. Those that were given back last are the warmest.
  std::unique_ptr<Caches> take_caches() {
    std::lock_guard lock(mutex_);
    if (idle_.empty()) return std::make_unique<Caches>();
    std::unique_ptr<Caches> caches = std::move(idle_.back());
    idle_.pop_back();
    return caches;
  }

  void give_back(std::unique_ptr<Caches> caches) {
    std::lock_guard lock(mutex_);
    idle_.push_back(std::move(caches));
  }

  const Bpe bpe;

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Caches>> idle_;
};

// Rules are a tokenizer's stages before BPE, in their order. Unicode normalization comes after the first.
struct Rules {
  AddedTokens raw_tokens;
  std::vector<Step> normalizer;
  AddedTokens normalized_tokens;
  std::vector<Step> pre_tokenizer;
};

struct Encoded {
  std::vector<Id> ids;
  std::vector<int64_t> counts;  // A text that was declined has the count -1.
};

// An Encoding is the work of one thread on one batch of texts.
class Encoding {
 public:
  // With no `model`, the ids show the words: each is a byte, plus 256 if it is the last of its word.
  Encoding(const Rules& rules, const Alphabet& alphabet, Model* model, NormalizeClusters normalize)
      : rules_(rules),
        alphabet_(alphabet),
        model_(model),
        normalize_(std::move(normalize)),
        caches_(model ? model->take_caches() : nullptr),
        buffers_(1 + rules.normalizer.size() + rules.pre_tokenizer.size()) {}

  ~Encoding() {
    if (model_) model_->give_back(std::move(caches_));
  }

  // Returns the ids of the `count` texts that lie between the `offsets`.
  Encoded run(const char* text, const int64_t* offsets, size_t count) {
    std::vector<int64_t> counts(count);
    ids_.reserve((offsets[count] - offsets[0]) / 3);
    for (size_t i = 0; i < count; ++i) {
      const size_t before = ids_.size();
      try {
        encode_text({text + offsets[i], size_t(offsets[i + 1] - offsets[i])});
        counts[i] = ids_.size() - before;
      } catch (const Declined&) {
        ids_.resize(before);
        counts[i] = -1;
      }
    }
    return {std::move(ids_), std::move(counts)};
  }

 private:
  void encode_text(std::string_view text) {
    const bool may_change = alphabet_.check(text) && model_;
    const auto on_token = [&](Id id) { ids_.push_back(id); };
    const auto on_raw_text = [&](std::string_view raw) {
      const bool starts_text = raw.data() == text.data();
      if (may_change) raw = caches_->normalizer.apply(raw, alphabet_, normalize_);
      apply(rules_.normalizer, buffers_[0].copy_of(raw), starts_text, 1);
      const std::string_view normalized = pieces_.at(0);
      const auto on_text = [&](std::string_view piece) {
        apply(rules_.pre_tokenizer, piece, starts_text && piece.data() == normalized.data(),
              1 + rules_.normalizer.size());
        model_ ? encode_words() : show_words();
      };
      rules_.normalized_tokens.split(normalized, on_text, on_token);
    };
    rules_.raw_tokens.split(text, on_raw_text, on_token);
  }

  // Leaves in `pieces_` what the steps make of a text. Each step has a buffer of its own.
  void apply(const std::vector<Step>& steps, std::string_view text, bool starts_text, size_t buffer) {
    pieces_.assign(1, text);
    for (const Step& step : steps) {
      results_.clear();
      const Context context{alphabet_, starts_text, buffers_[buffer++]};
      std::visit([&](const auto& each) { each.apply(pieces_, context, results_); }, step);
      pieces_.swap(results_);
    }
  }

  void encode_words() {
    const size_t room = bytes_in(pieces_) + WordCache::kSpareIds;
    if (model_->bpe.wants_cuts()) {
      results_.clear();
      for (const std::string_view word : pieces_) model_->bpe.cut(word, results_);
      pieces_.swap(results_);
    }
    if (new_ids_.size() < room) new_ids_.resize(room);
    ids_.insert(ids_.end(), new_ids_.data(), caches_->words.encode(model_->bpe, pieces_, new_ids_.data()));
  }

  void show_words() {
    for (const std::string_view word : pieces_) {
      for (const uint8_t byte : word) ids_.push_back(byte);
      ids_.back() += 256;
    }
  }

  const Rules& rules_;
  const Alphabet& alphabet_;
  Model* model_;
  NormalizeClusters normalize_;
  std::unique_ptr<Model::Caches> caches_;
  std::vector<Buffer> buffers_;
  Words pieces_, results_;
  std::vector<Id> new_ids_, ids_;
};

}  // namespace mmdata::tokenize
