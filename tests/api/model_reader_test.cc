#include "kconv/model_reader.h"

#include "tests/support/files.h"
#include "tests/support/ggufs.h"

namespace kconv {
namespace {

class Reading : public ScratchTest {};

TEST_F(Reading, GivesTheRowsThatEachEncodingsOwnLibraryGives) {
  size_t compared = 0;
  for (const std::string& file : list_tree(data_path("encodings"))) {
    if (!file.ends_with("/expected.safetensors")) continue;
    const ModelReader model(data_path("encodings/" + file.substr(0, file.find('/'))));
    for (const auto& [name, expected] : read_tensors(data_path("encodings/" + file))) {
      if (expected.dtype != "BF16") continue;
      const TensorInfo& info = model.tensor(name);
      EXPECT_EQ(info.shape, expected.shape) << file << ' ' << name;
      const uint64_t first = info.row_count / 3;
      std::vector<float> rows = model.read_rows(name, first, info.row_count - first);
      // These libraries multiply in F16.
      if (file.starts_with("gptq") || file.starts_with("awq") ||
          file.starts_with("ct-int4-g128-f16")) {
        kF16.decode(bytes_of(float_tensor(kF16, {rows.size()}, rows).bytes), rows);
      }
      EXPECT_TRUE(float_tensor(kBF16, {rows.size()}, rows).bytes ==
                  expected.bytes.substr(kBF16.bytes_for(first * info.column_count)))
          << file << ' ' << name;
      ++compared;
    }
  }
  EXPECT_GT(compared, 100);
}

TEST_F(Reading, TakesAGgufAndLeavesOutIntegers) {
  const std::vector<float> values = gaussian(size_t{2} * 3 * 64);
  write_model(path("a.gguf"), {{"stack", float_tensor(kF32, {2, 3, 64}, values)},
                               {"ids", {"I32", {2}, std::string(8, '\0')}}});
  const ModelReader model(path("a.gguf"));
  ASSERT_EQ(model.tensors().size(), 1);
  EXPECT_EQ(model.tensors().front().encoding, "F32");
  EXPECT_EQ(model.read_rows("stack", 2, 2), std::vector(&values[128], &values[256]));
  EXPECT_THAT(model.read_rows("stack", 6, 0), IsEmpty());
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { model.read_rows("stack", 5, UINT64_MAX); }),
              HasSubstr("has 6 rows"));
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { model.tensor("ids"); }),
              HasSubstr("has no weights"));
}

}  // namespace
}  // namespace kconv
