"""Kimi K2 and K3 at their real sizes, with holes for weights."""

import base64
import json
import math
import shutil

import pytest
import tiktoken

import synthetic
from judges import krun_tokens
from programs import KCONV, measure, run, run_json

# From Kimi's tokenization_kimi.py.
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{CONTRACTION}|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture(scope="module")
def k2(tmp_path_factory):
    return synthetic.write_k2(tmp_path_factory.mktemp("k2") / "k2", True, **synthetic.K2_TRUE_SIZE)


@pytest.fixture(scope="module")
def k3(tmp_path_factory):
    return synthetic.write_k3(tmp_path_factory.mktemp("k3") / "k3", True, **synthetic.K3_TRUE_SIZE)


@pytest.mark.parametrize(
    ("mix", "mebibytes"), [("Q8_0", 1040503), ("Q4_K_M", 591803), ("Q4_0", 551442)]
)
def test_k2_plans_have_the_sizes_of_llama_quantize(k2, mix, mebibytes, tmp_path):
    plan = run_json(KCONV, "quantize", k2, tmp_path / "k2.gguf", "--type", mix, "--dry-run")
    assert plan["parameters"] == 1_026_408_232_448
    assert sum(row["tensors"] for row in plan["types"]) == 1096
    assert math.isclose(sum(row["bytes"] for row in plan["types"]) / 2**20, mebibytes, abs_tol=1)
    assert max(file["bytes"] for file in plan["files"]) <= 48e9


@pytest.mark.parametrize("command", ["dequant", "extract"])
def test_k3_plans_fit_the_default_memory(k3, command, tmp_path):
    result = measure(KCONV, command, k3, tmp_path / "out", "--dry-run", "--json")
    plan = json.loads(result.output)
    assert result.peak_bytes < plan["minimum_memory_bytes"] < 2**30
    if command == "extract":
        assert (len(plan["files"]), plan["total_bytes"]) == (82_432, 1_446_456_066_048)


def test_k3_is_written_within_the_least_memory_that_kconv_names(k3, tmp_path):
    command = [KCONV, "extract", k3, tmp_path / "out", "--layers", "7", "--expert-range", "0-39"]
    least = run_json(*command, "--dry-run")["minimum_memory_bytes"]
    assert measure(*command, "--max-memory", least, "--threads", 64).peak_bytes < least
    report = run_json(KCONV, "verify", tmp_path / "out", "--preset", "kimi-k3", status=1)
    assert len(report["problems"]) == 82_432 - 40


@pytest.mark.parametrize("command", [["dequant"], ["quantize", "--type", "Q4_K_M"]])
@pytest.mark.parametrize("spare", [0, 40 * 2**20])
def test_real_weights_are_written_within_the_limit(gpt2, command, spare, tmp_path):
    words = [KCONV, command[0], gpt2, tmp_path / "out", *command[1:], "--threads", 64]
    limit = run_json(*words, "--dry-run")["minimum_memory_bytes"] + spare
    assert measure(*words, "--max-memory", limit).peak_bytes < limit


@pytest.mark.parametrize("model", ["kimi-k2", "kimi-k3"])
def test_presets_agree_with_the_real_configs(kimi_files, model, tmp_path):
    (tmp_path / "L1-E0.bin").write_bytes(b"short")
    by_preset = run(KCONV, "verify", tmp_path, "--preset", model, status=1).stdout
    assert (
        by_preset == run(KCONV, "verify", tmp_path, "--config", kimi_files / model, status=1).stdout
    )


def test_the_real_vocabulary_tokenizes_as_tiktoken_does(kimi_files, tmp_path):
    model = synthetic.write_k2(tmp_path / "k2", vocab_size=163840)
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copyfile(kimi_files / "kimi-k3" / name, model / name)
    lines = (model / "tiktoken.model").read_text().splitlines()
    ranks = {base64.b64decode(line.split()[0]): rank for rank, line in enumerate(lines)}
    theirs = tiktoken.Encoding(
        "kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens={}
    )
    text = (kimi_files / "text/evaluation.txt").read_text()
    text += "你好，世界。an iPhone from McDonald's々〇 हिन्दी e\u0301 ǅ 日本語のテキスト\r\n\u3000 "
    run(KCONV, "quantize", model, tmp_path / "k2.gguf")
    assert krun_tokens(tmp_path / "k2.gguf", text) == theirs.encode(text)
