#include "formats/expert_store.h"
#include "formats/json_writer.h"
#include "tests/support/files.h"

namespace kconv {
namespace {

TEST(ExpertNames, HaveOneSpelling) {
  EXPECT_EQ(ExpertId::parse("L92-E895.bin"), (ExpertId{92, 895}));
  for (const char* name : {"L1-E02.bin", "L1-E2.bin.part", "L1-E2"}) {
    EXPECT_FALSE(ExpertId::parse(name)) << name;
    EXPECT_TRUE(starts_like_expert(name)) << name;
  }
  for (const char* name : {"", "L", "L1-E", "L-1-E2.bin", "LICENSE", "L99999999999-E1.bin"}) {
    EXPECT_FALSE(starts_like_expert(name)) << name;
  }
}

TEST(RecodedExperts, ExpandToTheirPlainBytes) {
  std::string plain;
  std::string recoded;
  for (const size_t rows : {3072, 3584, 3072}) {
    const std::string codes(5'505'024, static_cast<char>(plain.size() % 251));
    std::string scales;
    std::string block(90'112, '\0');
    for (size_t i = 0; i < 344'064; ++i) {
      const size_t row = i / (344'064 / rows);
      const size_t code = i == 300'001 ? 3 : i * 7 % 11 % 3;
      block[row] = static_cast<char>(100 + row % 40);
      block[rows + i / 4] = static_cast<char>(block[rows + i / 4] | code << (i % 4 * 2));
      scales += static_cast<char>(code == 3 ? 5 : block[row] - code);
    }
    store(&block[89'600], uint16_t{1});
    store(&block[89'602], uint32_t{300'001});
    block[89'606] = 5;
    (plain += codes) += scales;
    (recoded += codes) += block;
  }
  ASSERT_EQ(recoded.size(), 16'785'408);
  EXPECT_TRUE(kExpertPresets[0].geometry.accepts_size(recoded.size()));
  EXPECT_FALSE(kExpertPresets[1].geometry.accepts_size(recoded.size()));

  const auto expanded = [&] {
    std::string image = recoded;
    image.resize(plain.size());
    expand_if_recoded(writable_bytes(std::span(image)), recoded.size(), "file");
    return image;
  };
  EXPECT_TRUE(expanded() == plain);
  store(&recoded[5'505'024 + 89'602], uint32_t{344'064});
  EXPECT_THAT(failure_of(ErrorKind::kInput, expanded),
              HasSubstr("file: has the size of a recoded expert"));
}

// The expected texts are Python's.
TEST(JsonWriter, CanSpellAsPythonDoes) {
  const Json value = Json::parse(R"({"a":[1,[]],"é\t😀":{"b":null}})", "");
  EXPECT_EQ(JsonWriter::like_python().value(value).finish(),
            R"({"a": [1, []], "\u00e9\t\ud83d\ude00": {"b": null}})");
  EXPECT_EQ(JsonWriter::like_python(1).value(value["a"]).finish(), "[\n 1,\n []\n]");
}

}  // namespace
}  // namespace kconv
