#include "runtime/cuda/cuda_experts.h"

#include "quant/error.h"
#include "runtime/cuda/kernels/vectors.h"

namespace kconv::gpu {
namespace {

enum Role : uint8_t { kGate, kUp, kDown };

const CudaWeight& stack_of(const RoutedExperts& experts, size_t role) {
  return CudaWeight::of(
      *(role == kGate ? experts.gate : (role == kUp ? experts.up : experts.down)));
}

PlaneScale plane_scale_of(const ExpertPacking& packing) {
  if (packing.is_mxfp4()) return PlaneScale::kE8M0;
  const Codec& codec = *packing.scale_type->codec;
  if (codec == kF16) return PlaneScale::kF16;
  if (codec == kBF16) return PlaneScale::kBF16;
  fail_input("cuda: expert files with {} scales are not supported; use --device cpu", codec.name);
}

std::vector<Route> choose_routes(Multiplier& multiplier, const RoutedExperts& experts,
                                 View scores) {
  const auto narrow = [](size_t count) { return static_cast<unsigned>(count); };
  const RoutingRule rule{
      experts.bias ? multiplier.values_of(CudaWeight::of(*experts.bias)) : nullptr,
      narrow(experts.used),
      narrow(experts.groups),
      narrow(experts.used_groups),
      experts.normalizes,
      experts.scale,
      experts.is_softmax};
  Device& device = multiplier.device();
  std::vector<Route> routes(scores.tokens * experts.used);
  const std::shared_ptr<Route> chosen = device.allocate<Route>(routes.size());
  choose_experts(device, rule, scores, chosen.get());
  device.download(chosen.get(), std::span(routes).size_bytes(), routes.data());
  return routes;
}

Activations scratch_of(const Device& device, size_t tokens, size_t width) {
  std::shared_ptr<float> memory = device.scratch<float>(tokens * width);
  return {{memory.get(), tokens, width, width}, std::move(memory)};
}

// Each token as a head of one, so that it meets a matrix of its own.
View as_heads(View tokens) {
  return {tokens.data, 1, tokens.width, 0, tokens.tokens, tokens.token_stride};
}

}  // namespace

CudaRouting::CudaRouting(Multiplier& multiplier, const RoutedExperts& experts, View scores)
    : multiplier_(multiplier), experts_(experts) {
  if (experts.cache != nullptr) {
    lay_out_file(experts.cache->spine());
  } else {
    lay_out_stacks();
  }
  const std::vector<Route> routes = choose_routes(multiplier, experts, scores);
  for (size_t i = 0; i < routes.size(); ++i) {
    chosen_[routes[i].expert].assignments.push_back(
        {nullptr, static_cast<uint32_t>(i / experts.used), routes[i].weight});
  }

  // Those on the device are kept there, as long as that leaves room for what must come first.
  std::deque<WeightCache::Slot>& slots = CudaWeight::of(*experts.router).experts;
  while (slots.size() < experts.count) slots.emplace_back();
  const uint64_t passing_bytes = std::max(expert_bytes_, multiplier.piece_bytes());
  std::vector<uint32_t> missing;
  for (auto& [expert, chosen] : chosen_) {
    if (slots[expert].is_held() && multiplier.cache().has_room(expert_bytes_ + passing_bytes)) {
      chosen.claim = claim(expert, nullptr);
    } else {
      missing.push_back(expert);
    }
  }
  if (experts.cache != nullptr) request_ = experts.cache->request(experts.layer, missing);
}

void CudaRouting::lay_out_stacks() {
  for (const Role role : {kGate, kUp, kDown}) {
    const CudaWeight& stack = stack_of(experts_, role);
    Matrices& matrix = matrices_[role] =
        multiplier_.describe(stack, stack.host.tensor().rows() / experts_.count);
    matrix.offset_bytes = expert_bytes_;
    expert_bytes_ += round_up(matrix.rows * matrix.row_bytes, 16);
  }
}

// An expert goes to the device as its file is.
void CudaRouting::lay_out_file(const Spine& spine) {
  const ExpertPacking& packing = spine.keys.packing;
  const MatrixType type{0, plane_scale_of(packing),
                        static_cast<uint32_t>(packing.group_weights / 32)};
  expert_bytes_ = spine.geometry.file_bytes;
  size_t place = 0;
  for (const Role role : {kGate, kDown, kUp}) {
    const size_t width = spine.gate_shape[role == kDown ? 0 : 1];
    matrices_[role] = {type, element_count(spine.gate_shape) / width, width, width / 2};
    matrices_[role].offset_bytes = place++ * expert_bytes_ / 3;
  }
}

WeightCache::Claim CudaRouting::claim(uint32_t expert, const LoadedExpert* file) {
  const auto load = [&](Uploader& uploader, uint8_t* to) {
    if (file != nullptr) {
      return multiplier_.send_bytes(file->image().first(expert_bytes_), uploader, to);
    }
    for (const Role role : {kGate, kUp, kDown}) {
      const Matrices& matrix = matrices_[role];
      multiplier_.send_rows(stack_of(experts_, role), expert * matrix.rows, matrix.rows, uploader,
                            to + matrix.offset_bytes);
    }
  };
  return multiplier_.cache().claim(CudaWeight::of(*experts_.router).experts[expert], expert_bytes_,
                                   load, WeightCache::Kind::kExpert);
}

void CudaRouting::prefetch(uint32_t expert) const {
  for (const Role role : {kGate, kUp, kDown}) {
    stack_of(experts_, role).host.prefetch(expert * matrices_[role].rows, matrices_[role].rows);
  }
}

uint64_t CudaRouting::add_outputs(View in, View sum, const Observer& observer,
                                  const std::function<void(double)>& on_progress) {
  std::vector<Assignment> waiting;
  std::vector<WeightCache::Claim> claims;
  const auto add_waiting = [&] {
    if (!waiting.empty()) add_together(waiting, in, sum);
    waiting.clear();
    claims.clear();
  };
  for (auto at = chosen_.begin(); at != chosen_.end();) {
    auto& [expert, chosen] = *at++;
    const bool is_alone = observer || chosen.assignments.size() > kMostVectorTokens;
    if (is_alone || waiting.size() >= kSliceTokens ||
        (!chosen.claim && !multiplier_.cache().has_room(expert_bytes_))) {
      add_waiting();
    }
    if (!request_ && at != chosen_.end() && !at->second.claim) prefetch(at->first);
    if (!chosen.claim) chosen.claim = claim(expert, request_ ? request_->next() : nullptr);
    for (Assignment& assignment : chosen.assignments) assignment.expert = chosen.claim.data();
    if (is_alone) {
      for_each_slice(
          chosen.assignments.size(),
          [&, number = expert, all = std::span(chosen.assignments)](size_t first, size_t count) {
            add_alone(number, all.subspan(first, count), in, sum, observer);
          });
      chosen.claim = {};
    } else {
      waiting.insert(waiting.end(), chosen.assignments.begin(), chosen.assignments.end());
      claims.push_back(std::move(chosen.claim));
    }
    if (on_progress) {
      on_progress(static_cast<double>(chosen.assignments.size()) /
                  static_cast<double>(in.tokens * experts_.used));
    }
  }
  add_waiting();
  return chosen_.size() * expert_bytes_;
}

void CudaRouting::add_together(std::span<const Assignment> assignments, View in, View sum) {
  Device& device = multiplier_.device();
  const std::shared_ptr<Assignment> listed = multiplier_.upload(assignments);
  const auto project = [&](Role role, View from, View to, std::optional<Gating> gating) {
    Matrices matrices = matrices_[role];
    matrices.assignments = listed.get();
    multiply_vectors(device, matrices, multiplier_.is_exact(), as_heads(from), as_heads(to),
                     gating);
  };
  const Activations states = scratch_of(device, assignments.size(), in.width);
  const Activations gated = scratch_of(device, assignments.size(), experts_.width);
  gather_tokens(device, listed.get(), in, states);
  project(kGate, states, gated, std::nullopt);
  project(kUp, states, gated, experts_.gating);
  project(kDown, gated, states, std::nullopt);
  add_weighted(device, listed.get(), states, sum);
}

void CudaRouting::add_alone(uint32_t expert, std::span<const Assignment> assignments, View in,
                            View sum, const Observer& observer) {
  const Device& device = multiplier_.device();
  const std::shared_ptr<Assignment> listed = multiplier_.upload(assignments);
  const auto project = [&](Role role, View from, View to) {
    Matrices matrix = matrices_[role];
    matrix.data = assignments.front().expert + matrix.offset_bytes;
    multiplier_.multiply(matrix, from, to);
    if (observer) observer(role, expert, from, to);
  };
  const Activations states = scratch_of(device, assignments.size(), in.width);
  const Activations gated = scratch_of(device, assignments.size(), experts_.width);
  const Activations lifted = scratch_of(device, assignments.size(), experts_.width);
  gather_tokens(device, listed.get(), in, states);
  project(kGate, states, gated);
  project(kUp, states, lifted);
  apply_gating(device, experts_.gating, gated, lifted);
  project(kDown, gated, states);
  add_weighted(device, listed.get(), states, sum);
}

}  // namespace kconv::gpu
