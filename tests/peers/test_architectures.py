"""Small random models that use each setting, through krun and llama.cpp against transformers."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import judges
from ggufs import LLAMA_IMATRIX, LLAMA_QUANTIZE, keys_of, their_types
from judges import gguf_tensors, krun_logits, krun_tokens, quantize, transformers_logits
from programs import KCONV, KRUN, run, run_json
from synthetic import DATA, write_hollow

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
V2 = DEEPSEEK | {"n_shared_experts": 2, "routed_scaling_factor": 4.0}
GROUPED = {"num_key_value_heads": 2}
MIXTRAL = GROUPED | {"num_local_experts": 12, "intermediate_size": 64}
QWEN3 = GROUPED | {"head_dim": 32}
QWEN3_MOE = QWEN3 | {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
NORMALIZED = QWEN3_MOE | {"norm_topk_prob": True}
WINDOW = {"use_sliding_window": True, "sliding_window": 16}
SCALED = {"rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
YARN = SCALED | {"rope_type": "yarn"}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
V2_YARN = YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}
CASES = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 2}),
    "wide-heads": ("llama", {"head_dim": 40, "tie_word_embeddings": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "yarn": ("llama", {"rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.5}}),
    "untruncated": ("llama", {"rope_parameters": YARN | {"truncate": False}}),
    "null-truncate": ("llama", {"rope_parameters": YARN | {"truncate": None}}),
    "v2-null-interleave": ("deepseek_v2", V2 | {"rope_interleave": None}),
    "qwen2-betas": ("qwen2", GROUPED | {"rope_parameters": YARN | {"beta_fast": 2.0}}),
    "dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    "groups": ("deepseek_v3", DEEPSEEK),
    "no-mscale": ("deepseek_v3", DEEPSEEK | {"rope_parameters": YARN}),
    "two-mscales": ("deepseek_v3", DEEPSEEK | {"rope_parameters": V2_YARN | {"mscale": 1.0}}),
    "unit-magnitude": ("deepseek_v2", V2 | {"rope_parameters": YARN | {"attention_factor": 1.0}}),
    "latent-linear": (
        "deepseek_v3",
        DEEPSEEK | {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    ),
    "fused": ("deepseek_v3", DEEPSEEK | {"n_shared_experts": 2, "norm_topk_prob": False}),
    "full-rank": ("deepseek_v3", DEEPSEEK | {"q_lora_rank": None}),
    "prefixed": ("gpt2", {"n_inner": 160, "tie_word_embeddings": False}),
    "halves": ("deepseek_v3", DEEPSEEK | {"rope_interleave": False}),
    "full-rank-halves": ("deepseek_v3", DEEPSEEK | {"rope_interleave": False, "q_lora_rank": None}),
    "layer-scales": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "unscaled": ("gpt2", {"scale_attn_weights": False}),
    "fast-gelu": ("gpt2", {"activation_function": "gelu_fast"}),
    "mistral": ("mistral", GROUPED | {"head_dim": 32, "sliding_window": None}),
    "mixtral": ("mixtral", MIXTRAL),
    "fused-mixtral": ("mixtral", MIXTRAL),
    "qwen2": ("qwen2", GROUPED | {"tie_word_embeddings": True}),
    "qwen2-yarn": ("qwen2", GROUPED | {"rope_parameters": YARN}),
    "qwen3": ("qwen3", QWEN3),
    "qwen3-yarn": ("qwen3", QWEN3 | {"rope_parameters": YARN | {"attention_factor": 1.1}}),
    "qwen3-moe": ("qwen3_moe", NORMALIZED),
    "fused-qwen3-moe": ("qwen3_moe", NORMALIZED),
    "v2": ("deepseek_v2", V2),
    "v2-lite": (
        "deepseek_v2",
        V2 | {"q_lora_rank": None, "rope_parameters": V2_YARN, "n_group": 1, "topk_group": 1},
    ),
}
# With part of the message that says how llama.cpp differs.
DIFFERENCES = {
    "mistral-window": ("mistral", GROUPED | {"sliding_window": 16}, "beyond 16 tokens"),
    "mixtral-window": ("mixtral", MIXTRAL | {"sliding_window": 16}, "beyond 16 tokens"),
    "qwen2-window": ("qwen2", GROUPED | WINDOW | {"max_window_layers": 1}, "beyond 16 tokens"),
    "qwen3-window": (
        "qwen3",
        QWEN3 | WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
        "beyond 16 tokens",
    ),
    "qwen3-moe-window": ("qwen3_moe", NORMALIZED | WINDOW, "beyond 16 tokens"),
    "qwen2-wide-heads": ("qwen2", GROUPED | {"head_dim": 32}, "loads no such Qwen2"),
    "qwen3-biases": ("qwen3", QWEN3 | {"attention_bias": True}, "loads no Qwen3"),
    "unnormalized": ("qwen3_moe", QWEN3_MOE, "always normalizes"),
    "v2-groups": ("deepseek_v2", V2 | {"topk_method": "group_limited_greedy"}, "its two best"),
    "qwen3-untruncated": (
        "qwen3",
        QWEN3 | {"rope_parameters": YARN | {"truncate": False}},
        "rounds the ends",
    ),
}


def save_random(model, folder, fused=False):
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        tensor.normal_(1 if "norm" in name or "ln_" in name else 0, 0.15)
    model.save_pretrained(folder, save_original_format=not fused)
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copy(K2 / name, folder)
    return folder


def config_for(kind, settings):
    return AutoConfig.for_model(
        kind, **COMMON | settings | {"bos_token_id": 512, "eos_token_id": 514}
    )


def write_random_model(folder, kind, settings, fused=False):
    torch.manual_seed(1)
    return save_random(AutoModelForCausalLM.from_config(config_for(kind, settings)), folder, fused)


def edit_config(source, edit):
    config = json.loads((source / "config.json").read_text())
    edit(config)
    (source / "config.json").write_text(json.dumps(config))


def check_krun(source, *others):
    """Gives transformers' logits for the prompt."""
    ids = krun_tokens(source, PROMPT)
    expected = transformers_logits(source, ids)
    for model in (source, *others):
        assert np.abs(krun_logits(model, ids) - expected).max() < 1e-3, model
    return expected


def notes_on_model(source, *flags):
    notes = judges.notes_on(source, source, *flags)
    return [note for note in notes if "gets other tokens" not in note]


def llama_cpp_error(model, expected, *flags, prompt=PROMPT):
    return np.abs(judges.llama_cpp_last_logits(model, prompt, *flags) - expected).max()


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path):
    source = write_random_model(tmp_path / "source", *CASES[case], fused="fused" in case)
    converted = quantize(source, tmp_path / "f32.gguf", "F32")
    expected = check_krun(source, converted)
    assert all("run it with" in note for note in notes_on_model(source))
    assert llama_cpp_error(converted, expected[-1], *judges.suggested_flags(source, tmp_path)) < (
        0.01 if CASES[case][0] == "gpt2" else 1e-3
    )


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_under_another_name(is_tied, tmp_path):
    source = write_random_model(tmp_path / "source", "llama", {"tie_word_embeddings": is_tied})
    tensors = load_file(source / "model.safetensors")
    (source / "model.safetensors").unlink()
    names = ("model.embed_tokens.weight", "lm_head.weight", "model.lm_head.weight")
    old, new = names[:2] if is_tied else names[1:]
    tensors[new] = tensors.pop(old)
    save_file(tensors, source / "a.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys([*tensors, names[0]], "a.safetensors")}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    check_krun(source, quantize(source, tmp_path / "f32.gguf", "F32"))


def test_tensors_that_transformers_does_without(tmp_path):
    source = write_random_model(tmp_path / "source", *CASES["biases"])
    tensors = load_file(source / "model.safetensors")
    first = {name: tensor for name, tensor in tensors.items() if "o_proj.bias" not in name}
    second = {"model.norm.weight": tensors["model.norm.weight"]}
    second |= {name: np.ones((1, 96)) for name in ("score.weight", "value_head.weight", "mtp.fc")}
    second["model.layers.0.self_attn.k_scale"] = np.ones(1)
    second["model.layers.0.mlp._extra_state"] = np.zeros(4, np.uint8)
    (source / "model.safetensors").unlink()
    places = dict.fromkeys(first, "a.safetensors") | dict.fromkeys(second, "b.safetensors")
    for gone in ("0.self_attn.rotary_emb.inv_freq", "2.eh_proj.weight", "1.self_attn.v_scale"):
        places[f"model.layers.{gone}"] = "a.safetensors"
    places["v_head.summary.weight"] = "a.safetensors"
    index = {"metadata": {}, "weight_map": places}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file(first, source / "a.safetensors")
    save_file(second, source / "b.safetensors")
    converted = quantize(source, tmp_path / "f32.gguf", "F32")
    ids = krun_tokens(source, PROMPT)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(source)(torch.tensor([ids])).logits[0]
    assert np.abs(krun_logits(converted, ids) - expected.numpy()).max() < 1e-3

    save_file(second | {"model.norm.weight": np.ones(96, np.float32)}, source / "b.safetensors")
    with pytest.raises(AssertionError, match="which is also in"):
        quantize(source, tmp_path / "other.gguf", "F32")


@pytest.mark.parametrize("case", DIFFERENCES)
def test_krun_follows_the_model_where_the_plan_says_that_llama_cpp_does_not(case, tmp_path):
    kind, settings, words = DIFFERENCES[case]
    source = write_random_model(tmp_path / "source", kind, settings)
    flags = [] if "window" in case else ["--allow-incompatible"]
    if flags:
        with pytest.raises(AssertionError, match=words):
            quantize(source, tmp_path / "f32.gguf", "F32")
    converted = quantize(source, tmp_path / "f32.gguf", "F32", *flags)
    expected = check_krun(source, converted)
    [note] = notes_on_model(source, *flags)
    assert words in note
    if "loads no" in note:
        with pytest.raises(AssertionError, match="wrong (number of tensors|shape)"):
            llama_cpp_error(converted, expected[-1])
        return
    assert llama_cpp_error(converted, expected[-1]) > 0.01
    if "window" in case:
        start = "You are a helpful"
        count = len(krun_tokens(source, start))
        assert count <= 16
        assert llama_cpp_error(converted, expected[count - 1], prompt=start) < 1e-3


@pytest.mark.parametrize(("case", "key"), [("groups", "rope_interleave"), ("qwen3", "is_causal")])
def test_a_null_flag_that_makes_another_model_is_refused(case, key, tmp_path):
    source = write_random_model(tmp_path / "source", *CASES[case])
    ids = krun_tokens(source, PROMPT)
    usual = transformers_logits(source, ids)
    edit_config(source, lambda config: config.update({key: None}))
    assert np.abs(transformers_logits(source, ids) - usual).max() > 0.01
    with pytest.raises(AssertionError, match=f'"{key}" is null'):
        quantize(source, tmp_path / "f32.gguf", "F32")


@pytest.mark.parametrize(
    ("case", "meant", "stale"),
    [
        ("qwen3-moe", "num_local_experts", "num_experts"),
        ("mixtral", "num_experts", "num_local_experts"),
    ],
)
def test_of_two_counts_of_experts_the_alias_decides(case, meant, stale, tmp_path):
    source = write_random_model(tmp_path / "source", *CASES[case])
    edit_config(source, lambda config: config.update({meant: 12, stale: 16}))
    check_krun(source)


NARROW = {"hidden_size": 32, "intermediate_size": 8, "head_dim": 8}
THIN_MOE = NORMALIZED | NARROW | {"moe_intermediate_size": 8}
LONE = {"n_routed_experts": 1, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}


@pytest.mark.parametrize(
    ("kind", "settings", "key", "fitting", "excessive"),
    [
        ("llama", NARROW, "num_hidden_layers", 512, 513),
        ("qwen3_moe", THIN_MOE | {"num_hidden_layers": 1}, "num_experts", 1024, 1025),
        ("deepseek_v2", V2 | LONE, "n_routed_experts", 2, 1),
        (
            "qwen3_moe",
            THIN_MOE | {"num_hidden_layers": 12, "num_experts": 32},
            "num_experts_per_tok",
            22,
            28,
        ),
    ],
)
def test_sizes_that_llama_cpp_aborts_on_are_refused(
    kind, settings, key, fitting, excessive, tmp_path
):
    source = write_random_model(tmp_path / "fitting", kind, settings | {key: fitting})
    judges.llama_cpp_last_logits(quantize(source, tmp_path / "a.gguf", "F32"), "Hi")
    source = write_random_model(tmp_path / "excessive", kind, settings | {key: excessive})
    with pytest.raises(AssertionError, match=r"llama\.cpp loads no"):
        quantize(source, tmp_path / "b.gguf", "F32")
    converted = quantize(source, tmp_path / "b.gguf", "F32", "--allow-incompatible")
    with pytest.raises(AssertionError, match="GGML_ASSERT"):
        judges.llama_cpp_last_logits(converted, "Hi")


def test_a_window_holds_across_slices_of_a_long_text(tmp_path):
    source = write_random_model(tmp_path / "source", "mistral", GROUPED | {"sliding_window": 70})
    ids = np.random.default_rng(1).integers(0, 768, 400).tolist()
    assert np.abs(krun_logits(source, ids) - transformers_logits(source, ids)).max() < 1e-3


def test_krun_runs_what_llama_cpps_converter_writes(tmp_path):
    names = ["llama3", "mistral", "mixtral", "qwen2-yarn", "qwen3-yarn", "qwen3-moe", "groups"]
    names += ["v2-lite", "v2-groups", "untruncated"]
    sources = [
        write_random_model(tmp_path / name / "source", *(CASES | DIFFERENCES)[name][:2])
        for name in names
    ]
    run(sys.executable, Path(__file__).with_name("their_converter.py"), *sources)
    for source in sources:
        check_krun(source, source.with_name("theirs.gguf"))


def test_krun_runs_the_fused_attention_of_llama_cpps_converter(tmp_path):
    names = ["biases", "qwen3"]
    sources = [write_random_model(tmp_path / name / "source", *CASES[name]) for name in names]
    run(sys.executable, Path(__file__).with_name("their_converter.py"), "--fuse-qkv", *sources)
    for source in sources:
        theirs = source.with_name("theirs.gguf")
        assert "blk.0.attn_qkv.weight" in gguf_tensors(theirs)
        check_krun(source, theirs)


@pytest.mark.parametrize("case", ["llama3", "qwen2-yarn", "v2-lite", "mixtral"])
def test_the_older_spelling_of_rope_gives_the_same_file(case, tmp_path):
    def respell(config):
        scaling = config.pop("rope_parameters")
        config["rope_theta"] = int(scaling.pop("rope_theta"))
        scaling["type"] = scaling.pop("rope_type")
        config["rope_scaling"] = None if scaling["type"] == "default" else scaling

    source = write_random_model(tmp_path / "source", *CASES[case])
    newer = quantize(source, tmp_path / "newer.gguf", "F32")
    edit_config(source, respell)
    assert quantize(source, tmp_path / "older.gguf", "F32").read_bytes() == newer.read_bytes()


KINDS = [
    "gpt2",
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "deepseek_v2",
    "deepseek_v3",
]


def least_settings(kind):
    if kind == "deepseek_v2":
        return {"num_experts_per_tok": 2}
    return {"use_sliding_window": True} if "qwen" in kind else {}


# Qwen3-MoE's class does not normalize the experts' weights.
AS_IT_IS = "--allow-incompatible"


@pytest.mark.parametrize("kind", KINDS)
def test_sizes_that_are_left_out_are_those_of_the_class(kind, tmp_path):
    source = write_hollow(tmp_path / "source", kind, least_settings(kind))
    run(KCONV, "quantize", source, tmp_path / "unwritten.gguf", "--dry-run", AS_IT_IS)


@pytest.mark.parametrize("kind", KINDS)
def test_other_settings_that_are_left_out_are_those_of_the_class(kind, tmp_path):
    given = {
        "vocab_size": 768,
        "n_embd": 192,
        "n_layer": 4,
        "bos_token_id": 512,
        "eos_token_id": 514,
    }
    given |= {"hidden_size": 192, "intermediate_size": 8, "moe_intermediate_size": 2}
    given |= {"num_hidden_layers": 30 if kind == "qwen2" else 4} | least_settings(kind)
    if "deepseek" in kind:
        given |= {"q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **given))
    source = save_random(model, tmp_path / "source", fused=True)
    whole = quantize(source, tmp_path / "whole.gguf", "F32", AS_IT_IS)
    given |= {"architectures": [type(model).__name__], "model_type": kind}
    (source / "config.json").write_text(json.dumps(given))
    bare = quantize(source, tmp_path / "bare.gguf", "F32", AS_IT_IS)
    assert bare.read_bytes() == whole.read_bytes()


VISION = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
VISION |= {"num_attention_heads": 2, "pos_emb_height": 4, "pos_emb_width": 4}


@pytest.mark.parametrize(
    "layout",
    ["language_model.model.layers", "language_model.model.blocks", "model.language_model.layers"],
)
def test_kimi_k25_runs_as_its_text_model(layout, tmp_path):
    torch.manual_seed(1)
    is_built_in = layout.startswith("model.")
    config = AutoConfig.for_model(
        "kimi_k25",
        text_config=config_for("deepseek_v3", DEEPSEEK).to_dict(),
        vision_config=VISION,
        projection_hidden_size=32,
        tie_word_embeddings=is_built_in,
    )
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    source = save_random(model, tmp_path / "source", fused=is_built_in)
    tensors = load_file(source / "model.safetensors")
    if layout == "language_model.model.layers":
        tensors = {
            name.replace(".model.blocks.", ".model.layers."): t for name, t in tensors.items()
        }
        save_file(tensors, source / "model.safetensors")
    assert layout + ".0.input_layernorm.weight" in tensors
    ids = krun_tokens(source, PROMPT)
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].numpy()
    converted = quantize(source, tmp_path / "f32.gguf", "F32")
    run(KCONV, "dequant", source, tmp_path / "plain")
    for artifact in (source, converted, tmp_path / "plain"):
        assert np.abs(krun_logits(artifact, ids) - expected).max() < 1e-3
    assert llama_cpp_error(converted, expected[-1]) < 1e-3


def test_a_head_of_its_own_is_kept_although_the_config_ties_it(tmp_path):
    source = write_random_model(tmp_path / "source", *CASES["qwen3"])
    edit_config(source, lambda config: config.update(tie_word_embeddings=True))
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"][:-1] = tensors["model.embed_tokens.weight"][:-1]
    save_file(tensors, source / "model.safetensors")
    check_krun(source, quantize(source, tmp_path / "f32.gguf", "F32"))


@pytest.mark.parametrize("case", ["groups", "v2-lite"])
def test_unsplit_mla_runs_in_krun_and_llama_cpp(case, tmp_path):
    kind, settings = CASES[case]
    sizes = {"v_head_dim": 40, "q_lora_rank": settings["q_lora_rank"] and 64}
    source = write_random_model(tmp_path / "source", kind, settings | sizes)
    unsplit = quantize(source, tmp_path / "f32.gguf", "F32", "--unsplit-mla")
    expected = check_krun(source, unsplit)
    assert llama_cpp_error(unsplit, expected[-1]) < 1e-3
    original = load_file(source / "model.safetensors")["model.layers.1.self_attn.kv_b_proj.weight"]
    assert np.array_equal(gguf_tensors(unsplit)["blk.1.attn_kv_b.weight"].data, original)
    assert not [key for key in keys_of(unsplit) if key.endswith("_mla")]
    ours = gguf_tensors(quantize(source, tmp_path / "q.gguf", "Q5_0", "--unsplit-mla"))
    assert {name: t.tensor_type.name for name, t in ours.items()} == their_types(unsplit, "Q5_0")


@pytest.mark.parametrize("case", ["mixtral", "qwen3-moe", "qwen2", "v2", "unsplit"])
def test_imatrix_and_perplexity_match_llama_cpp(case, tmp_path):
    source = write_random_model(tmp_path / "source", *CASES.get(case, CASES["groups"]))
    model = quantize(source, tmp_path / "f32.gguf", "F32", *["--unsplit-mla"] * (case == "unsplit"))
    text = ["-m", model, "-f", "/usr/share/common-licenses/GPL-3", "-c", 128, "--chunks", 2]
    paths = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    run(KRUN, "imatrix", *text, "-o", paths[0])
    log = run(LLAMA_IMATRIX, *text, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-o", paths[1])
    ours, theirs = map(gguf_tensors, paths)
    # Their other statistics are only for show.
    theirs = {name: t for name, t in theirs.items() if name.endswith((".in_sum2", ".counts"))}
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours[name].data, tensor.data, rtol=1e-3, err_msg=name)
    perplexity = float(re.search(r"PPL = ([\d.]+)", log.stdout + log.stderr)[1])
    assert run_json(KRUN, "perplexity", *text)["perplexity"] == pytest.approx(perplexity, 1e-3)
    quantize(model, tmp_path / "their-q.gguf", "Q4_0", "--imatrix", paths[1])
    quantize(model, tmp_path / "q.gguf", "Q4_0", "--imatrix", paths[0])
    assert (
        0 < run_json(KRUN, "compare", "-m", tmp_path / "q.gguf", "--base", *text[1:])["kl_mean"] < 1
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
    run(LLAMA_QUANTIZE, plain, tmp_path / "theirs.gguf", "Q4_K_M")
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
