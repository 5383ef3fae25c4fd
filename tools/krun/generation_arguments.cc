#include "tools/krun/generation_arguments.h"

#include "quant/error.h"
#include "tools/terminal/units.h"

namespace kconv {

std::vector<Argument> sampling_arguments(SamplingOptions& options, std::optional<uint64_t>& seed) {
  std::vector<Argument> arguments;
  for (const SamplingSetting& setting : kSamplingSettings) {
    arguments.push_back({std::string(setting.flags), setting.is_whole ? "N" : "X",
                         fmt::format("{} (default: {})", setting.help, options.*setting.member),
                         [&](const std::string& text) {
                           setting.set(options, Json(Json::Kind::kNumber, text).number());
                         }});
  }
  arguments.push_back({"-s,--seed", "S", "The seed for sampling (default: -1, a random one)",
                       [&](const std::string& text) {
                         if (text != "-1") seed = parse_count(text);
                       }});
  return arguments;
}

std::vector<Argument> chat_arguments(ChatOptions& options) {
  return {
      {"--chat-template", "NAME",
       fmt::format("The chat format: {} (default: the model's)", chat_format_names()),
       [&](const std::string& text) { options.format = &find_chat_format(text); }},
      {"--reasoning", "MODE",
       "on, off or auto: whether to think first, for a model that can do either (default: auto)",
       [&](const std::string& text) {
         if (text != "on" && text != "off" && text != "auto") {
           fail_usage("\"{}\" is not a mode; choose on, off or auto", text);
         }
         if (text != "auto") options.thinks = text == "on";
       }}};
}

}  // namespace kconv
