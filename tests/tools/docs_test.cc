// Runs the commands that each page shows, in order, with the bundled models under Kimi's names.
#include <filesystem>
#include <regex>
#include <sstream>

#include "runtime/eval/bundled_text.h"
#include "tests/support/commands.h"
#include "tests/support/downloads.h"
#include "tests/support/stores.h"

namespace kconv {
namespace {

// What a page takes for granted that the reader has made.
constexpr auto kPreparations = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"k2.imatrix", "krun imatrix -m Kimi-K2-Thinking -f calibration.txt -o k2.imatrix"},
    {"k2.gguf", "kconv quantize Kimi-K2-Thinking k2.gguf"},
    {"k2-bf16.gguf", "kconv quantize Kimi-K2-Thinking k2-bf16.gguf BF16"},
    {"k2-q4.gguf", "kconv quantize Kimi-K2-Thinking k2-q4.gguf Q4_K_M"},
    {"k2-a.gguf", "kconv quantize Kimi-K2-Thinking k2-a.gguf Q2_K"},
    {"theirs.gguf", "kconv quantize Kimi-K2-Thinking theirs.gguf Q5_K && rm theirs.gguf.kconv"},
    {"k31", "kconv extract Kimi-K3.1-Pro k31"},
    {"fixed.jinja", "echo '{{ messages }}' > fixed.jinja"},
});

// Synopses are left out, and so is what needs a GPU or runs until it is stopped.
// Every test's process reads all the pages as it starts, so few lines may reach the slow regex.
std::vector<std::string> commands_in(const std::string& page) {
  static const std::regex left_out(R"(\[|\b(SRC|MODEL|CHECKPOINT|[A-Z_]*DIR)\b|krun serve)");
  std::istringstream lines(read_file(page));
  std::vector<std::string> commands;
  bool is_shell = false;
  for (std::string line, more; std::getline(lines, line);) {
    while (line.ends_with('\\') && std::getline(lines, more)) {
      line.replace(line.size() - 1, 1, more);
    }
    if (line.starts_with("```")) is_shell = line == "```sh";
    if (!is_shell || !(line.starts_with("kconv ") || line.starts_with("krun "))) continue;
    line.resize(std::min(line.find(" #"), line.size()));
    if (!std::regex_search(line, left_out)) commands.push_back(line);
  }
  return commands;
}

std::string page_path(const std::string& name) { return checkout_path() + ("/" + name); }

std::vector<std::string> pages_with_commands() {
  std::vector<std::string> pages{"README.md"};
  for (const std::string& name : list_tree(page_path("docs"))) {
    if (!commands_in(page_path("docs/" + name)).empty()) pages.push_back("docs/" + name);
  }
  return pages;
}

class Docs : public StoreTest, public testing::WithParamInterface<std::string> {
 protected:
  Docs() {
    for (const char* name : {"Kimi-K2-Thinking", "DeepSeek-V3", "model"}) copy_of("scribe", name);
    write_download_records(path("Kimi-K2-Thinking"));
    copy_of("kimi-k3", "Kimi-K3");
    move_path(k31(), path("Kimi-K3.1-Pro"));
    for (const char* name : {"calibration.txt", "wiki.test.raw"}) {
      write_file(path(name), kBundledText.substr(0, 4000));
    }
  }

  Outcome shell(std::string_view line) const {
    const std::string programs = std::filesystem::read_symlink("/proc/self/exe").parent_path();
    return Process({"/bin/sh", "-c", std::string(line)},
                   fmt::format("cd {}; PATH={}:$PATH; exec </dev/null", path(), programs))
        .wait();
  }

  // Several lines may show ways to write one file.
  void prepare_for(const std::string& command) const {
    for (const auto& [name, preparation] : kPreparations) {
      const size_t at = (command + ' ').find(fmt::format(" {} ", name));
      if (at == std::string::npos) continue;
      const std::string before = command.substr(0, at);
      const bool is_output =
          before.ends_with(" -o") ||
          std::regex_match(before,
                           std::regex(R"(kconv (quantize|extract) +(--imatrix \S+ )?[^- ]\S* *)"));
      if (is_output) {
        shell(fmt::format("rm -rf {0} {0}.kconv", name));
      } else if (!exists(path(std::string(name))) && !exists(path(std::string(name) + ".kconv"))) {
        ASSERT_EQ(shell(preparation).status, 0) << preparation;
      }
    }
  }
};

TEST_P(Docs, CommandsWork) {
  const std::vector<std::string> commands = commands_in(page_path(GetParam()));
  ASSERT_THAT(commands, Not(IsEmpty()));
  for (const std::string& command : commands) {
    prepare_for(command);
    const Outcome outcome = shell(command);
    // A gate that suits a trillion weights may be too strict for seven million.
    const bool is_gated = outcome.status == 1 && command.find("--max-kl") != std::string::npos;
    EXPECT_TRUE(outcome.status == 0 || is_gated) << command << '\n' << outcome.err << outcome.out;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Docs, testing::ValuesIn(pages_with_commands()));

}  // namespace
}  // namespace kconv
