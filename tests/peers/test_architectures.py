"""Small random models that use each setting, through krun and llama.cpp against transformers."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import judges
from judges import gguf_tensors, krun_logits, krun_tokens, quantize, transformers_logits
from programs import KCONV, KRUN, PEERS, run
from synthetic import DATA

K2 = DATA / "kimi-k2"
PROMPT = "You are a helpful assistant. Write a program that shows a ball bouncing inside. " * 3
COMMON = {
    "vocab_size": 768,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
}
SCALED = {"rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
YARN = SCALED | {"rope_type": "yarn"}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 2}),
    "wide-heads": ("llama", {"head_dim": 40, "tie_word_embeddings": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "yarn": ("llama", {"rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.5}}),
    "groups": ("deepseek_v3", DEEPSEEK),
    "fused": ("deepseek_v3", DEEPSEEK | {"n_shared_experts": 2, "norm_topk_prob": False}),
    "full-rank": ("deepseek_v3", DEEPSEEK | {"q_lora_rank": None}),
    "prefixed": ("gpt2", {"n_inner": 160, "tie_word_embeddings": False}),
}


def write_random_model(folder, kind, settings, fused=False):
    torch.manual_seed(1)
    ends = {"bos_token_id": 512, "eos_token_id": 514}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **COMMON | settings | ends))
    for name, tensor in model.state_dict().items():
        tensor.normal_(1 if "norm" in name or "ln_" in name else 0, 0.15)
    model.save_pretrained(folder, save_original_format=not fused)
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copy(K2 / name, folder)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path):
    source = write_random_model(tmp_path / "source", *CASES[case], fused=case == "fused")
    ids = krun_tokens(source, PROMPT)
    expected = transformers_logits(source, ids)
    converted = quantize(source, tmp_path / "f32.gguf", "F32")
    for model in (source, converted):
        assert np.abs(krun_logits(model, ids) - expected).max() < 1e-3
    flags = judges.suggested_flags(source, tmp_path)
    assert (
        np.abs(judges.llama_cpp_last_logits(converted, PROMPT, *flags) - expected[-1]).max() < 0.01
    )


def test_a_yarn_that_llama_cpp_runs_differently_is_named(tmp_path):
    source = write_random_model(
        tmp_path / "source", "deepseek_v3", DEEPSEEK | {"rope_parameters": YARN}
    )
    assert "no mscale_all_dim" in run(KCONV, "quantize", source, tmp_path / "a.gguf").stderr
    ids = krun_tokens(source, PROMPT)
    assert (
        np.abs(krun_logits(tmp_path / "a.gguf", ids) - transformers_logits(source, ids)).max()
        < 1e-3
    )


SPECIAL_MIXES = {
    "eight-experts": ("deepseek_v3", DEEPSEEK | {"n_routed_experts": 8, "v_head_dim": 64}),
    "eighty-layers": ("llama", {"num_hidden_layers": 80, "num_key_value_heads": 1}),
    "ragged-rows": ("llama", {"hidden_size": 96, "intermediate_size": 100}),
}


@pytest.mark.parametrize("case", SPECIAL_MIXES)
def test_special_cases_of_the_mix_match_llama_quantize(case, tmp_path):
    kind, settings = SPECIAL_MIXES[case]
    source = write_random_model(tmp_path / "source", kind, {"hidden_size": 256} | settings)
    plain = quantize(source, tmp_path / "f32.gguf", "F32")
    run(PEERS / "bin/llama-quantize", plain, tmp_path / "theirs.gguf", "Q4_K_M")
    ours = gguf_tensors(quantize(source, tmp_path / "ours.gguf", "Q4_K_M"))
    for name, tensor in gguf_tensors(tmp_path / "theirs.gguf").items():
        assert ours[name].tensor_type == tensor.tensor_type, name


def test_the_tiny_k2_export_loads_in_transformers(tmp_path):
    golden = load_file(K2 / "golden.safetensors")
    run(KCONV, "dequant", K2, tmp_path / "bf16", "--max-shard-size", "4M")
    logits = transformers_logits(tmp_path / "bf16", golden["input_ids"].tolist())
    assert np.abs(logits - golden["logits"]).max() < 1e-3


def test_llama_cpp_runs_the_tiny_k2_with_the_flag_that_kconv_names(tmp_path):
    run(KCONV, "dequant", K2, tmp_path / "bf16")
    expected = transformers_logits(tmp_path / "bf16", krun_tokens(K2, PROMPT))[-1]
    converted = quantize(tmp_path / "bf16", tmp_path / "f32.gguf", "F32")
    flags = judges.suggested_flags(K2, tmp_path)
    assert flags == ["--yarn-beta-fast", "1"]
    assert np.abs(judges.llama_cpp_last_logits(converted, PROMPT, *flags) - expected).max() < 1e-3
    assert np.abs(judges.llama_cpp_last_logits(converted, PROMPT) - expected).max() > 0.5


def test_llama_cpp_prints_think_and_no_control_token(tmp_path):
    # The random weights happen to continue this prompt with the tag.
    prompt = "Hello, world"
    ours = run(KRUN, "-m", K2, "-p", prompt, "-n", 4).stdout.strip()
    assert ours.endswith("<think>")
    converted = quantize(K2, tmp_path / "native.gguf", "native")
    flags = judges.suggested_flags(K2, tmp_path)
    assert judges.llama_cpp_text(converted, prompt, 4, *flags).strip() == ours
    assert judges.llama_cpp_text(converted, "a<|im_user|></think>", 1).startswith("a</think>")
