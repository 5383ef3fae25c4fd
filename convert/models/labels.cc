#include "convert/models/labels.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "formats/io/path.h"
#include "formats/letter_case.h"
#include "formats/model_card.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kCardKeys{
    {{"license", "general.license"},
     {"license_name", "general.license.name"},
     {"license_link", "general.license.link"}}};

struct SamplingKey {
  std::string_view config_key;
  std::string_view gguf_key;  // after "general.sampling."
  bool is_whole = false;
};

// Of two rows for one GGUF key, the later counts.
constexpr std::array kSamplingKeys{
    SamplingKey{"top_k", "top_k", true},
    SamplingKey{"top_p", "top_p"},
    SamplingKey{"min_p", "min_p"},
    SamplingKey{"xtc_probability", "xtc_probability"},
    SamplingKey{"xtc_threshold", "xtc_threshold"},
    SamplingKey{"temperature", "temp"},
    SamplingKey{"penalty_last_n", "penalty_last_n", true},
    SamplingKey{"repetition_penalty", "penalty_repeat"},
    SamplingKey{"penalty_repeat", "penalty_repeat"},
    SamplingKey{"mirostat", "mirostat", true},
    SamplingKey{"mirostat_tau", "mirostat_tau"},
    SamplingKey{"mirostat_eta", "mirostat_eta"},
};

void write_licence(const ModelCard& card, GgufMetadata& metadata) {
  for (const auto& [card_key, gguf_key] : kCardKeys) {
    const auto found = card.find(card_key);
    if (found == card.end()) continue;
    metadata.set_string(gguf_key, fmt::to_string(fmt::join(found->second, ",")));
  }
}

void write_sampling(const Json& settings, GgufMetadata& metadata) {
  if (const Json& order = settings["sequence"]; order.is_string()) {
    metadata.set_string("general.sampling.sequence", order.text());
  }
  for (const SamplingKey& row : kSamplingKeys) {
    const double value = settings[row.config_key].number().value_or(NAN);
    if (std::isnan(value) || std::abs(value) > INT32_MAX) continue;
    const std::string key = fmt::format("general.sampling.{}", row.gguf_key);
    if (row.is_whole) {
      metadata.set_i32(key, static_cast<int32_t>(value));
    } else {
      metadata.set_f32(key, static_cast<float>(value));
    }
  }
}

}  // namespace

std::string model_name_of(const std::string& folder) {
  constexpr size_t kCommitDigits = 40;
  const std::string place = absolute_path(folder);
  const std::string repository = file_name(parent_path(parent_path(place)));
  const bool is_snapshot =
      file_name(parent_path(place)) == "snapshots" && repository.starts_with("models--");
  const std::string name =
      is_snapshot ? repository.substr(repository.rfind("--") + 2) : file_name(place);
  const bool is_commit = name.size() == kCommitDigits &&
                         name.find_first_not_of("0123456789abcdef") == std::string::npos;
  return is_commit || !is_utf8(name) ? "" : name;
}

std::string name_without_token_rules(std::string name, const Vocabulary& vocabulary) {
  const auto respell = [&](std::string_view stem, std::string_view ending) {
    for (size_t at = 0;
         (at = lower_case(name).find(fmt::format("{}{}", stem, ending))) != std::string::npos;) {
      name.replace(at + stem.size(), ending.starts_with('-') ? 1 : 0, "_");
    }
  };
  respell("modern", "-bert");
  const auto has_rstrip = [](const auto& entry) { return entry.second.rstrip; };
  // A Phi-3 that was saved as a Mistral.
  const bool is_phi3 = std::ranges::any_of(vocabulary.rules, has_rstrip) &&
                       std::ranges::count(vocabulary.tokens, "<|placeholder1|>") != 0;
  if (is_phi3) return name;
  respell("phi", "3");
  respell("phi", "-3");
  return name;
}

void set_name(const std::string& wanted, const Vocabulary& vocabulary, Model& model) {
  const std::string name = name_without_token_rules(wanted, vocabulary);
  model.metadata.set_string("general.name", name);
  if (name == wanted) return;
  model.notes.push_back(fmt::format(
      "the model is named \"{}\", since llama.cpp would take \"{}\" for another's tokenizer", name,
      wanted));
}

std::string_view name_in(const GgufMetadata& metadata) {
  const auto entry =
      std::ranges::find(metadata.entries(), "general.name", &GgufMetadata::Entry::key);
  const bool is_text = entry != metadata.entries().end() && entry->type == GgufType::kString;
  return is_text ? metadata.string(entry->key) : "";
}

std::string conflict_of_name(const GgufMetadata& metadata, std::string_view old_name) {
  const auto has_rules = [](std::string_view name) {
    return name_without_token_rules(std::string(name), {}) != name;
  };
  const std::string_view name = name_in(metadata);
  if (has_rules(name) == has_rules(old_name)) return "";
  const std::string_view architecture = metadata.string("general.architecture", "");
  const bool needs_rules =
      architecture == "phi3" || architecture == "phimoe" || architecture == "modern-bert" ||
      (metadata.has("tokenizer.ggml.tokens") &&
       std::ranges::count(metadata.strings("tokenizer.ggml.tokens"), "<|placeholder1|>") != 0);
  if (has_rules(name) == needs_rules) return "";
  return needs_rules
             ? R"(lacks the "Phi-3" or "modern-bert" that gives llama.cpp its token rules)"
             : R"(has "phi3", "phi-3" or "modern-bert" in it, so llama.cpp would use another model's token rules)";
}

void rename_model(const std::string& wanted, Model& model) {
  const std::string old(name_in(model.metadata));
  model.metadata.set_string("general.name", wanted);
  const std::string conflict = conflict_of_name(model.metadata, old);
  if (conflict.empty()) return;
  if (name_without_token_rules(wanted, {}) == wanted) {
    fail_usage("--name: \"{}\" {}; choose another", wanted, conflict);
  }
  set_name(wanted, {}, model);
}

void write_labels(const Checkpoint& checkpoint, GgufMetadata& metadata) {
  if (const InputFile* card = checkpoint.companion("README.md")) {
    write_licence(read_model_card(*card->file), metadata);
  }
  constexpr std::string_view kName = "generation_config.json";
  write_sampling(checkpoint.companion(kName) != nullptr ? checkpoint.companion_json(kName)
                                                        : checkpoint.config(),
                 metadata);
}

}  // namespace kconv
