// An earlier release's artifacts pass if they are right, and only then.
#include "convert/stages/compress.h"
#include "tests/support/commands.h"
#include "tests/support/verdicts.h"
#include "verify/keys.h"

namespace kconv {
namespace {

using EarlierRelease = FalsePass;

TEST_F(EarlierRelease, ASpineKeepsItsQ8_0WhereTodaysRepacks) {
  const std::string source = copy_of("kimi-k2");
  pack_shared_expert(source);
  const auto type_in = [&](const std::string& store) {
    const GgufModel spine = read_gguf(system_files(), path(store + "/spine.gguf"));
    return std::ranges::find(spine.tensors, "blk.1.ffn_up_shexp.weight", &GgufTensor::name)
        ->codec->name;
  };
  extract(source, path("new"));
  EXPECT_EQ(type_in("new"), "Q4_0");
  EXPECT_THAT(problems("new", {.source = source}), IsEmpty());

  write_spine(source, path("old/spine.gguf"),
              {.primary_folder = path("new/experts"), .repacks = false});
  EXPECT_EQ(type_in("old"), "Q8_0");
  EXPECT_THAT(problems("old/spine.gguf", {.source = source}), IsEmpty());
  for (const bool force : {false, true}) {
    SpineOptions options;
    keep_earlier_types(system_files(), path("old/spine.gguf.kconv"), force, options);
    EXPECT_EQ(options.repacks, force);
  }
}

void encode_q4_0_otherwise(const Rows& rows, MutableBytes blocks) {
  kQ4_0.encoder(rows, blocks);
  blocks[2] ^= 1;
}

TEST_F(EarlierRelease, PassesAndIsRepairedAfterAnEncoderHasChanged) {
  const std::string source = case_model("eos-list");
  Codec earlier = kQ4_0;
  earlier.encoder = encode_q4_0_otherwise;
  --earlier.revision;
  const Checkpoint checkpoint(system_files(), source);
  Plan plan =
      plan_quantize(Weights(checkpoint), path("a.gguf"), {.types = {.mix = &mix_named("Q4_0")}});
  for (Section& section : plan.sections) {
    if (*section.codec == kQ4_0) section.codec = &earlier;
  }
  run_job(system_files(), plan, {});
  EXPECT_THAT(problems("a.gguf", {.source = source}), IsEmpty());

  patch_file(path("a.gguf"), middle_of("a.gguf", "blk.0.ffn_up.weight"), "damage");
  EXPECT_THAT(problems("a.gguf", {.source = source}), ElementsAre("differs blk.0.ffn_up.weight"));
  EXPECT_EQ(verdict("a.gguf", {.source = source, .repairs = true}).repaired.size(), 1);
  EXPECT_THAT(problems("a.gguf", {.checksums = true}), IsEmpty());
  EXPECT_THAT(problems("a.gguf", {.source = source}), IsEmpty());

  patch_tensor(source, "model.layers.0.mlp.down_proj.weight", "\1");
  EXPECT_THAT(problems("a.gguf", {.source = source}),
              ElementsAre("other_source blk.0.ffn_down.weight"));
}

TEST_F(EarlierRelease, PassesAndIsRepairedWithOtherKeysAndTypes) {
  copy_of("stored/release-v1", "old");
  for (const auto& [name, model, tensor] :
       {std::tuple("old/ends.gguf", "eos-list", "blk.0.ffn_up.weight"),
        {"old/experts.gguf", "int4-experts-in-mixes", "blk.0.ffn_up_exps.weight"}}) {
    SCOPED_TRACE(name);
    const std::string source = case_model(model);
    const std::string whole = read_file(path(name));
    EXPECT_THAT(problems(name, {.source = source}), IsEmpty());
    patch_file(path(name), middle_of(name, tensor), "damage");
    EXPECT_THAT(problems(name, {.source = source}), ElementsAre(std::string("differs ") + tensor));
    truncate_file(path(name), whole.size() - 100);
    EXPECT_THAT(problems(name, {.source = source, .repairs = true}), IsEmpty());
    EXPECT_TRUE(read_file(path(name)) == whole);

    patch_file(path(name), whole.find("general.name") + 24, "?");
    EXPECT_THAT(problems(name, {.source = source}), Not(IsEmpty()));
    write_file(path(name), whole);
    replace_in_file(source + "/config.json", "\"rms_norm_eps\"", "\"rms_norm_eps\": 0.5, \"was\"");
    EXPECT_THAT(problems(name, {.source = source}), ElementsAre(HasSubstr("rms_epsilon")));
  }
}

// The tokenizers library finds only one of the two in "x y". llama.cpp's converter also writes it
// so.
TEST_F(EarlierRelease, FailsWithASpaceForAnAddedTokensMark) {
  const auto keys_with = [](const std::string& added) {
    GgufMetadata keys;
    keys.set_strings("tokenizer.ggml.tokens", std::vector<std::string>{"x", added});
    keys.set_i32s("tokenizer.ggml.token_type", std::array{1, 4});
    return keys;
  };
  Verdict earlier;
  compare_keys(keys_with("x y"), keys_with("x▁y"), KeysOf::kGguf, Choices::kKept, earlier);
  EXPECT_THAT(earlier.problems,
              ElementsAre(testing::Field(&Problem::key, "tokenizer.ggml.tokens")));
  Verdict foreign;
  compare_keys(keys_with("x y"), keys_with("x▁y"), KeysOf::kGguf, Choices::kFree, foreign);
  EXPECT_THAT(foreign.problems, IsEmpty());
  EXPECT_THAT(foreign.warnings, ElementsAre(HasSubstr("tokenizer.ggml.tokens")));
}

// transformers looks for the weight of each of SigLIP's layers before it has unpacked any.
TEST_F(EarlierRelease, FailsWithAPackedSiglipTower) {
  const std::string source = path("source");
  write_file(source + "/config.json",
             R"({"model_type": "llava", "vision_config": {"model_type": "siglip_vision_model"}})");
  write_tensors(source + "/model.safetensors",
                {{"vision_tower.encoder.layers.0.mlp.fc1.weight", noise_tensor({9, 64})},
                 {"language_model.model.layers.0.mlp.up_proj.weight", noise_tensor({5, 64})}});
  const Checkpoint checkpoint(system_files(), source);
  for (const bool spares : {false, true}) {
    const std::string name = spares ? "new" : "old";
    run_job(
        system_files(),
        plan_compress(Weights(checkpoint), path(name), {.type = {8, 32}, .spares_tower = spares}),
        {});
    EXPECT_EQ(verdict(name, {.source = source}).problems.empty(), spares);
  }
}

// LlavaConfig takes the tie from its text config, and tying needs the head's weight.
TEST_F(EarlierRelease, FailsWithAPackedHeadThatTheTextConfigTies) {
  const std::string source = path("source");
  write_file(source + "/config.json",
             R"({"model_type": "llava", "text_config": {"tie_word_embeddings": true}})");
  write_tensors(source + "/model.safetensors",
                {{"language_model.model.embed_tokens.weight", noise_tensor({9, 64})},
                 {"language_model.lm_head.weight", noise_tensor({9, 64})},
                 {"language_model.model.layers.0.mlp.up_proj.weight", noise_tensor({5, 64})}});
  const Checkpoint checkpoint(system_files(), source);
  for (const bool unties : {false, true}) {
    const std::string name = unties ? "new" : "old";
    const CompressOptions options{
        .type = {8, 32}, .head_type = GroupType{8, 32}, .unties_text_model = unties};
    run_job(system_files(), plan_compress(Weights(checkpoint), path(name), options), {});
    EXPECT_EQ(verdict(name, {.source = source}).problems.empty(), unties);
  }
}

// compressed-tensors' target "Linear" does not match an embedding.
TEST_F(EarlierRelease, FailsWhereNoGroupNamesAnInt8Embedding) {
  const std::string source = path("source");
  write_file(source + "/config.json", R"({"model_type": "olmo2"})");
  write_tensors(source + "/model.safetensors",
                {{"model.embed_tokens.weight", noise_tensor({9, 64})},
                 {"model.layers.0.mlp.up_proj.weight", noise_tensor({5, 64})}});
  const Checkpoint checkpoint(system_files(), source);
  const GroupType type{8, 32};
  run_job(system_files(),
          plan_compress(Weights(checkpoint), path("a"),
                        {.type = type, .embedding_type = type, .names_embeddings = false}),
          {});
  EXPECT_THAT(verdict("a", {.source = source}).problems,
              ElementsAre(testing::Field(&Problem::key, "quantization_config")));
}

TEST_F(EarlierRelease, FailsWhereItMisreadTheSource) {
  copy_of("stored/release-v1", "old");
  for (const auto& [name, model] :
       {std::pair("old/lora.gguf", "lora-beside-base"), {"old/gptq.gguf", "gptq-v2-labelled-v1"}}) {
    const std::string whole = read_file(path(name));
    EXPECT_THAT(problems(name, {.checksums = true}), IsEmpty());
    EXPECT_THAT(problems(name, {.source = case_model(model), .repairs = true, .force = true}),
                testing::Contains(HasSubstr("other_source blk.0.")))
        << name;
    EXPECT_TRUE(read_file(path(name)) == whole);
  }
}

// PEFT scales the product by lora_alpha, so this source is another model, though a near one.
TEST_F(EarlierRelease, DoesNotExcuseAnAdaptersOtherAlpha) {
  const std::string source = case_model("lora-beside-base");
  const std::string settings = source + "/adapter_config.json";
  replace_in_file(settings, R"("lora_alpha": 4)", R"("lora_alpha": 0.01)");
  dequant(source, path("merged"));
  EXPECT_THAT(problems("merged", {.source = source}), IsEmpty());
  replace_in_file(settings, R"("lora_alpha": 0.01)", R"("lora_alpha": 0.02)");
  EXPECT_THAT(problems("merged", {.source = source}),
              testing::Contains(HasSubstr("other_source model.layers.")));
}

}  // namespace
}  // namespace kconv
