#include "tools/krun/model_command.h"

#include "quant/error.h"
#include "runtime/cpu/cpu_backend.h"
#include "tools/terminal/output.h"
#include "tools/terminal/text_file.h"
#include "tools/terminal/units.h"

namespace kconv {

ModelCommand::ModelCommand(Description description) : Command(description) {
  add_path("-m,--model", "A checkpoint, a cached repository's id, a GGUF, or a spine", model_);
  add_flag("--json", "Print one JSON document", is_json_);
}

void ModelCommand::add_text_options() {
  add({"-p,--prompt", "TEXT", "The text; special tokens in it are recognised",
       [this](const std::string& text) { prompt_ = text; }});
  add_text("-f,--file", "PATH", "A UTF-8 file with the text", file_);
}

void ModelCommand::add_device_options() {
  add_threads("-t,--threads", threads_);
  add({"--device", "NAME", "auto, cpu or cuda (default: auto)", [this](const std::string& text) {
         if (text != "auto" && text != "cpu" && text != "cuda") {
           fail_usage("\"{}\" is not a device; choose auto, cpu or cuda", text);
         }
         device_ = text;
       }});
  add_paths(
      "--experts",
      "For a spine, the folders of expert files (default: those that it records, or beside it)",
      store_.homes);
  add({"--expert-cache", "SIZE",
       "For a spine, the most memory for experts; one is always held (default: 1GiB)",
       [this](const std::string& text) {
         store_.cache_bytes = text == "0" ? 0 : parse_size(text);
       }});
  add_path("--indexer",
           "For a Kimi K3.1 spine, its indexer file, or none (default: k31-indexer.bin beside a "
           "spine that is known to be K3.1's)",
           store_.indexer, false);
}

LoadedModel ModelCommand::open_model() const {
  LoadedModel loaded(system_files(), model_, store_);
  print_notes(loaded.notes());
  return loaded;
}

void ModelCommand::print_statistics(const LoadedModel& loaded) {
  if (loaded.experts() == nullptr) return;
  const ExpertStatistics experts = loaded.experts()->statistics();
  print_diagnostic(fmt::format("experts: hit rate {:.1f}% of {}; read {} at {}/s; waited {}",
                               100 * experts.hit_rate(), format_count(experts.requests),
                               format_size(experts.read_bytes),
                               format_size(static_cast<uint64_t>(experts.read_rate())),
                               format_duration(experts.wait_seconds)));
}

void ModelCommand::add_statistics(JsonWriter& document, const LoadedModel& loaded) {
  if (loaded.experts() == nullptr) return;
  const ExpertStatistics experts = loaded.experts()->statistics();
  document.key("experts")
      .begin_object()
      .member("requests", experts.requests)
      .member("hits", experts.hits);
  document.member("hit_rate", experts.hit_rate()).member("cache_bytes", experts.held_bytes);
  document.member("read_bytes", experts.read_bytes).member("read_seconds", experts.read_seconds);
  document.member("read_bytes_per_s", experts.read_rate())
      .member("wait_seconds", experts.wait_seconds)
      .end();
}

std::unique_ptr<Backend> ModelCommand::open_backend() const {
  if (device_ == "cuda") fail_resource("--device: this krun has no CUDA backend; use --device cpu");
  return make_cpu_backend(threads_);
}

std::optional<std::string> ModelCommand::read_text() const {
  if (file_.empty()) return prompt_;
  if (prompt_) fail_usage("--file: cannot be used with --prompt; give one of them");
  return read_text_file(file_);
}

}  // namespace kconv
