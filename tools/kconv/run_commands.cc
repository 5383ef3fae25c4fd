#include "tools/kconv/run_commands.h"

#include <fmt/format.h>

#include <algorithm>

#include "convert/models/architecture.h"
#include "formats/indexer_location.h"
#include "formats/io/path.h"
#include "formats/shell_word.h"
#include "formats/store_location.h"
#include "tools/terminal/output.h"

namespace kconv {
namespace {

constexpr std::string_view kPrompt = "-p 'The capital of France is' -n 8";

std::string ds4_command(const RunnableStore& store, const Spine& spine, Postscript& postscript) {
  static constexpr std::array<std::string_view, 4> kHomeVariables{
      "DS4_K3_EXPERT_DIR", "DS4_K3_EXPERT_DIR_B", "DS4_K3_EXPERT_DIR_C", "DS4_K3_EXPERT_DIR_D"};
  const std::array recorded{spine.keys.primary_folder, spine.keys.second_folder, std::string(),
                            std::string()};
  const std::string path = shell_word(absolute_path(store.spine));
  std::string command;
  if (system_files().status(store.spine).value_or(FileStatus{}).size_bytes != spine.full_bytes) {
    command = fmt::format("truncate -s {} {} && ", spine.full_bytes, path);
  }
  for (size_t i = 0; i < std::min(store.homes.size(), kHomeVariables.size()); ++i) {
    const std::string home = absolute_path(store.homes[i]);
    if (home != recorded[i]) command += fmt::format("{}={} ", kHomeVariables[i], shell_word(home));
  }
  if (store.homes.size() > 2) {
    postscript.notes.emplace_back(
        "ds4 needs every expert in the first two folders, and takes further ones as copies; krun "
        "reads them all");
  }
  if (!store.indexer.empty()) {
    command += fmt::format("DS4_K3_DSA={} ", shell_word(absolute_path(store.indexer)));
  }
  // Without --raw, ds4 would wrap the prompt in a chat turn.
  return command + fmt::format(
                       "./ds4 -m {} --cuda --ssd-streaming --ssd-streaming-cold "
                       "--ssd-streaming-cache-experts 16 --temp 0 -c 2048 --raw {}",
                       path, kPrompt);
}

}  // namespace

void add_run_commands(const RunnableStore& store, Postscript& postscript) {
  const GgufModel model = read_gguf(system_files(), store.spine);
  std::vector<std::pair<std::string, std::string>> commands;
  if (model.metadata.string("general.architecture") == kKimiK3.gguf_name) {
    commands.emplace_back("ds4", ds4_command(store, Spine(model), postscript));
  }
  std::string& krun =
      commands.emplace_back("krun", "krun -m " + shell_word(absolute_path(store.spine))).second;
  const bool finds_homes =
      store.homes.empty() ||
      std::ranges::equal(store.homes, find_homes(system_files(), store.spine, Spine(model).keys),
                         same_place);
  for (size_t i = 0; i < store.homes.size() && !finds_homes; ++i) {
    krun += " --experts " + shell_word(absolute_path(store.homes[i]));
  }
  if (!store.indexer.empty() && is_of_k31(system_files(), store.spine, Spine(model)) != true) {
    krun += " --indexer " + shell_word(absolute_path(store.indexer));
  }
  krun += fmt::format(" {}", kPrompt);

  for (const auto& [engine, command] : commands) {
    postscript.text += fmt::format("\nTo run it with {}:\n  {}\n", engine, printable(command));
  }
  postscript.members.emplace_back([commands](JsonWriter& document) {
    document.key("commands").begin_object();
    for (const auto& [engine, command] : commands) document.member(engine, command);
    document.end();
  });
}

}  // namespace kconv
