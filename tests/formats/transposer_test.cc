#include <atomic>
#include <thread>

#include "formats/checkpoint.h"
#include "tests/support/files.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

using Transposers = ScratchTest;

// Ragged squares, several matrices, more than a band, and lines that are taken singly or in parts.
TEST_F(Transposers, GiveEachElementToManyThreadsInLittleMemory) {
  for (const auto& [dtype, shape] :
       std::vector<std::pair<std::string, Shape>>{{"I32", {1, 1, 1}},
                                                  {"F16", {1, 37, 50}},
                                                  {"U8", {3, 70, 33}},
                                                  {"I32", {1, 1100, 3001}},
                                                  {"I32", {1, 3, 600'000}}}) {
    const uint64_t size = find_dtype(dtype)->bits / 8;
    std::string stored = noise_tensor({element_count(shape) * size}).bytes;
    stored.resize(element_count(shape) * size);
    std::string expected = stored;
    const uint64_t lines = shape[1];
    const uint64_t columns = shape[2];
    for (uint64_t i = 0; i < element_count(shape); ++i) {
      const uint64_t to =
          round_down(i, lines * columns) + i % columns * lines + i / columns % lines;
      std::memcpy(expected.data() + to * size, stored.data() + i * size, size);
    }
    write_tensors(path("t.safetensors"), {{"t", {dtype, shape, stored}}});
    const Checkpoint checkpoint(system_files(), path("t.safetensors"));
    const StoredTensor& result = checkpoint.transposer().transposed(*checkpoint.find("t"), shape);
    checkpoint.transposer().set_memory(Transposer::kLeastBytes);
    EXPECT_THAT(result.shape, ElementsAre(shape[0] * columns, lines));

    const File& file = *result.data.input->file;
    std::string found(stored.size(), '\0');
    const MutableBytes all = writable_bytes(std::span(found));
    const size_t step = all.size() / 23 + 1;
    std::atomic<size_t> next = 0;
    std::vector<std::thread> threads;
    for (int i = 0; i < 4; ++i) {
      threads.emplace_back([&] {
        for (size_t at = next.fetch_add(step); at < all.size(); at = next.fetch_add(step)) {
          file.stream_in(at, all.subspan(at, std::min(step, all.size() - at)));
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
    EXPECT_TRUE(found == expected) << to_string(shape);
    EXPECT_TRUE(text_of(file.map()) == expected) << to_string(shape);
  }
}

TEST_F(Transposers, FailForEachReaderOfAFileThatHasShrunk) {
  write_tensors(path("t.safetensors"), {{"t", noise_tensor({64, 64})}});
  const Checkpoint checkpoint(system_files(), path("t.safetensors"));
  const StoredTensor& result = checkpoint.transposer().transposed(*checkpoint.find("t"), {64, 64});
  truncate_file(path("t.safetensors"), 1000);
  std::array<uint8_t, 8> bytes{};
  for (int i = 0; i < 2; ++i) EXPECT_THROW(result.data.input->file->read(0, bytes), Error);
}

}  // namespace
}  // namespace kconv
