"""Source encodings at shapes that the fixtures lack, and whole models in them."""

import json
import re
import shutil
from functools import partial

import gguf
import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationScheme,
    fake_quantize,
    preset_name_to_scheme,
)
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForPreTraining,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import judges
from packers import PACKINGS, awq, gptq, octets, save, scales_near, write_modules
from programs import KCONV, measure, run, run_json
from test_architectures import CASES, PROMPT, write_random_model


def dequantized(source, *flags):
    out = source.parent / "out"
    run(KCONV, "dequant", source, out, "--force", *flags)
    return {k: v for path in out.glob("*.safetensors") for k, v in load_file(path).items()}


def frozen_config(settings):
    group = {"targets": ["Linear"], "weights": settings.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    return config | {"format": "dense", "quantization_status": "frozen"}


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(a.view(torch.uint8), b.contiguous().view(torch.uint8))


@pytest.mark.parametrize("name", PACKINGS)
def test_modules_of_many_pieces_are_exact_in_the_least_memory(name, tmp_path):
    torch.manual_seed(1)
    shapes = [(1376, 8256), (4128, 1216), (32, 64)]
    makers = write_modules(tmp_path / "source", PACKINGS[name], shapes)
    words = [KCONV, "dequant", tmp_path / "source", tmp_path / "out"]
    least = run_json(*words, "--dry-run")["minimum_memory_bytes"]
    assert measure(*words, "--max-memory", least).peak_bytes <= least
    found = load_file(tmp_path / "out/model-00001-of-00001.safetensors")
    for weight, make in makers.items():
        values = make().half() if name.startswith(("gptq", "awq")) else make()
        assert same_bits(found[weight], values.bfloat16()), weight


@pytest.mark.parametrize("bits", range(1, 9))
def test_random_schemes_match_compressed_tensors(bits, tmp_path):
    random = np.random.default_rng(bits)
    torch.manual_seed(bits)
    compressor = BaseCompressor.get_value_from_registry("pack-quantized")
    tensors, groups, expected = {}, {}, {}
    for number in range(12):
        rows, count, size = (int(random.integers(2, top)) for top in (70, 40, 50))
        strategy, symmetric = ("group", "channel", "tensor")[number % 3], number % 2 == 0
        settings = {"num_bits": bits, "strategy": strategy, "symmetric": symmetric}
        grid = {"group": (rows, count), "channel": (rows, 1), "tensor": (1,)}[strategy]
        dtype = (torch.bfloat16, torch.float16, torch.float32)[number // 4]
        state = {"weight": torch.randn(rows, count * size).to(dtype)}
        state["weight_scale"] = scales_near(4 / 2**bits, *grid).to(dtype)
        if not symmetric:
            half = 2 ** (bits - 1)
            state["weight_zero_point"] = torch.randint(-half, half, grid, dtype=torch.int8)
        if strategy == "group":
            settings["group_size"] = size
        if number in (3, 6):
            settings["actorder"] = "group"
            state["weight_g_idx"] = (torch.randperm(count * size) // size).int()
        groups[f"group_{number}"] = {"targets": [f"re:m{number}$"], "weights": settings}
        scheme = QuantizationScheme(targets=[], weights=QuantizationArgs(**settings))
        packed = compressor.compress(state, scheme)
        tensors |= {f"m{number}.{name}": part for name, part in packed.items()}
        expected[f"m{number}.weight"] = compressor.decompress(packed, scheme)["weight"].bfloat16()
    config = {"quant_method": "compressed-tensors", "config_groups": groups, "version": "0.18.0"}
    found = dequantized(save(tmp_path / "source", {"quantization_config": config}, tensors))
    assert found.keys() == expected.keys()
    assert [name for name in found if not same_bits(found[name], expected[name])] == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A8", "FP8", "NVFP4A16", "MXFP4A16"])
def test_frozen_floats_are_rounded_as_compressed_tensors_runs_them(preset, dtype, tmp_path):
    torch.manual_seed(1)
    settings = preset_name_to_scheme(preset, ["Linear"]).weights
    grid = (1,) if preset == "FP8" else (40, 256 // (settings.group_size or 256))
    weight = torch.randn(40, 256).to(dtype)
    scales = scales_near(4 / 2**settings.num_bits, *grid).to(dtype)
    zeros = torch.randint(-8, 8, grid, dtype=torch.int8) * (not settings.symmetric)
    tensors = {"m.weight": weight, "m.weight_scale": scales, "m.weight_zero_point": zeros}
    factor = None
    if preset == "NVFP4A16":
        factor = tensors["m.weight_global_scale"] = scales_near(1, 1)
    config = frozen_config(settings)
    found = dequantized(save(tmp_path / "source", {"quantization_config": config}, tensors))
    expected = fake_quantize(weight, scales, zeros, settings, global_scale=factor)
    assert torch.equal(found["m.weight"], expected.bfloat16())


@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize(
    ("preset", "native"),
    [("W4A16", "Q4_0"), ("FP8", "F8_E4M3"), ("NVFP4A16", "NVFP4"), ("MXFP4A16", "MXFP4")],
)
def test_frozen_floats_repack_as_their_codes_would(preset, native, is_rounded, tmp_path):
    settings = preset_name_to_scheme(preset, ["Linear"]).weights

    def frozen(rows, columns):
        grid = (1,) if preset == "FP8" else (rows, columns // settings.group_size)
        scales = 2.0 ** torch.randint(-6, -3, grid) * (1 if native == "MXFP4" else 1.25)
        factor = torch.tensor([3.0]) if native == "NVFP4" else None
        weight = torch.randn(rows, columns) / 10
        rounded = fake_quantize(weight, scales, None, settings, global_scale=factor)
        parts = {"weight": rounded if is_rounded else weight, "weight_scale": scales}
        return parts | ({} if factor is None else {"weight_global_scale": factor}), lambda: rounded

    packing = (frozen_config(settings), frozen)
    source, plain = packed_model(tmp_path, "qwen3-moe", packing, width=128)
    converted = tmp_path / "a.gguf"
    floats = ("--token-embedding-type", "F32", "--output-tensor-type", "F32")
    tensors = run_json(KCONV, "quantize", source, converted, "--type", "Q8_0", *floats)["tensors"]
    assert {tensor["type"] for tensor in tensors} == {native, "F32"}
    ids = judges.krun_tokens(source, PROMPT)
    expected = judges.transformers_logits(plain, ids)
    for model in (source, converted):
        assert np.abs(judges.krun_logits(model, ids) - expected).max() < 1e-3


def test_gpt_oss_experts_match_transformers_at_their_true_size(tmp_path):
    blocks, scales = octets(2, 5760, 90, 16), octets(2, 5760, 90) // 16 + 112
    tensors = {"experts.gate_up_proj_blocks": blocks, "experts.gate_up_proj_scales": scales}
    source = save(tmp_path / "source", {"quantization_config": {"quant_method": "mxfp4"}}, tensors)
    expected = convert_moe_packed_tensors(blocks, scales)
    assert same_bits(dequantized(source)["experts.gate_up_proj"], expected)


WIDE = {"hidden_size": 128, "intermediate_size": 192, "moe_intermediate_size": 64}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32}


def packed_model(folder, case, packing, exceptions=(), width=None):
    """A random model with its projections packed, and the same with their values as F32.

    `exceptions` pairs parts of names with other packers.
    """
    kind, settings = CASES[case]
    sizes = WIDE | (LATENT | {"v_head_dim": 32} if "deepseek" in kind else {"head_dim": 32})
    if width:
        sizes |= dict.fromkeys(WIDE, width)
    plain = write_random_model(folder / "plain", kind, settings | sizes)
    source = shutil.copytree(plain, folder / "source")
    config = json.loads((plain / "config.json").read_text())
    floats, packed = load_file(plain / "model.safetensors"), {}
    for name, tensor in floats.items():
        if re.search(r"(_proj\w*|\.w\d)\.weight", name):
            pack = next((pack for part, pack in exceptions if part in name), packing[1])
            parts, make = pack(*tensor.shape)
            floats[name] = make()
            packed |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
        else:
            packed[name] = tensor
    save(source, config | {"quantization_config": packing[0]}, packed)
    return source, save(plain, config, floats)


def relative(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("case", "name", "native"),
    [
        ("groups", "fp8", "F8_E4M3"),  # this matrix is a single block
        ("no-mscale", "fp8-tensor", "F8_E4M3"),
        ("biases", "fp8-tensor", "F8_E4M3"),
        ("qwen3-moe", "fp8-tensor", "F8_E4M3"),
        ("groups", "awq", "Q5_0"),
        ("groups", "nvfp4", "NVFP4"),
        ("biases", "gptq", "Q4_0"),
        ("biases", "nvfp4", "NVFP4"),
        ("wide-heads", "nvfp4", "NVFP4"),
        ("mixtral", "nvfp4", "NVFP4"),
        ("mistral", "gptq-3", "Q4_0"),
        ("mistral", "gptq-act-order", "F16"),
        ("qwen2", "gptq-8", "Q8_0"),
        ("qwen2", "nvfp4", "NVFP4"),
        ("qwen3", "nvfp4", "NVFP4"),
        ("qwen3-moe", "nvfp4", "NVFP4"),
        ("qwen3-moe", "awq", "Q5_0"),
    ],
)
def test_packed_models_run_and_convert(case, name, native, tmp_path):
    source, plain = packed_model(tmp_path, case, PACKINGS[name])
    ids = judges.krun_tokens(source, PROMPT)
    expected = judges.transformers_logits(plain, ids)
    assert np.abs(judges.krun_logits(source, ids) - expected).max() < 1e-3

    converted = tmp_path / "native.gguf"
    report = run_json(KCONV, "quantize", source, converted)
    types = {tensor["name"]: tensor["type"] for tensor in report["tensors"]}
    assert types["blk.0.attn_output.weight"] == native
    # llama.cpp applies no scale to the latent projections.
    rounds = native.endswith("F16") or ("deepseek" in CASES[case][0] and name != "awq")
    assert any("no block type holds" in note for note in report["notes"]) == rounds
    assert any(tensor["error"] for tensor in report["tensors"]) == rounds
    if not rounds:
        assert np.abs(judges.krun_logits(converted, ids) - expected).max() < 1e-3
    # llama.cpp rounds the activations that it multiplies blocks by.
    assert relative(judges.llama_cpp_last_logits(converted, PROMPT), expected[-1]) < 0.1


@pytest.mark.parametrize(
    ("name", "native"),
    [("gptq", "Q4_0"), ("awq", "Q5_0"), ("fp8-tensor", "F8_E4M3"), ("nvfp4", "NVFP4")],
)
def test_gpt2_is_packed_as_if_its_layers_were_linear(name, native, tmp_path):
    plain = write_random_model(tmp_path / "plain", "gpt2", {"hidden_size": 128})
    source = shutil.copytree(plain, tmp_path / "source")
    config = json.loads((plain / "config.json").read_text())
    settings, pack = PACKINGS[name]
    floats = load_file(plain / "model.safetensors")
    packed = dict(floats)
    for weight in [key for key in floats if re.search(r"\.c_\w+\.weight", key)]:
        parts, make = pack(*packed.pop(weight).T.shape)
        floats[weight] = make().T
        packed |= {weight.removesuffix("weight") + key: part for key, part in parts.items()}
    save(source, config | {"quantization_config": settings}, packed)
    found = dequantized(source, "--dtype", "f32")
    assert [key for key in floats if not torch.equal(found[key], floats[key])] == []

    converted = tmp_path / "native.gguf"
    tensors = run_json(KCONV, "quantize", source, converted)["tensors"]
    assert {t["type"] for t in tensors if t["name"].startswith("blk.")} == {native, "F32"}
    ids = judges.krun_tokens(source, PROMPT)
    expected = judges.transformers_logits(save(plain, config, floats), ids)
    for model in (source, converted):
        assert np.abs(judges.krun_logits(model, ids) - expected).max() < 1e-3
    assert relative(judges.llama_cpp_last_logits(converted, PROMPT), expected[-1]) < 0.1


@pytest.mark.parametrize(("case", "name"), [("mixtral", "nvfp4"), ("qwen3-moe", "awq")])
def test_a_wider_mix_keeps_packed_weights_as_they_are(case, name, tmp_path):
    source, _ = packed_model(tmp_path, case, PACKINGS[name])
    native, mixed = (
        judges.gguf_tensors(judges.quantize(source, tmp_path / f"{mix}.gguf", mix))
        for mix in ("native", "Q8_0")
    )
    assert native.keys() == mixed.keys()
    # These have no scales for their inputs, which must therefore stay wider than 4 bits.
    listed = gguf.GGUFReader(tmp_path / "native.gguf").fields.get("general.tensor_extra.name")
    assert set(listed.contents() if listed else []) == {
        n for n, tensor in native.items() if tensor.tensor_type.name == "NVFP4"
    }
    packed = [n for n, tensor in native.items() if tensor.tensor_type.name in ("NVFP4", "Q5_0")]
    assert packed and all(np.array_equal(mixed[n].data, native[n].data) for n in packed)


@pytest.mark.parametrize("flags", [("--type", "Q2_K"), ("--target-bpw", "3.5")])
def test_two_bits_are_repacked_where_four_do_not_fit(flags, tmp_path):
    source, plain = packed_model(tmp_path, "mixtral", PACKINGS["gptq-2"], width=256)
    converted = tmp_path / "a.gguf"
    floats = ("--token-embedding-type", "F16", "--output-tensor-type", "F16")
    report = run_json(KCONV, "quantize", source, converted, *flags, *floats)
    layers = [tensor for tensor in report["tensors"] if tensor["name"].startswith("blk.")]
    assert "Q2_0" in {tensor["type"] for tensor in layers}
    assert not any(tensor["error"] for tensor in layers)
    run(KCONV, "verify", converted, "--source", source)
    expected = judges.transformers_logits(plain, judges.krun_tokens(source, PROMPT))
    assert relative(judges.llama_cpp_last_logits(converted, PROMPT), expected[-1]) < 0.1


@pytest.mark.parametrize(
    ("bits", "group_size", "symmetric", "flags", "kept"),
    [
        (4, 32, False, "--type Q4_1", "Q4_1"),
        (4, 32, True, "--type Q4_1 --pure", "Q4_1"),
        (4, 32, False, "--target-bpw 5.8", "Q4_1"),
        (5, 32, False, "--type Q6_K", "Q5_1"),
        (1, 64, False, "--type Q2_K", "Q2_0"),
        (2, -1, False, "--type Q2_K", "Q2_K"),
        (3, -1, True, "--type Q3_K_S", "Q3_K"),
        (4, -1, False, "--type Q4_K_M", "Q4_K"),
        (5, -1, False, "--type Q6_K", "Q5_K"),
        (6, -1, True, "--type Q6_K", "Q6_K"),
    ],
)
def test_codes_are_kept_where_the_native_type_does_not_fit(
    bits, group_size, symmetric, flags, kept, tmp_path
):
    settings = QuantizationArgs(num_bits=bits, group_size=group_size, symmetric=symmetric)
    half = 2 ** (bits - 1)

    def frozen(rows, columns):
        grid = (rows, columns // group_size if group_size > 0 else 1)
        scales = 2.0 ** torch.randint(-2, 0, grid) / half
        zeros = torch.randint(-half, half, grid, dtype=torch.int8) * (not symmetric)
        weight = torch.randn(rows, columns) / 4
        parts = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        return parts, lambda: fake_quantize(weight, scales, zeros, settings)

    source, plain = packed_model(tmp_path, "mixtral", (frozen_config(settings), frozen), width=256)
    converted = tmp_path / "a.gguf"
    floats = ("--token-embedding-type", "F16", "--output-tensor-type", "F16")
    report = run_json(KCONV, "quantize", source, converted, *flags.split(), *floats)
    assert kept in {tensor["type"] for tensor in report["tensors"]}
    if kept == "Q2_0":  # which the gguf package does not know
        expected = judges.transformers_logits(plain, [3, 4, 5])
        assert relative(judges.krun_logits(converted, [3, 4, 5]), expected) < 0.01
        return
    expected = judges.gguf_tensors(judges.quantize(plain, tmp_path / "plain.gguf", "F32"))
    found = [t for t in judges.gguf_tensors(converted).values() if t.tensor_type.name == kept]
    for tensor in found:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(values, expected[tensor.name].data), tensor.name


def test_awq_whose_zero_points_are_all_in_the_middle_is_symmetric(tmp_path):
    config, _ = PACKINGS["awq"]
    source, plain = packed_model(tmp_path, "qwen3", (config, partial(awq, sym=True)))
    check_exact_repacks(source, plain, {"0.attn_q": "Q4_0", "1.ffn_down": "Q4_0"})


def test_compressed_tensors_whose_groups_and_zero_points_are_idle_is_repacked(tmp_path):
    settings = QuantizationArgs(num_bits=4, group_size=32, actorder="group", symmetric=False)
    plainly = QuantizationArgs(num_bits=4, group_size=32)

    def frozen(rows, columns):
        weight, scales = torch.randn(rows, columns) / 10, torch.full((rows, columns // 32), 2**-5)
        parts = {"weight": weight, "weight_scale": scales}
        parts["weight_g_idx"] = torch.arange(columns, dtype=torch.int32) // 32
        parts["weight_zero_point"] = torch.zeros_like(scales, dtype=torch.int8)
        return parts, lambda: fake_quantize(weight, scales, None, plainly)

    source, plain = packed_model(tmp_path, "qwen3", (frozen_config(settings), frozen), width=256)
    check_exact_repacks(source, plain, {"0.attn_q": "Q4_0"})


def test_a_dead_row_stops_no_mix(tmp_path):
    source, _ = packed_model(tmp_path, "qwen3", PACKINGS["gptq"])
    tensors = load_file(source / "model.safetensors")
    name = "model.layers.0.mlp.up_proj.scales"
    tensors[name] = tensors[name].float()
    tensors[name][:, 5] = 1e-9
    save(source, json.loads((source / "config.json").read_text()), tensors)
    report = run_json(KCONV, "quantize", source, tmp_path / "a.gguf", "--type", "Q8_0")
    assert report["inexact_scales"] == 4
    run(KCONV, "verify", tmp_path / "a.gguf", "--source", source)


def check_exact_repacks(source, plain, types):
    """Compares with the file that the same values give as floats."""
    floats = judges.gguf_tensors(judges.quantize(plain, source.parent / "plain.gguf", "F32"))
    for mix in ("native", "Q8_0"):
        converted = judges.quantize(source, source.parent / f"{mix}.gguf", mix)
        run(KCONV, "verify", converted, "--source", source)
        tensors = judges.gguf_tensors(converted)
        for name, kind in types.items():
            found, expected = tensors[f"blk.{name}.weight"], floats[f"blk.{name}.weight"]
            assert found.tensor_type.name == kind, name
            assert np.array_equal(gguf.dequantize(found.data, found.tensor_type), expected.data)


@pytest.mark.parametrize("settings", [{}, {"dynamic": {r"+:.*\.0\.mlp\.down": {"desc_act": True}}}])
def test_a_module_whose_groups_are_in_order_is_repacked(settings, tmp_path):
    config, pack = PACKINGS["gptq"]
    config = config | settings if settings else {k: config[k] for k in config if k != "desc_act"}
    reordered = [(".0.mlp.down", partial(gptq, sym=True, desc_act=True))]
    source, plain = packed_model(tmp_path, "qwen3", (config, pack), reordered)
    check_exact_repacks(source, plain, {"0.attn_q": "Q4_0", "1.ffn_down": "Q4_0"})
    native = judges.gguf_tensors(tmp_path / "native.gguf")
    assert native["blk.0.ffn_down.weight"].tensor_type.name == "F16"


@pytest.mark.parametrize(
    ("usual", "own", "types"),
    [
        ({"sym": False}, {"bits": 8, "sym": True}, ["Q5_0", "Q8_0"]),
        ({"sym": True}, {"sym": False}, ["Q4_0", "Q5_0"]),
    ],
)
def test_each_module_has_its_own_symmetry(usual, own, types, tmp_path):
    config = PACKINGS["gptq"][0] | usual | {"dynamic": {"+:.*down_proj": own}}
    packing, exception = (config, partial(gptq, **usual)), ("down_proj", partial(gptq, **own))
    source, plain = packed_model(tmp_path, "qwen3", packing, [exception])
    check_exact_repacks(source, plain, {"0.attn_q": types[0], "0.ffn_down": types[1]})


def test_a_symmetric_module_may_be_in_the_other_format(tmp_path):
    def second_format(rows, columns):
        parts, values = gptq(rows, columns)
        return parts | {"qzeros": parts["qzeros"] + 0x11111111}, values

    config = {"quant_method": "auto-round", "packing_format": "auto_round", "bits": 4}
    config |= {"group_size": 64, "model_free": True, "sym": False}
    config["extra_config"] = {"model.layers.0.mlp.down_proj": {"sym": True}}
    exception = ("0.mlp.down_proj", partial(gptq, sym=True))
    source, plain = packed_model(tmp_path, "qwen3", (config, second_format), [exception])
    check_exact_repacks(source, plain, {"0.attn_q": "Q5_0", "0.ffn_down": "Q4_0"})


def test_a_module_is_asymmetric_whatever_the_config_says(tmp_path):
    source, plain = packed_model(tmp_path, "qwen3", PACKINGS["gptq"], [("down_proj", gptq)])
    check_exact_repacks(source, plain, {"0.attn_q": "Q4_0", "0.ffn_down": "Q5_0"})


def test_experts_of_several_widths_are_repacked_to_the_widest(tmp_path):
    owns = {"1.down_proj": {"bits": 8}, "2.down_proj": {"sym": False}, "3.up_proj": {"sym": False}}
    config, pack = PACKINGS["gptq"]
    config = config | {"dynamic": {rf"+:.*experts\.{name}": own for name, own in owns.items()}}
    exceptions = [(f"experts.{n}", partial(gptq, **{"sym": True} | own)) for n, own in owns.items()]
    source, plain = packed_model(tmp_path, "qwen3-moe", (config, pack), exceptions)
    types = {"0.ffn_down_exps": "Q8_0", "0.ffn_up_exps": "Q5_0", "0.ffn_gate_exps": "Q4_0"}
    check_exact_repacks(source, plain, types)
    ids = judges.krun_tokens(source, PROMPT)
    expected = judges.transformers_logits(plain, ids)
    assert np.abs(judges.krun_logits(source, ids) - expected).max() < 1e-3


def test_experts_in_order_take_the_type_of_those_that_are_not(tmp_path):
    in_order = [("experts.1.", partial(gptq, desc_act=False))]
    source, plain = packed_model(tmp_path, "qwen3-moe", PACKINGS["gptq-act-order"], in_order)
    found, expected = (
        judges.gguf_tensors(judges.quantize(model, model / "out.gguf", "native"))
        for model in (source, plain)
    )
    name = "blk.0.ffn_up_exps.weight"
    assert found[name].data.tobytes() == expected[name].data.astype(np.float16).tobytes()


def test_stacks_of_nvfp4_experts_are_repacked(tmp_path):
    kind, settings = CASES["qwen3-moe"]
    plain = write_random_model(tmp_path / "plain", kind, settings | WIDE, fused=True)
    source = shutil.copytree(plain, tmp_path / "source")
    config = json.loads((plain / "config.json").read_text())
    packing, pack = PACKINGS["nvfp4"]
    floats = load_file(plain / "model.safetensors")
    packed = dict(floats)
    for name in [key for key in floats if ".experts." in key]:
        experts, rows, columns = floats[name].shape
        parts, make = pack(experts * rows, columns)
        floats[name] = make().view(experts, rows, -1)
        packed[name] = parts["weight"].view(experts, rows, -1)
        packed[name + "_weight_scale"] = parts["weight_scale"].view(experts, rows, -1)
        packed[name + "_weight_scale_2"] = parts["weight_scale_2"]
    save(source, config | {"quantization_config": packing}, packed)
    ids = judges.krun_tokens(source, PROMPT)
    expected = judges.transformers_logits(save(plain, config, floats), ids)
    for mix in ("Q8_0", "native"):
        converted = judges.quantize(source, tmp_path / f"{mix}.gguf", mix)
        run(KCONV, "verify", converted, "--source", source)
        tensors = judges.gguf_tensors(converted)
        for role in ("gate", "up", "down"):
            assert tensors[f"blk.0.ffn_{role}_exps.weight"].tensor_type.name == "NVFP4"
    for model in (source, converted):
        assert np.abs(judges.krun_logits(model, ids) - expected).max() < 1e-3


def test_stacks_of_fp8_experts_keep_a_scale_for_each(tmp_path):
    kind, settings = CASES["qwen3-moe"]
    plain = write_random_model(tmp_path / "plain", kind, settings | WIDE, fused=True)
    source = shutil.copytree(plain, tmp_path / "source")
    config = json.loads((plain / "config.json").read_text())
    floats = load_file(plain / "model.safetensors")
    packed = dict(floats)
    for name in [key for key in floats if ".experts." in key]:
        scales = floats[name].float().abs().amax((1, 2), keepdim=True) / 448
        packed[name] = (floats[name] / scales).to(torch.float8_e4m3fn)
        packed[name + "_scale_inv"] = scales
        floats[name] = packed[name].float() * scales
    save(source, config | {"quantization_config": {"quant_method": "fp8"}}, packed)
    converted = tmp_path / "native.gguf"
    report = run_json(KCONV, "quantize", source, converted)
    assert {t["type"] for t in report["tensors"] if t["name"].endswith("_exps.weight")} == {
        "F8_E4M3"
    }
    ids = judges.krun_tokens(source, PROMPT)
    expected = judges.transformers_logits(save(plain, config, floats), ids)
    assert np.abs(judges.krun_logits(converted, ids) - expected).max() < 1e-3


def save_with_fp8_experts(source, tensors, target=r"re:.*experts\..*_proj"):
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    settings["format"] = "float-quantized"
    settings["config_groups"] = {"g": {"targets": [target], "weights": weights}}
    config = json.loads((source / "config.json").read_text())
    save(source, config | {"quantization_config": settings}, tensors)


@pytest.mark.parametrize("model_type", ["llama4_text", "llama4"])
def test_llama_4_with_a_module_for_each_expert_loads_once_unpacked(model_type, tmp_path):
    text = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "pad_token_id": 0}
    text |= {"intermediate_size_mlp": 32, "num_hidden_layers": 2, "num_local_experts": 12}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    text |= {"initializer_range": 0.2}
    vision = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "vision_output_dim": 32}
    vision |= {"projector_input_dim": 32, "projector_output_dim": 32}
    loader, sizes = AutoModelForCausalLM, text
    if model_type == "llama4":
        loader, sizes = AutoModelForImageTextToText, {"text_config": text, "vision_config": vision}
    source = tmp_path / "source"
    loader.from_config(AutoConfig.for_model(model_type, **sizes)).save_pretrained(source)
    tensors = load_file(source / "model.safetensors")
    for stack in [name for name in tensors if ".experts." in name]:
        prefix, roles = stack.removesuffix("_proj").rsplit(".", 1)
        for expert, joined in enumerate(tensors.pop(stack)):
            for role, matrix in zip(roles.split("_"), joined.T.split(96), strict=True):
                name = f"{prefix}.{expert}.{role}_proj.weight"
                tensors[name] = matrix.clone()
                # Maverick's FP8 release leaves some layers' experts as floats.
                if ".layers.1." in name:
                    scales = tensors[name + "_scale"] = matrix.abs().amax(1, keepdim=True) / 400
                    tensors[name] = (matrix / scales).to(torch.float8_e4m3fn)
    save_with_fp8_experts(source, tensors, r"re:.*\.1\..*experts\..*_proj")

    dequantized(source, "--dtype", "f32")
    run(KCONV, "verify", tmp_path / "out", "--source", source)
    ids = torch.arange(1, 100)[None]
    expected, found = (loader.from_pretrained(path)(ids) for path in (source, tmp_path / "out"))
    assert (found.logits - expected.logits).abs().max() < 1e-3


def write_single_experts(source, model_type, width=48, module="experts"):
    """Gives the model, whose stacks hold what the FP8 codes of its single experts stand for."""
    sizes = {"vocab_size": 128, "hidden_size": 64, "pad_token_id": 0, "num_hidden_layers": 2}
    sizes |= {"intermediate_size": width, "moe_intermediate_size": width}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    counts = {"gemma4_text": "num_experts", "mistral4": "n_routed_experts"}
    counts |= {"zaya": "num_experts", "inkling_text": "n_routed_experts"}
    sizes[counts.get(model_type, "num_local_experts")] = 12
    loader = AutoModelForCausalLM
    if model_type == "gemma4_text":
        sizes |= {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
    if model_type == "zaya":
        sizes["num_experts_per_tok"] = 1
    if model_type == "mistral4":
        loader = AutoModelForPreTraining
    if model_type == "granitemoehybrid":
        sizes |= {"layer_types": ["attention"] * 2}
    if model_type == "qwen3_vl_moe":
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
        vision |= {"out_hidden_size": 64, "deepstack_visual_indexes": [0]}
        loader, sizes = AutoModelForImageTextToText, {"text_config": sizes, "vision_config": vision}
    model = loader.from_config(AutoConfig.for_model(model_type, **sizes))
    model.save_pretrained(source, save_original_format=False)
    tensors = load_file(source / "model.safetensors")
    for stack in [name for name in tensors if re.search(r"\.experts\..*_proj$", name)]:
        prefix, roles = stack.removesuffix("_proj").split(".experts.")
        roles = roles.split("_")
        del tensors[stack]
        for expert, joined in enumerate(model.state_dict()[stack]):
            for role, matrix in zip(roles, joined.chunk(len(roles)), strict=True):
                name = f"{prefix}.{module}.{expert}.{role}_proj.weight"
                scales = tensors[name + "_scale"] = matrix.abs().amax(1, keepdim=True) / 400
                tensors[name] = (matrix / scales).to(torch.float8_e4m3fn)
                matrix.copy_(tensors[name].float() * scales)
    save_with_fp8_experts(source, tensors)
    return model


@pytest.mark.parametrize(
    ("model_type", "width", "module"),
    [
        ("gemma4_text", 48, "experts"),
        ("gemma4_text", 48, "moe.experts"),
        ("granitemoe", 48, "experts"),
        ("granitemoehybrid", 48, "experts"),
        ("granitemoeshared", 48, "experts"),
        ("granitemoe_swa", 48, "experts"),
        ("inkling_text", 48, "experts"),
        ("minimax_m2", 48, "experts"),
        ("minimax_m3_vl_text", 48, "experts"),
        ("mistral4", 48, "experts"),
        ("mixtral", 48, "experts"),
        ("phimoe", 48, "experts"),
        ("qwen3_vl_moe", 48, "experts"),
        ("qwen3_vl_moe", 32, "experts"),
        ("zaya", 48, "experts"),
    ],
)
def test_single_experts_become_the_stacks_that_load(model_type, width, module, tmp_path):
    model = write_single_experts(tmp_path / "source", model_type, width, module)
    dequantized(tmp_path / "source", "--dtype", "f32")
    run(KCONV, "verify", tmp_path / "out", "--source", tmp_path / "source")
    found = type(model).from_pretrained(tmp_path / "out").state_dict()
    for name, expected in model.state_dict().items():
        assert torch.equal(found[name], expected), name


@pytest.mark.parametrize(
    ("model_type", "count", "words"),
    [
        ("granitemoe", 13, 'experts.12.gate_proj.weight", which is missing'),
        ("granitemoe", 11, 'has no place for "model.layers.0.block_sparse_moe.experts.11.'),
        ("gpt_oss", 12, "in a form that would have to become a stack"),
    ],
)
def test_single_experts_that_make_no_stack_are_refused(model_type, count, words, tmp_path):
    source = tmp_path / "source"
    write_single_experts(source, model_type)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"num_local_experts": count}))
    assert words in run(KCONV, "dequant", source, tmp_path / "out", status=3).stderr


def test_single_experts_under_other_names_are_refused(tmp_path):
    source = tmp_path / "source"
    write_single_experts(source, "qwen3_vl_moe")
    tensors = load_file(source / "model.safetensors")
    pattern = re.compile(r"experts\.(\d+)\.(\w+)")
    renamed = {pattern.sub(r"experts.\2.\1", name): t.clone() for name, t in tensors.items()}
    save_with_fp8_experts(source, renamed)
    assert "down_proj.0.weight" in run(KCONV, "dequant", source, tmp_path / "out", status=3).stderr


@pytest.mark.parametrize("model_type", ["granitemoe", "mixtral"])
def test_unpacked_single_experts_that_would_not_load_fail_verify(model_type, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    model = write_single_experts(source, model_type)
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith(".weight_scale")]:
        weight = name.removesuffix("_scale")
        tensors[weight] = tensors[weight].float() * tensors.pop(name)
    save(out, model.config.to_dict(), tensors)
    _, loading = type(model).from_pretrained(out, output_loading_info=True)
    assert any(".experts." in name for name in loading["missing_keys"])
    verdict = run(KCONV, "verify", out, "--source", source, status=1)
    assert ".experts." in verdict.stdout + verdict.stderr
