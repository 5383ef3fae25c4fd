"""Adapters on an embedding or head that is tied to the other, against peft's unmerged model."""

import json
import re
from copy import deepcopy
from pathlib import Path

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

from programs import KCONV, run
from test_adapters import IDS, SEQ2SEQ, TEXT, TIED, TOWER, check_merge
from test_architectures import config_for, save_random

TABLE = (Path(__file__).resolve().parents[2] / "convert/sources/tied_head.cc").read_text()
TYPES = re.search(r"kTypesThatUntie =(.*?);", TABLE, re.DOTALL)[1].replace('"', " ").split()

TINY = TEXT | {"tie_word_embeddings": True, "pad_token_id": 0}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
ATTENTION = {"layer_types": ["full_attention"]}
VISION = {"qwen2_vl": {"embed_dim": 32}}
ROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
SIZES = {
    "deepseek_v2": EXPERTS | {"n_routed_experts": 4},
    "deepseek_v3": {"head_dim": None},
    "ernie4_5_moe": {"moe_intermediate_size": 16},
    "falcon": {"head_dim": None},
    "gemma4_text": ATTENTION | {"vocab_size_per_layer_input": 64},
    "gpt_neo": {"num_layers": 1, "attention_types": [[["global"], 1]]},
    "gpt_oss": {"num_local_experts": 4},
    "granitemoehybrid": {"layer_types": ["attention"], "mamba_n_heads": 4},
    "lfm2_moe": ATTENTION,
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_5_text": ATTENTION,
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "qwen3_next": ATTENTION | EXPERTS | {"num_experts": 4},
}
TEXT_MODELS = {
    "gemma3": {},
    "gemma4": SIZES["gemma4_text"],
    "llava": {},
    "mistral3": {},
    "qwen2_5_vl": ROPE,
    "qwen2_vl": ROPE,
    "qwen3_5": ATTENTION,
    "qwen3_vl": ROPE,
}


def tiny_tied_model(model_type):
    if model_type in TEXT_MODELS:
        vision = TOWER | VISION.get(model_type, {})
        sizes = {"text_config": TINY | TEXT_MODELS[model_type], "vision_config": vision}
        config = AutoConfig.for_model(model_type, tie_word_embeddings=True, **deepcopy(sizes))
        return AutoModelForImageTextToText.from_config(config)
    sizes = {
        key: value for key, value in (TINY | SIZES.get(model_type, {})).items() if value is not None
    }
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes))


@pytest.mark.parametrize("model_type", TYPES)
def test_either_of_a_tied_pair_changes_alone(model_type, tmp_path):
    base = tiny_tied_model(model_type).eval()
    embedding = base.get_input_embeddings()
    assert base.get_output_embeddings().weight is embedding.weight
    name = next(name for name, module in base.named_modules() if module is embedding)
    ids = torch.tensor([IDS])
    for target, saves_both in [(name, False), (name, True), ("lm_head", False)]:
        source = tmp_path / f"{target}-{saves_both}"
        base.save_pretrained(source)
        settings = LoraConfig(target_modules=[target], init_lora_weights=False)
        model = get_peft_model(deepcopy(base), settings).eval()
        model.save_pretrained(source, save_embedding_layers=saves_both)
        run(KCONV, "dequant", source, source / "out")
        merged = type(base).from_pretrained(source / "out")
        expected = model(input_ids=ids).logits
        assert (base(input_ids=ids).logits - expected).abs().max() > 0.01
        assert (merged(input_ids=ids).logits - expected).abs().max() < 1e-3


@pytest.mark.parametrize("stored", ["embedding", "head", "both", "unequal"])
@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
@pytest.mark.parametrize("tokens", [64, 68])
def test_a_shared_matrix_that_is_saved_once_replaces_both(stored, target, tokens, tmp_path):
    base = tiny_tied_model("qwen2")
    base.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    if stored != "embedding":
        tensors["lm_head.weight"] = base.lm_head.weight.data + 0.1 * (stored == "unequal")
    if stored == "head":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    base.resize_token_embeddings(tokens)
    base.lm_head.weight.data[10:14] += 0.3
    base.config.save_pretrained(tmp_path)
    settings = LoraConfig(target_modules=[target], init_lora_weights=False)
    get_peft_model(base, settings).save_pretrained(tmp_path)
    if tokens != 64:
        if stored == "unequal":
            refusal = run(KCONV, "dequant", tmp_path, tmp_path / "out", status=3)
            assert "has resized" in refusal.stderr
            return
        reloaded.resize_token_embeddings(tokens)
    check_head_merge(tmp_path, PeftModel.from_pretrained(reloaded, tmp_path))


HEAD_ADAPTERS = {
    "adapted": ({"target_modules": ["lm_head"]}, False),
    "adapted-and-stored": ({"target_modules": ["lm_head"]}, True),
    "saved": ({"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}, False),
}


def save_head_adapter(base, name, folder):
    settings, saves_both = HEAD_ADAPTERS[name]
    base.save_pretrained(folder)
    model = get_peft_model(base, LoraConfig(**settings)).eval()
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.data += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder, save_embedding_layers=saves_both)
    return model


def check_head_merge(folder, model):
    run(KCONV, "dequant", folder, folder / "out")
    merged = type(model.get_base_model()).from_pretrained(folder / "out")
    ids = torch.tensor([IDS])
    assert (merged(input_ids=ids).logits - model(input_ids=ids).logits).abs().max() < 1e-3


@pytest.mark.parametrize("name", HEAD_ADAPTERS)
@pytest.mark.parametrize("model_type", ["gemma3", "llava"])
def test_a_tied_head_may_have_the_name_that_transformers_4_gave_it(model_type, name, tmp_path):
    model = save_head_adapter(tiny_tied_model(model_type), name, tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    tensors = {}
    for key, tensor in load_file(path).items():
        old_key = key.replace(".model.language_model.", ".language_model.model.")
        tensors[old_key.replace(".lm_head.", ".language_model.lm_head.")] = tensor.clone()
    save_file(tensors, path)
    check_head_merge(tmp_path, model)


@pytest.mark.parametrize("name", HEAD_ADAPTERS)
def test_a_head_that_only_the_text_config_calls_untied_is_adapted(name, tmp_path):
    text = TEXT | {"pad_token_id": 0, "cross_attention_layers": []}
    vision = TOWER | {"attention_heads": 2, "num_global_layers": 1, "vision_output_dim": 64}
    vision |= {"intermediate_layers_indices": [0], "image_size": 28}
    config = AutoConfig.for_model("mllama", text_config=text, vision_config=vision)
    model = save_head_adapter(AutoModelForImageTextToText.from_config(config), name, tmp_path)
    assert "tie_word_embeddings" not in json.loads((tmp_path / "config.json").read_text())
    check_head_merge(tmp_path, model)


@pytest.mark.parametrize("name", HEAD_ADAPTERS)
def test_the_head_of_a_type_that_never_ties_is_adapted(name, tmp_path):
    config = AutoConfig.for_model("inkling_text", **TEXT | EXPERTS, n_routed_experts=8)
    model = save_head_adapter(AutoModelForCausalLM.from_config(config), name, tmp_path)
    assert "tie_word_embeddings" not in json.loads((tmp_path / "config.json").read_text())
    check_head_merge(tmp_path, model)


def test_a_type_that_comes_with_its_own_code_is_not_untied(tmp_path):
    base = tiny_tied_model("llama")
    base.save_pretrained(tmp_path)
    get_peft_model(base, LoraConfig(target_modules=["lm_head"])).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert '"novel"' in run(KCONV, "dequant", tmp_path, tmp_path / "out", status=3).stderr


def test_a_model_without_a_head_needs_no_untying(tmp_path):
    base = AutoModelForPreTraining.from_config(AutoConfig.for_model("bert", **TEXT)).bert
    base.save_pretrained(tmp_path)
    settings = LoraConfig(target_modules=["word_embeddings"], init_lora_weights=False)
    model = get_peft_model(base, settings).eval()
    model.save_pretrained(tmp_path)
    run(KCONV, "dequant", tmp_path, tmp_path / "out")
    merged = type(base).from_pretrained(tmp_path / "out")
    ids = torch.tensor([IDS])
    assert (merged(ids)[0] - model(ids)[0]).abs().max() < 1e-3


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
    run(KCONV, "dequant", source, tmp_path / "out")
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert not merged.config.tie_word_embeddings
    ids = torch.tensor([IDS])
    assert (merged(input_ids=ids).logits - model(input_ids=ids).logits).abs().max() < 1e-3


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
    assert "untying" in run(KCONV, "dequant", source, tmp_path / "out", status=3).stderr


DECODER = {"model_type": "gpt2", "add_cross_attention": True} | TEXT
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
    assert "untying" in run(KCONV, "dequant", source, tmp_path / "out", status=3).stderr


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
