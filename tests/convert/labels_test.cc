// What a GGUF takes from the files around the weights: its name, licence, sampling and pooling.
#include "convert/models/labels.h"

#include "tests/support/decoders.h"
#include "tests/support/ggufs.h"

namespace kconv {
namespace {

class Labels : public ScratchTest {
 protected:
  Labels() { write_decoder(source_, "Qwen3ForCausalLM", R"("model_type": "qwen3")"); }

  GgufMetadata converted(const QuantizeOptions& options = {}) const {
    quantize(source_, path("out"), options, {.force = true});
    return gguf_keys(path("out"));
  }
  std::string refusal() const {
    return failure_of(ErrorKind::kInput, [&] { converted(); });
  }
  void add_module(const std::string& kind, const std::string& config) const {
    write_file(source_ + "/modules.json",
               fmt::format(R"([{{"path": "", "type": "sentence_transformers.models.Transformer"}},
                               {{"path": "1", "type": "sentence_transformers.models.{}"}}])",
                           kind));
    write_file(source_ + "/1/config.json", config);
  }

  const std::string source_ = path("Otter-7B");
};

TEST_F(Labels, TheNameIsTheFoldersOrTheRepositorysAndNeverACommit) {
  const std::string commit(40, 'a');
  EXPECT_EQ(model_name_of(source_ + "/"), "Otter-7B");
  EXPECT_EQ(model_name_of(source_ + "/."), "Otter-7B");
  EXPECT_EQ(model_name_of(path("models--org--Heron-1B/snapshots/" + commit)), "Heron-1B");
  EXPECT_EQ(model_name_of(path("models--gpt2/snapshots/" + commit)), "gpt2");
  EXPECT_EQ(model_name_of(path("caf\xE9")), "");
  move_path(source_, path(commit));
  quantize(path(commit), path("out"));
  EXPECT_EQ(gguf_keys(path("out")).string("general.name"), "qwen3");
}

// llama-vocab.cpp looks for these in the name, in any case.
TEST_F(Labels, NoNameBringsAnotherModelsTokenRules) {
  move_path(source_, path("Delphi-3B-PHI3-modern-bert"));
  quantize(path("Delphi-3B-PHI3-modern-bert"), path("out"));
  EXPECT_EQ(gguf_keys(path("out")).string("general.name"), "Delphi_3B-PHI_3-modern_bert");
  Vocabulary phi3{.tokens = {"<|placeholder1|>"}};
  phi3.rules[0].rstrip = true;
  EXPECT_EQ(name_without_token_rules("Phi-3-mini", phi3), "Phi-3-mini");
}

TEST_F(Labels, ANewNameKeepsTheTokenRulesOfAGguf) {
  Model model;
  rename_model("Delphi-3B", model);
  EXPECT_EQ(model.metadata.string("general.name"), "Delphi_3B");
  KeyEdits edits;
  edits.set("general.name=str:Delphi-3B");
  EXPECT_THROW(edits.apply(model.metadata), Error);
  model.metadata.set_string("general.architecture", "phi3");
  rename_model("Phi-3-tuned", model);
  EXPECT_EQ(model.metadata.string("general.name"), "Phi-3-tuned");
  EXPECT_THROW(rename_model("Tuned", model), Error);
}

TEST_F(Labels, TheLicenceIsReadFromCardsAsPeopleSaveThem) {
  for (const auto& [card, licence] : std::vector<std::pair<std::string, std::string>>{
           {"\xEF\xBB\xBF---\r\nlicense: \"mit\" # so\r\n---\r\nText", "mit"},
           {"\n---\nlicense:\n- mit\n- cc0-1.0\n---\n", "mit,cc0-1.0"},
           {"---\nwidget:\n- {license: no, x: [1]}\nlicense: mit\n---\ncaf\xE9", "mit"},
           {"---\nlicense: mit\ntags:\n\t- [\n---\n", "mit"},
           {"---\nlicense: null\n---\n", ""},
           {"license: mit\n\n---\n", ""},
           {"---\na: " + std::string(500'000, '[') + "\n---\n", ""},
           {"", ""}}) {
    write_file(source_ + "/README.md", card);
    EXPECT_EQ(converted().string("general.license", ""), licence) << card.substr(0, 60);
  }
}

TEST_F(Labels, ARecordWithoutThemIsPlannedWithoutThem) {
  write_file(source_ + "/README.md", "---\nlicense: other\nlicense_name: otter\n---\n");
  write_file(source_ + "/generation_config.json", R"({"min_p": 0.25, "top_k": null})");
  const GgufMetadata labelled = converted();
  EXPECT_EQ(labelled.string("general.license.name"), "otter");
  EXPECT_EQ(labelled.real("general.sampling.min_p"), 0.25F);
  EXPECT_FALSE(labelled.has("general.sampling.top_k"));
  const GgufMetadata bare = converted({.has_labels = false});
  EXPECT_EQ(bare.string("general.name"), "qwen3");
  EXPECT_EQ(bare.entries().size(), labelled.entries().size() - 3);
}

TEST_F(Labels, SamplingIsTheConfigsOnlyWithoutAGenerationConfig) {
  replace_in_file(source_ + "/config.json", "{", R"({"top_k": 20,)");
  write_file(source_ + "/generation_config.json", "{}");
  EXPECT_FALSE(converted().has("general.sampling.top_k"));
  remove_path(source_ + "/generation_config.json");
  EXPECT_EQ(converted().count("general.sampling.top_k"), 20);
}

TEST_F(Labels, PoolingIsReadInEitherSpelling) {
  for (const auto& [config, type] :
       std::map<std::string, uint64_t>{{R"({"pooling_mode_mean_tokens": true})", 1},
                                       {R"({"pooling_mode": "cls"})", 2},
                                       {R"({"pooling_mode": ["lasttoken"]})", 3}}) {
    add_module("Pooling", config);
    EXPECT_EQ(converted().count("qwen3.pooling_type"), type);
  }
}

TEST_F(Labels, ModulesThatLlamaCppLacksAreRefusedByName) {
  for (const auto& [kind, config, message] : std::vector<std::array<std::string, 3>>{
           {"Dense", "{}", "sentence_transformers.models.Dense"},
           {"Pooling", R"({"pooling_mode_weightedmean_tokens": true})", "weightedmean"},
           {"Pooling", R"({"pooling_mode_mean_tokens": true, "pooling_mode_cls_token": true})",
            "cls_token"},
           {"Pooling", R"({"pooling_mode": "mean", "include_prompt": false})", "include_prompt"},
           {"LogitScore", R"({"true_token_id": 1})", "false_token_id"},
           {"LogitScore", R"({"true_token_id": 768, "false_token_id": 1})", "true_token_id"}}) {
    add_module(kind, config);
    EXPECT_THAT(refusal(), HasSubstr(message));
  }
  remove_path(source_ + "/1");
  EXPECT_THAT(refusal(), HasSubstr("1/config.json: is missing"));
}

TEST_F(Labels, ARerankerScoresWithItsOwnHeadAndStillRuns) {
  const std::vector<float> logits = logits_in_steps(source_);
  add_module("LogitScore", R"({"true_token_id": 9, "false_token_id": 2})");
  EXPECT_THAT(converted().string("tokenizer.chat_template.rerank"), HasSubstr("{document}"));
  const std::string head = read_tensors(source_).at("lm_head.weight").bytes;
  const size_t row = kBF16.bytes_for(32);
  EXPECT_TRUE(gguf_tensors(path("out")).at("cls.output.weight").bytes ==
              head.substr(9 * row, row) + head.substr(2 * row, row));
  EXPECT_TRUE(logits_in_steps(path("out")) == logits);
}

// Each of these changes the result of sentence-transformers' encode().
TEST_F(Labels, SettingsOfSentenceTransformersAreRefusedByName) {
  add_module("Pooling", R"({"pooling_mode": "lasttoken"})");
  const std::string inner = source_ + "/sentence_bert_config.json";
  const std::string outer = source_ + "/config_sentence_transformers.json";
  for (const auto& [file, key, value] : std::vector<std::array<std::string, 3>>{
           {inner, "do_lower_case", "true"},
           {inner, "modality_config", R"({"message": {"method": "forward"}})"},
           {inner, "processing_kwargs", R"({"text": {"add_special_tokens": false}})"},
           {inner, "unheard_of", "1"},
           {outer, "default_prompt_name", R"("q", "prompts": {"q": "Query: "})"},
           {outer, "truncate_dim", "16"}}) {
    write_file(file, fmt::format(R"({{"{}": {}}})", key, value));
    EXPECT_THAT(refusal(), HasSubstr(fmt::format("{}: sets \"{}\"", file, key)));
    EXPECT_EQ(converted({.allows_incompatible = true}).count("qwen3.pooling_type"), 3);
    remove_path(file);
  }
  write_file(inner, R"({"max_seq_length": 4096, "do_lower_case": false, "modality_config":
      {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}})");
  write_file(outer, R"({"prompts": {"query": "Instruct: ", "document": ""}, "truncate_dim": 32,
      "default_prompt_name": null, "similarity_fn_name": "cosine", "__version__": {"a": "1"}})");
  EXPECT_EQ(converted().count("qwen3.pooling_type"), 3);
}

// The prompts are what Jinja renders.
TEST_F(Labels, ARerankersPromptIsItsOwn) {
  add_module("LogitScore", R"({"true_token_id": 9, "false_token_id": 2})");
  const auto prompt = [&] {
    return std::string(converted().string("tokenizer.chat_template.rerank"));
  };
  write_file(source_ + "/chat_template.jinja", R"(
{%- set task = messages | selectattr("role", "eq", "system") | map(attribute="content") | first | default("Find it") -%}
{%- set q = messages | selectattr("role", "eq", "query") | map(attribute="content") | first -%}
{{ task }}: {{ q }}
Passage: {{ (messages|selectattr('role','eq','document')|first).content }}

)");
  EXPECT_EQ(prompt(), "Find it: {query}\nPassage: {document}\n");
  write_file(source_ + "/config_sentence_transformers.json",
             R"({"default_prompt_name": "query", "prompts": {"query": "Judge"}})");
  EXPECT_EQ(prompt(), "Judge: {query}\nPassage: {document}\n");
  replace_in_file(source_ + "/chat_template.jinja", "{{ q }}", "{{ q | lower }}");
  EXPECT_THAT(refusal(), HasSubstr("rerank.jinja"));
  write_file(source_ + "/additional_chat_templates/rerank.jinja", "{query}?{document}");
  EXPECT_EQ(prompt(), "{query}?{document}");
}

}  // namespace
}  // namespace kconv
