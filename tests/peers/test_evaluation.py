"""perplexity, compare and imatrix, beside llama-perplexity, llama-imatrix and transformers."""

import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

import synthetic
from answers import cached
from ggufs import LLAMA_QUANTIZE, llama_imatrix
from judges import (
    gguf_tensors,
    krun_logits,
    krun_tokens,
    llama_cpp_text,
    quantize,
    transformers_logits,
)
from programs import KCONV, KRUN, PEERS, measure, run, run_json

SCRIBE = synthetic.DATA / "scribe"
# Every Debian and Ubuntu has it.
TEXT = Path("/usr/share/common-licenses/GPL-3")
CHUNKS = ["-f", TEXT, "--chunks", 4]
# Leaves llama.cpp's GELU, from a table of F16 values, as the only rounding that krun lacks.
EXACT = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]


@pytest.fixture(scope="module", params=["gpt2", "scribe"])
def source(request):
    return SCRIBE if request.param == "scribe" else request.getfixturevalue("gpt2")


@pytest.fixture(scope="module")
def f32(source, tmp_path_factory):
    return quantize(source, tmp_path_factory.mktemp("f32") / "f32.gguf", "F32")


def llama_perplexity(model, *flags):
    result = run(PEERS / "bin/llama-perplexity", "-m", model, "--no-warmup", *flags)
    return result.stdout + result.stderr


def figures(label, output):
    """The numbers after the label, on its line."""
    return [float(x) for x in re.findall(r"-?\d+\.\d+", re.search(label + "(.*)", output)[1])]


def test_perplexity_is_that_of_llama_perplexity(f32):
    value, error = figures("Final estimate", cached(llama_perplexity)(f32, *CHUNKS))
    ours = run_json(KRUN, "perplexity", "-m", f32, *CHUNKS)
    assert ours["perplexity"] == pytest.approx(value, rel=1e-3)
    assert ours["perplexity_error"] == pytest.approx(error, rel=2e-3)


def test_divergence_is_that_of_llama_perplexity(tmp_path):
    """Both get the quantized values as F32, since llama.cpp would round the inputs of blocks."""
    base = quantize(SCRIBE, tmp_path / "base.gguf", "F32")
    model = quantize(
        quantize(SCRIBE, tmp_path / "q3.gguf", "Q3_K_S"),
        tmp_path / "model.gguf",
        "F32",
        "--allow-requantize",
    )
    saved = ["--kl-divergence-base", tmp_path / "logits"]
    llama_perplexity(base, *CHUNKS, *EXACT, *saved)
    theirs = llama_perplexity(model, *EXACT, *saved, "--kl-divergence")
    ours = run_json(KRUN, "compare", "-m", tmp_path / "q3.gguf", "--base", SCRIBE, *CHUNKS)
    assert [ours["kl_mean"], ours["kl_error"]] == pytest.approx(figures("Mean +KLD", theirs), 5e-3)
    assert [ours["kl_p99"]] == pytest.approx(figures(r"99\.0% +KLD", theirs), 5e-3)
    assert 100 * ours["top_token_agreement"] == pytest.approx(
        figures("Same top p:", theirs)[0], abs=0.2
    )
    assert ours["perplexity"] == pytest.approx(figures(r"Mean PPL\(Q\) ", theirs)[0], 1e-3)


def test_imatrix_is_that_of_llama_imatrix(source, f32, tmp_path):
    paths = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    run(KRUN, "imatrix", "-m", source, *CHUNKS, "-o", paths[0])
    llama_imatrix(f32, paths[1], *CHUNKS, *EXACT, "--no-ppl")
    ours, theirs = map(gguf_tensors, paths)
    # llama-quantize reads none of the other statistics.
    theirs = {name: t for name, t in theirs.items() if name.endswith((".in_sum2", ".counts"))}
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert ours[name].data.shape == tensor.data.shape, name
        assert np.abs(ours[name].data / tensor.data - 1).max() < 0.01, name
    for key in ("general.type", "imatrix.chunk_count", "imatrix.chunk_size"):
        assert len({gguf.GGUFReader(path).get_field(key).contents() for path in paths}) == 1

    result = run(LLAMA_QUANTIZE, "--imatrix", paths[0], f32, tmp_path / "q.gguf", "Q4_0")
    assert f"loaded {len(ours) // 2} importance matrix entries" in result.stdout + result.stderr


def test_imatrix_of_a_model_ten_times_its_memory(tmp_path):
    """Two layers of 220 of Kimi K2's experts, of which the tokens reach more than half."""
    sizes = {"hidden_size": 7168, "moe_intermediate_size": 2048, "n_routed_experts": 220}
    sizes |= {"num_hidden_layers": 2, "first_k_dense_replace": 0, "num_experts_per_tok": 2}
    source = synthetic.write_k2(tmp_path / "k2", **sizes)
    try:
        assert sum(path.stat().st_size for path in source.glob("*.safetensors")) > 10 * 2**30
        command = [KRUN, "imatrix", "-m", source, "-f", TEXT, "-c", 128, "--chunks", 6, "--json"]
        limited = measure(*command, "-o", tmp_path / "limited", "--max-memory", "1GiB")
        run(*command, "-o", tmp_path / "free", "--max-memory", "1TiB")
    finally:
        shutil.rmtree(source)
    assert json.loads(limited.output)["unreached_experts"] < 220
    assert limited.peak_bytes < 2**30
    assert (tmp_path / "limited").read_bytes() == (tmp_path / "free").read_bytes()


@pytest.mark.parametrize("command", ["perplexity", "compare", "imatrix"])
def test_the_least_memory_holds_and_changes_no_result(command, gpt2, tmp_path):
    extra = {"compare": ["--base", gpt2], "imatrix": ["-o", tmp_path / "out", "--force"]}
    words = [KRUN, command, "-m", gpt2, "-f", TEXT, "-c", 128, "--chunks", 3, "--json"]
    words += extra.get(command, [])
    least = re.search(r"(\d+)MiB", run(*words, "--max-memory", "1MiB", status=2).stderr)
    limited = measure(*words, "--max-memory", least[0])
    assert limited.peak_bytes < int(least[1]) * 2**20
    assert json.loads(limited.output) | {"batches": 1} == json.loads(run(*words).stdout)


def test_a_text_larger_than_the_memory_limit(tmp_path):
    text = TEXT.read_bytes()
    with open(tmp_path / "large.txt", "wb") as large:
        for _ in range(200 * 2**20 // len(text)):
            large.write(text)
    words = [KRUN, "imatrix", "-m", SCRIBE, "-c", 256, "--chunks", 4, "--max-memory", "128MiB"]
    limited = measure(*words, "-f", tmp_path / "large.txt", "-o", tmp_path / "large.gguf")
    assert limited.peak_bytes < 128 * 2**20
    (tmp_path / "large.txt").write_bytes(text)
    run(*words, "-f", tmp_path / "large.txt", "-o", tmp_path / "small.gguf")
    assert (tmp_path / "large.gguf").read_bytes() == (tmp_path / "small.gguf").read_bytes()


def test_the_bundled_model_runs_alike_in_transformers_and_llama_cpp(tmp_path):
    prompt = "In those days the king"
    run(KCONV, "dequant", SCRIBE, tmp_path / "plain", "--dtype", "f32")
    ids = krun_tokens(SCRIBE, prompt * 8)
    assert (
        np.abs(krun_logits(SCRIBE, ids) - transformers_logits(tmp_path / "plain", ids)).max() < 1e-3
    )
    theirs = llama_cpp_text(quantize(SCRIBE, tmp_path / "f32.gguf", "F32"), prompt, 24, *EXACT)
    assert (
        run(KRUN, "-m", SCRIBE, "-p", prompt, "-n", 24, "--exact").stdout.strip() == theirs.strip()
    )
