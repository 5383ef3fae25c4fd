#include "convert/stages/quantize.h"

#include <algorithm>
#include <cctype>

#include "convert/earlier_choices.h"
#include "convert/recipes/calibration.h"
#include "convert/reuse.h"
#include "convert/stages/compress.h"
#include "formats/io/path.h"
#include "formats/letter_case.h"
#include "quant/error.h"
#include "tools/kconv/commands.h"
#include "tools/kconv/fit_arguments.h"
#include "tools/kconv/gguf_arguments.h"
#include "tools/kconv/writing_command.h"
#include "tools/terminal/progress.h"
#include "tools/terminal/text_file.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

constexpr std::string_view kShardFlag = "--max-shard-size";

bool is_number(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](uint8_t c) { return std::isdigit(c) != 0; });
}

// It starts as the names of types do, and has nothing that marks a path.
bool looks_like_type(const std::string& word) {
  constexpr std::array<std::string_view, 8> kFamilies{"Q",  "IQ",   "TQ",   "F",
                                                      "BF", "MXFP", "NVFP", "INT"};
  const size_t digit = word.find_first_of("0123456789");
  return word.find_first_of("./") == std::string::npos && digit != std::string::npos &&
         std::ranges::count(kFamilies, upper_case(word.substr(0, digit))) != 0;
}

// What llama-quantize calls its output when it is given no name.
std::string usual_name(const std::string& type) {
  return fmt::format("ggml-model-{}.gguf",
                     upper_case(is_number(type) ? std::string(mix_named(type).name) : type));
}

class Quantize final : public WritingCommand {
 public:
  Quantize()
      : WritingCommand({"quantize",
                        "Convert a model to a GGUF of any type, or to INT8 or INT4 safetensors",
                        "quantize Kimi-K2-Thinking k2.gguf --type IQ2_XXS --imatrix k2.imatrix"}) {
    add_path("SRC",
             "A checkpoint folder, safetensors file or index, a cached repository's id, or a GGUF",
             source_);
    add_word("OUT",
             "The GGUF to write, which splits are named after, or the folder for safetensors");
    add_word("TYPE", "In place of --type, as for llama-quantize; OUT may then be left out");
    add_word("THREADS", "In place of --threads, after TYPE");
    add_type_options();
    gguf_options_.first = arguments().size();
    add_all(fit_.declare(options_));
    add_rule_options();
    add_imatrix_options();
    add_file_options();
    add_path("--reuse",
             "An older GGUF of this model, from which to copy each tensor that would be the same",
             reused_, false);
    gguf_options_.second = arguments().size();
    add_size(std::string(kShardFlag), "The largest shard of safetensors (default: 5G)",
             compress_.max_shard_bytes);
    add_variant_option();
    add_consume_option();
    add_job_options();
    add({"--max-buffer-size", "SIZE", "Of that memory, the most for buffers; a bare number is MiB",
         [this](const std::string& text) {
           job().max_buffer_bytes = parse_size(is_number(text) ? text + "MiB" : text);
         }});
  }

  int run() override {
    take_words();
    settle_options();
    refuse_other_output_options();
    if (consumes() && output_.empty()) {
      fail_usage("OUT is required with --consume-source; name the output before {}", type_word_);
    }
    if (!output_.empty()) set_output(output_folder(output_));
    if (group_type_) return compress(*group_type_);
    fit_.check_paths(job());
    const ModelLocation location = locate_source(source_);
    const std::string output = output_file(output_path(location));
    const std::optional<Imatrix> imatrix = open_imatrix();
    if (imatrix) options_.imatrix = &*imatrix;
    keep_earlier_choices(system_files(), output, job(), location.is_gguf, options_);
    if (location.is_gguf) {
      const GgufModel source = read_gguf(source_files(), location.path);
      return finish(plan_from(source, output));
    }
    const Checkpoint source(source_files(), location.path);
    Plan plan = plan_from(Weights(source), output);
    return finish(std::move(plan));
  }

 private:
  void add_word(std::string name, std::string help) {
    add({std::move(name), "WORD", std::move(help), [this](const std::string& text) {
           if (text.empty()) fail_usage("is empty; give a value");
           words_.push_back(text);
         }});
  }

  void set_type(const std::string& name) {
    group_type_ = GroupType::parse(name);
    if (!group_type_) options_.types.mix = &mix_named(name);
  }

  void add_type_options() {
    TypeOptions& types = options_.types;
    add(offering(
        mix_choices(),
        {"--type", "TYPE",
         mix_names() + " (default: native, which keeps the source's values); for safetensors, "
                       "int8-g64 or int4-g32",
         [&](const std::string& text) {
           set_type(text);
           has_type_flag_ = true;
         }}));
    const auto add_tensor_type = [&](std::string name, std::string help, const Codec*& codec,
                                     std::optional<GroupType>& group_type) {
      add(offering(type_choices(), {std::move(name), "TYPE", std::move(help),
                                    [&codec, &group_type](const std::string& text) {
                                      group_type = GroupType::parse(text);
                                      if (!group_type) codec = &type_named(text);
                                    }}));
    };
    add_tensor_type("--output-tensor-type",
                    "The type of output.weight, or of an embedding tied to it", types.output_type,
                    compress_.head_type);
    add_tensor_type("--token-embedding-type", "The type of token_embd.weight", types.embedding_type,
                    compress_.embedding_type);
  }

  void add_rule_options() {
    TypeOptions& types = options_.types;
    add_flag("--pure", "Use the type for every matrix, with no wider ones mixed in", types.is_pure);
    add(repeatable(
        {"--tensor-type", "REGEX=TYPE",
         "The type of the tensors that match; the first rule that matches counts",
         [&](const std::string& text) { types.rules.emplace_back(text, "--tensor-type"); }}));
    add(repeatable(
        {"--tensor-type-file", "PATH", "A file of such rules", [&](const std::string& path) {
           const std::vector<TypeRule> rules = parse_type_rules(read_option_file(path), path);
           types.rules.insert(types.rules.end(), rules.begin(), rules.end());
           keys_.files.push_back(path);
         }}));
    add_flag("--leave-output-tensor", "Leave output.weight as it is", types.leaves_output);
    add_flag("--allow-requantize", "Change the type of a GGUF's tensors that are quantized already",
             options_.allows_requantizing);
  }

  void add_imatrix_options() {
    add_path("--imatrix", "An importance matrix from \"krun imatrix\" or llama-imatrix",
             imatrix_path_, false);
    add(repeatable({"--include-weights", "TEXT", "Use only its entries with this in their names",
                    [this](const std::string& text) { included_.push_back(text); }}));
    add(repeatable({"--exclude-weights", "TEXT", "Use none of its entries with this in their names",
                    [this](const std::string& text) { excluded_.push_back(text); }}));
    add_flag("--flat-head", "Do not weigh a head that has no entry by the final norm",
             options_.has_flat_head);
    add({"--no-covariance", "", "Round each block alone, although the imatrix has covariances",
         [this](const std::string&) { options_.compensates = false; }});
  }

  void add_file_options() {
    add(repeatable({"--prune-layers", "L0,L1,...", "Drop these layers, and renumber the rest",
                    [this](const std::string& text) {
                      for (size_t at = 0, end = 0; at <= text.size(); at = end + 1) {
                        end = std::min(text.find(',', at), text.size());
                        options_.pruned_layers.insert(
                            parse_count(text.substr(at, end - at), UINT32_MAX));
                      }
                    }}));
    add_all(splits_.declare("The largest file (default: 48G, or with TYPE no limit)",
                            "The most tensors in a file"));
    add_flag("--keep-split", "Split as the source GGUF is split", options_.keeps_splits);
    add_flag("--unsplit-mla", "Leave attn_kv_b whole, as vLLM's GGUF loader wants it",
             options_.unsplits_mla);
    add_flag("--allow-incompatible", "Write a model that llama.cpp would not load, or get wrong",
             options_.allows_incompatible);
    add_text("--name", "TEXT", "The model's name in the GGUF (default: its folder's name)",
             options_.name);
    add_text("--pre-tokenizer", "NAME",
             "llama.cpp's name for the tokenizer's splitter (default: recognise it)",
             options_.pre_tokenizer);
    add_all(keys_.declare());
  }

  // "OUT", or llama-quantize's "[OUT] TYPE [THREADS]".
  void take_words() {
    if (words_.empty()) fail_usage("OUT is required; see \"kconv quantize --help\"");
    std::span<const std::string> rest = words_;
    // A mistyped type must not become the name of a full-size copy.
    const bool is_meant_as_type = rest.size() == 1 && looks_like_type(rest.front());
    if (has_type_flag_ || (find_mix(rest.front()) == nullptr && !is_meant_as_type)) {
      output_ = rest.front();
      rest = rest.subspan(1);
    }
    if (rest.empty()) return;
    if (has_type_flag_) {
      fail_usage("\"{}\" follows OUT, where a type would go, but there is --type too; give one",
                 rest.front());
    }
    if (output_.empty() && rest.size() == 2 && rest.back().ends_with(".gguf")) {
      fail_usage("{}: follows the type; write it before {}", rest.back(), rest.front());
    }
    if (rest.size() > 2) {
      fail_usage("\"{}\" is a type, and so cannot be OUT; write ./{} for a file", rest[0], rest[0]);
    }
    type_word_ = rest.front();
    set_type(type_word_);
    if (rest.size() == 1) return;
    if (job().threads != 0) fail_usage("--threads: is given as THREADS too; give one of them");
    try {
      job().threads = parse_threads(rest.back());
    } catch (const Error& error) {
      fail_usage("THREADS: {}", error.what());
    }
  }

  void settle_options() {
    const TypeOptions& types = options_.types;
    if (types.mix->name == "COPY" &&
        (!types.rules.empty() || types.experts || types.output_type != nullptr ||
         types.embedding_type != nullptr)) {
      fail_usage("COPY: changes no tensor's type; use native to change only some");
    }
    if (types.leaves_output && types.output_type != nullptr) {
      fail_usage(
          "--leave-output-tensor: cannot be used with --output-tensor-type; give one of them");
    }
    if (options_.keeps_splits && (splits_.has_limit() || splits_.options.starts_empty)) {
      fail_usage("--keep-split: leaves nothing to choose; leave out the other flags for splitting");
    }
    // What is written for llama-quantize expects one file.
    if (splits_.options.most_bytes == kNoLimit && type_word_.empty() && !options_.keeps_splits) {
      splits_.options.most_bytes = options_.splits.most_bytes;
    }
    options_.splits = splits_.options;
    options_.edits = keys_.edits;
    options_.is_for_sizes = job().is_dry_run;
    if (!is_utf8(options_.name)) fail_usage("--name: is not UTF-8 text; check its spelling");
    if (!group_type_) fit_.settle(options_, has_type_flag_ || !type_word_.empty(), consumes());
  }

  void refuse_other_output_options() const {
    for (const size_t place : given()) {
      const std::string& name = arguments()[place].names;
      if (group_type_ && place >= gguf_options_.first && place < gguf_options_.second) {
        fail_usage("{}: is for a GGUF, and {} writes safetensors; leave it out", name,
                   group_type_->name());
      }
      if (!group_type_ && name == kShardFlag) {
        fail_usage("{}: is for safetensors; for a GGUF, use --split-max-size", name);
      }
    }
    const TypeOptions& types = options_.types;
    if (group_type_ ? types.output_type != nullptr || types.embedding_type != nullptr
                    : compress_.head_type || compress_.embedding_type) {
      fail_usage(
          "--output-tensor-type and --token-embedding-type: must suit the output; write {}",
          group_type_ ? "int8-g64 or the like for safetensors" : "Q8_0 or the like for a GGUF");
    }
  }

  int compress(const GroupType& type) {
    if (output_.empty()) {
      fail_usage("OUT is required; name the folder to write before {}", type_word_);
    }
    if (output_.ends_with(".gguf")) {
      fail_usage("{}: names a GGUF, but {} writes safetensors; name a folder, or use --type {}",
                 output_, type.name(), type.bits == 8 ? "Q8_0" : "Q4_K_M");
    }
    compress_.type = type;
    compress_.max_memory_bytes = job().max_memory_bytes;
    const std::unique_ptr<Checkpoint> source = open_checkpoint(source_);
    keep_earlier_choices(system_files(), output_folder(output_), job(), compress_);
    const Plan plan = plan_compress(Weights(*source), output_folder(output_), compress_);
    return write(plan);
  }

  std::string output_path(const ModelLocation& source) const {
    if (!output_.empty()) return output_;
    if (source.is_gguf) return join_path(parent_path(source.path), usual_name(type_word_));
    if (job().is_dry_run) return usual_name(type_word_);
    fail_usage("OUT is required when SRC is a checkpoint; name the GGUF to write before {}",
               type_word_);
  }

  std::optional<Imatrix> open_imatrix() const {
    const bool excludes = !excluded_.empty();
    const std::vector<std::string>& parts = excludes ? excluded_ : included_;
    if (excludes && !included_.empty()) {
      fail_usage("--include-weights: cannot be used with --exclude-weights; give one of them");
    }
    if (imatrix_path_.empty()) {
      if (!options_.compensates) {
        fail_usage("--no-covariance: is about an imatrix; add --imatrix, or leave it out");
      }
      if (parts.empty()) return std::nullopt;
      fail_usage("--{}-weights: chooses among the entries of an imatrix; add --imatrix",
                 excludes ? "exclude" : "include");
    }
    Imatrix imatrix = read_imatrix(system_files(), imatrix_path_);
    if (!parts.empty()) select_entries(imatrix, parts, excludes);
    return imatrix;
  }

  template <class Source>
  Plan plan_from(const Source& source, const std::string& output) {
    ProgressDisplay display;
    options_.planning = {job().threads, job().max_memory_bytes, display.supervision()};
    return plan_quantize(source, output, options_);
  }

  int finish(Plan plan) {
    plan.source.option_files = keys_.files;
    if (!reused_.empty()) add_reuse(system_files(), reused_, plan);
    for (const std::string& part : included_) plan.options.emplace_back("include-weights", part);
    for (const std::string& part : excluded_) plan.options.emplace_back("exclude-weights", part);
    fit_.check_against(plan, job());
    if (options_.target) fit_.check_source(plan, job());
    // Parts run at once, and each knows only its share.
    if (job().part) return write(plan);
    job().on_start = [&] { fit_.write_recipe(plan); };
    const std::vector<JobReport> reports = execute({&plan, 1});
    fit_.write_report(as_executed({&plan, 1}).front(), reports.front());
    report({&plan, 1}, reports);
    return 0;
  }

  std::string source_;
  std::vector<std::string> words_;  // the arguments after it that are not flags
  std::string output_;              // may stay empty if there is a type among the words
  std::string type_word_;
  bool has_type_flag_ = false;
  std::string imatrix_path_;
  std::string reused_;
  std::vector<std::string> included_;
  std::vector<std::string> excluded_;
  FitArguments fit_;
  SplitArguments splits_;
  KeyArguments keys_;
  QuantizeOptions options_;
  std::pair<size_t, size_t> gguf_options_;  // the range of arguments() that only a GGUF takes
  std::optional<GroupType> group_type_;     // set if the output is safetensors
  CompressOptions compress_{};
};

}  // namespace

std::unique_ptr<Command> quantize_command() { return std::make_unique<Quantize>(); }

}  // namespace kconv
