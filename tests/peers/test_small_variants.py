"""The INT8 and INT4 safetensors that kconv writes, in transformers."""

import json
import re

import numpy as np
import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText

import judges
import synthetic
from packers import PACKINGS
from programs import KCONV, KRUN, measure, run, run_json
from test_architectures import CASES, PROMPT, config_for, save_random, write_random_model
from test_encodings import WIDE, dequantized, packed_model

ENDS = ("--token-embedding-type", "int8-g32", "--output-tensor-type", "int8-g64")
OTHER_TYPES = [
    "bloom",
    "cohere",
    "glm4",
    "granite",
    "olmo2",
    "olmoe",
    "phi",
    "smollm3",
    "starcoder2",
]
V4 = {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 64,
    "o_lora_rank": 32,
}
V4 |= {"o_groups": 2, "n_routed_experts": 8, "index_n_heads": 2, "index_head_dim": 32}


@pytest.mark.parametrize(
    ("model", "kind", "flags"),
    [
        (CASES["biases"], "int8-g64", ()),
        (CASES["biases"], "int4-g128", ENDS),
        (CASES["qwen2"], "int4-g32", ()),
        (CASES["qwen2"], "int8-g64", ENDS[:2]),
        (CASES["mixtral"], "int4-g32", ENDS),
        (CASES["qwen3-moe"], "int8-g64", ()),
        (CASES["groups"], "int8-g64", ()),
        (("gpt_neox", {}), "int4-g32", ENDS),
        (("gpt_neox", {}), "int8-g64", ()),
        (CASES["mistral"], "int4-g32", ()),
        (CASES["qwen3"], "int4-g32", ()),
        (CASES["v2"], "int4-g32", ()),
        (("phimoe", {"num_key_value_heads": 2}), "int8-g64", ()),
        (("falcon", {}), "int8-g64", ()),
        (("deepseek_v4", V4), "int8-g32", ()),
        (("phi3", {"pad_token_id": 0}), "int8-g64", ()),
        (("opt", {"ffn_dim": 192, "word_embed_proj_dim": 128}), "int8-g64", ()),
        (("gpt_bigcode", {}), "int4-g32", ENDS[:2]),
        *[((kind, {"head_dim": 32}), "int8-g32", ()) for kind in ("gemma2", "gemma3_text")],
        *[((kind, {"pad_token_id": 0}), "int4-g32", ENDS[:2]) for kind in OTHER_TYPES],
        *[((kind, {"pad_token_id": 0}), "int8-g32", ENDS[:2]) for kind in OTHER_TYPES],
        (("olmo2", {"pad_token_id": 0}), "int8-g32", ENDS),
    ],
    ids=lambda value: value[0] if value and not isinstance(value, str) else value,
)
def test_transformers_loads_what_kconv_reads_back(model, kind, flags, tmp_path):
    source = write_random_model(tmp_path / "source", model[0], model[1] | WIDE)
    small, back = tmp_path / "small", tmp_path / "back"
    report = run_json(KCONV, "quantize", source, small, "--type", kind, *flags)
    assert report["types"][0]["weights"] > 0 and report["bits_per_weight"] < 24
    run(KCONV, "dequant", small, back, "--dtype", "f32")
    ids = list(range(3, 300))
    expected = judges.transformers_logits(back, ids)
    assert np.abs(judges.transformers_logits(small, ids) - expected).max() < 1e-4
    if kind == "int8-g64":
        original = judges.transformers_logits(source, ids)
        assert np.median(np.abs(expected - original)) < 0.05 * original.std()


@pytest.mark.parametrize("tower", ["clip_vision_model", "siglip_vision_model", "dinov2"])
def test_modules_that_transformers_renames_keep_their_types(tower, tmp_path):
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 40}
    vision |= {"model_type": tower, "num_attention_heads": 2}
    text = config_for("llama", {}).to_dict()
    config = AutoConfig.for_model("llava", text_config=text, vision_config=vision)
    source = save_random(AutoModelForImageTextToText.from_config(config), tmp_path / "source")
    run(KCONV, "quantize", source, tmp_path / "small", "--type", "int8-g64")
    _, report = AutoModelForImageTextToText.from_pretrained(
        tmp_path / "small", output_loading_info=True
    )
    assert not any(report.values())


def test_a_stored_copy_of_a_tied_head_is_untied(tmp_path):
    source = write_random_model(tmp_path / "source", *CASES["qwen2"])
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, source / "model.safetensors")
    small = judges.quantize(source, tmp_path / "small", "int8-g32", *ENDS)
    ids = list(range(3, 40))
    assert (
        np.abs(judges.krun_logits(small, ids) - judges.transformers_logits(small, ids)).max() < 1e-3
    )


def test_a_stored_head_is_untied_in_the_text_config_too(tmp_path):
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    vision |= {"num_attention_heads": 2}
    text = config_for("llama", {}).to_dict() | {"tie_word_embeddings": True}
    config = AutoConfig.for_model("llava", text_config=text, vision_config=vision)
    source = save_random(AutoModelForImageTextToText.from_config(config), tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    embedding = tensors["language_model.model.embed_tokens.weight"]
    tensors["language_model.lm_head.weight"] = embedding.clone()
    save_file(tensors, source / "model.safetensors")
    run(KCONV, "quantize", source, tmp_path / "small", "--type", "int8-g32", *ENDS)
    _, report = AutoModelForImageTextToText.from_pretrained(
        tmp_path / "small", output_loading_info=True
    )
    assert not any(report.values())


def test_a_config_that_unties_a_stored_head_is_judged_by_the_head(tmp_path):
    source = write_random_model(tmp_path / "source", "granite", {"tie_word_embeddings": True})
    theirs = tmp_path / "theirs"
    model = judges.load_whole(source)
    model.config.tie_word_embeddings = False
    head = model.lm_head.weight.detach()
    for factor, status in ((1, 0), (2, 1)):
        model.lm_head.weight = torch.nn.Parameter(head * factor)
        model.save_pretrained(theirs)
        for name in source.glob("*token*"):
            (theirs / name.name).write_bytes(name.read_bytes())
        run(KCONV, "verify", theirs, "--source", source, status=status)
    tensors = load_file(theirs / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, theirs / "model.safetensors")
    run(KCONV, "verify", theirs, "--source", source, status=1)


@pytest.mark.parametrize(
    ("is_packed", "changes"),
    [
        (True, {}),
        (True, {"ignore": ["re:.*head", "down_proj", "re:down_proj"]}),
        (True, {"ignore": []}),
        (True, {"ignore": ["lm_head", "re:.*down_proj"]}),
        (True, {"ignore": ["lm_head", "model.layers.0.mlp.up_proj"]}),
        (True, {"targets": ["re:.*_proj"]}),
        (True, {"targets": ["re:.*self_attn.*_proj"]}),
        (True, {"quantization_status": "frozen"}),
        (False, {}),
    ],
)
def test_a_config_passes_if_transformers_finds_the_modules_by_it(is_packed, changes, tmp_path):
    source = write_random_model(tmp_path / "source", "llama", WIDE | {"tie_word_embeddings": False})
    small, back = judges.quantize(source, tmp_path / "small", "int8-g32"), tmp_path / "back"
    run(KCONV, "dequant", small, back, "--dtype", "f32")
    ids = list(range(3, 40))
    expected = judges.transformers_logits(back, ids)
    config = json.loads((small / "config.json").read_text())
    settings = config["quantization_config"]
    (group,) = settings["config_groups"].values()
    settings["ignore"] = ["lm_head"]
    (group if "targets" in changes else settings).update(changes)
    judged = small if is_packed else back
    (judged / "config.json").write_text(json.dumps(config))
    judged.with_suffix(".kconv").unlink()
    try:
        is_right = np.abs(judges.transformers_logits(judged, ids) - expected).max() < 1e-4
    except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError):
        is_right = False
    result = run(KCONV, "verify", judged, "--source", source, status=0 if is_right else 1)
    assert is_right or "quantization_" in result.stdout + result.stderr


def test_a_tied_base_class_loads_with_or_without_a_head(tmp_path):
    source = save_random(AutoModel.from_config(config_for(*CASES["qwen2"])), tmp_path / "source")
    small = judges.quantize(source, tmp_path / "small", "int8-g32", *ENDS[:2])
    ids = list(range(3, 40))
    assert (
        np.abs(judges.krun_logits(small, ids) - judges.transformers_logits(small, ids)).max() < 1e-3
    )
    assert not AutoModel.from_pretrained(small, output_loading_info=True)[1]["missing_keys"]


def test_gpt2_is_refused_since_transformers_could_not_load_it(tmp_path):
    source = write_random_model(tmp_path / "source", "gpt2", {})
    with pytest.raises(AssertionError, match="not known to load"):
        run(KCONV, "quantize", source, tmp_path / "small", "--type", "int8-g32")


def test_a_plan_that_would_exceed_the_memory_limit_is_refused_within_it(tmp_path):
    source = synthetic.write_k2(tmp_path / "k2", True, **synthetic.K2_TRUE_SIZE)
    words = [KCONV, "quantize", source, tmp_path / "small", "int4-g32", "--dry-run", "--max-memory"]
    refusal = run("/usr/bin/time", "-f", "%M", *words, "200MiB", status=2).stderr
    assert int(refusal.split()[-1]) < 200 * 1024
    least = int(re.search(r"at least (\d+)MiB", refusal)[1])
    assert measure(*words, f"{least}MiB").peak_bytes < least * 2**20


@pytest.mark.parametrize(("bits", "group", "most_kl"), [(8, 64, 0.002), (4, 32, 0.3)])
def test_a_real_model_passes_the_gate_with_less_error_than_the_library_gives(
    smollm, bits, group, most_kl, tmp_path
):
    small = tmp_path / "small"
    run(KCONV, "quantize", smollm, small, "--type", f"int{bits}-g{group}")
    gate = ("--chunks", 2, "-c", 256, "--max-kl", most_kl)
    assert run_json(KRUN, "compare", "-m", small, "--base", smollm, *gate)["kl_mean"] > 0
    ids = judges.krun_tokens(small, PROMPT)
    assert (
        np.abs(judges.krun_logits(small, ids) - judges.transformers_logits(small, ids)).max() < 1e-3
    )

    ours = dequantized(small, "--dtype", "f32")
    settings = QuantizationArgs(num_bits=bits, group_size=group)
    errors = []
    for name, stored in load_file(smollm / "model.safetensors").items():
        if "layers.7." not in name or "_proj" not in name:
            continue
        weight = stored.float()
        groups = weight.unflatten(1, (-1, group))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), settings)
        theirs = fake_quantize(weight, scale.bfloat16().float(), zero, settings)
        errors.append(torch.dist(ours[name], weight) / torch.dist(theirs, weight))
    assert len(errors) == 7 and max(errors) < 1


@pytest.mark.parametrize(
    ("name", "kind"), [("gptq", "int4-g32"), ("gptq-8", "int8-g64"), ("awq", "int8-g32")]
)
def test_packed_weights_keep_their_codes_where_those_fit(name, kind, tmp_path):
    source, plain = packed_model(tmp_path, "mistral", PACKINGS[name])
    run(KCONV, "quantize", source, tmp_path / "variant", "--type", kind)
    run(KCONV, "verify", tmp_path / "variant", "--source", source)
    found = dequantized(tmp_path / "variant", "--dtype", "f32")
    expected = load_file(plain / "model.safetensors")
    assert [key for key in expected if not torch.equal(found[key], expected[key])] == []


def test_a_tied_matrix_that_was_saved_as_the_head_is_the_embedding(tmp_path):
    source = write_random_model(tmp_path / "source", "llama", {"tie_word_embeddings": True})
    flags = ("--type", "int8-g32", "--token-embedding-type", "int8-g32")
    run(KCONV, "quantize", source, tmp_path / "usual", *flags)
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, source / "model.safetensors")
    run(KCONV, "quantize", source, tmp_path / "renamed", *flags)
    run(KCONV, "verify", tmp_path / "renamed", "--source", source)
    usual, renamed = (
        judges.transformers_logits(tmp_path / name, [3, 4, 5]) for name in ("usual", "renamed")
    )
    assert np.array_equal(usual, renamed)
