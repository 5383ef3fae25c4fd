#include "convert/stages/config_groups.h"

#include <algorithm>
#include <cctype>

#include "formats/json_writer.h"
#include "formats/letter_case.h"
#include "quant/error.h"

namespace kconv {
namespace {

// "c", "b.c" and "a.b.c", of the last.
std::vector<std::string_view> endings_of(std::string_view module) {
  std::vector<std::string_view> endings;
  for (size_t at = module.size(); at-- > 0;) {
    if (at == 0 || module[at - 1] == '.') endings.push_back(module.substr(at));
  }
  return endings;
}

std::string pattern_for(std::string_view ending) {
  std::string pattern = R"(re:(.*\.)?)";
  for (const char c : ending) {
    if (std::ispunct(static_cast<uint8_t>(c)) != 0 && c != '_') pattern += '\\';
    pattern += c;
  }
  return pattern + '$';
}

// transformers changes the starts of some names as it loads them, and gives a module that it then
// mistakes random weights. So each is named by the shortest ending that tells its type.
std::map<std::optional<GroupType>, std::set<std::string>> exceptions(
    const GroupType& usual, const ModuleTypes& modules, const std::set<std::string>& embeddings) {
  // Only the exceptions' endings are kept, since the experts of a large model have a million.
  std::map<std::string_view, std::set<std::optional<GroupType>>> types_by_ending;
  for (const auto& [module, type] : modules) {
    if (type == usual && !embeddings.contains(module)) continue;
    for (const std::string_view ending : endings_of(module)) types_by_ending[ending].insert(type);
  }
  for (const auto& [module, type] : modules) {
    for (const std::string_view ending : endings_of(module)) {
      const auto found = types_by_ending.find(ending);
      if (found != types_by_ending.end()) found->second.insert(type);
    }
  }
  std::map<std::optional<GroupType>, std::set<std::string>> targets;
  for (const auto& [module, type] : modules) {
    if (type == usual && !embeddings.contains(module)) continue;
    const std::vector<std::string_view> endings = endings_of(module);
    const auto telling = std::ranges::find_if(
        endings, [&](std::string_view ending) { return types_by_ending[ending].size() == 1; });
    targets[type].insert(telling == endings.end() ? module : pattern_for(*telling));
  }
  return targets;
}

void add_group(JsonWriter& json, size_t number, const GroupType& type,
               const std::set<std::string>& targets) {
  json.key(fmt::format("group_{}", number))
      .begin_object()
      .member("targets", std::vector(targets.begin(), targets.end()));
  json.member("format", type.is_packed ? "pack-quantized" : "int-quantized");
  json.key("weights").begin_object().member("num_bits", uint64_t{type.bits});
  json.member("type", "int").member("symmetric", true).member("strategy", "group");
  json.member("group_size", uint64_t{type.group_weights}).end().end();
}

}  // namespace

std::optional<GroupType> GroupType::parse(std::string_view name) {
  const std::string lower = lower_case(name);
  if (!lower.starts_with("int")) return std::nullopt;
  for (const unsigned bits : {4, 8}) {
    for (const unsigned group : {32, 64, 128}) {
      if (GroupType{bits, group}.name() == lower) return GroupType{bits, group};
    }
  }
  fail_usage("\"{}\" is not a type; write int4 or int8 and then -g32, -g64 or -g128", name);
}

CodeForm GroupType::form() const {
  if (!is_packed) return CodeForm::kSignedBytes;
  return bits == 4 ? CodeForm::kPackedNibbles : CodeForm::kPackedBytes;
}

std::string GroupType::name() const { return fmt::format("int{}-g{}", bits, group_weights); }

Json describe_groups(const GroupType& usual, const ModuleTypes& modules,
                     const std::set<std::string>& embeddings, std::string_view also_ignored) {
  auto targets = exceptions(usual, modules, embeddings);
  const bool is_all_packed =
      usual.is_packed && std::ranges::all_of(targets, [&](const auto& entry) {
        return entry.first.value_or(usual).is_packed;
      });
  JsonWriter json;
  json.begin_object().member("quant_method", "compressed-tensors");
  json.member("format", is_all_packed ? "pack-quantized" : "mixed-precision");
  json.member("quantization_status", "compressed").key("config_groups").begin_object();
  // transformers takes the first group for the experts'.
  size_t number = 0;
  add_group(json, number++, usual, {"Linear"});
  for (const auto& [type, names] : targets) {
    if (type) add_group(json, number++, *type, names);
  }
  std::set<std::string>& ignored = targets[std::nullopt];
  if (!also_ignored.empty()) ignored.emplace(also_ignored);
  return Json::parse(
      json.end().member("ignore", std::vector(ignored.begin(), ignored.end())).finish(),
      "the new config");
}

}  // namespace kconv
