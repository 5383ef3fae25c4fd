#include "convert/recipes/mixes.h"

#include <algorithm>

#include "formats/letter_case.h"
#include "quant/error.h"

namespace kconv {
namespace {

using enum Role;

// `wider` is for the embedding, the values and the first down projections.
Mix low_bit(std::string_view name, uint32_t file_type, const Codec& base, const Codec& wider,
            const Codec& attention_output) {
  return {name,
          file_type,
          &base,
          {{kOutput, &kQ5_K},
           {kEmbedding, &wider},
           {kValue, &kQ4_K, kGroupedQuery},
           {kValue, &kQ4_K, kFourExperts},
           {kValue, &wider},
           {kKey, &kQ4_K, kEightExperts},
           {kAttentionOutput, &kQ5_K, kEightExperts},
           {kAttentionOutput, &attention_output},
           {kDown, &wider, kFirstFew}},
          Mix::Family::kLowBit};
}

std::vector<Mix> make_mixes() {
  const MixRule mixtral{kAttentionOutput, &kQ5_K, kEightExperts, kFalcon};
  const MixRule grouped_values{kValue, &kQ4_K, kGroupedQuery};
  const std::vector<MixRule> iq4{
      {kValue, &kQ5_K, kGroupedQuery}, {kDown, &kQ5_K, kFirstEighth, kCalibrated}, mixtral};
  return {
      {"native", 0, nullptr},
      {"F32", 0, &kF32},
      {"F16", 1, &kF16},
      {"BF16", 32, &kBF16},
      {"Q8_0", 7, &kQ8_0, {{kOutput, &kQ8_0}}},
      {"Q6_K", 18, &kQ6_K},
      {"Q5_K_M", 17, &kQ5_K, {{kValue, &kQ6_K, kSensitive}, {kDown, &kQ6_K, kSensitive}}},
      {"Q5_K_S", 16, &kQ5_K},
      {"Q5_1", 9, &kQ5_1},
      {"Q5_0", 8, &kQ5_0, {{kDown, &kQ5_1, kFirstEighth | kCalibrated}}},
      {"Q4_K_M",
       15,
       &kQ4_K,
       {{kValue, &kQ6_K, kSensitive},
        {kDown, &kQ6_K, kFalcon | kFirstSixteenth},
        {kDown, &kQ5_K, kFalcon | kSensitive},
        {kDown, &kQ6_K, kSensitive},
        mixtral}},
      {"Q4_K_S",
       14,
       &kQ4_K,
       {{kValue, &kQ5_K, kFirstFour}, {kDown, &kQ5_K, kFirstEighth, kFalcon}, mixtral}},
      {"Q4_1", 3, &kQ4_1},
      {"Q4_0", 2, &kQ4_0, {{kDown, &kQ4_1, kFirstEighth | kCalibrated}}},
      {"IQ4_NL", 25, &kIQ4_NL, iq4},
      {"IQ4_XS", 30, &kIQ4_XS, iq4},
      {"MXFP4_MOE", 38, &kMXFP4, {}, Mix::Family::kExpertsOnly},
      {"Q3_K_L",
       13,
       &kQ3_K,
       {{kValue, &kQ5_K},
        {kDown, &kQ4_K, kFalcon},
        {kDown, &kQ5_K},
        {kAttentionOutput, &kQ4_K, kFalcon},
        {kAttentionOutput, &kQ5_K, 0, kEightExperts}}},
      {"Q3_K_M",
       12,
       &kQ3_K,
       {{kValue, &kQ5_K, kFirstTwo},
        {kValue, &kQ4_K},
        {kDown, &kQ5_K, kFirstSixteenth},
        {kDown, &kQ3_K, kFalcon, kSensitive},
        {kDown, &kQ4_K},
        mixtral,
        {kAttentionOutput, &kQ4_K, 0, kFalcon}}},
      {"Q3_K_S", 11, &kQ3_K, {mixtral}},
      {"IQ3_M",
       27,
       &kIQ3_S,
       {{kValue, &kQ4_K},
        {kDown, &kQ4_K, kFirstEighth},
        {kDown, &kQ4_K, kEightExperts | kSensitive},
        mixtral,
        {kAttentionOutput, &kQ4_K, 0, kFalcon}}},
      {"IQ3_S", 26, &kIQ3_S, {grouped_values, mixtral}},
      {"IQ3_XS",
       22,
       &kIQ3_S,
       {{kQuery, &kIQ3_XXS},
        {kKey, &kIQ3_XXS},
        grouped_values,
        {kGate, &kIQ3_XXS, 0, kFirstEighth | kLastEighth},
        {kUp, &kIQ3_XXS, 0, kFirstEighth | kLastEighth},
        mixtral}},
      {"IQ3_XXS",
       23,
       &kIQ3_XXS,
       {{kOutput, &kQ5_K},
        {kEmbedding, &kIQ3_S},
        {kQuery, &kIQ2_S},
        {kKey, &kIQ2_S},
        grouped_values,
        {kValue, &kIQ3_S, 0, kCalibrated},
        {kDown, &kQ4_K, kFirstEighth, kCalibrated},
        {kDown, &kQ3_K, 0, kCalibrated},
        mixtral,
        {kAttentionOutput, &kIQ3_S, 0, kFalcon}}},
      {"Q2_K",
       10,
       &kQ2_K,
       {grouped_values,
        {kValue, &kQ3_K},
        {kDown, &kQ3_K},
        mixtral,
        {kAttentionOutput, &kQ3_K, 0, kFalcon}}},
      {"Q2_K_S", 21, &kQ2_K, {grouped_values, {kDown, &kQ4_K, kFirstEighth}}},
      low_bit("IQ2_M", 29, kIQ2_S, kIQ3_S, kIQ3_S),
      low_bit("IQ2_XS", 20, kIQ2_XS, kQ2_K, kIQ2_XS),
      low_bit("IQ2_S", 28, kIQ2_XS, kIQ3_S, kIQ3_S),
      low_bit("IQ2_XXS", 19, kIQ2_XXS, kQ2_K, kIQ2_XXS),
      low_bit("IQ1_M", 31, kIQ1_M, kQ2_K, kIQ2_XXS),
      low_bit("IQ1_S", 24, kIQ1_S, kQ2_K, kIQ2_XXS),
      {"TQ2_0", 37, &kTQ2_0, {{kEmbedding, &kQ4_K}}},
      {"TQ1_0", 36, &kTQ1_0, {{kEmbedding, &kQ4_K}}},
      {"Q2_0", 41, &kQ2_0, {{kEmbedding, &kQ4_K}}},
      {"Q1_0", 40, &kQ1_0},
      {"COPY", 0, nullptr},
  };
}

bool is_same_word(std::string_view a, std::string_view b) { return lower_case(a) == lower_case(b); }

bool is_one_of(const Codec& type, std::initializer_list<const Codec*> types) {
  return std::ranges::any_of(types, [&](const Codec* other) { return *other == type; });
}

void append_name(std::string& names, std::string_view name) {
  names += fmt::format("{}{}", names.empty() ? "" : ", ", name);
}

}  // namespace

const Codec& Mix::type_for(Role role, uint32_t facts) const {
  if (family == Family::kExpertsOnly) return (facts & kRouted) != 0 ? *base : kQ8_0;
  if (role == kOutput && (facts & kFalcon) != 0) return kQ8_0;
  const auto rule = std::ranges::find_if(rules, [&](const MixRule& row) {
    return row.role == role && (facts & row.all_of) == row.all_of && (facts & row.none_of) == 0;
  });
  const Codec& usual = role == kOutput ? kQ6_K : *base;
  const Codec& type = rule == rules.end() ? usual : *rule->type;
  if (family == Family::kLowBit) return type;
  if ((role == kKey || role == kValue) && (facts & kEightExperts) != 0) return kQ8_0;
  return role == kValue && (facts & k70B) != 0 && is_one_of(type, {&kQ3_K, &kQ4_K}) ? kQ5_K : type;
}

bool Mix::needs_importance(Role role, const Codec& type) const {
  if (role == kOutput || role == kEmbedding) return false;
  return is_one_of(type, {&kIQ1_S, &kIQ1_M, &kIQ2_XXS, &kIQ2_XS, &kIQ2_S, &kIQ3_XXS}) ||
         (type == kQ2_K && name == "Q2_K_S");
}

std::span<const Mix> all_mixes() {
  static const std::vector<Mix> mixes = make_mixes();
  return mixes;
}

const Mix* find_mix(std::string_view name) {
  for (const Mix& mix : all_mixes()) {
    if (is_same_word(name, mix.name)) return &mix;
    if (mix.base == nullptr) continue;
    if (name == std::to_string(mix.file_type) ||
        (mix.name.ends_with("_K_M") && is_same_word(name, mix.base->name))) {
      return &mix;
    }
  }
  return nullptr;
}

const Mix& mix_named(std::string_view name) {
  const Mix* mix = find_mix(name);
  if (mix != nullptr) return *mix;
  const bool is_only_read = std::ranges::any_of(kCodecs, [&](const Codec& codec) {
    return codec.encoder == nullptr && is_same_word(name, codec.name);
  });
  fail_usage("\"{}\" {}; choose one of {}", name,
             is_only_read ? "is a type that kconv cannot make" : "is not a supported type",
             mix_names());
}

std::string mix_names() {
  std::string names;
  for (const Mix& mix : all_mixes()) {
    if (mix.base == nullptr || mix.base->encoder != nullptr) append_name(names, mix.name);
  }
  return names;
}

const Codec& type_named(std::string_view name) {
  std::string names;
  for (const Codec& codec : kCodecs) {
    if (is_same_word(name, codec.name)) return codec;
    if (codec.encoder != nullptr) append_name(names, codec.name);
  }
  fail_usage("\"{}\" is not a tensor type; choose one of {}", name, names);
}

const Codec& fallback_for(const Codec& wanted, uint64_t columns) {
  if (columns % 32 != 0) return kF16;
  if (wanted.name.starts_with("IQ")) return kIQ4_NL;
  if (wanted == kQ4_K) return kQ5_0;
  if (wanted == kQ5_K) return kQ5_1;
  return wanted == kQ6_K ? kQ8_0 : kQ4_0;
}

}  // namespace kconv
