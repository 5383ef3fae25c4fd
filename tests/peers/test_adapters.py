"""LoRA adapters that peft saves, merged by kconv, against peft's unmerged model."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file

import judges
from programs import KCONV, run
from test_architectures import CASES, write_random_model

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
