#include "verify/verify.h"

#include <algorithm>

#include "formats/model_location.h"
#include "quant/error.h"
#include "tools/kconv/commands.h"
#include "tools/terminal/output.h"
#include "tools/terminal/progress.h"
#include "tools/terminal/units.h"
#include "verify/store_parts.h"

namespace kconv {
namespace {

std::string preset_names() {
  std::string names;
  for (const ExpertPreset& preset : kExpertPresets) {
    names += fmt::format("{}{}", names.empty() ? "" : ", ", preset.name);
  }
  return names;
}

ExpertGeometry preset_named(const std::string& name) {
  for (const ExpertPreset& preset : kExpertPresets) {
    if (preset.name == name) return preset.geometry;
  }
  fail_usage("\"{}\" is not a preset; choose one of {}, or use --config", name, preset_names());
}

void add_problems(JsonWriter& document, std::string_view key, std::span<const Problem> problems) {
  document.key(key).begin_array();
  for (const Problem& problem : problems) {
    document.begin_object().member("kind", name_of(problem.kind)).member("path", problem.path);
    if (!problem.tensor.empty()) document.member("tensor", problem.tensor);
    if (!problem.key.empty()) document.member("key", problem.key);
    document.member("message", problem.message).end();
  }
  document.end();
}

class Verify final : public Command {
 public:
  Verify()
      : Command({"verify",
                 "Check an artifact's files, against checksums or its source, and repair it",
                 "verify k2.gguf --checksums"}) {
    add_path("ARTIFACT",
             "A GGUF, a checkpoint folder, an expert store, a spine or a folder of experts",
             artifact_);
    add_variant(variant_);
    add_flag("--checksums",
             "Read every byte, and compare with the manifest, or with a download's hashes",
             options_.checksums);
    add_path("--source", "Make every piece again from this model, and compare", options_.source,
             false);
    add({"--sample", "N", "With --source, only so many pieces of each part, evenly spread",
         [this](const std::string& text) {
           options_.sample = parse_count(text, INT32_MAX);
           if (options_.sample == 0) fail_usage("would compare nothing; give 1 or more");
         }});
    add_flag("--repair",
             "With --source, rewrite the bad pieces; with --checksums too, find them by those",
             options_.repairs);
    add_path(
        "--imatrix",
        "With --source, the importance matrix that was used (default: look beside the artifact)",
        options_.imatrix, false);
    add({"--preset", "NAME", "For a folder of experts with no manifest: " + preset_names(),
         [this](const std::string& text) { options_.geometry = preset_named(text); }});
    add_text("--config", "PATH", "The same, with the geometry from a model's config.json", config_);
    add_paths("--experts", "More folders of experts; for a spine or a store, the folders to use",
              options_.homes);
    add_path("--crc-table", "Read every expert, and compare with this table in ds4's format",
             options_.crc_table, false);
    add_path("--write-crc-table", "Read every expert, and write that table if nothing is wrong",
             options_.new_crc_table, false);
    add_flag("--force", "Replace an older table, or repair from a source that has changed",
             options_.force);
    add_text("--manifest", "PATH",
             "Where the manifest is (default: the artifact's name with .kconv)", options_.manifest);
    add_threads("-t,--threads", options_.threads);
    add_flag("--json", "Print one JSON document", is_json_);
  }

  int run() override {
    if (!config_.empty()) {
      if (options_.geometry) fail_usage("--config: cannot be used with --preset; give one of them");
      options_.geometry = geometry_in_config(system_files(), config_);
    }
    for (const auto& [name, is_given] : {std::pair("--repair", options_.repairs),
                                         {"--sample", options_.sample != 0},
                                         {"--imatrix", !options_.imatrix.empty()}}) {
      if (is_given && options_.source.empty()) {
        fail_usage("{}: needs the model that the artifact was made from; name it with --source",
                   name);
      }
    }
    if (options_.repairs && options_.sample != 0) {
      fail_usage("--sample: would leave damage unrepaired; for a quick repair, use --checksums");
    }
    const Verdict verdict = judge();
    print_notes(verdict.notes);
    is_json_ ? print_json(verdict) : print_text(verdict);
    return verdict.problems.empty() ? 0 : 1;
  }

 private:
  Verdict judge() const {
    ProgressDisplay display;
    VerifyOptions options = options_;
    options.supervision = display.supervision();
    if (options.source.empty()) {
      return verify_artifact(system_files(), with_variant(system_files(), artifact_, variant_),
                             options);
    }
    options.source = with_variant(system_files(), options.source, variant_);
    return verify_artifact(system_files(), artifact_, options);
  }

  // Whether every byte was compared with something.
  bool is_complete(const Verdict& verdict) const {
    if (std::ranges::count(verdict.problems, ProblemKind::kUnchecked, &Problem::kind) != 0) {
      return false;
    }
    if (verdict.basis != "source") return verdict.has_read_contents && options_.checksums;
    // A sample that takes every piece still leaves out a download's hashes and a spine's hole.
    if (options_.sample != 0 && !options_.checksums) return false;
    return verdict.compared_count == verdict.comparable_count ||
           (options_.sample == 0 && verdict.lacks_source);
  }

  std::string outcome_of(const Verdict& verdict) const {
    if (!verdict.problems.empty()) {
      return "FAILED, " + format_plural(verdict.problems.size(), "problem");
    }
    std::string text = is_complete(verdict) ? "ok" : "ok as far as checked";
    if (!verdict.warnings.empty()) {
      text += " with " + format_plural(verdict.warnings.size(), "warning");
    }
    return fmt::format("{}, {} in {}", text, format_size(verdict.size_bytes),
                       format_plural(verdict.file_count, "file"));
  }

  void print_text(const Verdict& verdict) const {
    std::string text;
    for (const Problem& problem : verdict.repaired) {
      text += "repaired: " + printable(problem.message) + '\n';
    }
    for (const Problem& problem : verdict.problems) text += printable(problem.message) + '\n';
    for (const std::string& warning : verdict.warnings) {
      text += "warning: " + printable(warning) + '\n';
    }
    text += printable(artifact_) + ": ";
    text += outcome_of(verdict);
    if (verdict.basis == "source") {
      const bool is_all = verdict.compared_count == verdict.comparable_count;
      text += fmt::format("; {}compared {} {} with the source\n",
                          options_.checksums && (options_.repairs || options_.sample != 0)
                              ? "checked the checksums, and "
                              : "",
                          is_all ? "all" : format_count(verdict.compared_count) + " of",
                          format_plural(verdict.comparable_count, "piece"));
    } else if (verdict.basis == "download") {
      text += "; checked the hashes that the download left\n";
    } else if (verdict.has_read_contents) {
      const bool by_manifest = verdict.basis == "manifest" && is_complete(verdict);
      text += fmt::format("; checked sizes {}against the {}", by_manifest ? "and checksums " : "",
                          verdict.basis);
      if (!options_.crc_table.empty()) text += ", and the experts against the CRC table";
      if (!options_.new_crc_table.empty() && verdict.problems.empty()) {
        text += ", and wrote " + printable(options_.new_crc_table);
      }
      text += '\n';
    } else {
      text += fmt::format(
          "; checked sizes against the {}, and did not read the contents{}\n", verdict.basis,
          verdict.basis == "manifest" && !options_.checksums ? " (add --checksums)" : "");
    }
    if (!verdict.download_command.empty()) {
      text += "To fetch these again:\n  " + printable(verdict.download_command) + '\n';
    }
    print_result(text);
  }

  void print_json(const Verdict& verdict) const {
    JsonWriter document = begin_document("verify");
    document.member("artifact", artifact_).member("ok", verdict.problems.empty());
    document.member("basis", verdict.basis).member("contents_read", verdict.has_read_contents);
    document.member("complete", is_complete(verdict));
    document.member("file_count", verdict.file_count).member("total_bytes", verdict.size_bytes);
    add_problems(document, "problems", verdict.problems);
    if (options_.repairs) add_problems(document, "repaired", verdict.repaired);
    if (verdict.basis == "source") {
      document.member("compared_pieces", verdict.compared_count)
          .member("pieces", verdict.comparable_count);
    }
    if (!verdict.download_command.empty()) {
      document.member("download_command", verdict.download_command);
    }
    print_document(document.member("warnings", verdict.warnings).member("notes", verdict.notes));
  }

  std::string artifact_;
  std::string variant_;
  std::string config_;
  VerifyOptions options_;
  bool is_json_ = false;
};

}  // namespace

std::unique_ptr<Command> verify_command() { return std::make_unique<Verify>(); }

}  // namespace kconv
