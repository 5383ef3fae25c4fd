"""Recipes, covariances and fitted models in llama.cpp's own tools."""

import json
import math

import gguf
import numpy as np
import pytest

import synthetic
from ggufs import LLAMA_PERPLEXITY, LLAMA_QUANTIZE, finish, llama_cpp_divergence, their_types
from judges import quantize
from programs import KCONV, KRUN, measure, run, run_json

TEXT = "/usr/share/common-licenses/GPL-3"
HELD_OUT = "/usr/share/common-licenses/GFDL-1.3"


@pytest.fixture(scope="module")
def scribe(tmp_path_factory):
    """In F16, and its statistics."""
    folder = tmp_path_factory.mktemp("scribe")
    source = quantize(synthetic.DATA / "scribe", folder / "f16.gguf", "F16")
    run(KRUN, "imatrix", "-m", source, "-f", TEXT, "--covariance", "-o", folder / "statistics")
    return source, folder / "statistics"


@pytest.mark.parametrize("choice", [["--target-bpw", 2.7], ["--experts", "IQ2_XS"]])
def test_llama_quantize_follows_a_saved_recipe(scribe, choice, tmp_path):
    source, statistics = scribe
    flags = ["--imatrix", statistics, "--save-recipe", tmp_path / "recipe", "--dry-run"]
    plan = run_json(KCONV, "quantize", source, tmp_path / "a.gguf", *choice, *flags)
    flags = ["--imatrix", statistics, "--tensor-type-file", tmp_path / "recipe"]
    ours = {tensor["name"]: tensor["type"] for tensor in plan["tensors"]}
    assert their_types(*flags, source, "Q8_0") == ours


def test_a_fitted_model_beats_llama_quantizes_in_llama_perplexity(scribe, tmp_path):
    source, statistics = scribe
    theirs, ours = tmp_path / "theirs.gguf", tmp_path / "ours.gguf"
    run(LLAMA_QUANTIZE, "--imatrix", statistics, source, theirs, "Q3_K_M")
    size = theirs.stat().st_size
    run(KCONV, "quantize", source, ours, "--imatrix", statistics, "--target-size", size)
    assert 0.99 * size < ours.stat().st_size <= size

    logits = tmp_path / "logits"
    run(
        LLAMA_PERPLEXITY,
        "-m",
        source,
        "-f",
        HELD_OUT,
        "--chunks",
        8,
        "--kl-divergence-base",
        logits,
    )
    assert llama_cpp_divergence(ours, logits) < 0.7 * llama_cpp_divergence(theirs, logits)


def write_k2_statistics(path, stacks):
    """Every token went to a layer's first expert, with inputs that are not correlated."""
    shared = [name for name in stacks if "_down_" not in name]
    inputs = [name.replace("_up_", "_gate_") for name in shared]
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    writer.add_type("imatrix")
    writer.add_array("imatrix.covariance.weights", shared)
    writer.add_array("imatrix.covariance.inputs", inputs)
    writer.add_array("imatrix.covariance.band_columns", [1024] * len(shared))
    shapes = {}
    for name, (experts, _, columns) in stacks.items():
        shapes |= {name + ".in_sum2": [experts, columns], name + ".counts": [experts, 1]}
    for name in inputs:
        shapes |= {name + ".covariance": [1, 7 * 1024 * 528], name + ".covariance_tokens": [1]}
    for name, shape in shapes.items():
        writer.add_tensor_info(name, shape, np.dtype(np.float32), 4 * math.prod(shape))
    finish(writer, holes=True)

    columns = np.arange(1024)
    panels = columns // 32 * 32
    diagonal = panels * (panels + 32) // 2 + columns * 32 + columns % 32
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if tensor.name.endswith(".covariance"):
            tensor.data.reshape(7, -1)[:, diagonal] = 4096
        else:
            tensor.data[0] = 8192 if tensor.name.endswith(".in_sum2") else 4096
    return path


def give_first_experts_scales(checkpoint):
    """Otherwise every weight is 0, and no type is better than another."""
    random = np.random.default_rng(1)
    for shard in checkpoint.glob("*.safetensors"):
        with open(shard, "r+b") as file:
            length = int.from_bytes(file.read(8), "little")
            for name, entry in json.loads(file.read(length)).items():
                if ".experts.0." in name and name.endswith("_scale"):
                    file.seek(8 + length + entry["data_offsets"][0])
                    file.write(random.integers(0x3B00, 0x3C00, entry["shape"], np.uint16))


def test_k2_is_fitted_to_245_gb_within_the_memory_limit(tmp_path):
    k2 = synthetic.write_k2(tmp_path / "k2", True, **synthetic.K2_TRUE_SIZE)
    give_first_experts_scales(k2)
    words = [KCONV, "quantize", k2, tmp_path / "k2.gguf", "--dry-run"]
    stacks = {t["name"]: t["shape"] for t in run_json(*words)["tensors"] if "_exps" in t["name"]}
    words += ["--imatrix", write_k2_statistics(tmp_path / "statistics", stacks)]
    result = measure(*words, "--target-size", "245G", "--threads", 64, "--json")
    plan = json.loads(result.output)
    assert 0.99 * 245e9 < plan["total_bytes"] <= 245e9
    assert sum(tensor["is_compensated"] for tensor in plan["tensors"]) == 120
    assert result.peak_bytes < plan["minimum_memory_bytes"] < 2**30
