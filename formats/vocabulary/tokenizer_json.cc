// tokenizer.json, as the tokenizers library writes it.
#include <algorithm>

#include "formats/vocabulary/pre_tokenizers.h"
#include "formats/vocabulary/token_files.h"
#include "quant/error.h"

namespace kconv {
namespace {

// The steps of a component, which may be absent, single, or a "Sequence" listed under `list_key`.
std::vector<const Json*> steps_of(const Json& component, std::string_view list_key) {
  if (component.is_null()) return {};
  if (component["type"].text() != "Sequence") return {&component};
  std::vector<const Json*> steps;
  for (const Json& item : component[list_key].items()) {
    const std::vector<const Json*> inner = steps_of(item, list_key);
    steps.insert(steps.end(), inner.begin(), inner.end());
  }
  return steps;
}

std::string replace_all(std::string text, char old, std::string_view replacement) {
  for (size_t at = text.find(old); at != std::string::npos; at = text.find(old, at + 1)) {
    text.replace(at, 1, replacement);
  }
  return text;
}

// Goes by the definition, not by a hash of sample output, so fine-tunes with new tokens match too.
const PreTokenizer* recognise(const Json& tokenizer) {
  if (!steps_of(tokenizer["normalizer"], "normalizers").empty()) return nullptr;
  std::vector<std::string> patterns;
  for (const Json* step : steps_of(tokenizer["pre_tokenizer"], "pretokenizers")) {
    const auto flag = [&](std::string_view key) { return (*step)[key].boolean(); };
    const std::string& type = (*step)["type"].text();
    if (type == "ByteLevel" && flag("add_prefix_space") != true) {
      if (flag("use_regex") != false) patterns.emplace_back(kGpt2Pattern);
    } else if (type == "Digits" && flag("individual_digits") == true) {
      patterns.emplace_back(kDigitPattern);
    } else if (type == "Split" && (*step)["behavior"].text() == "Isolated" &&
               flag("invert") != true) {
      const std::string& pattern = (*step)["pattern"]["Regex"].text();
      patterns.push_back(replace_all(replace_all(pattern, '\r', "\\r"), '\n', "\\n"));
    } else {
      return nullptr;
    }
  }
  const bool whole_first = tokenizer["model"]["ignore_merges"].boolean() == true;
  const Merging merging = whole_first ? Merging::kWholeThenListed : Merging::kListed;
  patterns.resize(std::max(patterns.size(), PreTokenizer{}.patterns.size()));
  for (const PreTokenizer& row : kPreTokenizers) {
    if (row.merging == merging &&
        std::equal(patterns.begin(), patterns.end(), row.patterns.begin(), row.patterns.end())) {
      return &row;
    }
  }
  return nullptr;
}

void read_post_processor(const Json& tokenizer, Vocabulary& vocabulary) {
  for (const Json* step : steps_of(tokenizer["post_processor"], "processors")) {
    const std::span<const Json> single = (*step)["single"].items();
    if (single.size() < 2) continue;
    vocabulary.adds_bos = !single.front()["SpecialToken"].is_null();
    vocabulary.adds_eos = !single.back()["SpecialToken"].is_null();
  }
}

}  // namespace

void read_tokenizer_json(const InputFile& input, Vocabulary& vocabulary) {
  const Json tokenizer = Json::parse(read_whole(*input.file), input.path);
  const Json& model = tokenizer["model"];
  if (!model["vocab"].is_object() || !model["merges"].is_array() ||
      model["byte_fallback"].boolean() == true) {
    fail_input(
        "{}: is not a byte-level BPE tokenizer, the only kind supported; use llama.cpp's "
        "converter for this model",
        input.path);
  }
  if (vocabulary.pre_tokenizer.empty()) {
    const PreTokenizer* known = recognise(tokenizer);
    if (known == nullptr) {
      fail_input(
          "{}: splits text in a way that kconv does not know; give llama.cpp's name for it "
          "with \"kconv quantize --pre-tokenizer\"",
          input.path);
    }
    vocabulary.pre_tokenizer = known->name;
  }

  const Json& ids = model["vocab"];
  for (size_t i = 0; i < ids.keys().size(); ++i) {
    set_token(vocabulary, input.path, ids.items()[i].count(), ids.keys()[i], kNormalToken);
  }
  for (const Json& added : tokenizer["added_tokens"].items()) {
    set_added_token(vocabulary, input.path, added["id"].count(), added);
  }
  for (const Json& merge : model["merges"].items()) {
    const std::span<const Json> pair = merge.items();
    const auto side = [&](size_t i) { return replace_all(pair[i].text(), ' ', "\u0120"); };
    vocabulary.merges.push_back(pair.size() == 2 ? side(0) + ' ' + side(1) : merge.text());
  }
  read_post_processor(tokenizer, vocabulary);
}

}  // namespace kconv
