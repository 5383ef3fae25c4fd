// Each kind of token file, from the checkpoint and through GGUF keys. tests/peers has real ones.
#include "runtime/tokenizer/tokenizer.h"

#include "formats/vocabulary/plain_text.h"
#include "runtime/eval/chunks.h"
#include "runtime/tokenizer/text_stream.h"
#include "runtime/tokenizer/unicode.h"
#include "tests/runtime/token_files.h"

namespace kconv {
namespace {

TEST_F(TokenFiles, TokenizerModelMergesByScoreAndFallsBackToBytes) {
  put("tokenizer.model", piece_model());
  EXPECT_EQ(cut("abc"), " a|bc");
  EXPECT_EQ(cut(" é▁ü"), "  |é| |\xC3|\xBC");
  EXPECT_EQ(cut("a<s>b</s>"), " a|<s>| |b|</s>");
  EXPECT_EQ(cut("<0x41>\xFF"), " |<|0|x|4|1|>|\xFF");
  EXPECT_EQ(cut(""), "");
  EXPECT_THAT(read().notes, IsEmpty());

  const GgufMetadata metadata = keys();
  EXPECT_EQ(metadata.string("tokenizer.ggml.model"), "llama");
  EXPECT_EQ(metadata.string("tokenizer.ggml.pre"), "default");
  EXPECT_TRUE(metadata.flag("tokenizer.ggml.add_space_prefix"));
  EXPECT_TRUE(metadata.flag("tokenizer.ggml.add_bos_token"));
  EXPECT_EQ(metadata.count("tokenizer.ggml.eos_token_id"), 2);
  const Vocabulary stored = read_vocabulary(metadata);
  EXPECT_EQ(stored.tokens[kFirstPiece + 2], "▁a");
  EXPECT_EQ(stored.scores[kFirstPiece + 2], -2);
  EXPECT_EQ(stored.scores.back(), -10000);
  EXPECT_EQ(stored.types[3], kByteToken);
}

TEST_F(TokenFiles, BytesOfPiecesAreStreamedAsWholeCharacters) {
  put("tokenizer.model", piece_model());
  const Tokenizer tokenizer(read(), "model");
  TextStream stream;
  std::vector<std::string> printed;
  for (const Token token : tokenizer.encode("a€<unk></s>")) {
    printed.push_back(stream.add(tokenizer.bytes_of(token)));
  }
  EXPECT_THAT(printed, ElementsAre(" a", "", "", "€", "", ""));
}

TEST_F(TokenFiles, ALongTextGetsOnlyOneSpacePrefix) {
  put("tokenizer.model", piece_model());
  put("tokenizer_config.json", R"({"add_bos_token": false})");
  const Tokenizer tokenizer(read(), "model");
  const std::string text = std::string(70'000, 'a') + " a";
  EXPECT_TRUE(cut_into_chunks(tokenizer, text, 1, SIZE_MAX).tokens == tokenizer.encode(text));
}

TEST_F(TokenFiles, SettingsDecideTheSpacePrefixOfATokenizerModel) {
  put("tokenizer.model", piece_model());
  put("tokenizer_config.json", R"({"legacy": false, "add_prefix_space": null})");
  EXPECT_EQ(cut("a<s>a"), " a|<s>|a");
  EXPECT_THAT(read().notes, ElementsAre(HasSubstr("after each special token")));
  put("tokenizer_config.json", R"({"add_prefix_space": false})");
  EXPECT_EQ(cut("a<s>a"), "a|<s>|a");
  put("tokenizer_config.json", "{}");
  put("tokenizer.model", piece_model("", varint_field(3, 0)));
  EXPECT_FALSE(keys().flag("tokenizer.ggml.add_space_prefix"));
}

TEST_F(TokenFiles, AddedTokensOverlayATokenizerModel) {
  put("tokenizer.model", piece_model());
  put("added_tokens.json", R"({"[b]": 269.0, "</s>": 2, "x▁y": 268, "[c]": 270, "[far]": 900})");
  put("special_tokens_map.json", R"({"pad_token": {"content": "[c]"}})");
  put("tokenizer_config.json", R"({"additional_special_tokens": ["[c]"], "added_tokens_decoder": {
      "271": {"content": "<end>", "special": true, "normalized": true}}, "eos_token": "<end>"})");
  const Vocabulary vocabulary = read();
  EXPECT_THAT(std::vector(vocabulary.types.begin() + 268, vocabulary.types.end()),
              ElementsAre(kUserDefinedToken, kUserDefinedToken, kControlToken, kControlToken));
  EXPECT_EQ(vocabulary.types[2], kControlToken);
  EXPECT_EQ(vocabulary.scores[269], -1000);
  EXPECT_EQ(vocabulary.special_ids.at("eos"), 271);
  EXPECT_EQ(vocabulary.special_ids.at("padding"), 270);
  EXPECT_EQ(cut("x▁y[b]<end>"), "x y|[b]|<end>");
}

// The tokens are those of the tokenizers library.
TEST_F(TokenFiles, AMarkInAnAddedTokenMatchesASpaceOnlyAfterANormalizer) {
  put("added_tokens.json", R"({"▁b": 268})");
  put("tokenizer.json", piece_json(metaspace(R"("prepend_scheme": "never", "split": false)")));
  EXPECT_EQ(cut("c bc"), "c| |bc");
  EXPECT_EQ(cut("c▁bc"), "c| b|c");
  EXPECT_THAT(read().notes, testing::Contains(HasSubstr("joins pieces")));
  put("tokenizer.json", piece_json(R"("normalizer":
      {"type": "Replace", "pattern": {"String": " "}, "content": "▁"})"));
  EXPECT_EQ(cut("c bc▁bc"), "c| b|c| b|c");
}

TEST_F(TokenFiles, RefusesATokenizerModelThatLlamaCppCannotFollow) {
  const std::string name = "tokenizer.model";
  expect_refusal(name, piece_model(varint_field(3, 1)), "unigram");
  expect_refusal(name, piece_model(varint_field(3, 4)), "character model");
  expect_refusal(name, piece_model(varint_field(24, 1)), "treat_whitespace_as_suffix");
  expect_refusal(name, piece_model(varint_field(35, 0)), "byte_fallback");
  expect_refusal(name, piece_model("", bytes_field(2, "rules")), "precompiled_charsmap");
  expect_refusal(name, piece_model("", varint_field(4, 1)), "remove_extra_whitespaces");
  expect_refusal(name, piece_model("", varint_field(5, 0)), "escape_whitespaces");
  expect_refusal(name, "IQ== 0\nIg== 1\n", "tiktoken's format");
  put(name, piece_model());
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { read("qwen2"); }), HasSubstr("--pre-tokenizer"));
}

TEST_F(TokenFiles, RanksThatAreNotKimisHaveTheUsualSettings) {
  const std::string ranks = read_file(data_path("kimi-k2/tiktoken.model"));
  size_t end = 0;
  for (int line = 0; line < 256; ++line) end = ranks.find('\n', end) + 1;
  put("tokenizer.model", ranks.substr(0, end));
  put("config.json", R"({"eos_token_id": 256})");
  put("tokenizer_config.json", R"({"bos_token": "<a>", "eos_token": "<b>"})");
  const Vocabulary vocabulary = read("llama-bpe");
  EXPECT_THAT(std::span(vocabulary.tokens).subspan(256, 3),
              testing::ElementsAre("<a>", "<b>", "<|reserved_token_258|>"));
  EXPECT_EQ(vocabulary.special_ids.at("eos"), 257);
}

TEST_F(TokenFiles, ALeftOverTokenizerModelOverrulesNoEdit) {
  const std::string steps = metaspace(R"("prepend_scheme": "never", "split": false)");
  put("tokenizer.model", piece_model());
  put("tokenizer.json", replace_all(piece_json(steps), R"(["a", "b"], )", ""));
  EXPECT_EQ(cut("ab"), "a|b");
  put("tokenizer.model", piece_model() + piece_field("[u]", 0, kUserDefinedToken));
  const std::string json =
      replace_all(piece_json(steps), R"(["a", "b"], "b c")", R"("b c", "a b")");
  put("tokenizer.json", replace_all(json, R"("<unk>": 0)", R"("<unk>": 0, "[u]": 268)"));
  EXPECT_EQ(cut("[u]"), "[|u|]");
}

TEST_F(TokenFiles, KimisRanksGiveWayToALaterTokenizerJson) {
  put("config.json", R"({"model_type": "kimi_k2"})");
  put("tiktoken.model", read_file(data_path("kimi-k2/tiktoken.model")));
  put("tokenizer.json", byte_json(kPreTokenizers[0]));
  put("tokenizer_config.json", R"({"tokenizer_class": "TokenizersBackend"})");
  EXPECT_EQ(read().pre_tokenizer, "gpt-2");
}

TEST_F(TokenFiles, RefusesADamagedTokenizerModel) {
  const std::string whole = piece_model();
  for (size_t lost = 1; lost < 40; ++lost) {
    expect_refusal("tokenizer.model", whole.substr(0, whole.size() - lost), "cut short");
  }
  expect_refusal("tokenizer.model", "", "cut short");
  expect_refusal("tokenizer.model", replace_all(whole, "\n", "\r\n"), "not a SentencePiece model");
  expect_refusal("tokenizer.model", piece_field("a", 0, 7) + whole, "not a SentencePiece model");
}

TEST_F(TokenFiles, ByteFallbackJsonScoresByMergeRank) {
  put("tokenizer.json", piece_json(kPrependSteps));
  EXPECT_EQ(cut("abc<s> ü"), " |ab|c|<s>|  |\xC3|\xBC");
  const Vocabulary vocabulary = read();
  EXPECT_GT(vocabulary.scores[kFirstPiece + 1], vocabulary.scores[kFirstPiece]);
  EXPECT_EQ(vocabulary.types[3], kByteToken);
  EXPECT_FALSE(keys().has("tokenizer.ggml.merges"));
}

TEST_F(TokenFiles, MetaspaceAddsNoSecondSpace) {
  put("tokenizer.json", piece_json(metaspace(R"("prepend_scheme": "first", "split": false)")));
  EXPECT_EQ(cut(" a<s>a  c"), " a|<s>|a|  |c");
  put("tokenizer.json", piece_json(metaspace(R"("add_prefix_space": true)")));
  EXPECT_EQ(cut(" a<s>a  c"), " a|<s>| a| | |c");
  put("tokenizer.json", piece_json(metaspace(R"("prepend_scheme": "never", "split": false)")));
  EXPECT_EQ(cut("a<s>a"), "a|<s>|a");
}

TEST_F(TokenFiles, TokenizerModelGivesScoresOnlyToTheSameTokensAndMerges) {
  put("tokenizer.model", piece_model());
  put("tokenizer.json", piece_json(metaspace(R"("prepend_scheme": "never", "split": false)")));
  EXPECT_EQ(cut("abc"), "ab|c");
  replace_in_file(path("tokenizer.json"), R"(["a", "b"], "b c")", R"("b c", ["a", "b"])");
  EXPECT_EQ(cut("abc"), "a|bc");
  EXPECT_THAT(read().merges, IsEmpty());
  replace_in_file(path("tokenizer.json"), "\"é\"", "\"ü\"");
  EXPECT_EQ(cut("abcü"), "a|bc|ü");
  EXPECT_THAT(read().merges, Not(IsEmpty()));
  put("tokenizer.json", byte_json(kPreTokenizers[0]));
  EXPECT_EQ(read().pre_tokenizer, "gpt-2");
}

TEST_F(TokenFiles, RefusesOtherKindsOfTokenizerJson) {
  const std::string name = "tokenizer.json";
  const std::string pieces = piece_json(kPrependSteps);
  expect_refusal(name, R"({"model": {"type": "Unigram", "vocab": []}})", "is a Unigram tokenizer");
  expect_refusal(name, R"({"model": null})", "no tokens");
  expect_refusal(name, piece_json(R"("normalizer": {"type": "NFKC"})"), "NFKC normalizer");
  expect_refusal(name, piece_json(R"("pre_tokenizer": {"type": "Digits"})"), "Digits");
  expect_refusal(name, piece_json(R"("normalizer": null)"), "mark for spaces");
  expect_refusal(name, replace_all(pieces, "<0x80>", "x"), "<0x80>");
  expect_refusal(name, replace_all(pieces, "byte_fallback", "other"), "neither");
  expect_refusal(name, replace_all(pieces, "\"b c\"", "\"c b\""), "merge 2");
  expect_refusal(name, replace_all(pieces, ": 267", ": 266"), "id 266 to both");
  expect_refusal(name, replace_all(pieces, ": 267", ": 272"), "no id among");
  expect_refusal(name, replace_all(pieces, "\"id\": 1", "\"id\": 1.5"), "has no id");
  const std::string bytes = byte_json(kPreTokenizers[0]);
  expect_refusal(name, replace_all(bytes, "'ll", "'l"), "--pre-tokenizer");
  expect_refusal(name, replace_all(bytes, "\"type\": \"BPE\"", R"("end_of_word_suffix": "</w>")"),
                 "suffix");
  expect_refusal(name, byte_json(kPreTokenizers[0], R"(, "normalizer": {"type": "NFKC"})"), "NFKC");
  EXPECT_EQ(read("falcon").pre_tokenizer, "falcon");
}

TEST_F(TokenFiles, EachPreTokenizerIsRecognisedWhateverItsTokens) {
  for (const PreTokenizer& row : kPreTokenizers) {
    if (row.merging == Merging::kByTokenRank) continue;
    put("tokenizer.json", byte_json(row, R"(, "added_tokens": [{"id": 260, "content": "<new>"}])"));
    const PreTokenizer& found = *find_pre_tokenizer(read().pre_tokenizer);
    EXPECT_EQ(found.patterns, row.patterns) << row.name;
    EXPECT_EQ(found.merging, row.merging) << row.name;
    EXPECT_EQ(cut("a<new>"), "a|<new>") << row.name;
  }
  for (const auto& [name, parts] : {std::pair{"gpt-2", "12|aB"},
                                    {"smollm", "1|2|aB"},
                                    {"tekken", "1|2|a|B"},
                                    {"gpt-4o", "12|a|B"}}) {
    put("tokenizer.json", byte_json(*find_pre_tokenizer(name)));
    EXPECT_EQ(read().pre_tokenizer, name);
    EXPECT_EQ(cut("12aB"), parts);
  }
}

TEST_F(TokenFiles, TextIsComposedOnlyForAModelThatAsks) {
  for (const char* name : {"qwen2", "gpt-2"}) {
    put("tokenizer.json",
        byte_json(*find_pre_tokenizer(name), R"(, "normalizer": {"type": "NFC"})"));
    EXPECT_EQ(cut("e\u0301"), "é");
    EXPECT_THAT(read().notes, ElementsAre(HasSubstr("NFC")));
    put("tokenizer.json", byte_json(*find_pre_tokenizer(name)));
    EXPECT_EQ(cut("e\u0301"), "e|\xCC|\x81");
    EXPECT_THAT(read().notes, IsEmpty());
  }
}

TEST(Unicode, ComposesAroundInvalidBytes) {
  // From NormalizationTest.txt.
  EXPECT_EQ(to_nfc("\u1E0A\u0323 \u212B \u1100\u1161\u11A8"), "\u1E0C\u0307 \u00C5 \uAC01");
  EXPECT_EQ(to_nfc("\uAC00\u11A7"), "\uAC00\u11A7");
  EXPECT_EQ(to_nfc("e\u0301\xFF\u0301\xE2"), "\u00E9\xFF\u0301\xE2");
}

TEST_F(TokenFiles, AddedTokensFollowTheirRules) {
  put("tokenizer.json", byte_json(kPreTokenizers[0], R"(, "added_tokens": [
      {"id": 260, "content": "<l>", "lstrip": true}, {"id": 261, "content": "<r>", "rstrip": true},
      {"id": 262, "content": "xy", "single_word": true, "normalized": true}])"));
  EXPECT_EQ(cut("a \u3000<l> b <r>\n\u00A0c"), "a|<l>| |b| |<r>|c");
  EXPECT_EQ(cut("xy,éxy xy_"), "xy|,|é|x|y| |x|y|_");
  EXPECT_THAT(read().notes, ElementsAre(HasSubstr("\"lstrip\""), HasSubstr("\"rstrip\""),
                                        HasSubstr("\"single_word\"")));
  // Normalized, its spelling gains a space too.
  put("tokenizer.json", replace_all(piece_json(kPrependSteps), "\"special\"", "\"normalized\""));
  EXPECT_EQ(cut("<s>a <s>a<s>"), "<s>|a|<s>|a|<|s|>");
}

TEST_F(TokenFiles, VocabAndMergesNeedAKnownClass) {
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { read(); }), HasSubstr("holds no tokenizer.json"));
  put("vocab.json", byte_ids());
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { read(); }), HasSubstr("merges.txt: is missing"));
  put("merges.txt", kMergeLines);
  expect_refusal("vocab.json", byte_ids(), "--pre-tokenizer");
  EXPECT_EQ(read("smollm").pre_tokenizer, "smollm");
  put("config.json", R"({"model_type": "gpt2"})");
  EXPECT_EQ(cut("12<|endoftext|>"), "12|<|endoftext|>");
  put("tokenizer_config.json", R"({"tokenizer_class": "Qwen2TokenizerFast"})");
  EXPECT_EQ(cut("12e\u0301"), "1|2|é");
  expect_refusal("merges.txt", "1 2\n\nÃ\n", "line 3");
  expect_refusal("merges.txt", "1 2\nÃ ©\n", "no merge that makes \"aB\"");
}

TEST_F(TokenFiles, WindowsTextGivesTheSameKeys) {
  std::string ranks = read_file(data_path("kimi-k2/tiktoken.model"));
  ranks.resize(ranks.find(" 259\n") + 5);
  const std::map<std::string, std::string> files{{"merges.txt", kMergeLines},
                                                 {"tiktoken.model", ranks},
                                                 {"chat_template.jinja", "a\n{{ b }}\n"},
                                                 {"additional_chat_templates/rag.jinja", "c\n"}};
  put("vocab.json", byte_ids());
  put("config.json", R"({"model_type": "gpt2"})");
  put("tokenizer_config.json", "{}");
  put("merges.txt", kMergeLines);
  for (const auto& [name, text] : files) {
    put(name, text);
    const std::string clean = key_bytes();
    put(name, "\xEF\xBB\xBF" + replace_all(text, "\n", "\r\n"));
    EXPECT_TRUE(key_bytes() == clean) << name;
    expect_refusal(name, std::string("x\0y\0", 4), "not UTF-8");
    expect_refusal(name, "version https://git-lfs.github.com/spec/v1\n", "git lfs pull");
    put(name, text);
  }
  EXPECT_EQ(keys().string("tokenizer.chat_template.rag"), "c\n");
  put("tokenizer_config.json", R"({"chat_template": [{"name": "tool_use", "template": "old"}]})");
  EXPECT_FALSE(keys().has("tokenizer.chat_template.tool_use"));
}

TEST_F(TokenFiles, SpecialIdsMayBeFloatsListsOrInTheTextConfig) {
  put("tokenizer.json", replace_all(byte_json(kPreTokenizers[0]), ": 259", ": 259.0"));
  put("tokenizer_config.json", R"({"bos_token": null, "added_tokens_decoder": null,
      "chat_template": null, "add_bos_token": null, "unk_token": "<|endoftext|>"})");
  put("config.json", R"({"bos_token_id": 7.0, "eos_token_id": null, "pad_token_id": -1,
      "text_config": {"bos_token_id": 1, "eos_token_id": [8, 9]}})");
  const Vocabulary vocabulary = read();
  EXPECT_THAT(vocabulary.special_ids,
              ElementsAre(testing::Pair("bos", 7), testing::Pair("eos", 8), testing::Pair("eot", 9),
                          testing::Pair("unknown", 259)));
  EXPECT_THAT(vocabulary.chat_templates, IsEmpty());
}

TEST(TokenizerKeys, OtherConvertersMayLeaveOutMuch) {
  GgufMetadata metadata("model.gguf");
  metadata.set_string("tokenizer.ggml.model", "llama");
  metadata.set_strings("tokenizer.ggml.tokens",
                       std::vector<std::string>{"<unk>", "<s>", "</s>", "▁", "a", "▁a"});
  metadata.set_i32s("tokenizer.ggml.token_type", std::vector{2, 3, 3, 1, 1, 1});
  EXPECT_THAT(Tokenizer(read_vocabulary(metadata), "").encode_prompt("aéüa"),
              ElementsAre(1, 5, 0, 4));

  const auto refusal = [&] {
    return failure_of(ErrorKind::kInput, [&] { read_vocabulary(metadata); });
  };
  metadata.set_f32("tokenizer.ggml.scores", 0);
  EXPECT_THAT(refusal(), HasSubstr("an f32 for each of 6 tokens"));
  metadata.set_string("tokenizer.ggml.model", "t5");
  EXPECT_THAT(refusal(), HasSubstr("\"t5\" vocabulary"));
}

TEST(TokenizerDocs, ListThePreTokenizersOfTheTable) {
  const std::string page = read_file(data_path("../../docs/tokenizers.md"));
  std::string_view rest = std::string_view(page).substr(page.find("| Name | Also"));
  take_line(rest);
  take_line(rest);
  for (const PreTokenizer& row : kPreTokenizers) {
    const std::string aliases =
        row.aliases.empty() ? "" : fmt::format(" `{}`", replace_all(row.aliases, " ", "`, `"));
    EXPECT_THAT(std::string(take_line(rest)),
                testing::StartsWith(fmt::format("| `{}` |{} |", row.name, aliases)));
  }
  EXPECT_EQ(take_line(rest), "");
}

}  // namespace
}  // namespace kconv
