// Streamed transfers, journals and manifests.
#include <thread>

#include "formats/io/stream_buffer.h"
#include "formats/journal.h"
#include "tests/support/files.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

// On a disk, and in memory.
class Streams : public ScratchTest, public testing::WithParamInterface<const char*> {
 protected:
  Streams() : ScratchTest(exists(GetParam()) ? GetParam() : "") {}
};

TEST_P(Streams, KeepEveryByteOfRaggedWritesFromManyThreads) {
  const std::string data = noise_tensor({3'000'001}).bytes;
  std::vector<uint64_t> cuts{0};
  for (size_t i = 0; cuts.back() < data.size(); ++i) {
    constexpr std::array kSizes{1, 4095, 100, 5000, 1'300'007, 8192, 30};
    cuts.push_back(std::min(cuts.back() + kSizes[i % kSizes.size()], data.size()));
  }
  const std::unique_ptr<File> file = system_files().open(path("f"), Access::kCreate);
  file->reserve(data.size());
  {
    std::array<std::jthread, 4> writers;
    for (size_t first = 0; first < writers.size(); ++first) {
      writers[first] = std::jthread([&, first] {
        const StreamBuffer buffer(2 * kMiB);
        for (size_t i = first; i + 1 < cuts.size(); i += 4) {
          const MutableBytes part = buffer.for_transfer(cuts[i], cuts[i + 1] - cuts[i]);
          std::memcpy(part.data(), &data[cuts[i]], part.size());
          file->stream_out(cuts[i], part);
          if (i == 9) file->sync();
        }
      });
    }
  }
  file->sync();
  EXPECT_TRUE(read_file(path("f")) == data);

  const StreamBuffer buffer(data.size() + kStreamAlignment);
  for (const MutableBytes into :
       {buffer.for_transfer(77, data.size() - 77), buffer.bytes().first(data.size() - 77)}) {
    file->stream_in(77, into);
    EXPECT_TRUE(text_of(into) == data.substr(77));
  }
}

INSTANTIATE_TEST_SUITE_P(, Streams, testing::Values("/var/tmp", "/dev/shm"),
                         [](const auto& place) { return place.index == 0 ? "Disk" : "Memory"; });

TEST(Hash, IsXxh3With128Bits) {
  // The reference implementation's value for no input.
  EXPECT_EQ(hash_of({}).hex(), "99aa06d3014798d86001c324468d497f");
  EXPECT_EQ(Hasher().result(), hash_of({}));
}

class Records : public ScratchTest {
 protected:
  std::vector<uint64_t> journalled_pieces() const {
    std::vector<uint64_t> pieces;
    Journal(system_files(), path("j"), std::nullopt).replay({[&](uint64_t piece, const auto&) {
      pieces.push_back(piece);
    }});
    return pieces;
  }
};

TEST_F(Records, JournalKeepsExactlyTheCommitsBeforeATear) {
  std::vector<size_t> commit_ends;
  {
    Journal journal(system_files(), path("j"), Lock::kExclusive);
    journal.restart({});
    for (uint64_t piece = 0; piece < 3; ++piece) {
      journal.add_piece(piece, {});
      journal.commit();
      commit_ends.push_back(read_file(path("j")).size());
    }
  }
  const std::string whole = read_file(path("j"));
  for (size_t size = 0; size <= whole.size(); ++size) {
    const auto commits =
        std::ranges::count_if(commit_ends, [&](size_t end) { return end <= size; });
    for (const std::string& tail : {std::string(), std::string(100, '\0')}) {
      write_file(path("j"), whole.substr(0, size) + tail);
      EXPECT_EQ(journalled_pieces().size(), commits) << size;
    }
  }
  write_file(path("j"), whole.substr(0, commit_ends[0]) + whole.substr(commit_ends[1]));
  EXPECT_THAT(journalled_pieces(), ElementsAre(0));
}

TEST_F(Records, JournalAdmitsOneWriter) {
  Journal first(system_files(), path("j"), Lock::kExclusive);
  const auto second = [&] { const Journal journal(system_files(), path("j"), Lock::kExclusive); };
  EXPECT_THAT(failure_of(ErrorKind::kResource, second), HasSubstr("another kconv"));
  first.restart({});
  first.commit();
  EXPECT_THAT(failure_of(ErrorKind::kResource, second), HasSubstr("another kconv"));
}

TEST_F(Records, StampsTellApartTwoFilesWithTheSameNameSizeAndTimes) {
  write_file(path("base/w"), "1");
  write_file(path("tuned/w"), "2");
  const std::unique_ptr<InputFile> base = open_input(system_files(), 0, path("base"), "w");
  const std::unique_ptr<InputFile> tuned = open_input(system_files(), 0, path("tuned"), "w");
  tuned->status.modified_ns = base->status.modified_ns;
  tuned->status.changed_ns = base->status.changed_ns;
  ManifestHead head{};
  head.sources = {SourceStamp::of(*base)};
  ManifestWriter(system_files(), path("m"), head).commit();
  SourceStamp recorded = ManifestReader(system_files(), path("m")).head().sources.at(0);
  EXPECT_EQ(recorded, SourceStamp::of(*base));
  EXPECT_NE(recorded, SourceStamp::of(*tuned));
  recorded.inode = 0;  // as the first version left it
  EXPECT_EQ(recorded, SourceStamp::of(*base));
}

TEST_F(Records, ManifestKeepsAwkwardNamesAndManyPieces) {
  const std::string name = "a\tb\nc%41 é";
  ManifestWriter writer(system_files(), path("m"), {.stage = "s", .files = {{name, 9000, true}}});
  for (uint64_t i = 0; i < 9000; ++i) {
    writer.add_piece({0, i, 1, name, "F32", {1, 2}, {{3, i}, {5, 6}, 7}});
  }
  EXPECT_FALSE(exists(path("m")));
  writer.commit();

  ManifestReader reader(system_files(), path("m"));
  EXPECT_EQ(reader.head().files.at(0).path, name);
  uint64_t count = 0;
  reader.for_each_piece([&](const ManifestPiece& piece) {
    if (piece.tensor == name && piece.digest.output == Hash{3, count}) ++count;
  });
  EXPECT_EQ(count, 9000);

  truncate_file(path("m"), 500'000);
  EXPECT_THAT(
      failure_of(
          ErrorKind::kInput,
          [&] { ManifestReader(system_files(), path("m")).for_each_piece([](const auto&) {}); }),
      HasSubstr("is damaged"));
}

TEST_F(Records, ManifestFromALaterVersionOrWithAnEscapingPathIsRefused) {
  const auto refusal = [&](uint64_t version, const char* file_name) {
    const std::unique_ptr<File> file = system_files().open(path("m"), Access::kCreate);
    RecordWriter log(*file);
    log.add("kconv-manifest", version);
    log.add("file", file_name, uint64_t{1}, uint64_t{0});
    log.add("body");
    log.flush();
    return failure_of(ErrorKind::kInput,
                      [&] { const ManifestReader reader(system_files(), path("m")); });
  };
  EXPECT_THAT(refusal(2, "a"), HasSubstr("upgrade kconv"));
  EXPECT_THAT(refusal(1, "../a"), HasSubstr("is damaged"));
}

}  // namespace
}  // namespace kconv
