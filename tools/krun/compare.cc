#include <fmt/ranges.h>

#include <algorithm>

#include "formats/model_location.h"
#include "quant/error.h"
#include "runtime/eval/embeddings.h"
#include "runtime/eval/model_stamp.h"
#include "runtime/eval/saved_base.h"
#include "tools/krun/commands.h"
#include "tools/krun/comparison_report.h"
#include "tools/krun/output_file.h"
#include "tools/krun/text_command.h"
#include "tools/terminal/output.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

// A model, and how it reads text.
struct Side {
  explicit Side(LoadedModel model)
      : loaded(std::move(model)),
        tokenizer(loaded.vocabulary(), origin()),
        vocabulary(vocabulary_fingerprint(tokenizer)) {}
  const std::string& origin() const { return loaded.origin(); }

  LoadedModel loaded;
  Tokenizer tokenizer;
  Hash vocabulary;
};

struct Verdict {
  std::string_view name;
  std::string_view text;
};

constexpr Verdict kPassed{"passed", "within the limits"};
constexpr Verdict kFailed{"failed", "failed"};
constexpr Verdict kNoLimit{"no_limit", "none, since there is no limit; give one with --max-kl"};
constexpr Verdict kIndexerUnjudged{
    "partly_judged", "within the limits, but the indexer was not judged; raise --ctx-size"};
constexpr Verdict kSettingsUnjudged{
    "partly_judged", "within the limits, but the two may differ in a way that was not judged"};
constexpr Verdict kPoolingUnjudged{
    "partly_judged",
    "within the limits, but the pooled result was not judged; use kconv verify --source"};
constexpr Verdict kOwnBase{"partly_judged",
                           "nothing was judged, since the model is its own base; name another"};
constexpr Verdict kExpertsUnjudged{
    "partly_judged", "within the limits, but not every expert was judged; use more text"};

bool is_same_artifact(const LoadedModel& one, const LoadedModel& other) {
  const auto is_same_file = [](const auto& a, const auto& b) {
    return a->status.same_file(b->status);
  };
  return std::ranges::equal(one.inputs(), other.inputs(), is_same_file) &&
         (one.experts() == nullptr || one.experts()->homes() == other.experts()->homes());
}

class Compare final : public TextCommand {
 public:
  Compare()
      : TextCommand({"compare", "Measure how far one artifact of a model is from another",
                     "compare -m q4_k_m.gguf --base Kimi-K2-Thinking --max-kl 0.05"},
                    "The text (default: a saved base's, or a short one that is bundled)") {
    add_path("--base", "The artifact to compare with, or predictions that --save-base wrote",
             base_);
    add_text("--base-variant", "NAME", "As --variant, for the base", base_variant_);
    add_path("--save-base", "Also save the base's predictions, to use as --base again", saved_,
             false);
    add({"--max-kl", "NATS", "Exit with 1 if the mean KL divergence is higher",
         [this](const std::string& text) { most_divergence_ = parse_real(text); }});
    add({"--max-ppl-increase", "PERCENT", "Exit with 1 if the perplexity rises by more",
         [this](const std::string& text) {
           most_increase_ = parse_real(
               std::string_view(text).substr(0, text.size() - (text.ends_with('%') ? 1 : 0)));
         }});
    add_flag("--layers", "Show how far the states differ after each layer", shows_layers_);
  }

  int run() override {
    open_text();
    base_ = with_variant(system_files(), base_, base_variant_);
    std::optional<SavedBase> saved = open_saved_base(system_files(), base_);
    const std::unique_ptr<Backend> backend = open_streaming_backend(saved ? 1 : 2);
    store_options().may_be_unused = !saved;
    const Side side(open_model());
    return saved ? compare_with_saved(side, *backend, *saved) : compare_with_model(side, *backend);
  }

 private:
  int compare_with_saved(const Side& side, Backend& backend, SavedBase& base) {
    if (!saved_.empty()) fail_usage("--save-base: {} is already a saved base; leave it out", base_);
    if (base.vocabulary != side.vocabulary) return refuse_vocabulary(side);
    if (!base.splitting) {
      print_notes({base_ + " was saved without the tokens of a varied text, so the pre-tokenizers "
                           "are compared only on English"});
    } else if (base.splitting != splitting_fingerprint(side.tokenizer)) {
      return refuse_vocabulary(side);
    }
    Chunks& chunks = base.chunks;
    check_length(side.loaded, chunks.length);
    if (most_chunks() != SIZE_MAX && most_chunks() > chunks.count()) {
      print_notes({fmt::format("{} has only {}", base_, format_plural(chunks.count(), "chunk"))});
    }
    chunks.bos = side.tokenizer.added_bos();
    chunks.tokens.resize(std::min(chunks.count(), most_chunks()) * chunks.length);
    if (has_text() &&
        cut_text(std::array{&side.tokenizer}, chunks.length, chunks.count())[0].tokens !=
            chunks.tokens) {
      fail_usage("{}: is not the text that {} was saved with; leave it out", text_name(), base_);
    }
    if (base.endings) {
      compare_endings(side, *base.endings);
    } else {
      print_notes({base_ + " was saved without its end tokens, so those are not compared"});
    }
    compare_pooling(side, base.pooling);
    compare_chat_settings(side, base.chat_template, base.token_rules);
    base_embeddings_ = base.embeddings;
    is_own_base_ = base.stamp == stamp_of(side.loaded);
    if (base.embeddings.empty()) {
      print_notes({base_ + " was saved without its embeddings, so those are judged only as far as "
                           "the text has their tokens"});
    }
    if (!base.reach) {
      print_notes({base_ + " was saved without its sliding window and RoPE, so those are judged "
                           "only as far as a chunk goes"});
    }
    return judge(side, std::array{&side.loaded}, backend, *base.predictions, chunks, base.reach,
                 base.is_indexer_unjudged);
  }

  int compare_with_model(const Side& side, Backend& backend) {
    // --experts and --indexer are for the first of the two that is a store.
    StoreOptions store = side.loaded.experts() == nullptr
                             ? store_options()
                             : StoreOptions{.cache_bytes = store_options().cache_bytes};
    store.may_be_unused = false;
    const Side base(LoadedModel(system_files(), base_, store));
    print_notes(base.loaded.notes());
    const size_t length = chunk_length(base.loaded);
    if (base.vocabulary != side.vocabulary ||
        splitting_fingerprint(base.tokenizer) != splitting_fingerprint(side.tokenizer)) {
      return refuse_vocabulary(side);
    }
    check_length(side.loaded, length);
    const std::vector<Chunks> cuts =
        cut_text(std::array{&base.tokenizer, &side.tokenizer}, length, most_chunks());
    const Chunks& chunks = cuts.front();
    refuse_if_empty(chunks);
    if (cuts.back().tokens != chunks.tokens) return refuse_vocabulary(side);
    compare_endings(side, endings_of(base.tokenizer));
    compare_pooling(side, Pooling::of(base.loaded.model()));
    compare_chat_settings(side, template_fingerprint(base.tokenizer),
                          rules_fingerprint(base.tokenizer));
    base_embeddings_ = sketch_embeddings(base.loaded.model());
    is_own_base_ = is_same_artifact(side.loaded, base.loaded);
    const std::array models{&side.loaded, &base.loaded};
    std::unique_ptr<OutputLock> lock;
    std::unique_ptr<Predictions> predictions = predict_with(base.loaded, backend, chunks);
    const Reach reach = reach_of(base.loaded.model(), backend);
    if (!saved_.empty()) {
      lock = prepare_output(saved_, is_forced(), models, text_path());
      predictions = saving(std::move(predictions), system_files(), saved_, chunks, base.loaded,
                           base.tokenizer, backend);
    }
    return judge(side, models, backend, *predictions, chunks, reach,
                 has_unjudged_indexer(base.loaded, chunks));
  }

  void compare_endings(const Side& side, const Endings& base) {
    const Endings own = endings_of(side.tokenizer);
    const auto spell = [](const std::optional<Token>& token) {
      return token ? std::to_string(*token) : "none";
    };
    if (own.adds_eos != base.adds_eos) {
      failures_.push_back(
          fmt::format("{}: adds {} EOS to every prompt, unlike {}; convert it again from the same "
                      "checkpoint",
                      side.origin(), own.adds_eos ? "an" : "no", base_));
    }
    if (own.eos != base.eos) {
      failures_.push_back(
          fmt::format("{}: its EOS token is {}, but that of {} is {}; convert it again from the "
                      "same checkpoint",
                      side.origin(), spell(own.eos), base_, spell(base.eos)));
    } else if (own.all != base.all) {
      const std::string difference =
          fmt::format("{}: its replies end at the tokens {}, but those of {} at {}", side.origin(),
                      fmt::join(own.all, ", "), base_, fmt::join(base.all, ", "));
      if (!base.has_all && std::ranges::includes(own.all, base.all)) {
        print_notes({difference});
      } else {
        failures_.push_back(difference + "; convert it again from the same checkpoint");
      }
    }
  }

  void compare_pooling(const Side& side, const std::optional<Pooling>& base) {
    const Pooling own = Pooling::of(side.loaded.model());
    is_pooling_unjudged_ = own.has_head || (!base && own.type != 0);
    if (!base || own == *base) return;
    failures_.push_back(
        fmt::format("{}: its pooling_type or the head that follows is not that of {}; convert it "
                    "again from the "
                    "same checkpoint",
                    side.origin(), base_));
  }

  // Publishers change templates on purpose, and other converters drop the rules.
  void compare_chat_settings(const Side& side, const std::optional<Hash>& templates,
                             const std::optional<Hash>& rules) {
    const auto compare = [&](std::string_view name, const std::optional<Hash>& base,
                             const std::optional<Hash>& own) {
      if (!base || base == own) return;
      unjudged_settings_.emplace_back(name);
      print_notes({fmt::format("{}: differs from {} in its {}, and the text does not judge that",
                               side.origin(), base_, name)});
    };
    compare("chat template", templates, template_fingerprint(side.tokenizer));
    compare("token rules", rules, rules_fingerprint(side.tokenizer));
  }

  void compare_embeddings(const Side& side) {
    const std::optional<std::string> row =
        find_unlike_embedding(sketch_embeddings(side.loaded.model()), base_embeddings_);
    if (!row) return;
    unjudged_settings_.emplace_back("embeddings");
    print_notes({fmt::format("{}: {} is unlike that of {}, and the text may not judge that",
                             side.origin(), *row, base_)});
  }

  void note_unrun_parts(const Side& side) {
    for (const DroppedTensors& dropped : side.loaded.model().dropped) {
      if (dropped.rule != "vision" && dropped.rule != "multi-token prediction") continue;
      unjudged_settings_.push_back(dropped.rule);
      print_notes({fmt::format(
          "{}: its weights for {} are not run; judge them with \"kconv verify --source\"",
          side.origin(), dropped.rule)});
    }
  }

  void compare_reach(const Side& side, const Reach& own, const Reach& base, size_t length) {
    for (const std::string& name : unjudged_settings(own, base, length)) {
      unjudged_settings_.push_back(name);
      print_notes(
          {fmt::format("{}: its {} is not that of {}, and chunks of {} tokens are too short to "
                       "judge that; raise --ctx-size",
                       side.origin(), name, base_, length)});
    }
    if (own.context < base.context) {
      print_notes({fmt::format("{}: its context is {} tokens, but that of {} is {}", side.origin(),
                               own.context, base_, base.context)});
    }
  }

  int refuse_vocabulary(const Side& side) {
    failures_.push_back(fmt::format(
        "{}: its vocabulary is not that of {}; convert it again from the same checkpoint",
        side.origin(), base_));
    JsonWriter document = begin_document("compare");
    return conclude(document, kFailed);
  }

  int judge(const Side& side, std::span<const LoadedModel* const> models, Backend& backend,
            Predictions& base, const Chunks& chunks, const std::optional<Reach>& base_reach,
            bool is_base_indexer_unjudged) {
    const std::unique_ptr<Predictions> model = predict_with(side.loaded, backend, chunks);
    if (model->vocabulary_size() != base.vocabulary_size()) return refuse_vocabulary(side);
    if (base_reach) {
      compare_reach(side, reach_of(side.loaded.model(), backend), *base_reach, chunks.length);
    }
    const Comparison comparison = supervised(models, [&](const EvaluationOptions& options) {
      return compare_models(*model, base, chunks, options);
    });
    compare_embeddings(side);
    note_unrun_parts(side);
    const bool is_indexer_unjudged =
        is_base_indexer_unjudged || has_unjudged_indexer(side.loaded, chunks);
    const Verdict& verdict = apply_limits(side, comparison, is_indexer_unjudged);

    JsonWriter document = begin_document("compare");
    add_chunks(document, chunks, comparison.batches);
    add_comparison(document, comparison, chunks, side.tokenizer);
    document.member("unjudged_indexer", is_indexer_unjudged)
        .member("unjudged_pooling", is_pooling_unjudged_)
        .member("unjudged_settings", unjudged_settings_);
    add_statistics(document, side.loaded);
    if (!is_json()) {
      print_result(describe(chunks, comparison.batches) + '\n' +
                   format_comparison(comparison, verdict.text) +
                   (shows_layers_ ? '\n' + format_layers(comparison) : ""));
    }
    print_statistics(side.loaded);
    return conclude(document, verdict);
  }

  const Verdict& apply_limits(const Side& side, const Comparison& comparison,
                              bool is_indexer_unjudged) {
    if (comparison.divergence.value() > most_divergence_) {
      failures_.push_back(fmt::format(
          "{}: the KL divergence of {:.6g} is above --max-kl {}; see where with --layers",
          side.origin(), comparison.divergence.value(), most_divergence_));
    }
    if (perplexity_change(comparison) > most_increase_) {
      failures_.push_back(
          fmt::format("{}: the perplexity rises by {:.4g}%, above --max-ppl-increase {}%; see "
                      "where with --layers",
                      side.origin(), perplexity_change(comparison), most_increase_));
    }
    if (!failures_.empty()) return kFailed;
    if (std::isinf(most_divergence_) && std::isinf(most_increase_)) return kNoLimit;
    if (is_own_base_) return kOwnBase;
    if (is_pooling_unjudged_) return kPoolingUnjudged;
    if (!unjudged_settings_.empty()) return kSettingsUnjudged;
    if (comparison.unjudged_experts() != 0) return kExpertsUnjudged;
    return is_indexer_unjudged ? kIndexerUnjudged : kPassed;
  }

  int conclude(JsonWriter& document, const Verdict& verdict) const {
    if (is_json()) {
      document.member("max_kl", most_divergence_)
          .member("max_ppl_increase_percent", most_increase_);
      document.member("verdict", verdict.name).member("ok", failures_.empty());
      print_document(document.member("failures", failures_));
    }
    for (const std::string& failure : failures_) print_diagnostic(failure);
    return failures_.empty() ? 0 : 1;
  }

  std::string base_;
  std::string base_variant_;
  std::string saved_;
  double most_divergence_ = INFINITY;
  double most_increase_ = INFINITY;
  bool shows_layers_ = false;
  std::vector<SketchedTable> base_embeddings_;
  bool is_own_base_ = false;
  bool is_pooling_unjudged_ = false;
  std::vector<std::string> unjudged_settings_;
  std::vector<std::string> failures_;
};

}  // namespace

std::unique_ptr<Command> compare_command() { return std::make_unique<Compare>(); }

}  // namespace kconv
