#include "verify/keys.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "convert/models/labels.h"
#include "convert/text.h"
#include "formats/vocabulary/plain_text.h"
#include "formats/vocabulary/vocabulary.h"
#include "verify/load_faults.h"
#include "verify/settings.h"

namespace kconv {
namespace {

constexpr std::string_view kTokensKey = "tokenizer.ggml.tokens";
constexpr std::string_view kTypesKey = "tokenizer.ggml.token_type";
constexpr std::string_view kTokenScoresKey = "tokenizer.ggml.scores";

// Parts of the names of the tokenizer's keys that do not decide how a text is cut.
constexpr auto kTokenizerChoices = std::to_array<std::string_view>(
    {"_token_id", "chat_template", "suppress_tokens", "clean_spaces", "huggingface.json"});

// Releases of kconv differ in the context that they claim, and in which spare token has which key.
bool varies_by_release(std::string_view key) {
  return key.ends_with(".context_length") ||
         (key.ends_with("_token_id") && !contains(key, ".bos_") && !contains(key, ".eos_"));
}

bool is_choice(std::string_view key, bool is_sentencepiece) {
  // llama.cpp acts on it only in other vocabularies, and only its converter writes it.
  if (key == "tokenizer.ggml.metaspace.prepend_scheme") return is_sentencepiece;
  // In other vocabularies it only strips a space from a reply.
  if (key == "tokenizer.ggml.add_space_prefix") return !is_sentencepiece;
  if (key.starts_with("tokenizer.")) {
    return std::ranges::any_of(kTokenizerChoices,
                               [&](std::string_view part) { return contains(key, part); });
  }
  return key.starts_with("general.sampling.") || key.ends_with(".context_length");
}

bool is_special(double type) {
  return type == kControlToken || type == kUnknownToken || type == kUserDefinedToken;
}

std::string spelled(const Setting& setting, size_t index) {
  return setting.texts.empty() ? fmt::format("{:.9g}", setting.numbers[index])
                               : fmt::format("\"{}\"", setting.texts[index]);
}

std::string summary_of(const Setting* setting) {
  constexpr size_t kLongestShown = 60;
  if (setting == nullptr) return "none";
  if (setting->size() != 1) return fmt::format("{} values", setting->size());
  const std::string text = spelled(*setting, 0);
  return text.size() <= kLongestShown ? text : fmt::format("a text of {} bytes", text.size() - 2);
}

class KeyComparison {
 public:
  KeyComparison(const GgufMetadata& found, const GgufMetadata& expected, KeysOf owner,
                Choices choices, Verdict& verdict)
      : path_(found.origin()),
        found_(settings_of(found)),
        expected_(settings_of(expected)),
        has_known_defaults_(has_known_defaults(expected)),
        is_sentencepiece_(expected.string("tokenizer.ggml.model", "") == "llama"),
        owner_(owner),
        choices_(choices),
        verdict_(verdict) {}

  void run() {
    // With another architecture every key would differ.
    if (!compare("general.architecture")) return;
    std::set<std::string_view> keys;
    for (const Settings* settings : {&found_, &expected_}) {
      for (const auto& [key, setting] : *settings) keys.insert(key);
    }
    for (const std::string_view key : keys) compare(key);
  }

 private:
  static const Setting* find(const Settings& settings, std::string_view key) {
    const auto found = settings.find(key);
    return found == settings.end() ? nullptr : &found->second;
  }

  static double type_of(const Settings& settings, size_t token) {
    const Setting* types = find(settings, kTypesKey);
    return types != nullptr && token < types->numbers.size() ? types->numbers[token] : kNormalToken;
  }

  // llama.cpp does not act on these, and its converter leaves them out.
  bool is_for_krun(std::string_view key) const {
    // transformers saves a tokenizer.model's user-defined pieces as added tokens.
    if (owner_ == KeysOf::kCheckpoint) return key == "kconv.tokenizer.whole_piece_ids";
    return key.starts_with("kconv.") ||
           (has_known_defaults_ && key.ends_with(".attention.sliding_window"));
  }

  // Tools name and mark the rows beyond the tokenizer's in their own ways.
  bool is_padding(size_t token) const {
    const Setting* tokens = find(found_, kTokensKey);
    return type_of(expected_, token) == kUnusedToken &&
           (type_of(found_, token) == kUnusedToken ||
            (tokens != nullptr && token < tokens->texts.size() &&
             tokens->texts[token].starts_with("[PAD")));
  }

  bool is_same(std::string_view key, const Setting& found, const Setting& expected,
               size_t index) const {
    if (found.texts.empty() != expected.texts.empty()) return false;
    if ((key == kTokensKey || key == kTypesKey) && is_padding(index)) return true;
    if (!found.texts.empty()) return found.texts[index] == expected.texts[index];
    if (key == kTokenScoresKey && type_of(expected_, index) != kNormalToken) return true;
    const double value = expected.numbers[index];
    // A tool may round twice on the way to F32.
    const double slack = value == std::floor(value) ? 0 : 1e-6 * std::abs(value);
    return found.numbers[index] == value || std::abs(found.numbers[index] - value) <= slack;
  }

  // Whether the values at these places differ only as llama.cpp's converter makes them.
  bool is_converters_way(std::string_view key, const Setting& found, const Setting& expected,
                         std::span<const size_t> places) const {
    // It puts a space for each mark in a user-defined token.
    if (key == kTokensKey && !found.texts.empty() && !expected.texts.empty()) {
      return std::ranges::all_of(places, [&](size_t i) {
        return type_of(found_, i) == kUserDefinedToken &&
               found.texts[i] == with_spaces(expected.texts[i]);
      });
    }
    if (!found.texts.empty() || !expected.texts.empty()) return false;
    // It tells the kinds of special token apart by their looks.
    return key == kTypesKey && std::ranges::all_of(places, [&](size_t i) {
             return is_special(found.numbers[i]) && is_special(expected.numbers[i]);
           });
  }

  // Gives whether the key is the same.
  bool compare(std::string_view key) {
    const Setting* found = find(found_, key);
    const Setting* expected = find(expected_, key);
    if (found == nullptr || expected == nullptr) {
      if (found == expected) return true;
      report(key, is_choice(key, is_sentencepiece_) || (found == nullptr && is_for_krun(key)),
             false,
             fmt::format("is {}, but the source gives {}",
                         found != nullptr ? summary_of(found) : "absent", summary_of(expected)));
      return false;
    }

    std::vector<size_t> places;
    for (size_t i = 0; i < std::min(found->size(), expected->size()); ++i) {
      if (!is_same(key, *found, *expected, i)) places.push_back(i);
    }
    const bool is_list = found->size() == expected->size() && found->size() != 1;
    if (places.empty() && found->size() == expected->size()) return true;
    report(key,
           is_choice(key, is_sentencepiece_) ||
               (is_list && is_converters_way(key, *found, *expected, places)),
           !varies_by_release(key),
           is_list ? fmt::format("has {} at {}, but the source gives {} ({} of {} differ)",
                                 spelled(*found, places.front()), places.front(),
                                 spelled(*expected, places.front()), places.size(), found->size())
                   : fmt::format("is {}, but the source gives {}", summary_of(found),
                                 summary_of(expected)));
    return false;
  }

  void report(std::string_view key, bool is_free, bool has_changed, const std::string& cause) {
    const bool is_foreign = choices_ == Choices::kFree;
    Problem problem = key_problem(is_foreign ? ProblemKind::kDiffers : ProblemKind::kOtherSource,
                                  path_, key, cause);
    if (is_free && (is_foreign || !has_changed)) {
      verdict_.warnings.push_back(std::move(problem.message));
    } else {
      verdict_.problems.push_back(std::move(problem));
    }
  }

  std::string path_;
  Settings found_;
  Settings expected_;
  bool has_known_defaults_;
  bool is_sentencepiece_;
  KeysOf owner_;
  Choices choices_;
  Verdict& verdict_;
};

}  // namespace

void compare_keys(const GgufMetadata& found, const GgufMetadata& expected, KeysOf owner,
                  Choices choices, Verdict& verdict) {
  KeyComparison(found, expected, owner, choices, verdict).run();
  if (const std::string conflict = conflict_of_name(found, name_in(expected)); !conflict.empty()) {
    verdict.problems.push_back(
        key_problem(ProblemKind::kDiffers, found.origin(), "general.name", conflict));
  }
  const std::map<std::string, std::string> inherited = load_faults(expected);
  for (const auto& [key, cause] : load_faults(found)) {
    const bool is_reported = std::ranges::count(verdict.problems, key, &Problem::key) != 0;
    if (is_reported || inherited.contains(key)) continue;
    verdict.problems.push_back(key_problem(ProblemKind::kDiffers, found.origin(), key, cause));
  }
}

}  // namespace kconv
