// Names in other people's files lead to no write outside the output, and steer no terminal.
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "formats/io/path.h"
#include "formats/record_log.h"
#include "tests/support/commands.h"
#include "tests/support/ggufs.h"
#include "tools/terminal/output.h"

namespace kconv {
namespace {

// ESC, BEL, CR, DEL, CSI, the right-to-left override and an isolate.
constexpr std::array<std::string_view, 7> kControls{
    "\x1b", "\a", "\r", "\x7f", "\xc2\x9b", "\xe2\x80\xae", "\xe2\x81\xa6"};

std::string steering_name() {
  std::string name = "a\nb";
  for (const std::string_view control : kControls) name += control;
  return name;
}

void expect_harmless(const std::string& text) {
  for (const std::string_view control : kControls) EXPECT_THAT(text, Not(HasSubstr(control)));
  EXPECT_THAT(text, AllOf(Not(HasSubstr("\x9b")), Not(HasSubstr("a\nb"))));
}

class HostileNames : public CommandTest<> {
 protected:
  void expect_shown(std::string_view line, int status) const {
    SCOPED_TRACE(line);
    const Outcome outcome = typed(line);
    EXPECT_EQ(outcome.status, status) << outcome.err;
    EXPECT_THAT(outcome.out + outcome.err, HasSubstr("\\u202e"));
    expect_harmless(outcome.out + outcome.err);
  }

  // Of another plan, which was allowed to replace files.
  void write_journal(const std::string& artifact, const std::string& stage,
                     const std::string& name) const {
    const auto file = system_files().open(path(artifact + ".kconv.journal"), Access::kCreate);
    RecordWriter log(*file);
    log.add("kconv-journal", 1);
    log.add("plan", stage, Hash{}, "replace");
    log.add("file", name);
    log.flush();
  }

  void write_manifest(const std::string& name) const {
    const auto file = system_files().open(path("out.kconv"), Access::kCreate);
    RecordWriter log(*file);
    log.add("kconv-manifest", 1);
    log.add("plan", "dequant", Hash{}, 1);
    log.add("artifact", "folder", "../elsewhere");
    log.add("home", "home", "elsewhere", path("elsewhere"));
    log.add("file", name, 4, 0, 0);
    log.add("body");
    log.add("end");
    log.flush();
  }
};

TEST(Printable, EscapesControlsAndLeavesOtherText) {
  EXPECT_EQ(printable(steering_name()), R"(a\x0ab\x1b\x07\x0d\x7f\u009b\u202e\u2066)");
  EXPECT_EQ(printable("\x9b \xc0\x9b \xe2\x80"), "\\x9b \xc0\\x9b \xe2\\x80");
  // The first two hold the bytes 0x9B and 0x80.
  const std::string ordinary = "\u011b \u4e00 \u05d0 \U0001F600 \\ \xe9";
  EXPECT_EQ(printable(ordinary), ordinary);
}

TEST(PlainPath, LeadsBelowItsFolder) {
  for (const char* name : {"a", "a/b", ".a", "..a/b..", "a b"}) EXPECT_TRUE(is_plain_path(name));
  for (const char* name : {"", ".", "..", "/a", "a/", "./a", "a/.", "a//b", "a/../b", "../a"}) {
    EXPECT_FALSE(is_plain_path(name)) << name;
  }
  EXPECT_FALSE(is_plain_path(std::string("..\0a", 4)));
}

TEST(EmptyPath, IsTheCurrentFolder) {
  EXPECT_TRUE(same_place("", "."));
  EXPECT_EQ(absolute_path(""), absolute_path("."));
}

TEST_F(HostileNames, InATableOfTensorsSteerNoTerminal) {
  write_tensors(path("a.safetensors"), {{steering_name(), noise_tensor({2, 32})}});
  write_model(path("a.gguf"), {{steering_name() + "\x9b", noise_tensor({2, 32})}});
  for (const char* line :
       {"kconv inspect a.safetensors --tensors", "kconv inspect a.gguf --tensors",
        "kconv quantize a.gguf b.gguf --type Q8_0 --dry-run --tensors"}) {
    expect_shown(line, 0);
    expect_shown(std::string(line) + " --json", 0);
  }
  const Json listing = succeeds("kconv inspect a.safetensors --tensors --json").json();
  EXPECT_EQ(listing["tensors"].items()[0]["name"].text(), steering_name());

  succeeds("kconv dequant a.safetensors out");
  patch_tensor(path("out"), steering_name(), "\1\2\3\4");
  expect_shown("kconv verify out --checksums", 1);
  expect_shown("kconv verify out --checksums --json", 1);
}

TEST_F(HostileNames, InRefusalsSteerNoTerminal) {
  edit_tensors(copy_of("kimi-k2"), [](RawTensors& tensors) {
    tensors[std::string(1, '\0') + steering_name()] = noise_tensor({2});
  });
  expect_shown("kconv quantize source out.gguf", 3);
  expect_shown("krun -m source -p Hi", 3);

  JsonWriter index;
  index.begin_object().key("weight_map").begin_object().member("a", steering_name());
  write_file(path("index.json"), index.finish());
  expect_shown("kconv inspect index.json", 3);

  write_file(path("out/other"), "");
  write_manifest(steering_name());
  expect_shown("kconv verify out", 1);
}

TEST_F(HostileNames, InGeneratedTextReachAPipeButNoTerminal) {
  const std::vector<std::string> command{"krun", "-m", data_path("kimi-k2"), "-n",
                                         "1",    "-p", "x\x1b[2J\b\ny"};
  EXPECT_THAT(run(command).out, testing::StartsWith(command.back()));

  const int terminal = ::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  if (terminal < 0) GTEST_SKIP() << "no pseudo-terminal";
  ASSERT_EQ(::unlockpt(terminal), 0);
  EXPECT_EQ(Process(command, fmt::format("exec >{}", ::ptsname(terminal))).wait().status, 0);
  std::string shown;
  for (char c = 0; ::read(terminal, &c, 1) == 1;) shown += c;
  ::close(terminal);
  // The terminal itself turns a line break into both characters.
  EXPECT_THAT(shown, testing::StartsWith("x\\x1b[2J\\x08\r\ny"));
}

TEST_F(HostileNames, OfTensorsNameNoResidentFile) {
  for (const std::string& name : {std::string("../../escaped"), path("escaped")}) {
    edit_tensors(copy_of("kimi-k3"),
                 [&](RawTensors& tensors) { tensors[name] = noise_tensor({2}); });
    expect_refusal("kconv extract --src source --out-resident resident", 3, "has no place");
    remove_path(path("source"));
  }

  // This one is dropped by a rule.
  edit_tensors(copy_of("kimi-k3"), [](RawTensors& tensors) {
    tensors["vision_tower./../../../escaped"] = noise_tensor({2});
  });
  succeeds("kconv extract --src source --out-resident resident");
  EXPECT_THAT(list_tree(path()), testing::Each(Not(HasSubstr("escaped"))));
}

TEST_F(HostileNames, OfShardsStayInTheFolder) {
  write_tensors(path("a.safetensors"), {{"a", noise_tensor({2})}});
  for (const std::string& name : {std::string("../a.safetensors"), path("a.safetensors")}) {
    write_file(path("source/model.safetensors.index.json"),
               fmt::format(R"({{"weight_map":{{"a":"{}"}}}})", name));
    expect_refusal("kconv dequant source out", 3, "does not name a shard inside the folder");
  }
}

TEST_F(HostileNames, InRecordsRemoveNothingOutsideTheOutput) {
  write_tensors(path("a.safetensors"), {{"a", noise_tensor({2})}});
  write_file(path("elsewhere/mine"), "mine");
  write_file(path(".kconv-tmp-out%mine"), "mine");
  link_file(path("elsewhere"), path("out/link"), true);
  for (const bool is_journal : {false, true}) {
    for (const std::string& name :
         std::vector<std::string>{"../elsewhere/mine", path("elsewhere/mine"), "link/mine",
                                  "home/mine", ".//mine", "././mine", "."}) {
      is_journal ? write_journal("out", "dequant", name) : write_manifest(name);
      EXPECT_THAT(typed("kconv dequant a.safetensors out --force").status, testing::AnyOf(0, 3));
      ASSERT_TRUE(exists(path("elsewhere/mine")) && exists(path(".kconv-tmp-out%mine"))) << name;
    }
  }
}

TEST_F(HostileNames, InTheRecordOfAFileRemoveNothingFromFoldersBesideIt) {
  write_model(path("a.gguf"), {{"a", noise_tensor({2, 32})}});
  write_file(path("beside/mine"), "mine");
  write_journal("out.gguf", "quantize", "beside/mine");
  succeeds("kconv quantize a.gguf out.gguf --force");
  EXPECT_TRUE(exists(path("beside/mine")));
}

}  // namespace
}  // namespace kconv
