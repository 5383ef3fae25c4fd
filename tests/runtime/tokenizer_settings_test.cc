// Whatever changes the ids, or where a reply ends, is applied or refused by name.
// tests/peers/test_tokenizers.py asks transformers and llama.cpp the same questions.
#include "formats/vocabulary/end_tokens.h"
#include "runtime/eval/chunks.h"
#include "tests/runtime/token_files.h"

namespace kconv {
namespace {

class TokenizerSettings : public TokenFiles {
 protected:
  // Adds these as special tokens, from id 260 on.
  void put_tokenizer(std::initializer_list<std::string_view> specials,
                     const std::string& more = "") const {
    std::string added;
    for (Token id = 260; const std::string_view text : specials) {
      added += fmt::format(R"({}{{"id": {}, "content": "{}", "special": true}})",
                           added.empty() ? "" : ", ", id++, text);
    }
    const std::string json =
        byte_json(kPreTokenizers[0], fmt::format(R"(, "added_tokens": [{}]{})", added, more));
    put("tokenizer.json", replace_all(json, "<|endoftext|>", "plain"));
  }

  // The GGUF's keys must give the same.
  std::set<uint32_t> ends() const {
    const std::set<uint32_t> ids = end_tokens(read());
    EXPECT_EQ(end_tokens(read_vocabulary(keys())), ids);
    return ids;
  }

  std::vector<Token> prompt(std::string_view text) const {
    const std::vector<Token> tokens = Tokenizer(read(), "model").encode_prompt(text);
    EXPECT_EQ(Tokenizer(read_vocabulary(keys()), "model").encode_prompt(text), tokens);
    return tokens;
  }

  // A post-processor that puts the tokens of these ids on either side of a text.
  static std::string framing(std::string_view before, std::string_view after) {
    return fmt::format(
        R"(, "post_processor": {{"type": "TemplateProcessing", "single": [
        {{"SpecialToken": {{"id": "b"}}}}, {{"Sequence": {{"id": "A"}}}},
        {{"SpecialToken": {{"id": "a"}}}}],
        "special_tokens": {{"b": {{"ids": [{}]}}, "a": {{"ids": [{}]}}}}}})",
        before, after);
  }
};

TEST_F(TokenizerSettings, GenerationConfigOverrulesTheConfigsEndTokens) {
  put_tokenizer({"<a>", "<b>", "<c>", "<d>"});
  put("tokenizer_config.json", R"({"eos_token": "<a>"})");
  put("config.json", R"({"eos_token_id": [2, 261, 9000]})");
  put("generation_config.json", "{}");
  EXPECT_THAT(ends(), ElementsAre(2, 260, 261));
  put("generation_config.json", R"({"eos_token_id": 262, "stop_strings": "<d>"})");
  EXPECT_THAT(ends(), ElementsAre(260, 262, 263));
  expect_refusal("generation_config.json", R"({"stop_strings": ["User:"]})", "stop_strings");
}

TEST_F(TokenizerSettings, AnEndMarkerOfTheWrongTypeIsPutRightOrNamed) {
  put_tokenizer({"<|im_end|>", "</s>"});
  Vocabulary vocabulary = read();
  vocabulary.special_ids.clear();
  vocabulary.types[260] = vocabulary.types[261] = kNormalToken;
  retype_end_markers(vocabulary);
  EXPECT_EQ(vocabulary.types[260], kControlToken);
  EXPECT_EQ(ordinary_end_marker(vocabulary), 261);
}

TEST_F(TokenizerSettings, KeysGoFirstToTheEndTokensThatLlamaCppWouldMiss) {
  put_tokenizer({"<a>", "<|eot_id|>", "<end_of_turn>", "<b>", "<c>"});
  put("config.json", R"({"eos_token_id": [260, 261, 262, 263, 264]})");
  EXPECT_THAT(ends(), ElementsAre(260, 261, 262, 263, 264));
  EXPECT_EQ(keys().count("tokenizer.ggml.eot_token_id"), 263);
  EXPECT_EQ(keys().count("tokenizer.ggml.eom_token_id"), 264);
  put("config.json", R"({"eos_token_id": [260, 261]})");
  EXPECT_FALSE(keys().has("tokenizer.ggml.eot_token_id"));
  put("config.json", "{}");
  EXPECT_EQ(keys().count("tokenizer.ggml.eos_token_id"), 261);
}

TEST_F(TokenizerSettings, AGgufNamesSixEndTokensAndRefusesMore) {
  put_tokenizer({});
  put("config.json", R"({"eos_token_id": [1, 2, 3, 4, 5, 6]})");
  EXPECT_THAT(ends(), ElementsAre(1, 2, 3, 4, 5, 6));
  // This one needs its key for filling in code.
  put_tokenizer({"<|file_sep|>"});
  EXPECT_THAT(end_tokens(read()), ElementsAre(1, 2, 3, 4, 5, 6, 260));
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { keys(); }),
              AllOf(HasSubstr("token 6;"), HasSubstr("eos_token_id")));
}

TEST_F(TokenizerSettings, SomeSpellingsEndAReplyOnlyInSomeVocabularies) {
  put_tokenizer({"<|end|>", "<|return|>"});
  EXPECT_THAT(ends(), ElementsAre(260, 261));
  put_tokenizer({"<|end|>", "<|return|>", "<|call|>"});
  replace_in_file(path("tokenizer.json"), "plain", "</s>");
  EXPECT_THAT(ends(), ElementsAre(261, 262));
}

TEST_F(TokenizerSettings, SpinesForDs4KeepFurtherEndTokens) {
  const std::string source = copy_of("kimi-k2");
  const auto spine_keys = [&] {
    const Vocabulary vocabulary = read_vocabulary(Checkpoint(system_files(), source), 768);
    GgufMetadata metadata("spine.gguf");
    write_ds4_special_ids(vocabulary, metadata);
    write_ds4_tokens(vocabulary, metadata);
    EXPECT_EQ(end_tokens(read_vocabulary(metadata)), end_tokens(vocabulary));
    return metadata;
  };
  EXPECT_FALSE(spine_keys().has("tokenizer.ggml.eot_token_id"));
  write_file(source + "/generation_config.json", R"({"eos_token_id": [514, 600]})");
  EXPECT_EQ(spine_keys().count("tokenizer.ggml.eot_token_id"), 600);
}

TEST_F(TokenizerSettings, SuppressedTokensReachTheKeys) {
  put_tokenizer({"<|im_end|>"});
  // transformers spares only what eos_token_id lists, and no token for its spelling.
  put("generation_config.json",
      R"({"suppress_tokens": [7, 900], "bad_words_ids": [[8], [9], [260]], "eos_token_id": 9})");
  EXPECT_THAT(read_vocabulary(keys()).suppressed_ids, ElementsAre(7, 8, 260));
  expect_refusal("generation_config.json", R"({"bad_words_ids": [[8, 9]]})", "bad_words_ids");
  expect_refusal("generation_config.json", R"({"sequence_bias": [[[8], -9.0]]})", "sequence_bias");
  expect_refusal("generation_config.json", R"({"begin_suppress_tokens": [8]})", "begin_suppress");
}

TEST_F(TokenizerSettings, TheConfigStandsInForAMissingGenerationConfig) {
  put_tokenizer({});
  put("config.json", R"({"bad_words_ids": [[8]], "sequence_bias": null, "eos_token_id": "2"})");
  EXPECT_THAT(read().suppressed_ids, ElementsAre(8));
  EXPECT_THAT(ends(), ElementsAre(2));
  put("generation_config.json", "{}");
  EXPECT_THAT(read().suppressed_ids, IsEmpty());
}

TEST_F(TokenizerSettings, ThePostProcessorDecidesWhatGoesAroundAText) {
  put("tokenizer_config.json",
      R"({"bos_token": "<a>", "eos_token": "<b>", "add_bos_token": true, "add_eos_token": true})");
  put_tokenizer({"<a>", "<b>", "<c>", "<d>"});
  EXPECT_THAT(prompt("a"), ElementsAre('a'));
  put_tokenizer({"<a>", "<b>", "<c>", "<d>"}, framing("262", "263"));
  EXPECT_THAT(prompt("a"), ElementsAre(262, 'a', 263));
  EXPECT_THAT(ends(), ElementsAre(261, 263));
  put("chat_template.jinja", "{{ bos_token }}");
  Vocabulary vocabulary = read();
  define_template_tokens(Checkpoint(system_files(), path()), vocabulary);
  EXPECT_EQ(vocabulary.chat_templates["default"], "{% set bos_token = \"<a>\" %}\n{{ bos_token }}");

  put_tokenizer({"<a>", "<b>"}, R"(, "post_processor": {"type": "RobertaProcessing",
      "cls": ["<a>", 260], "sep": ["<b>", 261]})");
  EXPECT_THAT(prompt("a"), ElementsAre(260, 'a', 261));
  for (const std::string& steps : {framing("1, 2", ""), framing("", "1, 2"), framing("900", "")}) {
    expect_refusal("tokenizer.json", byte_json(kPreTokenizers[0], steps), "post_processor");
  }
}

TEST_F(TokenizerSettings, LlamasClassFollowsItsSettings) {
  put_tokenizer({"<a>"});
  put("tokenizer_config.json", R"({"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<a>",
      "add_bos_token": true, "add_prefix_space": false})");
  EXPECT_THAT(prompt("a"), ElementsAre(260, 'a'));
  put("tokenizer.json", piece_json(kPrependSteps));
  EXPECT_EQ(cut("a"), "a");
}

TEST_F(TokenizerSettings, TokensThatAreOnlyNamedGetTheNextIds) {
  put_tokenizer({"<a>"});
  put("added_tokens.json", R"({"<old>": 260, "<new>": 261, "<a>": 5})");
  put("tokenizer_config.json", R"({"additional_special_tokens": ["<more>", "plain"],
      "pad_token": {"content": "<gap>", "lstrip": true}, "eos_token": "<a>"})");
  put("special_tokens_map.json", R"({"eos_token": "<new>"})");
  EXPECT_THAT(prompt("<a><new> <gap><more>plain"), ElementsAre(260, 261, 262, 263, 259));
  EXPECT_EQ(read().special_ids.at("eos"), 261);
  EXPECT_EQ(read().types[261], kControlToken);

  put("tokenizer_config.json", R"({"added_tokens_decoder": {}, "eos_token": "<a>"})");
  EXPECT_EQ(cut("<new>"), "<|n|e|w|>");
  EXPECT_EQ(read().special_ids.at("eos"), 260);
}

TEST_F(TokenizerSettings, AddedTokensGetTheIdsThatTheTokenizersLibraryGives) {
  put("tokenizer.json", byte_json(kPreTokenizers[0], R"(, "added_tokens": [
      {"id": 262, "content": "<a>"}, {"id": 263, "content": "aB"}])"));
  put("added_tokens.json", R"({"<c>": 270, "<b>": 268})");
  EXPECT_THAT(prompt("<a><b><c>aB"), ElementsAre(260, 261, 262, 258));
  put("tokenizer_config.json", R"({"model_specific_special_tokens": {"image_token": "<d>"},
      "added_tokens_decoder": {"1000": {"content": "<c>"}, "262": {"content": "<a>"},
      "269": {"content": "<b>"}}})");
  put("special_tokens_map.json", R"({"pad_token": "<>"})");
  EXPECT_THAT(prompt("<a><b><c><d><>"), ElementsAre(260, 261, 262, 263, '<', '>'));
}

TEST_F(TokenizerSettings, RefusesTwoNamesForAnId) {
  put_tokenizer({"<renamed>"});
  expect_refusal("tokenizer_config.json",
                 R"({"added_tokens_decoder": {"260": {"content": "<reserved>"}}})",
                 R"("<reserved>" the id 260, which in tokenizer.json is "<renamed>")");
  expect_refusal(
      "tokenizer.json",
      byte_json(kPreTokenizers[0], R"(, "added_tokens": [{"id": 258, "content": "<a>"}])"),
      "the id 258");
}

TEST_F(TokenizerSettings, TokenizerJsonRenamesThePiecesOfAnOlderTokenizerModel) {
  put("tokenizer.model", piece_model());
  const std::string json = replace_all(piece_json(kPrependSteps), "<s>", "<new>");
  put("tokenizer.json", replace_all(json, R"(["a", "b"], "b c")", R"("b c", ["a", "b"])"));
  EXPECT_THAT(read().merges, IsEmpty());
  EXPECT_THAT(prompt("<new>"), ElementsAre(1));
}

TEST_F(TokenizerSettings, AnAddedTokenStillTakesPartInMerges) {
  put_tokenizer({});
  put("tokenizer_config.json", R"({"pad_token": "1"})");
  EXPECT_THAT(Tokenizer(read(), "model").encode_plain("12 1"), ElementsAre(256, ' ', '1'));
}

TEST_F(TokenizerSettings, ATokenOutsideTheByteMapIsNotTakenForItsBytes) {
  const std::string json = replace_all(byte_json(kPreTokenizers[0]), "\"Ġ\": 32", "\"Ġ\": 260");
  put("tokenizer.json", replace_all(json, "\"12\": 256", R"("12": 256, " ": 32)"));
  EXPECT_THAT(prompt(" "), ElementsAre(260));
}

TEST_F(TokenizerSettings, ARepeatedMergeHasItsLaterRank) {
  put("tokenizer.json", replace_all(piece_json(kPrependSteps), "\"▁ ▁\"", "\"a b\""));
  EXPECT_EQ(cut("cabc"), " |c|a|bc");
}

TEST_F(TokenizerSettings, IgnoreMergesCountsOnlyIfATokenNeedsIt) {
  const std::string json = replace_all(byte_json(*find_pre_tokenizer("qwen2")),
                                       "\"ignore_merges\": false", "\"ignore_merges\": true");
  expect_refusal("tokenizer.json", json, "ignore_merges true");
  put("tokenizer.json", replace_all(json, R"(, "<|endoftext|>": 259)", ""));
  EXPECT_EQ(read().pre_tokenizer, "qwen2");
}

TEST_F(TokenizerSettings, RefusesStepsThatAVocabularyCannotHold) {
  const std::string json = byte_json(kPreTokenizers[0]);
  const auto expect_refused = [&](std::string_view old_text, std::string_view new_text,
                                  const char* cause) {
    expect_refusal("tokenizer.json", replace_all(json, old_text, new_text), cause);
  };
  expect_refused("\"merges\"", R"("dropout": 0.1, "merges")", "dropout");
  expect_refused("\"use_regex\"", R"("add_prefix_space": true, "use_regex")", "add_prefix_space");
  expect_refused("false}]", R"(false}, {"type": "Digits"}])", "Digits step after ByteLevel");
  expect_refused(R"({"type": "ByteLevel")", R"({"type": "Split", "behavior": "Isolated",
      "pattern": {"String": "-"}}, {"type": "ByteLevel")",
                 "Split step");
  expect_refused("\"Isolated\"", "\"Removed\"", "Split step");
  expect_refused(R"("vocab": {"Ā": 0,)", R"("unk_token": "a", "vocab": {)", "unk_token");
  // Inverted, this would drop all but the digits.
  expect_refusal("tokenizer.json",
                 replace_all(byte_json(*find_pre_tokenizer("smollm")), "\"Isolated\"",
                             R"("Removed", "invert": true)"),
                 "Split step");
  expect_refusal(
      "tokenizer.json",
      replace_all(piece_json(kPrependSteps), "\"merges\"", R"("ignore_merges": true, "merges")"),
      "ignore_merges");
  for (const char* pattern : {"a+", R"(\\b)", "a|none", ""}) {
    const std::string split = fmt::format(
        R"(, "pre_tokenizer": {{"type": "Split", "behavior": "Isolated", "pattern": {{"Regex": "{}"}}}})",
        pattern);
    expect_refusal("tokenizer.json", piece_json(kPrependSteps + split), "Split pre-tokenizer");
  }
}

TEST_F(TokenizerSettings, RefusesSettingsThatAVocabularyCannotHold) {
  const std::string name = "tokenizer_config.json";
  put_tokenizer({});
  expect_refusal(name, R"({"add_eos_token": "true"})", "add_eos_token");
  expect_refusal(name, R"({"split_special_tokens": true})", "split_special_tokens");
  expect_refusal(name, R"({"fast_tokenizer_files": ["a.json"]})", "fast_tokenizer_files");
  for (const char* kind : {"GPT2Tokenizer", "GPTNeoXTokenizerFast", "CodeGenTokenizer"}) {
    put(name, fmt::format(R"({{"tokenizer_class": "{}", "add_prefix_space": true}})", kind));
    expect_refusal("tokenizer.json", byte_json(kPreTokenizers[0]), "add_prefix_space");
  }
}

TEST_F(TokenizerSettings, KimisPatternIsKnownAsMoonshotSpellsIt) {
  const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])";
  const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])";
  const std::string start = R"(|[^\r\n\p{L}\p{N}]?)";
  const std::string end = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
  const std::string pattern = R"([\p{Han}]+)" + start + upper + "*" + lower + "+" + end + start +
                              upper + "+" + lower + "*" + end +
                              R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  put("tokenizer.json", byte_json({"", {pattern}, Merging::kWholeThenListed}));
  EXPECT_EQ(read().pre_tokenizer, "kimi-k2");
}

TEST_F(TokenizerSettings, BloomsPatternIsKnownAsItsModelsSpellIt) {
  const std::string_view pattern = R"( ?[^(\s|[.,!?…。，、।۔،])]+)";
  put("tokenizer.json", byte_json({"", {pattern}}));
  EXPECT_EQ(read().pre_tokenizer, "bloom");
  put("tokenizer.json", byte_json({"", {pattern, kDigitPattern}}));
  EXPECT_EQ(read().pre_tokenizer, "viking");
}

TEST_F(TokenizerSettings, Falcon3sStepsAreKnownAsItsModelsSpellThem) {
  put("tokenizer.json",
      replace_all(replace_all(byte_json({}), "false}]",
                              R"(true}, {"type": "Digits", "individual_digits": true}])"),
                  R"({"type": "ByteLevel")",
                  R"({"type": "Punctuation", "behavior": "Contiguous"}, {"type": "ByteLevel")"));
  EXPECT_EQ(read().pre_tokenizer, "falcon3");
  EXPECT_EQ(cut("12aB"), "1|2|aB");
}

TEST_F(TokenizerSettings, OnlyKimisRanksGetKimisPattern) {
  put("tokenizer_config.json", R"({"tokenizer_class": "OtherTokenizer"})");
  expect_refusal("tiktoken.model", "", "OtherTokenizer");
  put_tokenizer({});
  EXPECT_EQ(read().pre_tokenizer, "gpt-2");
}

TEST_F(TokenizerSettings, KeysOfOtherConvertersAreFollowedOrRefused) {
  put_tokenizer({});
  GgufMetadata metadata = keys();
  metadata.set_bool("tokenizer.ggml.normalizer.nfc", true);
  EXPECT_THAT(Tokenizer(read_vocabulary(metadata), "").encode("e\u0301"), ElementsAre(257));
  const auto refusal = [&] {
    return failure_of(ErrorKind::kInput, [&] { Tokenizer(read_vocabulary(metadata), ""); });
  };
  metadata.set_string("tokenizer.ggml.pre", "gemma4");
  EXPECT_THAT(refusal(), HasSubstr("\"gemma4\""));
  metadata.set_string("tokenizer.ggml.metaspace.prepend_scheme", "first");
  EXPECT_THAT(refusal(), HasSubstr("prepend_scheme"));
  metadata.set_bool("tokenizer.ggml.normalizer.lowercase", true);
  EXPECT_THAT(refusal(), HasSubstr("lowercase"));

  put("tokenizer.json", piece_json(kPrependSteps));
  metadata = keys();
  metadata.set_string("tokenizer.ggml.metaspace.prepend_scheme", "first");
  EXPECT_EQ(read_vocabulary(metadata).space_prefix, SpacePrefix::kFirstBarePart);
}

TEST_F(TokenizerSettings, AClassNamesItsOwnSpecialTokens) {
  put("tokenizer.json", byte_json(kPreTokenizers[0]));
  put("tokenizer_config.json", R"({"tokenizer_class": "GPT2Tokenizer"})");
  EXPECT_EQ(cut("a<|endoftext|>b"), "a|<|endoftext|>|b");
}

TEST_F(TokenizerSettings, TheNewerListOfSpecialTokensReplacesTheOlder) {
  put_tokenizer({});
  put("tokenizer_config.json",
      R"({"additional_special_tokens": ["<a>"], "extra_special_tokens": ["<b>"]})");
  EXPECT_EQ(cut("<a><b>"), "<|a|>|<b>");
}

TEST_F(TokenizerSettings, ALostMergeIsAnotherTokenRule) {
  const std::string json = byte_json(kPreTokenizers[0]);
  put("tokenizer.json", json);
  const Hash whole = rules_fingerprint(Tokenizer(read(), "model"));
  EXPECT_EQ(rules_fingerprint(Tokenizer(read_vocabulary(keys()), "model")), whole);
  put("tokenizer.json", replace_all(json, R"(, "a B"])", "]"));
  EXPECT_NE(rules_fingerprint(Tokenizer(read(), "model")), whole);
}

TEST_F(TokenizerSettings, CodeOfItsOwnIsRefused) {
  put_tokenizer({});
  put("tokenizer_config.json", R"({"auto_map": {"AutoTokenizer": ["t.Qwen2Tokenizer", null]}})");
  EXPECT_EQ(cut("12"), "12");
  expect_refusal("tokenizer_config.json", R"({"auto_map": {"AutoTokenizer": [null, "t.Mine"]}})",
                 "t.Mine");
}

TEST_F(TokenizerSettings, OtherSpellingsOfTheStepsAreTaken) {
  put("tokenizer.json",
      replace_all(byte_json(kPreTokenizers[0]), "'s|'t|'re|'ve|'m|'ll|'d", "'(?:[sdmt]|ll|ve|re)"));
  EXPECT_EQ(read().pre_tokenizer, "gpt-2");
  put("tokenizer.json", piece_json(std::string(kPrependSteps) + R"(, "pre_tokenizer":
      {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"})"));
  EXPECT_EQ(read().space_prefix, SpacePrefix::kEveryPart);
  put("tokenizer_config.json",
      R"({"tokenizer_class": "CodeLlamaTokenizer", "add_prefix_space": false})");
  EXPECT_EQ(read().space_prefix, SpacePrefix::kNone);
}

// As in transformers 4.57 and 5.
TEST_F(TokenizerSettings, LegacyOverrulesTheStepsBesideAddPrefixSpace) {
  put("tokenizer.json", piece_json(kPrependSteps));
  put("tokenizer_config.json",
      R"({"tokenizer_class": "LlamaTokenizer", "add_prefix_space": true, "legacy": false})");
  EXPECT_EQ(read().space_prefix, SpacePrefix::kFirstBarePart);
  put("tokenizer_config.json",
      R"({"tokenizer_class": "LlamaTokenizer", "add_prefix_space": true, "legacy": true})");
  EXPECT_EQ(read().space_prefix, SpacePrefix::kEveryPart);
}

TEST_F(TokenizerSettings, FlintsRepliesEndAtTheNextTurn) {
  put_tokenizer({"<|user|>", "<|observation|>"});
  Vocabulary vocabulary = read();
  EXPECT_THAT(end_tokens(vocabulary), IsEmpty());
  vocabulary.pre_tokenizer = "flint";
  EXPECT_THAT(end_tokens(vocabulary), ElementsAre(260, 261));
}

}  // namespace
}  // namespace kconv
