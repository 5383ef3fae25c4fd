#include "tools/krun/comparison_report.h"

#include <fmt/format.h>

#include "tools/terminal/output.h"

namespace kconv {
namespace {

std::string spelled(const Tokenizer& tokenizer, std::span<const Token> tokens) {
  std::string text;
  for (const Token token : tokens) text += tokenizer.bytes_of(token);
  return text;
}

// A broken model's can have hundreds of digits.
std::string figure(double value, int decimals) {
  return value < 1e7 ? fmt::format("{:.{}f}", value, decimals) : fmt::format("{:.3e}", value);
}

}  // namespace

double perplexity_change(const Comparison& comparison) {
  return 100 * (comparison.loss_change.exponential() - 1);
}

std::string format_perplexity(const Mean& loss) {
  return figure(loss.exponential(), 4) + " ± " + figure(loss.exponential_error(), 4);
}

std::string format_comparison(const Comparison& comparison, std::string_view verdict) {
  const double change = perplexity_change(comparison);
  std::vector<std::vector<std::string>> rows{
      {"perplexity", format_perplexity(comparison.loss)},
      {"  of the base", format_perplexity(comparison.base_loss)},
      {"  change", fmt::format("{}{}% ± {}%", change >= 0 ? "+" : "", figure(change, 3),
                               figure(100 * comparison.loss_change.exponential_error(), 3))},
      {"KL divergence", fmt::format("{:.6f} ± {:.6f}", std::max(comparison.divergence.value(), 0.0),
                                    comparison.divergence.error())},
      {"  99th percentile", fmt::format("{:.6f}", comparison.divergence_percentile(0.99))},
      {"same top token", fmt::format("{:.2f}% ± {:.2f}%", 100 * comparison.same_top_token.value(),
                                     100 * comparison.same_top_token.error())},
      {"same continuation",
       fmt::format("{} of {}", comparison.identical_continuations(), Traces::kContinuations)}};
  if (comparison.expert_count() != 0) {
    rows.push_back({"unjudged experts", fmt::format("{} of {}", comparison.unjudged_experts(),
                                                    comparison.expert_count())});
  }
  rows.push_back({"verdict", std::string(verdict)});
  return format_table("<<", rows);
}

std::string format_layers(const Comparison& comparison) {
  const std::vector<double>& differences = comparison.layer_differences;
  if (differences.empty()) return "The models have different numbers of layers.\n";
  std::vector<std::vector<std::string>> rows{{"layer", "difference", "rise"}};
  std::vector<double> rises;
  for (size_t layer = 0; layer < differences.size(); ++layer) {
    rises.push_back(differences[layer] - (layer == 0 ? 0 : differences[layer - 1]));
    rows.push_back({std::to_string(layer), fmt::format("{:.3f}%", 100 * differences[layer]),
                    fmt::format("{:+.3f}", 100 * rises.back())});
  }
  const auto first =
      std::ranges::find_if(differences, [](double difference) { return difference != 0; });
  return format_table(">>>", rows) +
         (first == differences.end()
              ? "No layer differs.\n"
              : fmt::format("They part in layer {}, and the difference rises most in layer {}.\n",
                            first - differences.begin(),
                            std::ranges::max_element(rises) - rises.begin()));
}

void add_comparison(JsonWriter& document, const Comparison& comparison, const Chunks& chunks,
                    const Tokenizer& tokenizer) {
  document.member("scored_tokens", comparison.loss.count());
  document.member("perplexity", comparison.loss.exponential())
      .member("perplexity_error", comparison.loss.exponential_error());
  document.member("base_perplexity", comparison.base_loss.exponential())
      .member("base_perplexity_error", comparison.base_loss.exponential_error());
  document.member("perplexity_change_percent", perplexity_change(comparison))
      .member("perplexity_change_percent_error", 100 * comparison.loss_change.exponential_error());
  document.member("kl_mean", comparison.divergence.value())
      .member("kl_error", comparison.divergence.error());
  document.member("kl_median", comparison.divergence_percentile(0.5))
      .member("kl_p99", comparison.divergence_percentile(0.99))
      .member("kl_max", comparison.divergence_percentile(1));
  document.member("top_token_agreement", comparison.same_top_token.value());
  document.member("identical_continuations", comparison.identical_continuations());
  document.key("continuations").begin_array();
  const size_t length = Traces::continuation_length(chunks);
  for (size_t i = 0; i < Traces::kContinuations; ++i) {
    document.begin_object().member("prompt", spelled(tokenizer, Traces::prompt(chunks, i)));
    document.member(
        "text",
        spelled(tokenizer, std::span(comparison.continuations).subspan(i * length, length)));
    document
        .member("base_text",
                spelled(tokenizer,
                        std::span(comparison.base_continuations).subspan(i * length, length)))
        .end();
  }
  document.end().key("layer_differences").begin_array();
  for (const double difference : comparison.layer_differences) document.value(difference);
  document.end().member("expert_count", comparison.expert_count());
  document.member("unjudged_experts", comparison.unjudged_experts()).key("unjudged").begin_array();
  for (const auto& [layer, is_reached] : comparison.coverage) {
    std::vector<uint64_t> experts;
    for (size_t expert = 0; expert < is_reached.size(); ++expert) {
      if (!is_reached[expert]) experts.push_back(expert);
    }
    if (!experts.empty()) {
      document.begin_object().member("layer", layer).member("experts", experts).end();
    }
  }
  document.end();
}

}  // namespace kconv
