"""Packed weights that a conversion transposes or rescales keep their codes."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import load_file

import judges
from packers import save
from programs import KCONV, run_json
from test_architectures import CASES, PROMPT, write_random_model


def with_one_scale(plain, pattern, bits):
    """Packs the weights that match as they lie, and rounds the plain model's alike."""
    source = shutil.copytree(plain, plain.parent / "source")
    config = json.loads((plain / "config.json").read_text())
    floats = load_file(plain / "model.safetensors")
    packed = dict(floats)
    for name in [key for key in floats if re.search(pattern + r"\.weight", key)]:
        weight = packed.pop(name)
        scale = (weight.abs().max() / (448 if bits == 8 else 2 ** (bits - 1) - 1)).half().float()
        if bits == 8:
            codes = packed[name] = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        else:
            codes = (weight / scale).round().to(torch.int8)
            packed[name + "_packed"] = pack_to_int32(codes, bits)
            packed[name + "_shape"] = torch.tensor(weight.shape)
        packed[name + "_scale"] = scale.reshape(1)
        floats[name] = codes.float() * scale
    kind, layout = ("float", "float-quantized") if bits == 8 else ("int", "pack-quantized")
    scheme = {"num_bits": bits, "type": kind, "symmetric": True, "strategy": "tensor"}
    settings = {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"all": {"targets": [f"re:.*{pattern}"], "weights": scheme}},
    }
    save(plain, config, floats)
    return save(source, config | {"quantization_config": settings}, packed)


def expect_exact(plain, source, mix, name, kind):
    ours = judges.quantize(source, plain.parent / "ours.gguf", mix)
    planned = run_json(KCONV, "quantize", source, ours, "--type", mix, "--dry-run")["tensors"]
    assert [tensor["type"] for tensor in planned if tensor["name"] == name] == [kind]
    ids = judges.krun_tokens(source, PROMPT)
    native = judges.quantize(source, plain.parent / "native.gguf", "native")
    assert (
        np.abs(judges.krun_logits(native, ids) - judges.transformers_logits(plain, ids)).max()
        < 1e-3
    )
    if kind != "F8_E4M3":
        found = judges.gguf_tensors(ours)[name]
        floats = judges.gguf_tensors(judges.quantize(plain, plain.parent / "f32.gguf", "F32"))
        assert np.array_equal(
            gguf.quants.dequantize(found.data, found.tensor_type), floats[name].data
        )


@pytest.mark.parametrize(
    ("bits", "mix", "kind", "divides"),
    [(4, "Q8_0", "Q4_0", True), (3, "Q3_K_S", "Q3_K", True), (8, "Q8_0", "F8_E4M3", False)],
)
def test_gpt2s_layers(bits, mix, kind, divides, tmp_path):
    settings = {
        "hidden_size": 256,
        "num_hidden_layers": 2,
        "scale_attn_by_inverse_layer_idx": divides,
    }
    plain = write_random_model(tmp_path / "plain", "gpt2", settings)
    expect_exact(plain, with_one_scale(plain, r"\.c_\w+", bits), mix, "blk.1.attn_qkv.weight", kind)


def test_latent_attentions_keys(tmp_path):
    settings = next(each for kind, each in CASES.values() if kind == "deepseek_v3")
    plain = write_random_model(
        tmp_path / "plain", "deepseek_v3", settings | {"qk_nope_head_dim": 64}
    )
    source = with_one_scale(plain, "kv_b_proj", 4)
    expect_exact(plain, source, "Q8_0", "blk.0.attn_k_b.weight", "Q4_0")
