#include <numeric>

#include "convert/executor/source_buffer.h"
#include "convert/graph/transforms.h"
#include "convert/sources/weights.h"
#include "tests/support/files.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

// Every tile equals that part of the whole, and needs only the reads that it lists.
void expect_tiles_agree(const Tensor& tensor, const Codec& codec) {
  const std::string whole = read_tile(tensor, tensor.whole(), codec);
  const uint64_t rows = tensor.rows();
  const uint64_t columns = tensor.columns();
  for (const Tile& tile : {Tile{1, rows - 2, 0, columns}, Tile{rows / 2 - 1, 3, 32, columns - 32},
                           Tile{0, rows, 0, 32}}) {
    std::string expected;
    for (uint64_t row = tile.first_row; row < tile.end_row(); ++row) {
      expected += whole.substr(codec.bytes_for(row * columns + tile.first_column),
                               codec.bytes_for(tile.column_count));
    }
    std::vector<Extent> reads;
    tensor.list_reads(tile, reads);
    SourceBuffer buffer(SourceBuffer::footprint_bytes(reads));
    buffer.load(reads);
    ReadContext context{buffer};
    std::string actual(expected.size(), '\0');
    read_as(tensor, tile, codec, context, writable_bytes(std::span(actual)));
    EXPECT_TRUE(actual == expected) << tensor.describe(tile) << " as " << codec.name;
  }
}

class Graph : public ScratchTest {
 protected:
  // Each value is its own index.
  TensorPtr counting(const Shape& shape) {
    std::vector<float> values(element_count(shape));
    std::iota(values.begin(), values.end(), 0);
    const std::string file = path(std::to_string(checkpoints_.size()));
    write_tensors(file, {{"t", float_tensor(kF32, shape, values)}});
    return open(file).find("t")->tensor;
  }

  TensorPtr packed(const std::string& fixture) {
    const Weights weights = open(data_path("encodings/" + fixture));
    return std::ranges::find_if(weights.all(),
                                [](const Weight& weight) {
                                  return weight.is_packed && weight.tensor->columns() > 32;
                                })
        ->tensor;
  }

 private:
  Weights open(const std::string& checkpoint) {
    return Weights(
        *checkpoints_.emplace_back(std::make_unique<Checkpoint>(system_files(), checkpoint)));
  }

  std::vector<std::unique_ptr<Checkpoint>> checkpoints_;
};

TEST_F(Graph, TransformsMoveValuesAsDefined) {
  EXPECT_THAT(values_of(*transpose(counting({2, 2, 3}))),
              ElementsAre(0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11));
  EXPECT_THAT(values_of(*slice_groups(counting({6, 2}), 2, 1, 2)),
              ElementsAre(2, 3, 4, 5, 8, 9, 10, 11));
  EXPECT_THAT(values_of(*as_row(pick_rows(as_column(counting({4})), 2, {1, 0}, {4, 1}))),
              ElementsAre(1, 0, 3, 2));
  EXPECT_THAT(values_of(*stack({counting({1, 2}), transpose(counting({2, 1}))})),
              ElementsAre(0, 1, 0, 1));
}

TEST_F(Graph, AnyTileEqualsThatPartOfTheWhole) {
  const TensorPtr floats = counting({140, 70});
  for (const TensorPtr& tensor :
       {floats, transpose(floats), transpose(slice_groups(floats, 2, 3, 50)),
        stack({floats, floats})}) {
    expect_tiles_agree(*tensor, kBF16);
  }
  for (const char* fixture : {"ct-int4-g32", "ct-int4-g128-f16", "ct-int4-g64-f32", "ct-mxfp4"}) {
    const TensorPtr tensor = packed(fixture);
    for (const Codec* codec : {&kF32, &kBF16, &tensor->exact_codec()}) {
      expect_tiles_agree(*stack({tensor, tensor}), *codec);
    }
    expect_tiles_agree(*transpose(pick_rows(tensor, tensor->rows(), std::vector<uint64_t>(40, 2),
                                            {40, tensor->columns()})),
                       kF32);
  }
}

TEST_F(Graph, AnyTileOfAnyEncodingEqualsThatPartOfTheWhole) {
  for (const std::string& name : sorted_names(system_files(), data_path("encodings"))) {
    const Checkpoint checkpoint(system_files(), data_path("encodings/" + name));
    const Weights weights(checkpoint);
    for (const Weight& weight : weights.all()) {
      if (!weight.is_packed || weight.tensor->columns() <= 32) continue;
      for (const Codec* codec : {&kF32, &kBF16, &weight.tensor->exact_codec()}) {
        expect_tiles_agree(*weight.tensor, *codec);
      }
    }
  }
}

TEST_F(Graph, RepackingKeepsEveryValueThroughRowMoves) {
  for (const char* fixture : {"ct-int4-g32", "ct-int4-g128-f16", "ct-mxfp4"}) {
    const TensorPtr source = packed(fixture);
    const TensorPtr moved =
        stack({pick_rows(source, source->rows(), {3, 1, 2}, {3, source->columns()})});
    const Codec& codec = moved->exact_codec();
    ASSERT_FALSE(codec.is_float());
    std::vector<float> values(element_count(moved->shape()));
    codec.decode(bytes_of(read_tile(*moved, moved->whole(), codec)), values);
    EXPECT_EQ(values, values_of(*moved)) << fixture;
  }
}

TEST(Tiles, AreCutIntoEvenRunsThatCoverThem) {
  const auto weights_of = [](const Tile& tile, uint64_t most) {
    std::vector<uint64_t> sizes;
    for (const Tile& run : cut_tile(tile, most)) sizes.push_back(run.weights());
    return sizes;
  };
  EXPECT_THAT(weights_of({0, 11, 0, 100}, 1024), ElementsAre(600, 500));
  EXPECT_THAT(weights_of({0, 2, 0, 1100}, 1024), ElementsAre(768, 332, 768, 332));
  EXPECT_THAT(weights_of({0, 0, 0, 100}, 1024), IsEmpty());
}

}  // namespace
}  // namespace kconv
