#include "formats/limits.h"

#include "tests/support/commands.h"
#include "tests/support/ggufs.h"

namespace kconv {
namespace {

std::string repeated(std::string_view text, size_t count) {
  std::string result;
  for (size_t i = 0; i < count; ++i) result += text;
  return result;
}

template <class... Scalars>
std::string packed(Scalars... values) {
  std::string bytes;
  (append_scalar(bytes, values), ...);
  return bytes;
}

class Limits : public ScratchTest {
 protected:
  static constexpr uint64_t kVastBytes = 10'000'000'000;
  static constexpr uint64_t kVastCount = uint64_t{1} << 60;

  // The rest is a hole, so whatever the start claims seems to be there.
  void write_sparse(const std::string& name, std::string_view start,
                    uint64_t size_bytes = kVastBytes) const {
    write_file(path(name), start);
    truncate_file(path(name), size_bytes);
  }

  // In one line, and within the default --max-memory.
  void expect_over(const Limit& limit, const std::string& file,
                   const std::vector<std::string>& command) const {
    const std::string bounds = kIsSanitized ? "ulimit -t 60" : "ulimit -t 10; ulimit -d 1048576";
    const Outcome outcome = Process(command, bounds + "; cd " + path()).wait();
    EXPECT_EQ(outcome.status, 3) << outcome.err;
    EXPECT_THAT(
        outcome.err,
        AllOf(HasSubstr(fmt::format("{}: has more than {} {}", file, limit.most, limit.counted)),
              testing::MatchesRegex("[^\n]*; [^\n]*\n")));
  }

  void expect_unread(const Limit& limit, const std::string& file) const {
    expect_over(limit, file, {"kconv", "inspect", file});
  }

  void expect_unconverted(const Limit& limit, const std::string& file) const {
    expect_over(limit, file, {"kconv", "quantize", "source", "out.gguf"});
    remove_path(path("source"));
  }
};

TEST_F(Limits, RefuseVastFilesOfACheckpointUnread) {
  for (const auto& [name, limit] : {std::pair{"config.json", kConfigLimit},
                                    {"model.safetensors.index.json", kJsonFileLimit},
                                    {"tokenizer_config.json", kJsonFileLimit},
                                    {"tiktoken.model", kTokenFileLimit},
                                    {"chat_template.jinja", kTokenFileLimit}}) {
    truncate_file(copy_of("kimi-k2") + "/" + name, kVastBytes);
    expect_unconverted(limit, name);
  }
  for (const auto& [name, limit] :
       {std::pair{"tokenizer.json", kJsonFileLimit}, {"tokenizer.model", kTokenFileLimit}}) {
    remove_path(copy_of("kimi-k2") + "/tiktoken.model");
    write_sparse(std::string("source/") + name, "");
    expect_unconverted(limit, name);
  }
}

TEST_F(Limits, BoundTheTreesOfJson) {
  const auto expect_for = [&](const Limit& limit, const std::string& value) {
    write_file(copy_of("kimi-k2") + "/tokenizer_config.json", R"({"a":)" + value + "}");
    expect_unconverted(limit, "tokenizer_config.json");
  };
  expect_for(kJsonTreeLimit, "[" + repeated("0,", kJsonTreeLimit.most) + "0]");
  expect_for(kJsonDepthLimit, repeated("[", 1'000'000) + repeated("]", 1'000'000));
  expect_for(kStringLimit, '"' + std::string(kStringLimit.most, 'a') + '"');

  const size_t depth = kJsonDepthLimit.most;
  Json::parse(R"({"a":)" + repeated("[", depth) + repeated("]", depth) + "}", "deep");
  Json::parse(R"({"a":"\")" + std::string(3 * kJsonTreeLimit.most, ',') + R"("})", "one string");
}

TEST_F(Limits, BoundWhatAConfigClaims) {
  for (const auto& [key, limit] : {std::pair{"num_hidden_layers", kLayerLimit},
                                   {"n_routed_experts", kExpertLimit},
                                   {"vocab_size", kTokenLimit}}) {
    replace_in_file(copy_of("kimi-k2") + "/config.json", fmt::format("\"{}\"", key),
                    fmt::format(R"("{}": 2147483648, "was")", key));
    expect_unconverted(limit, "config.json");
  }
}

TEST_F(Limits, BoundTokensAndTemplates) {
  const auto write_settings = [&](const std::string& text) {
    write_file(copy_of("kimi-k2") + "/tokenizer_config.json", text);
  };
  write_settings(R"({"added_tokens_decoder":{"0":{"content":")" +
                 std::string(kTokenBytesLimit.most + 1, 'a') + R"("}}})");
  expect_unconverted(kTokenBytesLimit, "tokenizer_config.json");

  std::string templates = R"({"chat_template":{"default":"")";
  for (size_t i = 0; i < kTemplateLimit.most; ++i) templates += fmt::format(R"(,"{}":"")", i);
  write_settings(templates + "}}");
  expect_unconverted(kTemplateLimit, "source");
}

TEST_F(Limits, BoundTablesOfTensors) {
  const auto write_header = [&](const std::string& name, const std::string& shape) {
    const std::string header =
        fmt::format(R"({{"{}":{{"dtype":"U8","shape":[{}1],"data_offsets":[0,1]}}}})", name, shape);
    write_file(path("a.safetensors"), packed(uint64_t{header.size()}) + header + "x");
  };
  write_header(std::string(kNameLimit.most, 'a'), repeated("1,", kRankLimit.most - 1));
  EXPECT_EQ(run({"kconv", "inspect", path("a.safetensors")}).status, 0);

  write_header("a", repeated("1,", kRankLimit.most));
  expect_unread(kRankLimit, "a.safetensors");
  write_header(std::string(kNameLimit.most + 1, 'a'), "");
  expect_over(kNameLimit, "a.safetensors (header)", {"kconv", "inspect", "a.safetensors"});
  write_header("a", repeated("1,", kJsonEntryLimit.most));
  expect_over(kJsonEntryLimit, "a.safetensors (header)", {"kconv", "inspect", "a.safetensors"});
  write_sparse("a.safetensors", packed(kVastBytes - 8));
  expect_unread(kHeaderLimit, "a.safetensors");

  std::string index = R"({"weight_map":{"":"s")";
  for (size_t i = 0; i < kShardLimit.most; ++i) index += fmt::format(R"(,"{0}":"{0}")", i);
  write_file(path("index.json"), index + "}}");
  expect_unread(kShardLimit, "index.json");
}

TEST_F(Limits, BoundWhatAGgufClaims) {
  const auto expect_for = [&](const Limit& limit, uint64_t tensors, uint64_t keys,
                              const std::string& rest) {
    write_sparse("a.gguf", "GGUF" + packed(uint32_t{3}, tensors, keys) + rest);
    expect_unread(limit, "a.gguf");
  };
  const std::string key = packed(uint64_t{1}, 'k');
  const auto type = [](GgufType id) { return static_cast<uint32_t>(id); };
  const std::string array = key + packed(type(GgufType::kArray));
  expect_for(kTensorLimit, kVastCount, 0, "");
  expect_for(kKeyLimit, 0, kVastCount, "");
  expect_for(kNameLimit, 1, 0, packed(kVastBytes / 2));
  expect_for(kStringLimit, 0, 1, key + packed(type(GgufType::kString), kVastBytes / 2));
  expect_for(kListLimit, 0, 1, array + packed(type(GgufType::kString), kVastCount));
  expect_for(kHeaderLimit, 0, 1, array + packed(type(GgufType::kU8), kVastBytes / 2));
}

TEST_F(Limits, BoundTheCountsOfAnImatrix) {
  std::vector<GgufTensor> tensors;
  for (size_t i = 0; i <= kImatrixCountLimit.most / kExpertLimit.most; ++i) {
    for (const char* ending : {".in_sum2", ".counts"}) {
      tensors.push_back({std::to_string(i) + ending, &kF32, {kExpertLimit.most}});
    }
  }
  GgufMetadata keys;
  keys.set_string("general.type", "imatrix");
  write_sparse("imatrix.gguf", gguf_header(keys, tensors));
  expect_over(kImatrixCountLimit, "imatrix.gguf",
              {"kconv", "quantize", data_path("kimi-k2"), "out.gguf", "--type", "Q4_K_M",
               "--imatrix", "imatrix.gguf"});
}

TEST_F(Limits, BoundManifestsAndJournals) {
  const std::vector<std::string> command{"kconv", "dequant", data_path("kimi-k2"), "out"};
  for (const char* name : {"out.kconv", "out.kconv.journal"}) {
    write_sparse(name, "kconv-manifest\t1\n");
    expect_over(kRecordFileLimit, name, command);
    write_sparse(name, "kconv-manifest\t1\n", kRecordFileLimit.most);
    expect_over(kRecordGroupLimit, name, command);
    remove_path(path(name));
  }
}

TEST_F(Limits, ShortenAMessageThatQuotesAVastValue) {
  replace_in_file(copy_of("kimi-k2") + "/config.json", "DeepseekV3ForCausalLM",
                  std::string(kMiB, 'a'));
  const Outcome outcome = run({"kconv", "quantize", path("source"), path("out.gguf")});
  EXPECT_LT(outcome.err.size(), 20 * kKiB);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("config.json: "), HasSubstr("a...a"), HasSubstr("; ")));
}

}  // namespace
}  // namespace kconv
