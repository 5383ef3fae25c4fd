// --version, manual pages and completions. tests/platforms tries them in man, zsh and fish.
#include <regex>

#include "tests/support/commands.h"

namespace kconv {
namespace {

class Descriptions : public CommandTest<> {
 protected:
  // What bash offers at the end of the line.
  std::string offers(const std::string& line) const {
    const std::string program = line.substr(0, line.find(' '));
    write_file(path("script"),
               succeeds(program + " --describe bash").out +
                   fmt::format("COMP_WORDS=({}{})\nCOMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))\n_{}\n"
                               "echo -n \"${{COMPREPLY[@]}}\"\n",
                               line, line.ends_with(' ') ? "''" : "", program));
    return run({"/bin/bash", path("script")}).out;
  }
};

TEST_F(Descriptions, TheVersionNamesTheVectorTargetAndCuda) {
  for (const std::string program : {"kconv", "krun"}) {
    EXPECT_THAT(succeeds(program + " --version").out,
                testing::MatchesRegex(program + " [0-9.]+\nvector target: [A-Z0-9_]+\nCUDA: .+\n"));
  }
  EXPECT_THAT(succeeds("krun_stand_in --version").out, HasSubstr("CUDA: 13.0, with a driver"));
  expect_refusal("kconv --describe csh", 2, "choose man, bash, zsh or fish");
}

TEST_F(Descriptions, HelpIsWrappedAndAMistypedCommandGetsTheList) {
  const std::string help = succeeds("kconv quantize --help").out;
  EXPECT_THAT(help, HasSubstr("kconv quantize SRC [OUT] [TYPE] [THREADS] [OPTIONS]"));
  EXPECT_THAT(help, Not(testing::ContainsRegex("[^\n]{81}")));
  expect_refusal("kconv quantise a b", 2, "choose one of inspect, dequant, quantize");
  expect_refusal("krun k2.gguf -p Hello", 2, "start with a flag such as -m");
}

TEST_F(Descriptions, BashOffersCommandsFlagsAndValues) {
  EXPECT_EQ(offers("kconv sp"), "split spine");
  EXPECT_EQ(offers("kconv quantize a b --target"), "--target-size --target-bpw");
  EXPECT_EQ(offers("kconv quantize a b --type Q4_K_"), "Q4_K_M Q4_K_S");
  EXPECT_EQ(offers("kconv dequant --dtype "), "bf16 f16 f32");
  EXPECT_EQ(offers("kconv quantize --imatrix "), "");
  EXPECT_EQ(offers("krun -m a --device c"), "cpu cuda");
  EXPECT_EQ(offers("krun compare --max-k"), "--max-kl");
}

TEST_F(Descriptions, AManualPageHasEveryFlagThatHelpShows) {
  const std::regex flag("--[a-z][-a-z]+");
  for (const std::string command : {"kconv quantize", "kconv verify", "krun", "krun serve"}) {
    std::string page = succeeds(command.substr(0, command.find(' ')) + " --describe man").out;
    std::erase(page, '\\');
    const std::string help = succeeds(command + " --help").out;
    const std::sregex_iterator first(help.begin(), help.end(), flag);
    EXPECT_GT(std::distance(first, {}), 10);
    std::for_each(first, {},
                  [&](const std::smatch& found) { EXPECT_THAT(page, HasSubstr(found.str())); });
  }
}

}  // namespace
}  // namespace kconv
