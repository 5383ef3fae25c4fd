// What the stages that write a safetensors checkpoint have in common.
#pragma once

#include "convert/plan.h"

namespace kconv {

inline constexpr uint64_t kUsualShardBytes = 5'000'000'000;

// A plan with no files yet. Where the architecture is known, refuses a source that lacks a tensor.
Plan start_checkpoint_plan(std::string stage, const Weights& weights, const std::string& folder);

// A weight as plain floats: in `dtype` or, if that is null, as it is stored or unpacked to BF16.
Section plain_section(const Weight& weight, const Codec* dtype);

// The source's config without its quantization. Names `dtype` as the model's, unless that is null.
Json plain_config(const Weights& weights, const Codec* dtype, Plan& plan);
void untie_embeddings(Json& config);
void untie_text_model(Json& config);

// The shards, the config unless it is null, the source's companions, and the index.
void add_checkpoint_files(Plan& plan, std::vector<Section> sections, const Json& config,
                          uint64_t max_shard_bytes);

}  // namespace kconv
