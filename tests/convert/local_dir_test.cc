// One --local-dir may hold files of several revisions and repositories.
#include "tests/support/commands.h"
#include "tests/support/downloads.h"
#include "tests/support/jobs.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

// Leaves in "m" what "hf download --local-dir m" does.
class LocalDir : public CommandTest<> {
 protected:
  using Files = std::map<std::string, std::string>;

  LocalDir() {
    const std::string folder = data_path("checkpoints/eos-list/Badger-Tundra-Chat/");
    for (const std::string& name : list_tree(folder)) model_[name] = read_file(folder + name);
  }
  // Lists a revision, and fetches all of it but `lacking`.
  void download(char digit, const Files& revision, const std::set<std::string>& lacking = {}) {
    const std::string commit(40, digit);
    const std::string records = path("m/.cache/huggingface");
    std::string entries;
    for (const auto& [name, text] : revision) {
      const std::string hash = sha256(bytes_of(text));
      entries += fmt::format(R"(,"{}": {{"lfs_sha256": "{}"}})", name, hash);
      if (lacking.contains(name)) continue;
      write_file(path("m/" + name), text);
      write_file(fmt::format("{}/download/{}.metadata", records, name),
                 fmt::format("{}\n{}\n{}\n", commit, hash, ++clock_));
    }
    write_file(fmt::format("{}/trees/{}.json", records, commit),
               R"({"files": {)" + entries.substr(1) + "}}");
  }
  void expect_refused(const std::string& cause) {
    expect_refusal("kconv dequant m a", 3, cause);
    EXPECT_EQ(typed("kconv verify m --checksums").status, 1);
  }

  Files model_;
  int clock_ = 0;
};

TEST_F(LocalDir, WeightsThatALaterRevisionCutsOtherwiseAreRefused) {
  download('1', model_);
  model_["config.json"] += " ";
  model_.erase("model.safetensors");
  model_["model-00001-of-00001.safetensors"] = "weights";
  download('2', model_, {"model-00001-of-00001.safetensors"});
  expect_refused("model.safetensors: is not in the revision");
}

TEST_F(LocalDir, AFileThatThePublisherRemovedIsRefusedUntilItIsDeleted) {
  Files earlier = model_;
  earlier["special_tokens_map.json"] = "{}";
  download('1', earlier);
  model_["config.json"] += " ";
  download('2', model_);
  expect_refused("special_tokens_map.json: is not in the revision");
  remove_path(path("m/special_tokens_map.json"));
  EXPECT_THAT(succeeds("kconv dequant m a").err, Not(HasSubstr("warning")));
}

TEST_F(LocalDir, AnotherRepositorysFilesNeitherSpoilNorCompleteTheModel) {
  const Files addition{{"special_tokens_map.json", "{}"}, {"tokenizer_config.json", "{}"}};
  download('1', model_, {"tokenizer.json"});
  download('2', addition, {"tokenizer_config.json"});
  expect_refused("MODEL tokenizer.json --revision 1111");
  download('1', model_);
  download('2', addition, {"tokenizer_config.json"});
  EXPECT_THAT(succeeds("kconv dequant m a").err, Not(HasSubstr("warning")));
  succeeds("kconv verify m --checksums");
}

TEST_F(LocalDir, AnAdapterThatNeverArrivedIsMissed) {
  download('1', model_);
  download('2', {{"adapter_model.safetensors", "trained"}}, {"adapter_model.safetensors"});
  expect_refused("MODEL adapter_model.safetensors --revision 2222");
}

TEST_F(LocalDir, AnAdaptersTemplateThatNeverArrivedIsNamed) {
  download('1', model_);
  download('2', {{"adapter_model.safetensors", "trained"}, {"chat_template.jinja", "new"}},
           {"chat_template.jinja"});
  EXPECT_THAT(succeeds("kconv verify m --checksums").out, HasSubstr("published with the adapter"));
  write_file(path(fmt::format("m/.cache/huggingface/download/name.{}.incomplete",
                              sha256(bytes_of(std::string("new"))))),
             "n");
  EXPECT_THAT(typed("kconv verify m --checksums").out,
              HasSubstr("MODEL chat_template.jinja --revision 2222"));
}

TEST_F(LocalDir, ATokenizerMayComeFromAnotherModel) {
  Files base = model_;
  base["model.safetensors"] = "other weights";
  model_.erase("tokenizer.json");
  download('1', model_);
  download('2', base, {"config.json", "model.safetensors"});
  EXPECT_THAT(succeeds("kconv dequant m a").err,
              HasSubstr("tokenizer.json: is from another repository"));
  succeeds("kconv verify m --checksums");
}

TEST_F(LocalDir, ATokenizerFromItsBaseDoesNotJudgeALocalModel) {
  for (const auto& [name, text] : model_) write_file(path("m/" + name), text);
  Files base = model_;
  base["model.safetensors"] = "other weights";
  base["config.json"] += " ";
  download('1', base, {"config.json", "model.safetensors"});
  EXPECT_THAT(succeeds("kconv dequant m a").err, Not(HasSubstr("warning")));
}

TEST_F(LocalDir, NoCommandOverwritesWeightsThatTheClientDidNotBring) {
  write_file(path("m/model.safetensors"), model_["model.safetensors"]);
  model_["model.safetensors"] = "other weights";
  download('1', model_, {"model.safetensors"});
  EXPECT_THAT(typed("kconv dequant m a").err, HasSubstr("if it is your own"));
  for (const char* command :
       {"kconv dequant m a", "kconv verify m --checksums", "krun -m m -p a -n 1"}) {
    const Outcome outcome = typed(command);
    EXPECT_NE(outcome.status, 0) << command;
    EXPECT_THAT(outcome.out + outcome.err, Not(HasSubstr("hf download"))) << command;
  }
}

TEST_F(LocalDir, OtherRepositoriesMayHaveWeightsToo) {
  download('1', model_);
  download('2', {{"a.gguf", "one"}, {"special_tokens_map.json", "{}"}});
  download('3', {{"b.gguf", "two"}, {"value_head.safetensors", "head"}});
  succeeds("kconv dequant m a");
  succeeds("kconv verify m --checksums");
}

TEST_F(LocalDir, AWholeModelMayBeOlderThanItsCard) {
  download('1', model_);
  std::set<std::string> lacking{"special_tokens_map.json"};
  for (const auto& [name, text] : model_) lacking.insert(name);
  model_.insert({{"README.md", "card"}, {"special_tokens_map.json", "{}"}});
  download('2', model_, lacking);
  succeeds("kconv dequant m a");
  succeeds("kconv verify m --checksums");
}

}  // namespace
}  // namespace kconv
