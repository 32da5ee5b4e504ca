// libFuzzer harnesses for the parsers in csrc/parse. MMDATA_FUZZ names the one to run; run.sh builds and runs them.
#include <cstdlib>
#include <map>
#include <numeric>

#include "parse/fasta.h"
#include "parse/idx.h"
#include "parse/image.h"
#include "parse/samples.h"

using namespace mmdata;

namespace {

void check(bool condition) {
  if (!condition) std::abort();
}

// Each piece is `extra` bytes longer than the scanner asks, and in a buffer of its own.
auto samples_in_pieces(std::string_view archive, int64_t head_bytes, size_t extra) {
  SampleScanner scanner(head_bytes, 600, 2);
  std::vector<SampleColumns> batches;
  while (scanner.position() + scanner.wanted() <= int64_t(archive.size())) {
    const std::string_view bytes = archive.substr(scanner.position(), scanner.wanted() + extra);
    const std::vector<char> piece(bytes.begin(), bytes.end());
    for (auto& batch : scanner.scan({piece.data(), piece.size()})) batches.push_back(std::move(batch));
  }
  if (scanner.ended()) batches.push_back(scanner.take());

  std::vector<std::tuple<size_t, std::string, std::string, int64_t, int64_t>> found;
  for (size_t number = 0; number < batches.size(); ++number) {
    const auto& [keys, firsts, fields, members, heads, head_starts] = batches[number];
    check(firsts.size() == keys.size() + 1 && members.size() == 3 * size_t(firsts.back()));
    for (size_t sample = 0; sample < keys.size(); ++sample) {
      for (int64_t i = firsts[sample]; i < firsts[sample + 1]; ++i) {
        const int64_t offset = members[3 * i + 1], size = members[3 * i + 2];
        const std::string head(heads.begin() + head_starts.at(i), heads.begin() + head_starts.at(i + 1));
        check(head == archive.substr(offset, std::min(size, head_bytes)));
        found.emplace_back(number, keys[sample], fields.at(members[3 * i]), offset, size);
      }
    }
  }
  return found;
}

// Random bytes never have the right checksum, so the first byte says whether to mend them.
void tar(std::string_view input) {
  if (input.empty()) return;
  std::string archive(input.substr(1));
  for (size_t at = 0; input[0] % 2 && at + 512 <= archive.size(); at += 512) {
    if (archive[at + 148] != '0') continue;
    archive.replace(at + 148, 8, 8, ' ');
    unsigned sum = 0;
    for (size_t i = 0; i < 512; ++i) sum += uint8_t(archive[at + i]);
    std::snprintf(&archive[at + 148], 7, "%06o", sum);
  }
  const auto whole = TarScanner().scan(archive);
  // The least that the scanner asks for, each piece in a buffer of its own, must give the same.
  std::vector<TarScanner::Member> stepwise;
  for (TarScanner scanner; scanner.position + scanner.wanted <= int64_t(archive.size());) {
    const std::vector<char> piece(&archive[scanner.position], &archive[scanner.position] + scanner.wanted);
    for (const auto& member : scanner.scan({piece.data(), piece.size()})) stepwise.push_back(member);
  }
  check(whole.size() == stepwise.size());
  for (size_t i = 0; i < whole.size(); ++i) {
    const auto& [name, offset, size, place] = whole[i];
    check(name == stepwise[i].name && offset == stepwise[i].offset && size == stepwise[i].size);
    check(place.header < offset && place.header == stepwise[i].place.header && offset % 512 == 0 && size >= 0);
  }
  for (const int64_t head_bytes : {2, 512, 1 << 30}) {
    const auto samples = samples_in_pieces(archive, head_bytes, archive.size());
    for (const size_t extra : {0, 1, 700}) check(samples == samples_in_pieces(archive, head_bytes, extra));
  }
}

void picture(std::string_view input) {
  const ImageHeader whole = read_image_header(input), half = read_image_header(input.substr(0, input.size() / 2));
  check(whole.orientation >= 1 && whole.orientation <= 8);
  // A header that is cut short says nothing, or the truth.
  check(!half.height || (half.height == whole.height && half.width == whole.width && half.orientation == whole.orientation));
}

void idx(std::string_view input) {
  if (input.size() < 2) return;
  const uint64_t bin_size = uint8_t(input[0]) + 256 * uint8_t(input[1]);
  const MegatronIndex index(input.substr(2), bin_size);
  const std::vector<int64_t> lengths = index.lengths(0, index.documents);
  for (const int64_t length : lengths) check(length >= 0);
  check(uint64_t(std::accumulate(lengths.begin(), lengths.end(), int64_t(0))) * index.token_bytes == bin_size);
}

std::vector<FastaScanner::Record> fasta_in_pieces(std::string_view input, size_t size) {
  FastaScanner scanner(1 << 20);
  std::vector<FastaScanner::Record> records;
  for (bool more = true; more; input.remove_prefix(std::min(size, input.size()))) {
    more = !input.empty();
    for (const auto& record : scanner.scan(input.substr(0, size))) records.push_back(record);
  }
  return records;
}

void fasta(std::string_view input) {
  const auto records = fasta_in_pieces(input, input.size() + 1);
  check(records == fasta_in_pieces(input, 3));
  for (const auto& [header, sequence] : records) check(sequence.find_first_of("> \n\rabc") == sequence.npos);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static const std::map<std::string, void (*)(std::string_view)> harnesses = {
      {"tar", tar}, {"image", picture}, {"idx", idx}, {"fasta", fasta}};
  static const auto harness = harnesses.at(std::getenv("MMDATA_FUZZ"));
  try {
    harness({data, size});
  } catch (const std::logic_error&) {  // a clear refusal
  }
  return 0;
}
