// Makes a plan's pieces again, and compares them with what some files hold.
#pragma once

#include "convert/executor/piece_maker.h"
#include "verify/download.h"
#include "verify/recorded_pieces.h"
#include "verify/verify.h"

namespace kconv {

// A file that should have the bytes of one of the plan's.
struct Target {
  enum class Form : uint8_t {
    kPlain,
    kRecoded,  // an expert
    kMisfit,   // absent, or of a wrong size
  };

  std::string path;
  uint32_t file;
  Form form = Form::kPlain;
  uint64_t found_bytes = 0;
  std::vector<uint64_t> data_in_hole;
};

struct Difference {
  enum class Cause : uint8_t {
    kDamage,      // the source gives the recorded bytes
    kMiswritten,  // the same source and parameters were recorded with other bytes
    kUnrecorded,  // nothing says whether the source is the right one
    kOtherSource,
    kDamageOfEarlierEncoder,   // the source gives bytes that are as good
    kDamageOfOtherParameters,  // nothing gives them again
    kOtherParameters,          // and with them other values
    kInDoubt,                  // intact and of the same source bytes, but made in another way
  };

  uint32_t target;
  uint32_t piece;
  Cause cause;
  PieceDigest made;
};

// What it is given must outlive it.
class SourceComparison {
 public:
  SourceComparison(FileSystem& files, const Plan& plan, const RecordedPieces& recorded,
                   std::vector<Target> targets, SourceShards& shards, const VerifyOptions& options);

  // In order. A misfit is looked at only if it is to be repaired, and a piece only if it
  // has its source.
  std::vector<Difference> run(Verdict& verdict);
  Problem problem_for(const Difference& difference) const;

  // Makes each task's pieces on one of several threads, and hands them to `use`.
  struct Task {
    uint32_t target;
    PieceRun run;
  };
  using Use = std::function<void(size_t lane, const Task&, Bytes, std::span<const PieceDigest>)>;
  void make(std::span<const Task> tasks, std::string_view activity, const Use& use);
  // For the pieces of one target that are wanted.
  void add_tasks(uint32_t target, const std::function<bool(uint32_t)>& is_wanted,
                 std::vector<Task>& tasks) const;

  // False if a shard that it is made from has been deleted, or has failed its download's hash.
  bool has_source(const Piece& piece) const;

  const Plan& plan() const { return plan_; }
  const Supervision& supervision() const { return options_.supervision; }
  const RecordedPieces& recorded() const { return recorded_; }
  const std::vector<Target>& targets() const { return targets_; }

 private:
  void examine(Target& target) const;
  std::vector<Task> choose_tasks(Verdict& verdict) const;
  std::vector<Task> keep_failing(std::span<const Task> tasks);
  std::optional<Bytes> read(size_t lane, const Target& target, const Piece& first,
                            const Piece& last);
  void check_shards(std::span<const Task> tasks);
  std::vector<Task> keep_with_source(std::span<const Task> tasks) const;
  std::optional<Difference::Cause> cause_of(uint32_t piece, const PieceDigest& made,
                                            const std::optional<Hash>& found) const;
  void run_tasks(std::span<const Task> tasks, std::string_view activity,
                 const std::function<void(size_t, const Task&)>& work) const;

  FileSystem& files_;
  const Plan& plan_;
  const RecordedPieces& recorded_;
  std::vector<Target> targets_;
  SourceShards& shards_;
  const VerifyOptions& options_;
  Budget budget_;
  std::vector<std::unique_ptr<StreamBuffer>> buffers_;  // by lane, for what the files hold
};

}  // namespace kconv
