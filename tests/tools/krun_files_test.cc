// What krun reads besides a model, what it may write over, and how it checks a download.
#include <filesystem>
#include <mutex>

#include "runtime/eval/bundled_text.h"
#include "tests/support/commands.h"
#include "tests/support/downloads.h"
#include "tests/support/jobs.h"
#include "tests/support/watched_files.h"

namespace kconv {
namespace {

class KrunFiles : public CommandTest<> {
 protected:
  KrunFiles() {
    copy_of("scribe", "scribe");
    write_file(path("text"), kBundledText);
  }

  // Each lacks only the output's name.
  static constexpr std::array<std::string_view, 4> kWriters{
      "krun imatrix -m scribe -f text -c 4 --chunks 1 --force -o",
      "krun logits -m scribe --tokens 1 --force -o",
      "krun perplexity -m scribe -c 4 --chunks 1 --force --save-base",
      "krun compare -m scribe --base scribe -c 4 --chunks 1 --force --save-base"};
  static constexpr const char* kShard = "model-00003-of-000004.safetensors";
};

TEST_F(KrunFiles, ATextScoresTheSameHoweverItWasSaved) {
  const std::string_view text =
      "In the beginning\nwas the word,\nand the word was with the scribe\n";
  std::string notepad = "\xFF\xFE";
  for (const char c : text) {
    if (c == '\n') notepad += {'\r', '\0'};
    notepad += {c, '\0'};
  }
  const std::string line = "krun perplexity -m scribe -f text -c 8 --json";
  write_file(path("text"), text);
  const std::string expected = succeeds(line).out;
  write_file(path("text"), notepad);
  EXPECT_EQ(succeeds(line).out, expected);

  write_file(path("text"), std::string(text) + "caf\xE9\n");
  expect_refusal(line, 3, "text: line 4 is not UTF-8");
  expect_refusal(fmt::format("krun perplexity -m scribe -f scribe/{}", kShard), 3, "binary");
}

TEST_F(KrunFiles, OnlyTheStartOfAHugeTextIsRead) {
  std::string text;
  while (text.size() < 3 * kMiB) text += kBundledText;
  write_file(path("huge"), text);
  truncate_file(path("huge"), 64 * kGiB);  // the rest is not even text
  for (const std::string line : {"krun perplexity", "krun compare --base scribe"}) {
    const auto scored = [&](const std::string& name) {
      return succeeds(line + " -m scribe -c 8 --chunks 2 --json -f " + name).out;
    };
    EXPECT_EQ(scored("huge"), scored("text"));
  }
}

TEST_F(KrunFiles, NoOutputReplacesAnyPartOfAModel) {
  copy_of("scribe", "gone");
  succeeds("kconv quantize gone only.gguf --consume-source");
  succeeds("kconv quantize scribe other.gguf");
  copy_of("scribe", "other");
  write_file(path("pytorch_model.bin"), std::string_view("PK\3\4\0\0", 6));
  const std::vector<std::string> parts{"other.gguf", fmt::format("other/{}", kShard),
                                       "other/config.json", "pytorch_model.bin"};
  for (size_t i = 0; i < kWriters.size(); ++i) {
    expect_refusal(fmt::format("{} only.gguf", kWriters[i]), 2, "is the only copy");
    expect_refusal(fmt::format("{} {}", kWriters[i], parts[i]), 2, "part of a model");
  }
}

TEST_F(KrunFiles, NoOutputTakesANameThatAJobIsWriting) {
  WatchedFiles files;
  std::once_flag once;
  std::vector<int> statuses;
  files.before = [&](std::string_view operation, const std::string&) {
    if (operation != "stream") return;
    std::call_once(once, [&] {
      for (const std::string_view writer : kWriters) {
        statuses.push_back(typed(fmt::format("{} m.gguf", writer)).status);
      }
    });
  };
  quantize(path("scribe"), path("m.gguf"), {}, {}, files);
  EXPECT_THAT(statuses, testing::ElementsAre(4, 4, 4, 4));
  succeeds("kconv verify m.gguf --checksums");
}

TEST_F(KrunFiles, AnOutputMayHaveAnyNameThatLeavesRoomForItsTemporary) {
  const std::string name(244, 'x');
  for (const std::string_view writer : kWriters) {
    succeeds(fmt::format("{} {}", writer, name));
    remove_path(path(name));
  }
}

TEST_F(KrunFiles, ForceReplacesAnEarlierResult) {
  write_file(path("out"), "a note");
  succeeds(fmt::format("{} out", kWriters.front()));
  move_path(path("out"), path("scribe/out"));
  for (const std::string_view writer : kWriters) succeeds(fmt::format("{} scribe/out", writer));
  EXPECT_THAT(read_file(path("scribe/out")), HasSubstr("krun-base"));
}

TEST_F(KrunFiles, ADamagedDownloadGivesNoResult) {
  write_download_records(path("scribe"));
  replace_in_file(path("scribe/config.json"), "{", "{ ");
  for (const char* line : {"krun perplexity -m scribe -c 4 --chunks 1", "krun -m scribe -p Hi -n 1",
                           "krun logits -m scribe --tokens 1 -o logits"}) {
    const Outcome outcome = typed(line);
    EXPECT_EQ(outcome.status, 0) << line;
    EXPECT_THAT(outcome.err, HasSubstr("config.json: does not have the hash")) << line;
  }
  replace_in_file(path("scribe/config.json"), "{ ", "{");

  const std::string shard = path("scribe/") + kShard;
  const std::string bytes = read_file(shard);
  patch_file(shard, bytes.size() - 2,
             std::string(1, static_cast<char>(bytes[bytes.size() - 2] ^ 1)));
  std::vector<std::string> lines{
      "krun -m scribe -p Hi -n 1", "krun serve -m scribe --port 0",
      "krun compare -c 4 --chunks 1 --base scribe -m " + data_path("scribe")};
  for (const std::string_view writer : kWriters) lines.push_back(fmt::format("{} out", writer));
  for (const std::string& line : lines) {
    expect_refusal(line, 3, fmt::format("{}: does not have the hash", kShard));
  }
}

TEST_F(KrunFiles, ALargeDownloadIsCheckedToItsEndHoweverShortTheReply) {
  succeeds("kconv quantize scribe download/model.gguf");
  write_download_records(path("download"));
  std::filesystem::resize_file(path("download/model.gguf"), 2 * kGiB + 1);
  const Outcome outcome = typed("krun -m download/model.gguf -p Hi -n 1 --json");
  EXPECT_EQ(outcome.status, 3);
  EXPECT_EQ(outcome.out, "");
  EXPECT_THAT(outcome.err, HasSubstr("model.gguf: does not have the hash"));
  succeeds("krun -m download/model.gguf -p Hi -n 1 --no-checksums");
}

}  // namespace
}  // namespace kconv
