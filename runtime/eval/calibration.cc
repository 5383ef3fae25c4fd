#include "runtime/eval/calibration.h"

#include "convert/recipes/roles.h"
#include "convert/version.h"
#include "quant/error.h"
#include "runtime/eval/covariance_sums.h"
#include "runtime/eval/model_stamp.h"
#include "runtime/eval/observation.h"
#include "runtime/eval/probes.h"
#include "runtime/eval/resumable_pass.h"

namespace kconv {
namespace {

// The sums of squares of every weight's inputs.
class SquareSums {
 public:
  explicit SquareSums(DraftSums& draft) : draft_(draft) {}

  // Makes an entry for the weight. False if it has one.
  bool list(const WeightInputs& in) {
    if (!places_.emplace(in.name, entries_.size()).second) return false;
    const std::string name(in.name);
    entries_.push_back(
        {name, in.is_expert, std::vector<uint64_t>(in.is_expert ? in.matrix_count : 1)});
    const auto [sums, counts] =
        imatrix_tensors(name, in.matrix_count, in.values.width, in.is_expert);
    tensors_.push_back({draft_.declare(sums, name), draft_.declare(counts, name)});
    return true;
  }

  void declare_counters() {
    for (CalibrationEntry& entry : entries_) draft_.declare_counters(std::span(entry.tokens));
  }

  void add(Backend& backend, const WeightInputs& in) {
    const auto found = places_.find(in.name);
    if (found == places_.end()) return;
    const size_t place = found->second;
    backend.add_squares(
        in.values, draft_.sums(tensors_[place].sums)
                       .subspan(in.matrix * in.values.width, in.values.heads * in.values.width));
    entries_[place].tokens[in.matrix] += in.values.tokens;
  }

  std::vector<CalibrationEntry> write_counts() {
    for (size_t place = 0; place < entries_.size(); ++place) {
      std::ranges::copy(entries_[place].tokens, draft_.sums(tensors_[place].counts).begin());
    }
    return entries_;
  }

 private:
  struct Places {
    size_t sums, counts;
  };

  DraftSums& draft_;
  std::map<std::string, size_t, std::less<>> places_;
  std::vector<CalibrationEntry> entries_;
  std::vector<Places> tensors_;  // of each entry
};

bool may_be_quantized(const Model& model, const WeightInputs& in) {
  if (in.is_expert) return true;  // a store's are not among the model's tensors
  const NamedTensor named{std::string(in.name), model.find(in.name)};
  return named.tensor != nullptr && !stays_f32(named) &&
         is_quantizable(named, model.metadata.string("general.architecture"));
}

class Calibrator {
 public:
  Calibrator(const Engine& engine, const Chunks& chunks, const CalibrationOutput& output)
      : engine_(engine), chunks_(chunks), output_(output), squares_(draft_) {
    if (output.has_covariances) covariances_.emplace(engine.backend(), draft_, output.threads);
  }

  Calibration run(const EvaluationOptions& options, FileSystem& files) {
    MemoryPlan plan(chunks_);
    {
      const Observation listing(engine_.backend(), [&](const WeightInputs& in) { list(in); });
      plan.measure(engine_, output_.has_head);
    }
    Calibration result;
    GgufMetadata metadata = imatrix_metadata(output_.dataset, chunks_.count(), chunks_.length);
    if (covariances_) result.covariances = covariances_->declare(metadata);
    const Chunks probed = chunks_for_probes(chunks_, probed_names_.size(), output_.probed_chunks);
    const size_t sensitivities =
        probed.tokens.empty() ? 0 : draft_.declare(list_sensitivities(probed_names_, metadata), "");

    // The allocator may still hold one layer's when the next one's are made.
    plan.add_fixed(2 * draft_.largest_layer_bytes());
    if (covariances_) plan.add_fixed(CovarianceSums::working_bytes());
    if (!probed.tokens.empty()) plan.add_probes(engine_);
    const size_t batch_chunks = plan.chunks_per_batch(options.memory);
    const size_t copies = plan.most_chunks(options.memory) * chunks_.length / probed.length;
    open_draft(files, metadata, probed);
    result.is_resumed = draft_.file().start() == ResumableDraft::Start::kResumed;
    result.batches = divide_up(chunks_.count(), batch_chunks);

    try {
      gather(batch_chunks, options.supervision);
      result.entries = squares_.write_counts();
      if (covariances_) covariances_->write_counts();
      draft_.put_away(engine_.origin());
      if (!probed.tokens.empty()) {
        std::ranges::copy(run_probes(probed, copies, options, files),
                          draft_.sums(sensitivities).begin());
        result.probes = probed_names_.size();
        result.probed_tokens = probed.tokens.size();
      }
      publish(options);
    } catch (const Error& error) {
      if (would_recur(error)) draft_.file().abandon();
      if (error.kind() != ErrorKind::kInterrupted || !draft_.file().has_commit()) throw;
      throw Error(error.kind(), "interrupted; run the same command to go on from here");
    }
    return result;
  }

 private:
  // A fault of the model would, unless it is that files have gone, as they do with their drive.
  bool would_recur(const Error& error) const {
    return error.kind() == ErrorKind::kInput && stamp_of(engine_.loaded()) == stamp_;
  }

  void open_draft(FileSystem& files, const GgufMetadata& metadata, const Chunks& probed) {
    squares_.declare_counters();
    tally_.sums.resize(probed_names_.size());
    draft_.declare_counters(std::span(&position_, 1));
    draft_.declare_counters(std::span(&tally_.done, 1));
    draft_.declare_counters(std::span(tally_.sums));

    // The other options show in the file's keys and tensors.
    Hasher job;
    job.add_field(this_version());
    job.add_field(engine_.backend().name());
    job.add_field(stamp_.hex());
    job.add_field(probed.count());
    for (const Token token : chunks_.tokens) job.add_field(token);
    draft_.open_file(files, output_.path, metadata, job.result());

    const ResumableDraft::Start start = draft_.file().start();
    if (start == ResumableDraft::Start::kFresh || !output_.on_note) return;
    output_.on_note(start == ResumableDraft::Start::kResumed
                        ? fmt::format("{}: going on from a stopped run, with {} of {} chunks done",
                                      output_.path, position_.done_chunks, chunks_.count())
                        : output_.path +
                              ": starting anew, since a stopped run left nothing for this model, "
                              "text and options");
  }

  std::vector<float> run_probes(const Chunks& probed, size_t copies,
                                const EvaluationOptions& options, FileSystem& files) {
    try {
      return probe(engine_, probed, probed_names_, copies, options.supervision, tally_,
                   [&] { draft_.file().commit(); });
    } catch (const Error& error) {
      // The rest may have taken days. An older file may be the better one, though.
      if (!would_recur(error) || files.status(output_.path)) throw;
      publish(options);
      fail_input("{}; {} has all but the sensitivities", error.what(), output_.path);
    }
  }

  void publish(const EvaluationOptions& options) {
    draft_.put_away(engine_.origin());
    if (options.confirm_models) options.confirm_models();
    draft_.file().publish();
  }

  void list(const WeightInputs& in) {
    const bool is_new = in.name.ends_with(".weight") && squares_.list(in);
    const bool is_quantized = may_be_quantized(engine_.loaded().model(), in);
    if (covariances_) covariances_->list(in, is_quantized);
    if (is_new && is_quantized && in.outputs.tokens != 0) probed_names_.emplace_back(in.name);
  }

  void gather(size_t batch_chunks, const Supervision& supervision) {
    const Observation adding(engine_.backend(), [&](const WeightInputs& in) {
      squares_.add(engine_.backend(), in);
      if (covariances_) covariances_->add(in);
    });
    TokenProgress progress(supervision, "calibrating", chunks_.tokens.size());
    const Network& network = engine_.network();
    const auto put_away = [&] { draft_.put_away(engine_.origin()); };
    const auto take_head = [&](View states) {
      for_each_slice(
          output_.has_head ? states.tokens : 0,
          [&](size_t first, size_t rows) {
            network.logits(states.rows(first, rows));
            progress.advance(0);
          },
          std::min(logit_rows(network.vocabulary_size()), chunks_.length));
      put_away();
    };
    ResumablePass(engine_, chunks_, draft_.file(), position_)
        .run(batch_chunks, output_.saving_share, {put_away, take_head}, progress);
  }

  const Engine& engine_;
  const Chunks& chunks_;
  const CalibrationOutput& output_;
  Hash stamp_ = stamp_of(engine_.loaded());
  DraftSums draft_;
  SquareSums squares_;
  std::optional<CovarianceSums> covariances_;
  std::vector<std::string> probed_names_{std::string(kLookUpName)};
  PassPosition position_;
  ProbeTally tally_;
};

}  // namespace

Calibration calibrate(const Engine& engine, const Chunks& chunks, const EvaluationOptions& options,
                      FileSystem& files, const CalibrationOutput& output) {
  return Calibrator(engine, chunks, output).run(options, files);
}

}  // namespace kconv
