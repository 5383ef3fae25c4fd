#include <algorithm>
#include <set>

#include "convert/text.h"
#include "formats/io/path.h"
#include "quant/error.h"
#include "verify/meaning.h"
#include "verify/values.h"

namespace kconv {
namespace {

// What differs between two savings of one model.
constexpr auto kStorageKeys = std::to_array<std::string_view>(
    {"_name_or_path", "architectures", "auto_map", "compression_config", "dtype", "expert_dtype",
     "quantization_config", "torch_dtype", "transformers_version", "transformers_weights",
     "unsloth_version", "use_cache"});

// Parts of the names of the files that decide how a text is cut, and of those that publishers
// change on purpose.
constexpr auto kTokenizerFiles = std::to_array<std::string_view>(
    {"token", "vocab", "merges.txt", "dict.txt", ".model", ".spm", ".bpe"});
constexpr auto kChoiceFiles =
    std::to_array<std::string_view>({"chat_template", "generation_config", "special_tokens_map"});

// A checkpoint's config and tokenizer as GGUF keys, as far as kconv can read them.
struct Description {
  std::optional<GgufMetadata> keys;
  bool has_vocabulary = false;
  std::string failure;

  explicit Description(const Weights& weights) {
    try {
      Model model = build_model(weights);
      GgufMetadata& metadata = keys.emplace(std::move(model.metadata));
      write_vocabulary(
          read_vocabulary(weights.checkpoint(), model.find("token_embd.weight")->rows()), metadata);
      has_vocabulary = true;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kInput) throw;
      failure = error.what();
    }
  }
};

bool is_same_json(const Json& a, const Json& b) {
  if (a.number() && b.number()) return a.number() == b.number();
  return a.kind() == b.kind() && a.text() == b.text() &&
         std::ranges::equal(a.items(), b.items(), is_same_json);
}

// Without the class's defaults, a key that only one config has may or may not matter.
void compare_configs(const Json& found, const Json& expected, const std::string& prefix,
                     const std::string& path, Verdict& verdict) {
  std::set<std::string> keys(found.keys().begin(), found.keys().end());
  keys.insert(expected.keys().begin(), expected.keys().end());
  for (const std::string& key : keys) {
    if (std::ranges::count(kStorageKeys, key) != 0) continue;
    if (found[key].is_object() && expected[key].is_object()) {
      compare_configs(found[key], expected[key], prefix + key + '.', path, verdict);
    } else if (found[key].is_null() != expected[key].is_null()) {
      verdict.warnings.push_back(fmt::format("{}: key \"{}{}\" is only {}", path, prefix, key,
                                             found[key].is_null() ? "in the source" : "here"));
    } else if (!is_same_json(found[key], expected[key])) {
      verdict.problems.push_back(
          key_problem(ProblemKind::kDiffers, path, prefix + key, "differs from the source's"));
    }
  }
}

// A copy that was saved again may differ and mean the same.
void compare_companions(const Checkpoint& checkpoint, const Checkpoint& source, Verdict& verdict) {
  std::set<std::string> names;
  for (const Checkpoint* side : {&checkpoint, &source}) {
    for (const InputFile* input : side->companions()) names.insert(input->name);
  }
  for (const std::string& name : names) {
    const auto is_in_name = [&](std::string_view part) { return contains(name, part); };
    const bool is_free = std::ranges::any_of(kChoiceFiles, is_in_name);
    if (!is_free && std::ranges::none_of(kTokenizerFiles, is_in_name)) continue;
    const std::string path = join_path(checkpoint.folder(), name);
    const InputFile* found = checkpoint.companion(name);
    const InputFile* expected = source.companion(name);
    if (found == nullptr || expected == nullptr) {
      verdict.warnings.push_back(
          fmt::format("{}: is only {}", path, found == nullptr ? "in the source" : "here"));
      continue;
    }
    if (read_whole(*found->file) == read_whole(*expected->file)) continue;
    if (is_free) {
      verdict.warnings.push_back(path + ": differs from the source's");
    } else {
      verdict.problems.push_back(problem_with(
          ProblemKind::kUnchecked, path,
          "differs from the source's, and kconv cannot tell whether it cuts texts alike"));
    }
  }
}

void compare_descriptions(const Weights& found, const Weights& given, Choices choices,
                          Verdict& verdict) {
  const Checkpoint& checkpoint = found.checkpoint();
  const Description own(found);
  const Description expected(given);
  if ((expected.keys && !own.keys) || (expected.has_vocabulary && !own.has_vocabulary)) {
    verdict.problems.push_back({ProblemKind::kMalformed, checkpoint.folder(), own.failure});
    return;
  }
  if (own.keys && expected.keys && own.has_vocabulary == expected.has_vocabulary) {
    compare_keys(*own.keys, *expected.keys, choices, verdict);
  } else {
    compare_configs(checkpoint.config(), given.checkpoint().config(), "",
                    join_path(checkpoint.folder(), kConfigName), verdict);
  }
  if (!expected.has_vocabulary) compare_companions(checkpoint, given.checkpoint(), verdict);
}

// Exporters add and drop these: RoPE's frequencies, attention masks, and biases of zeros.
bool is_idle(const Weight& weight) {
  const std::string& name = weight.name;
  if (name.ends_with("inv_freq") || name.ends_with("attn.masked_bias")) return true;
  if (!name.ends_with(".bias")) return false;
  return weight.shape().size() > 1 ||
         (weight.is_numeric() &&
          std::ranges::all_of(fetch_values(*weight.tensor, weight.tensor->whole()),
                              [](float value) { return value == 0; }));
}

// A tied head may be stored or not. Null for any other weight.
const Weight* embedding_for(const Weight& head, const Weights& others) {
  if (!head.name.ends_with("lm_head.weight")) return nullptr;
  const auto found = std::ranges::find_if(others.all(), [](const Weight& weight) {
    return weight.name.ends_with("embed_tokens.weight") || weight.name.ends_with("wte.weight");
  });
  return found == others.all().end() ? nullptr : &*found;
}

}  // namespace

void compare_checkpoint(const Checkpoint& checkpoint, const Checkpoint& source, const Scope& scope,
                        const VerifyOptions& options, Verdict& verdict) {
  const Weights found(checkpoint);
  const Weights given(source);
  compare_descriptions(found, given, scope.choices, verdict);

  std::vector<TensorPair> pairs;
  const auto add_pair = [&](const std::string& name, const Weight& own, const Weight& expected) {
    pairs.push_back({name, own.stored->data.input->path, own.tensor, expected.tensor,
                     Tolerance::of(own, *expected.tensor)});
  };
  for (const Weight& weight : found.all()) {
    if (const Weight* counterpart = given.find(weight.name)) {
      if (scope.covers(weight.name)) add_pair(weight.name, weight, *counterpart);
    } else if (const Weight* embedding = embedding_for(weight, given)) {
      add_pair(weight.name, weight, *embedding);
    } else if (!is_idle(weight)) {
      verdict.problems.push_back(stray_tensor(weight.stored->data.input->path, weight.name));
    }
  }
  for (const Weight& weight : given.all()) {
    if (found.find(weight.name) != nullptr || is_idle(weight)) continue;
    if (const Weight* embedding = embedding_for(weight, found)) {
      add_pair(weight.name, *embedding, weight);
    } else {
      verdict.problems.push_back(missing_tensor(checkpoint.folder(), weight.name));
    }
  }
  compare_values(std::move(pairs), options, verdict);
}

}  // namespace kconv
