#include "tools/kconv/part_argument.h"

#include <array>
#include <cstdlib>

#include "quant/error.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

constexpr uint64_t kMostParts = 1'000'000;

struct Rank {
  uint64_t index = 0;
  uint64_t count = 1;
};

std::optional<uint64_t> variable(const char* name) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == '\0') return std::nullopt;
  try {
    return parse_count(text, INT32_MAX);
  } catch (const Error&) {
    fail_usage("{} is \"{}\", which is no count; give K/N", name, text);
  }
}

// MPI comes first: under Slurm, its processes all inherit their launcher's task number. A batch
// script has SLURM_NTASKS although it is one process, and only srun sets the size of a step.
std::optional<Rank> rank_among_tasks() {
  static constexpr std::array<std::pair<const char*, const char*>, 4> kLaunchers{
      {{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
       {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
       {"PMI_RANK", "PMI_SIZE"},
       {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}}};
  for (const auto& [index_name, count_name] : kLaunchers) {
    const std::optional<uint64_t> index = variable(index_name);
    const std::optional<uint64_t> count = variable(count_name);
    if (index && count) return Rank{*index, *count};
  }
  return std::nullopt;
}

std::optional<Rank> rank_in_array() {
  const std::optional<uint64_t> id = variable("SLURM_ARRAY_TASK_ID");
  if (!id) return std::nullopt;
  const uint64_t first = variable("SLURM_ARRAY_TASK_MIN").value_or(0);
  const uint64_t step = variable("SLURM_ARRAY_TASK_STEP").value_or(1);
  const uint64_t count = variable("SLURM_ARRAY_TASK_COUNT").value_or(0);
  if (step == 0 || count == 0 || *id < first ||
      variable("SLURM_ARRAY_TASK_MAX") != first + (count - 1) * step) {
    fail_usage("this Slurm array's numbers are not evenly spaced; give K/N");
  }
  return Rank{(*id - first) / step, count};
}

Rank automatic_rank() {
  const std::optional<Rank> task = rank_among_tasks();
  const std::optional<Rank> element = rank_in_array();
  if (!task && !element) {
    fail_usage(
        "auto found no rank from srun, a Slurm array or MPI; start it with one of those, or give "
        "K/N");
  }
  const Rank inner = task.value_or(Rank{});
  const Rank outer = element.value_or(Rank{});
  return {outer.index * inner.count + inner.index, outer.count * inner.count};
}

}  // namespace

Part parse_part(std::string_view text) {
  const size_t slash = text.find('/');
  if (text != "auto" && slash == std::string_view::npos) {
    fail_usage("\"{}\" is not a part; write K/N, such as 2/8, or auto", text);
  }
  const Rank rank = text == "auto" ? automatic_rank()
                                   : Rank{parse_count(text.substr(0, slash)) - 1,
                                          parse_count(text.substr(slash + 1))};
  if (rank.index >= rank.count || rank.count > kMostParts) {
    fail_usage("there is no part {} of {}; count from 1, up to {} parts", rank.index + 1,
               rank.count, kMostParts);
  }
  return {static_cast<uint32_t>(rank.index + 1), static_cast<uint32_t>(rank.count)};
}

}  // namespace kconv
