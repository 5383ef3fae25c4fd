// vocab.json and merges.txt, which leave the pre-tokenizer to the class that loads them.
#include <algorithm>
#include <unordered_set>

#include "formats/io/path.h"
#include "formats/limits.h"
#include "formats/vocabulary/byte_map.h"
#include "formats/vocabulary/plain_text.h"
#include "formats/vocabulary/pre_tokenizers.h"
#include "formats/vocabulary/token_files.h"
#include "quant/error.h"

namespace kconv {
namespace {

std::string_view pre_tokenizer_of_class(const Json& settings, const Json& config) {
  if (settings["add_prefix_space"].boolean() == true) return {};
  const std::string_view name = tokenizer_class(settings, config);
  if (name == "GPT2Tokenizer") return "gpt-2";
  return name == "Qwen2Tokenizer" ? "qwen2" : "";
}

std::vector<std::string> read_merge_lines(const InputFile& input) {
  const std::string text = read_plain_text(input);
  std::string_view rest = text;
  std::vector<std::string> merges;
  for (size_t line_number = 1; !rest.empty(); ++line_number) {
    std::string_view line = take_line(rest);
    line = line.substr(0, line.find_last_not_of(" \t") + 1);
    if (line.empty() || (merges.empty() && line.starts_with("#version"))) continue;
    if (std::ranges::count(line, ' ') != 1 || line.starts_with(' ')) {
      fail_input("{}: line {} is not two tokens with a space between; download this file again",
                 input.path, line_number);
    }
    kListLimit.check(merges.size() + 1, input.path);
    merges.emplace_back(line);
  }
  return merges;
}

// Nothing else shows that merges.txt was cut short. Special tokens, in brackets, have no merge.
void check_all_are_merged(const Vocabulary& vocabulary, const std::string& origin) {
  std::unordered_set<std::string> made;
  for (const std::string& merge : vocabulary.merges) made.insert(replace_all(merge, " ", ""));
  for (const std::string& token : vocabulary.tokens) {
    if (token.starts_with('<') || token.starts_with('[') || made.contains(token) ||
        unspell_bytes(token).value_or("").size() < 2) {
      continue;
    }
    fail_input(
        "{}: has no merge that makes \"{}\"; download it again, or the model's tokenizer.json",
        origin, token);
  }
}

}  // namespace

void read_vocab_and_merges(const Checkpoint& checkpoint, const InputFile& input,
                           const Json& settings, Vocabulary& vocabulary) {
  const InputFile* merges = checkpoint.companion("merges.txt");
  if (merges == nullptr) {
    fail_input(
        "{}: is missing, and vocab.json needs it; download it, or the model's tokenizer.json",
        join_path(checkpoint.folder(), "merges.txt"));
  }
  if (vocabulary.pre_tokenizer.empty()) {
    vocabulary.pre_tokenizer = pre_tokenizer_of_class(settings, checkpoint.config());
  }
  if (vocabulary.pre_tokenizer.empty()) {
    fail_input(
        "{}: does not say how text is split, and {} names no way that kconv knows; download the "
        "model's tokenizer.json, or give llama.cpp's name with \"kconv quantize --pre-tokenizer\"",
        input.path, kTokenizerSettingsName);
  }
  const PreTokenizer* known = find_pre_tokenizer(vocabulary.pre_tokenizer);
  vocabulary.composes = known != nullptr && known->composes;

  set_normal_tokens(vocabulary, input.path, read_json(kJsonFileLimit, input));
  vocabulary.merges = read_merge_lines(*merges);
  check_merges(vocabulary, merges->path);
  check_all_are_merged(vocabulary, merges->path);
  drop_repeated_merges(vocabulary);
  // Both classes take this for a special token without being told.
  const auto end = std::ranges::find(vocabulary.tokens, "<|endoftext|>");
  if (end != vocabulary.tokens.end()) {
    vocabulary.types[end - vocabulary.tokens.begin()] = kControlToken;
  }
}

}  // namespace kconv
