#include "convert/stages/quantize.h"

#include <algorithm>
#include <cctype>

#include "convert/recipes/calibration.h"
#include "formats/io/path.h"
#include "formats/model_location.h"
#include "quant/error.h"
#include "tools/kconv/commands.h"
#include "tools/kconv/gguf_arguments.h"
#include "tools/kconv/writing_command.h"
#include "tools/terminal/text_file.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

bool is_number(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](uint8_t c) { return std::isdigit(c) != 0; });
}

std::string in_capitals(std::string text) {
  std::ranges::transform(text, text.begin(),
                         [](uint8_t c) { return static_cast<char>(std::toupper(c)); });
  return text;
}

// It starts as the names of types do, and has nothing that marks a path.
bool looks_like_type(const std::string& word) {
  constexpr std::array<std::string_view, 7> kFamilies{"Q", "IQ", "TQ", "F", "BF", "MXFP", "NVFP"};
  const size_t digit = word.find_first_of("0123456789");
  return word.find_first_of("./") == std::string::npos && digit != std::string::npos &&
         std::ranges::count(kFamilies, in_capitals(word.substr(0, digit))) != 0;
}

// What llama-quantize calls its output when it is given no name.
std::string usual_name(const std::string& type) {
  return fmt::format("ggml-model-{}.gguf",
                     in_capitals(is_number(type) ? std::string(mix_named(type).name) : type));
}

class Quantize final : public WritingCommand {
 public:
  Quantize()
      : WritingCommand({"quantize", "Convert a checkpoint or a GGUF to a GGUF of any type",
                        "quantize Kimi-K2-Thinking k2.gguf --type IQ2_XXS --imatrix k2.imatrix"}) {
    add_path("SRC",
             "A checkpoint folder, safetensors file or index, a cached repository's id, or a GGUF",
             source_);
    add_word("OUT", "The GGUF to write; splits are named after it");
    add_word("TYPE", "In place of --type, as for llama-quantize; OUT may then be left out");
    add_word("THREADS", "In place of --threads, after TYPE");
    add_type_options();
    add_imatrix_options();
    add_file_options();
    add_job_options();
    add({"--max-buffer-size", "SIZE", "Of that memory, the most for buffers; a bare number is MiB",
         [this](const std::string& text) {
           job().max_buffer_bytes = parse_size(is_number(text) ? text + "MiB" : text);
         }});
  }

  int run() override {
    take_words();
    settle_options();
    const ModelLocation location = locate_model(system_files(), source_);
    const std::string output = output_file(output_path(location));
    const std::optional<Imatrix> imatrix = open_imatrix();
    if (imatrix) options_.imatrix = &*imatrix;
    if (location.is_gguf) {
      const GgufModel source = read_gguf(system_files(), location.path);
      return finish(plan_quantize(source, output, options_));
    }
    const Checkpoint source(system_files(), location.path);
    Plan plan = plan_quantize(Weights(source), output, options_);
    return finish(std::move(plan));
  }

 private:
  void add_word(std::string name, std::string help) {
    add({std::move(name), "WORD", std::move(help), [this](const std::string& text) {
           if (text.empty()) fail_usage("is empty; give a value");
           words_.push_back(text);
         }});
  }

  void add_type_options() {
    TypeOptions& types = options_.types;
    add({"--type", "TYPE", mix_names() + " (default: native, which loses nothing)",
         [&](const std::string& text) {
           types.mix = &mix_named(text);
           has_type_flag_ = true;
         }});
    add_flag("--pure", "Use the type for every matrix, with no wider ones mixed in", types.is_pure);
    add(repeatable(
        {"--tensor-type", "REGEX=TYPE",
         "The type of the tensors that match; the first rule that matches counts",
         [&](const std::string& text) { types.rules.emplace_back(text, "--tensor-type"); }}));
    add(repeatable(
        {"--tensor-type-file", "PATH", "A file of such rules", [&](const std::string& path) {
           const std::vector<TypeRule> rules = parse_type_rules(read_text_file(path), path);
           types.rules.insert(types.rules.end(), rules.begin(), rules.end());
           keys_.files.push_back(path);
         }}));
    add({"--output-tensor-type", "TYPE", "The type of output.weight, or of an embedding tied to it",
         [&](const std::string& text) { types.output_type = &type_named(text); }});
    add({"--token-embedding-type", "TYPE", "The type of token_embd.weight",
         [&](const std::string& text) { types.embedding_type = &type_named(text); }});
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
    add_text("--name", "TEXT", "The model's name in the GGUF (default: its model_type)",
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
    if (rest.size() > 2) {
      fail_usage("\"{}\" is a type, and so cannot be OUT; write ./{} for a file", rest[0], rest[0]);
    }
    type_word_ = rest.front();
    options_.types.mix = &mix_named(type_word_);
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
        (!types.rules.empty() || types.output_type != nullptr || types.embedding_type != nullptr)) {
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
      if (parts.empty()) return std::nullopt;
      fail_usage("--{}-weights: chooses among the entries of an imatrix; add --imatrix",
                 excludes ? "exclude" : "include");
    }
    Imatrix imatrix = read_imatrix(system_files(), imatrix_path_);
    if (!parts.empty()) select_entries(imatrix, parts, excludes);
    return imatrix;
  }

  int finish(Plan plan) const {
    plan.source.option_files = keys_.files;
    for (const std::string& part : included_) plan.options.emplace_back("include-weights", part);
    for (const std::string& part : excluded_) plan.options.emplace_back("exclude-weights", part);
    return write(plan);
  }

  std::string source_;
  std::vector<std::string> words_;  // the arguments after it that are not flags
  std::string output_;              // may stay empty if there is a type among the words
  std::string type_word_;
  bool has_type_flag_ = false;
  std::string imatrix_path_;
  std::vector<std::string> included_;
  std::vector<std::string> excluded_;
  SplitArguments splits_;
  KeyArguments keys_;
  QuantizeOptions options_;
};

}  // namespace

std::unique_ptr<Command> quantize_command() { return std::make_unique<Quantize>(); }

}  // namespace kconv
