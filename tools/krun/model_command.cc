#include "tools/krun/model_command.h"

#include <fmt/ranges.h>

#include "formats/letter_case.h"
#include "formats/model_location.h"
#include "quant/error.h"
#include "tools/terminal/output.h"
#include "tools/terminal/text_file.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

constexpr std::array kCacheTypes{&kF32,  &kF16,    &kBF16, &kQ8_0, &kQ4_0,
                                 &kQ4_1, &kIQ4_NL, &kQ5_0, &kQ5_1};

std::vector<std::string> cache_types() {
  std::vector<std::string> names;
  for (const Codec* type : kCacheTypes) names.push_back(lower_case(type->name));
  return names;
}

std::string cache_type_names() { return fmt::format("{}", fmt::join(cache_types(), ", ")); }

const Codec& parse_cache_type(const std::string& text) {
  for (const Codec* type : kCacheTypes) {
    if (lower_case(type->name) == lower_case(text)) return *type;
  }
  fail_usage("\"{}\" is not a cache type; choose one of {}", text, cache_type_names());
}

DeviceKind parse_device(const std::string& text) {
  if (text == "auto") return DeviceKind::kAuto;
  if (text == "cpu") return DeviceKind::kCpu;
  if (text == "cuda") return DeviceKind::kCuda;
  fail_usage("\"{}\" is not a device; choose auto, cpu or cuda", text);
}

}  // namespace

ModelCommand::ModelCommand(Description description) : Command(description) {
  add_path("-m,--model", "A checkpoint, a cached repository's id, a GGUF, or a spine", model_);
  add_variant(variant_);
  add_flag("--json", "Print one JSON document", is_json_);
}

void ModelCommand::add_text_options(std::string_view about) {
  add({"-p,--prompt", "TEXT", std::string(about),
       [this](const std::string& text) { prompt_ = text; }});
  add_path("-f,--file", "A file with the text", file_, false);
}

void ModelCommand::add_device_options() {
  add_threads("-t,--threads", backend_.threads);
  add(offering({"auto", "cpu", "cuda"},
               {"--device", "NAME", "auto, cpu or cuda (default: auto)",
                [this](const std::string& text) { device_ = parse_device(text); }}));
  add({"--gpu-memory", "SIZE",
       "The most GPU memory for weights; the others are copied in as needed (default: most of what "
       "is free, or half when judging or calibrating)",
       [this](const std::string& text) {
         gpu_.weight_bytes = text == "0" ? 0 : parse_size(text);
       }});
  add({"--n-gpu-layers", "N",
       "The most layers to keep on the GPU for good; -1 for all that fit (default)",
       [this](const std::string& text) {
         gpu_.resident_layers = text == "-1" ? SIZE_MAX : parse_count(text);
       }});
  add_paths(
      "--experts",
      "For a spine, the folders of expert files (default: those that it records, or beside it)",
      store_.homes);
  add({"--expert-cache", "SIZE",
       "For a spine, the most memory for experts; one is always held (default: 1GiB, and at most "
       "an eighth of any --max-memory)",
       [this](const std::string& text) {
         store_.cache_bytes = text == "0" ? 0 : parse_size(text);
       }});
  add_path("--indexer",
           "For a Kimi K3.1 spine, its indexer file, or none (default: k31-indexer.bin beside a "
           "spine that is known to be K3.1's)",
           store_.indexer, false);
}

void ModelCommand::add_speed_options() {
  backend_.is_exact = false;
  backend_.key_type = backend_.value_type = nullptr;
  add_flag("--exact", "Compute in F32, without rounding inputs to 8 bits or the cache to F16",
           backend_.is_exact);
  add(offering(
      cache_types(),
      {"--cache-type-k", "TYPE",
       "How keys are cached: " + cache_type_names() + " (default: f16, or f32 with --exact)",
       [this](const std::string& text) { backend_.key_type = &parse_cache_type(text); }}));
  add(offering(
      cache_types(),
      {"--cache-type-v", "TYPE", "The same for values, which latent attention does not have",
       [this](const std::string& text) { backend_.value_type = &parse_cache_type(text); }}));
}

LoadedModel ModelCommand::open_model() const {
  LoadedModel loaded(system_files(), with_variant(system_files(), model_, variant_), store_);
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
  BackendOptions options = backend_;
  for (const Codec** type : {&options.key_type, &options.value_type}) {
    if (*type == nullptr) *type = options.is_exact ? &kF32 : &kF16;
  }
  ChosenDevice chosen = choose_device(device_, options, gpu_);
  if (!chosen.note.empty()) print_notes({chosen.note});
  return std::move(chosen.backend);
}

bool ModelCommand::has_text() const {
  if (prompt_ && !file_.empty()) {
    fail_usage("--file: cannot be used with --prompt; give one of them");
  }
  return prompt_ || !file_.empty();
}

std::optional<std::string> ModelCommand::read_text() const {
  return has_text() && !file_.empty() ? read_text_file(file_, TextMode::kVerbatim) : prompt_;
}

}  // namespace kconv
