#include "convert/stages/extract.h"

#include "quant/error.h"
#include "tools/kconv/commands.h"
#include "tools/kconv/writing_command.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

IndexRange parse_range(std::string_view text) {
  const size_t dash = text.find('-');
  const IndexRange range{parse_count(text.substr(0, dash), INT32_MAX),
                         parse_count(text.substr(dash + 1), INT32_MAX)};
  if (range.first > range.last) fail_usage("\"{}\" is empty; put the lower number first", text);
  return range;
}

class Extract final : public WritingCommand {
 public:
  Extract()
      : WritingCommand(
            {"extract", "Write one file for each routed expert", "extract Kimi-K3 k3-store"},
            "OUT_DIR", "The folder in which to write experts/") {
    add({"--layers", "A-B", "Only these layers, both included; runs add up",
         [this](const std::string& text) { options_.layers = parse_range(text); }});
    add({"--expert-range", "A-B", "Only these experts of each layer",
         [this](const std::string& text) { options_.experts = parse_range(text); }});
    add_job_options();
  }

 private:
  Plan plan(const Weights& weights, const std::string& output) const override {
    return plan_extract(weights, output, options_);
  }

  ExtractOptions options_;
};

}  // namespace

std::unique_ptr<Command> extract_command() { return std::make_unique<Extract>(); }

}  // namespace kconv
