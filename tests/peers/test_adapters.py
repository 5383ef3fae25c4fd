"""LoRA adapters that peft saves, merged by kconv, against peft's unmerged model."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForPreTraining,
    AutoModelForSeq2SeqLM,
    GPT2DoubleHeadsModel,
)

import judges
from programs import KCONV, run
from test_architectures import CASES, config_for, save_random, write_random_model

IDS = list(range(3, 40))
TIED = ("llama", {"tie_word_embeddings": True})
UNTIED = ("llama", {"tie_word_embeddings": False})
PATTERNS = {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"1\.mlp\..*": 2.5, "up_proj": 9}}

ADAPTERS = {
    "patterns": (UNTIED, {"target_modules": "all-linear", "use_rslora": True} | PATTERNS),
    "dora": (UNTIED, {"target_modules": ".*(q|down)_proj", "use_dora": True}),
    "biases": (CASES["biases"], {"bias": "all", "lora_bias": True, "layers_to_transform": 1}),
    "conv1d": (("gpt2", {}), {"target_modules": ["c_attn", "c_proj"]}),
    "tied-embedding": (TIED, {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied-head": (TIED, {"target_modules": ["lm_head"]}),
    "saved-embedding": (TIED, {"modules_to_save": ["embed_tokens", "norm"]}),
    "saved-head": (TIED, {"modules_to_save": ["lm_head"]}),
    "kept-tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "shared": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "unheeded-tie": (("gpt2", {}), {"target_modules": ["wte"], "ensure_weight_tying": True}),
    "unheeded-copy": (("gpt2", {}), {"modules_to_save": ["wte"], "ensure_weight_tying": True}),
    "velora": (UNTIED, {"velora_config": {"num_groups": 4}}),
    "saved-experts": (
        CASES["mixtral"],
        {"target_modules": ["q_proj"], "modules_to_save": ["experts"]},
    ),
    "experts": (CASES["qwen3-moe"], {"target_modules": "all-linear"}),
    "fused-experts": ((*CASES["qwen3-moe"], True), {"target_parameters": ["gate_up_proj"]}),
    "renamed-experts": (CASES["mixtral"], {"target_modules": ["gate", "w1", "w2", "w3"]}),
    "shared-experts": (CASES["groups"], {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
}


def trained(source, settings):
    config = LoraConfig(**{"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM"} | settings)
    model = get_peft_model(judges.load_whole(source), config).eval()
    with torch.no_grad():
        for tensor in model.parameters():
            if tensor.requires_grad:
                tensor += 0.1 * torch.randn_like(tensor)
    return model


def check_merge(source, model, tmp_path, in_krun=True):
    with torch.no_grad():
        expected = model(torch.tensor([IDS])).logits[0].numpy()
    run(KCONV, "dequant", source, tmp_path / "merged")
    assert np.abs(judges.transformers_logits(tmp_path / "merged", IDS) - expected).max() < 1e-3
    if in_krun:
        assert np.abs(judges.krun_logits(source, IDS) - expected).max() < 1e-3


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_beside_its_base_is_merged(name, tmp_path):
    kind, settings = ADAPTERS[name]
    source = write_random_model(tmp_path / "source", *kind)
    base = judges.load_whole(source)
    trained(source, settings).save_pretrained(source)
    check_merge(source, PeftModel.from_pretrained(base, source), tmp_path)


@pytest.mark.parametrize("saved", ["embed_tokens", "lm_head"])
def test_a_tie_that_only_the_text_config_states_is_heeded(saved, tmp_path):
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    vision |= {"num_attention_heads": 2}
    text = config_for(*TIED).to_dict()
    config = AutoConfig.for_model("llava", text_config=text, vision_config=vision)
    source = save_random(AutoModelForImageTextToText.from_config(config), tmp_path / "source")
    stored = json.loads((source / "config.json").read_text()) | {"tie_word_embeddings": False}
    (source / "config.json").write_text(json.dumps(stored))
    model = get_peft_model(
        AutoModelForImageTextToText.from_pretrained(source),
        LoraConfig(target_modules=["up_proj"], modules_to_save=[saved]),
    ).eval()
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.data += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(source)
    if saved == "embed_tokens":
        assert "tied to a head" in run(KCONV, "dequant", source, tmp_path / "out", status=3).stderr
        return
    run(KCONV, "dequant", source, tmp_path / "out")
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert not merged.config.tie_word_embeddings
    ids = torch.tensor([IDS])
    assert (merged(input_ids=ids).logits - model(input_ids=ids).logits).abs().max() < 1e-3


TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "depth": 1}
TOWER |= {"num_attention_heads": 2, "num_heads": 2, "out_hidden_size": 32}
RENAMED = {
    "adapted-head": ("gpt_neox", TEXT, {"target_modules": ["dense", "lm_head"]}),
    "saved-head": ("gpt_neox", TEXT, {"target_modules": ["dense"], "modules_to_save": ["lm_head"]}),
    "backbone": ("nemotron_h", TEXT | {"layers_block_type": ["attention", "mlp"]}, {}),
    "tower": ("llava", {"text_config": TEXT, "vision_config": TOWER}, {}),
    "text-model": (
        "qwen3_5",
        {"text_config": TEXT | {"layer_types": ["full_attention"]}, "vision_config": TOWER},
        {},
    ),
}


def rename_tensors(folder, old, new):
    tensors = load_file(folder / "model.safetensors")
    renamed = {name.replace(old, new): tensor.clone() for name, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors")


@pytest.mark.parametrize("name", RENAMED)
def test_modules_that_transformers_renames_are_merged(name, tmp_path):
    model_type, sizes, settings = RENAMED[name]
    saver = AutoModelForImageTextToText if "vision_config" in sizes else AutoModelForCausalLM
    loader = saver if name == "tower" else AutoModelForCausalLM
    source = tmp_path / "source"
    saver.from_config(AutoConfig.for_model(model_type, **deepcopy(sizes))).save_pretrained(source)
    # As transformers 4 saved it.
    rename_tensors(source, "vision_tower.", "vision_tower.vision_model.")
    config = LoraConfig(**{"target_modules": ["q_proj"]} | settings)
    model = get_peft_model(loader.from_pretrained(source), config)
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.data += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(source)
    run(KCONV, "dequant", source, tmp_path / "out")
    merged = loader.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(merged, model.merge_and_unload().state_dict())
    if name == "saved-head":
        rename_tensors(source, "embed_out.", "unembed.")
        refusal = run(KCONV, "dequant", source, tmp_path / "other", status=3)
        assert "replaces no tensor" in refusal.stderr


@pytest.mark.parametrize(
    ("model_type", "embedding"),
    [
        ("biogpt", "embed_tokens"),
        ("roberta", "word_embeddings"),
        ("bert-generation", "word_embeddings"),
    ],
)
def test_an_embedding_that_is_tied_to_a_head_of_another_name_is_refused(
    model_type, embedding, tmp_path
):
    source = tmp_path / "source"
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TEXT))
    assert "lm_head.weight" not in base.state_dict()
    base.save_pretrained(source)
    model = get_peft_model(base, LoraConfig(target_modules=[embedding]))
    model.save_pretrained(source, save_embedding_layers=False)
    assert "tied to a head" in run(KCONV, "dequant", source, tmp_path / "out", status=3).stderr


DECODER = {"model_type": "gpt2", "add_cross_attention": True} | TEXT
SEQ2SEQ = {"vocab_size": 64, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
SEQ2SEQ |= {"pad_token_id": 1, "decoder_start_token_id": 1}
DIFFUSION = TEXT | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
OTHER_CLASSES = {
    "diffusion_gemma": (
        AutoModelForImageTextToText,
        {"text_config": DIFFUSION, "vision_config": {"model_type": "gemma4_vision"} | TEXT},
    ),
    "bert": (AutoModelForPreTraining, TEXT),
    "marian": (AutoModelForSeq2SeqLM, SEQ2SEQ | {"share_encoder_decoder_embeddings": False}),
    "encoder-decoder": (
        AutoModelForSeq2SeqLM,
        {"encoder": {"model_type": "bert"} | TEXT, "decoder": DECODER},
    ),
    "vision-encoder-decoder": (
        AutoModelForImageTextToText,
        {"encoder": {"model_type": "vit"} | TEXT, "decoder": DECODER},
    ),
}


@pytest.mark.parametrize("model_type", OTHER_CLASSES)
def test_a_tied_embedding_in_a_class_of_another_name_is_refused(model_type, tmp_path):
    source = tmp_path / "source"
    loader, sizes = OTHER_CLASSES[model_type]
    base = loader.from_config(AutoConfig.for_model(model_type, **deepcopy(sizes)))
    base.save_pretrained(source)
    head = base.get_output_embeddings().weight
    tied = [name for name, part in base.named_modules() if getattr(part, "weight", None) is head]
    get_peft_model(base, LoraConfig(target_modules=[tied[-2]])).save_pretrained(source)
    assert "tied to a head" in run(KCONV, "dequant", source, tmp_path / "out", status=3).stderr


def test_a_tie_that_scales_the_logits_is_kept(tmp_path):
    source = tmp_path / "source"
    config = AutoConfig.for_model("t5", vocab_size=64, d_model=32, d_ff=32, num_layers=1)
    base = AutoModelForSeq2SeqLM.from_config(config)
    # As a trainer that gathers the whole state saves it with transformers 4.
    del base.config.scale_decoder_outputs
    base.save_pretrained(source, state_dict={k: v.clone() for k, v in base.state_dict().items()})
    base = AutoModelForSeq2SeqLM.from_pretrained(source)
    settings = LoraConfig(target_modules=["q"], init_lora_weights=False)
    model = get_peft_model(deepcopy(base), settings).eval()
    model.save_pretrained(source)
    run(KCONV, "dequant", source, tmp_path / "out")
    merged = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    ids = dict.fromkeys(["input_ids", "decoder_input_ids"], torch.tensor([IDS]))
    assert (merged(**ids).logits - model(**ids).logits).abs().max() < 1e-3
    get_peft_model(base, LoraConfig(target_modules=["lm_head"])).save_pretrained(source)
    assert "untying" in run(KCONV, "dequant", source, tmp_path / "other", status=3).stderr


def test_a_tie_that_shares_layers_too_is_not_undone(tmp_path):
    source = tmp_path / "source"
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = AutoConfig.for_model("zamba2", layers_block_type=["hybrid"] * 2, **sizes)
    base = AutoModelForCausalLM.from_config(config)
    base.save_pretrained(source)
    settings = LoraConfig(target_modules=["in_proj"], modules_to_save=["lm_head"])
    get_peft_model(base, settings).save_pretrained(source)
    assert "untying" in run(KCONV, "dequant", source, tmp_path / "out", status=3).stderr


@pytest.mark.parametrize("model_type", ["gemma2", "phi3"])
def test_a_grown_vocabulary_is_taken_once_the_config_has_it(model_type, tmp_path):
    source = tmp_path / "source"
    config = AutoConfig.for_model(model_type, pad_token_id=0, **TEXT)
    base = AutoModelForCausalLM.from_config(config)
    base.save_pretrained(source)
    base.resize_token_embeddings(68)
    model = get_peft_model(base, LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    model.eval().save_pretrained(source, save_embedding_layers=True)
    assert "vocab_size" in run(KCONV, "dequant", source, tmp_path / "out", status=3).stderr
    base.config.save_pretrained(source)
    check_merge(source, model, tmp_path, in_krun=False)


@pytest.mark.parametrize(
    ("model_type", "left"), [("bart", "final_logits_bias"), ("phi3", "lm_head.weight")]
)
def test_a_vocabulary_that_grew_in_only_some_tensors_is_refused(model_type, left, tmp_path):
    source = tmp_path / "source"
    is_bart = model_type == "bart"
    config = AutoConfig.for_model(model_type, **SEQ2SEQ if is_bart else TEXT | {"pad_token_id": 0})
    base = (AutoModelForSeq2SeqLM if is_bart else AutoModelForCausalLM).from_config(config)
    base.save_pretrained(source)
    base.resize_token_embeddings(68)
    base.config.save_pretrained(source)
    saved = None if is_bart else ["embed_tokens"]
    model = get_peft_model(
        base, LoraConfig(target_modules=["fc1", "o_proj"], modules_to_save=saved)
    )
    model.save_pretrained(source, save_embedding_layers=is_bart)
    assert left in run(KCONV, "dequant", source, tmp_path / "out", status=3).stderr


def test_a_base_without_a_head_keeps_the_one_that_it_was_trained_with(tmp_path):
    source = tmp_path / "source"
    config = AutoConfig.for_model("llama", tie_word_embeddings=True, **TEXT)
    base = AutoModelForCausalLM.from_config(config)
    base.model.save_pretrained(source)
    settings = LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False)
    model = get_peft_model(base, settings).eval()
    model.save_pretrained(source)
    check_merge(source, model, tmp_path, in_krun=False)


def test_a_class_with_two_heads_keeps_its_tied_one(tmp_path):
    source = tmp_path / "source"
    base = GPT2DoubleHeadsModel(config_for("gpt2", {}))
    base.save_pretrained(source)
    model = get_peft_model(base, LoraConfig(target_modules=["wte"], init_lora_weights=False))
    model.eval().save_pretrained(source)
    run(KCONV, "dequant", source, tmp_path / "out")
    merged = GPT2DoubleHeadsModel.from_pretrained(tmp_path / "out")
    ids = torch.tensor([IDS])
    assert (merged(ids).logits - model(ids).logits).abs().max() < 1e-3


def test_lora_after_an_embeddings_norm_is_refused(tmp_path):
    source = tmp_path / "source"
    sizes = TEXT | {"moe_intermediate_size": 16, "n_routed_experts": 8}
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model("inkling_text", **sizes))
    base.save_pretrained(source)
    settings = LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False)
    model = get_peft_model(base, settings)
    model.save_pretrained(source)
    ids = torch.tensor([IDS])
    unmerged = model.get_input_embeddings()(ids)
    assert (model.merge_and_unload().get_input_embeddings()(ids) - unmerged).abs().max() > 0.1
    assert "embedding's norm" in run(KCONV, "dequant", source, tmp_path / "out", status=3).stderr


def test_experts_that_are_stored_with_their_inputs_first_are_merged(tmp_path):
    sizes = {"num_key_value_heads": 2, "num_local_experts": 6, "intermediate_size": 96}
    source = write_random_model(tmp_path / "source", "gpt_oss", sizes)
    model = trained(source, {"target_parameters": ["gate_up_proj", "down_proj", "router.weight"]})
    model.save_pretrained(source)
    check_merge(source, model, tmp_path, in_krun=False)


@pytest.mark.parametrize("name", ["saved-head", "dora", "experts"])
def test_a_trainers_whole_state_is_merged(name, tmp_path):
    kind, settings = ADAPTERS[name]
    source = write_random_model(tmp_path / "source", *kind)
    model = trained(source, settings)
    model.peft_config["default"].save_pretrained(source)
    save_file(
        {key: value.clone() for key, value in model.state_dict().items()},
        source / "model.safetensors",
    )
    check_merge(source, model, tmp_path)
