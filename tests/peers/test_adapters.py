"""LoRA adapters that peft saves, merged by kconv, against peft's unmerged model."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
)

import judges
from programs import KCONV, run
from test_architectures import CASES, write_random_model

IDS = list(range(3, 40))
TIED = ("llama", {"tie_word_embeddings": True})
UNTIED = ("llama", {"tie_word_embeddings": False})
PATTERNS = {"rank_pattern": {"._proj": 5}, "alpha_pattern": {r"1\.mlp\..*": 2.5, "u._proj": 9}}

ADAPTERS = {
    "patterns": (UNTIED, {"target_modules": "all-linear", "use_rslora": True} | PATTERNS),
    "dora": (UNTIED, {"target_modules": ".*(q|down)_proj", "use_dora": True}),
    "biases": (CASES["biases"], {"bias": "all", "lora_bias": True, "layers_to_transform": 1}),
    "conv1d": (("gpt2", {}), {"target_modules": ["c_attn", "c_proj"]}),
    "conv1d-dora": (("gpt2", {}), {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "tokens": (UNTIED, {"trainable_token_indices": [9, 4, 30]}),
    "tied-tokens": (TIED, {"trainable_token_indices": [9, 4, 30]}),
    "head-tokens": (UNTIED, {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [7, 6]}}),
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


def test_trained_tokens_of_a_matrix_that_was_saved_as_the_head(tmp_path):
    source = write_random_model(tmp_path / "source", *TIED)
    model = trained(source, {"trainable_token_indices": [9, 4]})
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, source / "model.safetensors")
    model.save_pretrained(source)
    check_merge(source, model, tmp_path)


def test_an_adapter_alone_finds_its_base_and_keeps_it(tmp_path):
    base = write_random_model(tmp_path / "base", *UNTIED)
    (base / "chat_template.jinja").write_text("{{ old }}")
    source = tmp_path / "tuned"
    model = trained(base, {})
    model.peft_config["default"].base_model_name_or_path = str(base)
    model.save_pretrained(source)
    (source / "chat_template.jinja").write_text("{{ new }}")
    (source / "._adapter_model.safetensors").write_text("macOS")
    for folder in (base, source):
        (folder / "modules.json").write_text('[{"path": "1", "type": "Normalize"}]')
        (folder / "1").mkdir()
        (folder / "1/note.txt").write_text(folder.name)
    check_merge(source, model, tmp_path, in_krun=False)
    assert (tmp_path / "merged/1/note.txt").read_text() == "tuned"
    for folder in (base, source):
        (folder / "modules.json").unlink()
    assert (tmp_path / "merged/chat_template.jinja").read_text() == "{{ new }}"
    run(KCONV, "quantize", source, tmp_path / "a.gguf", "--consume-source")
    run(KCONV, "verify", tmp_path / "a.gguf", "--source", source)
    run(KCONV, "verify", tmp_path / "a.gguf", "--source", base, status=1)

    (source / "chat_template.jinja").unlink()
    (source / "tokenizer_config.json").write_text('{"chat_template": "{{ newer }}"}')
    (source / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    run(KCONV, "dequant", source, tmp_path / "settings")
    assert "cc-by-nc" in (tmp_path / "settings/README.md").read_text()
    assert not (tmp_path / "settings/chat_template.jinja").exists()

    (base / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    (source / "generation_config.json").write_text('{"eos_token_id": 2}')
    assert "eos_token_id" in run(KCONV, "dequant", source, tmp_path / "b", status=3).stderr

    (source / "config.json").write_text((base / "config.json").read_text())
    for name, remedy in (("pytorch_model.bin", "pickled"), ("consolidated.safetensors", "name a")):
        (source / name).touch()
        assert remedy in run(KCONV, "dequant", source, tmp_path / "b", status=3).stderr
        (source / name).unlink()
    base.rename(tmp_path / "moved")
    assert "not on this machine" in run(KCONV, "dequant", source, tmp_path / "b", status=3).stderr


@pytest.mark.parametrize("targets", [["c_attn"], ["q_attn", "attn.c_proj"]])
def test_an_adapter_on_a_gpt2_within_another_model(targets, tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(hidden_size=48, image_size=16, patch_size=8, **sizes),
        transformers.GPT2Config(vocab_size=64, n_embd=32, initializer_range=0.2, **sizes),
    )
    kind, source = transformers.VisionEncoderDecoderModel, tmp_path / "source"
    kind(config).save_pretrained(source)
    # peft saves fan_in_fan_out as its last layer left it, and that one is linear.
    targets = [*targets, "enc_to_dec_proj"]
    settings = LoraConfig(r=2, init_lora_weights=False, target_modules=targets)
    model = get_peft_model(kind.from_pretrained(source), settings).eval()
    model.save_pretrained(source)
    run(KCONV, "dequant", source, tmp_path / "merged")
    inputs = {"pixel_values": torch.randn(1, 3, 16, 16), "decoder_input_ids": torch.tensor([IDS])}
    found = kind.from_pretrained(tmp_path / "merged").eval()(**inputs).logits
    assert (found - model(**inputs).logits).abs().max() < 1e-3


TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
SEQ2SEQ = {"vocab_size": 64, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
SEQ2SEQ |= {"pad_token_id": 1, "decoder_start_token_id": 1}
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


@pytest.mark.parametrize("model_type", ["gemma2", "phi3"])
@pytest.mark.parametrize("tokens", [None, [5, 66]])
def test_a_grown_vocabulary_is_taken_once_the_config_has_it(model_type, tokens, tmp_path):
    source = tmp_path / "source"
    config = AutoConfig.for_model(model_type, pad_token_id=0, **TEXT)
    base = AutoModelForCausalLM.from_config(config)
    base.save_pretrained(source)
    base.resize_token_embeddings(68)
    settings = {"init_lora_weights": False, "trainable_token_indices": tokens}
    model = get_peft_model(base, LoraConfig(target_modules=["o_proj"], **settings))
    for name, tensor in model.named_parameters():
        if "trainable_tokens" in name:
            tensor.data += 1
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


@pytest.mark.parametrize(
    ("kind", "module", "lost"),
    [
        (UNTIED, "lm_head", "lm_head.weight"),
        (TIED, "lm_head", "lm_head.weight"),
        (TIED, "embed_tokens", "embed_tokens.weight"),
        (UNTIED, "input_layernorm", "1.input_layernorm.weight"),
        (CASES["biases"], "mlp", "0.mlp.up_proj.bias"),
        (CASES["qwen3-moe"], "experts", "1.mlp.experts."),
    ],
)
def test_an_adapter_without_a_module_that_it_trained_is_refused(kind, module, lost, tmp_path):
    source = write_random_model(tmp_path / "source", *kind)
    base = judges.load_whole(source)
    trained(source, {"target_modules": ["q_proj"], "modules_to_save": [module]}).save_pretrained(
        source
    )
    path = source / "adapter_model.safetensors"
    save_file({name: t.clone() for name, t in load_file(path).items() if lost not in name}, path)
    with pytest.raises(KeyError):
        PeftModel.from_pretrained(base, source)
    assert lost in run(KCONV, "dequant", source, tmp_path / "out", status=3).stderr


def test_an_adapter_needs_no_copies_of_what_was_never_loaded(tmp_path):
    source = write_random_model(tmp_path / "source", *UNTIED)
    model = trained(source, {"modules_to_save": ["input_layernorm", "norm", "score"]})
    model.save_pretrained(source)
    tensors = load_file(source / "model.safetensors")
    for name in ("model.layers.9.input_layernorm.weight", "mtp.norm.weight"):
        tensors[name] = tensors["model.norm.weight"].clone()
    save_file(tensors, source / "model.safetensors")
    run(KCONV, "dequant", source, tmp_path / "out")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(merged, model.merge_and_unload().state_dict())
