"""Every block type against ggml: decoding, error, and running in llama.cpp."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ggml
import ggufs
import judges
from programs import ENCODER_RACE, GGML, KCONV, run, run_json
from test_architectures import write_random_model

ENCODED = [name for name in ggml.BLOCKS if name not in ("NVFP4", "Q1_0", "Q2_0")]


def write_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "llama")
    for name, (blocks, kind) in tensors.items():
        writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType[kind])
    ggufs.finish(writer, holes=False)


def test_decoders_equal_ggmls_on_random_blocks(tmp_path):
    """Enough blocks to meet every entry of every codebook. This ggml has no Q2_0."""
    random, tensors, expected = np.random.default_rng(2), {}, {}
    for kind in ggml.BLOCKS.keys() - {"Q2_0"}:
        blocks, expected[f"{kind}.weight"] = ggml.random_blocks(GGML, kind, 2**19, random)
        tensors[f"{kind}.weight"] = blocks, kind
    write_gguf(tmp_path / "blocks.gguf", tensors)
    judges.quantize(tmp_path / "blocks.gguf", tmp_path / "f32.gguf", "F32", "--allow-requantize")
    ours = judges.gguf_tensors(tmp_path / "f32.gguf")
    for name, values in expected.items():
        assert np.array_equal(ours[name].data.view(np.uint32), values.view(np.uint32)), name


def test_encoders_have_no_more_error_than_ggml(gpt2, tmp_path):
    weights = load_file(gpt2 / "model.safetensors")
    matrices = {}
    for norm, linear in (("h.2.ln_1", "h.2.attn.c_attn"), ("h.7.ln_2", "h.7.mlp.c_fc")):
        matrices[linear] = weights[f"{linear}.weight"].T[::48].copy()
        matrices[f"{linear}.importance"] = weights[f"{norm}.weight"] ** 2
    save_file(matrices, tmp_path / "matrices.safetensors")
    results = json.loads(run(ENCODER_RACE, GGML, tmp_path / "matrices.safetensors", 1).stdout)
    assert sorted(results) == sorted(ENCODED)
    for name, result in results.items():
        assert result["weighted"]["worst_error_ratio"] <= 1, name
        assert result["plain"]["worst_error_ratio"] <= 1, name


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """A random model whose rows are all multiples of 256, and an imatrix for it."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    source = write_random_model(folder / "source", "llama", sizes)
    listing = run_json(KCONV, "quantize", source, folder / "unwritten.gguf", "--dry-run")
    shapes = {tensor["name"]: tensor["shape"] for tensor in listing["tensors"]}
    return source, ggufs.write_imatrix(folder / "imatrix.gguf", shapes)


@pytest.mark.parametrize("kind", ENCODED)
def test_llama_cpp_runs_each_type_as_krun_does(wide_model, kind, tmp_path):
    source, imatrix = wide_model
    flags = ["--imatrix", imatrix, "--tensor-type", f"ffn_(gate|up|down)={kind}"]
    model = judges.quantize(source, tmp_path / "model.gguf", "F32", *flags)
    assert judges.gguf_tensors(model)["blk.0.ffn_down.weight"].tensor_type.name == kind
    theirs = judges.llama_cpp_last_logits(model, "Hello there", "--check-tensors")
    ours = judges.krun_logits(model, judges.krun_tokens(model, "Hello there"))[-1]
    # llama.cpp rounds the activations to 8 bits.
    assert np.linalg.norm(theirs - ours) < 0.04 * np.linalg.norm(ours)
