// JSON, safetensors, checkpoints and GGUF.
#include <cmath>
#include <cstdlib>

#include "formats/checkpoint.h"
#include "formats/gguf.h"
#include "formats/model_location.h"
#include "tests/support/files.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

TEST(Json, AcceptsWhatPythonWritesAndKeepsItsSpelling) {
  const std::string text =
      R"({"big":1000000000000000019884624838656,"nan":NaN,"low":-Infinity,"e":1e-05,"s":"a\"\né","n":null,"l":[true,{}]})";
  const Json json = Json::parse("\xEF\xBB\xBF " + text + "\r\n", "file");
  EXPECT_EQ(JsonWriter().value(json).finish(), text);
  EXPECT_EQ(json["e"].number(), 1e-5);
  EXPECT_EQ(json["low"].number(), -INFINITY);
  EXPECT_FALSE(json["big"].count());
  EXPECT_TRUE(json["absent"]["deeper"].is_null());
}

TEST(Json, RefusesWhatIsNotAnObject) {
  for (const char* text : {"", "[]", "{", R"({"a":1,})", R"({"a":1} x)", R"({"a":1}{})",
                           R"({"a":tru})", "{\"\xFF\":1}"}) {
    EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { Json::parse(text, "file"); }),
                HasSubstr("file: is not a valid JSON"))
        << text;
  }
}

TEST(Json, WritesValidTextForBrokenUtf8) {
  EXPECT_EQ(JsonWriter().value("é\xE4\xB8\x01").finish(), R"("é\ufffd\ufffd\u0001")");
}

class Checkpoints : public ScratchTest {
 protected:
  static std::string refusal(const std::string& checkpoint) {
    return failure_of(ErrorKind::kInput,
                      [&] { const Checkpoint opened(system_files(), checkpoint); });
  }

  std::string shard(const std::string& header, size_t data_bytes) const {
    std::string contents;
    append_string(contents, header);
    write_file(path("a.safetensors"), contents + std::string(data_bytes, '\0'));
    return path("a.safetensors");
  }

  static std::string entry(std::string_view name, std::string_view dtype, std::string_view shape,
                           std::string_view offsets) {
    return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", name, dtype,
                       shape, offsets);
  }
};

TEST_F(Checkpoints, AcceptScalarsEmptyTensorsAndAnyOrder) {
  const RawTensors tensors = read_tensors(
      shard("{" + entry("b", "F32", "", "1,5") + "," + entry("e", "F16", "0,3", "1,1") + "," +
                entry("a", "U8", "1", "0,1") + R"(,"__metadata__":null} )",
            5));
  EXPECT_EQ(tensors.at("b").shape, Shape{});
  EXPECT_EQ(tensors.at("e").bytes, "");
  EXPECT_EQ(tensors.size(), 3);
}

TEST_F(Checkpoints, RefuseEachMalformedHeader) {
  const std::string first = entry("a", "F32", "2", "0,8");
  const std::vector<std::tuple<std::string, size_t, std::string>> cases{
      {first, 7, R"(is truncated: tensor "a" ends at byte)"},
      {first, 9, "its tensors end at byte"},
      {first + "," + entry("b", "U8", "1", "9,10"), 10, R"(tensor "b" starts at byte)"},
      {first + "," + entry("b", "U8", "1", "7,8"), 8, R"(tensor "b" starts at byte)"},
      {first + "," + entry("a", "U8", "1", "8,9"), 9, "which is also in"},
      {entry("a", "f32", "2", "0,8"), 8, "unknown dtype"},
      {entry("a", "F32", "3", "0,8"), 8, "does not make its 8 bytes"},
      {entry("a", "F32", "2.0", "0,8"), 8, "malformed"},
      {entry("a", "F32", "2", "8,0"), 8, "malformed"},
      {entry("a", "U8", "4294967296,4294967296", "0,0"), 0, "does not make"},
  };
  for (const auto& [entries, data_bytes, message] : cases) {
    EXPECT_THAT(refusal(shard("{" + entries + "}", data_bytes)),
                AllOf(HasSubstr("a.safetensors"), HasSubstr(message)));
  }
}

TEST_F(Checkpoints, RefuseAnIndexThatDisagreesWithItsShards) {
  write_tensors(path("a.safetensors"), {{"x", noise_tensor({1})}, {"y", noise_tensor({1})}});
  for (const auto& [map, message] : std::map<std::string, std::string>{
           {R"("z":"a.safetensors")", R"(lacks tensor "z")"},
           {R"("x":"../a.safetensors")", "inside the folder"},
           {R"("x":"b.safetensors")", "b.safetensors: shard is missing"}}) {
    write_file(path("model.safetensors.index.json"), R"({"weight_map":{)" + map + "}}");
    EXPECT_THAT(refusal(path()), HasSubstr(message));
  }
}

TEST_F(Checkpoints, NeverLoadPickles) {
  write_file(path("pytorch_model.bin"), "x");
  EXPECT_THAT(refusal(path()), HasSubstr("pickled weights are never loaded"));
}

TEST_F(Checkpoints, AreFoundInTheHubCache) {
  write_file(path("models--org--name/refs/main"), "abc\n");
  write_file(path("models--org--name/snapshots/abc/config.json"), "{}");
  ::setenv("HF_HUB_CACHE", path().c_str(), 1);
  EXPECT_EQ(locate_model(system_files(), "org/name").path, path("models--org--name/snapshots/abc"));
  EXPECT_THAT(failure_of(ErrorKind::kInput, [] { locate_model(system_files(), "org/other"); }),
              HasSubstr("download the model first"));
  ::unsetenv("HF_HUB_CACHE");
}

class Ggufs : public ScratchTest {
 protected:
  static std::string small_file() {
    GgufMetadata metadata;
    metadata.set_u32("k", 7);
    metadata.set_strings("s", std::array<std::string, 1>{"x"});
    return gguf_header(metadata, std::array{GgufTensor{"t", &kF32, {2, 4}}}) +
           std::string(32, '\0');
  }
};

TEST_F(Ggufs, HaveTheSpecifiedLayout) {
  using namespace std::string_literals;
  const std::string expected =
      "GGUF\3\0\0\0\1\0\0\0\0\0\0\0\2\0\0\0\0\0\0\0"
      "\1\0\0\0\0\0\0\0k\4\0\0\0\7\0\0\0"
      "\1\0\0\0\0\0\0\0s\x09\0\0\0\x08\0\0\0\1\0\0\0\0\0\0\0\1\0\0\0\0\0\0\0x"
      "\1\0\0\0\0\0\0\0t\2\0\0\0\4\0\0\0\0\0\0\0\2\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"s;
  EXPECT_EQ(small_file(), expected + std::string(160 - expected.size(), '\0'));
  write_file(path("a.gguf"), small_file());
  const GgufModel model = read_gguf(system_files(), path("a.gguf"));
  EXPECT_EQ(model.metadata.count("k"), 7);
  EXPECT_THAT(model.metadata.strings("s"), ElementsAre("x"));
  EXPECT_EQ(model.tensors.at(0).shape, (Shape{2, 4}));
  EXPECT_EQ(model.tensors.at(0).data.offset_bytes, 128);
}

TEST_F(Ggufs, AreRefusedWhenCutAnywhere) {
  for (size_t size = 0; size < small_file().size(); ++size) {
    write_file(path("a.gguf"), small_file().substr(0, size));
    EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { read_gguf(system_files(), path("a.gguf")); }),
                HasSubstr("a.gguf: is truncated"));
  }
}

TEST_F(Ggufs, AreReadOrRefusedWithAnyByteDamaged) {
  size_t refused = 0;
  for (size_t at = 0; at < 128; ++at) {
    write_file(path("a.gguf"), small_file().replace(at, 1, "\xFF"));
    try {
      EXPECT_EQ(read_gguf(system_files(), path("a.gguf")).tensors.size(), 1);
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::kInput);
      ++refused;
    }
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace kconv
