"""Kimi K2 and K3 at their real sizes, with holes for weights."""

import base64
import hashlib
import json
import math
import shutil

import pytest
import tiktoken

import synthetic
from judges import krun_tokens
from programs import KCONV, KRUN, measure, run, run_json

# One at a time, since they fill the memory and the disk.
pytestmark = pytest.mark.xdist_group("large")

# From Kimi's tokenization_kimi.py.
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{CONTRACTION}|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


# The first is pinned by deltafin, and the second is from ds4's k3_spine_to_gguf.py.
K3_INVENTORY_SHA256 = "b287e9659afbfd361b1485721a6703a5bc55bb8399ed074a1e5a29803958b425"
K3_HEADER_SHA256 = "f5d0ceb891c3974a9882696160190645ff8086181568e1d4aa20c5e75de6d6e2"


@pytest.fixture(scope="module")
def k2(tmp_path_factory):
    return synthetic.write_k2(tmp_path_factory.mktemp("k2") / "k2", True, **synthetic.K2_TRUE_SIZE)


@pytest.fixture(scope="module")
def k3(tmp_path_factory):
    return synthetic.write_true_k3(tmp_path_factory.mktemp("k3") / "k3")


# llama-quantize's sizes, and the bits by which its stacks of experts exceed the 4.5 of a repack.
@pytest.mark.parametrize(
    ("mix", "mebibytes", "excess_bits"),
    [("Q8_0", 1040503, 180 * 4), ("Q4_K_M", 591803, 29 * 2.0625), ("Q4_0", 551442, 0)],
)
def test_k2_plans_have_the_sizes_of_llama_quantize(k2, mix, mebibytes, excess_bits, tmp_path):
    mebibytes -= excess_bits / 8 * 384 * 7168 * 2048 / 2**20
    plan = run_json(KCONV, "quantize", k2, tmp_path / "k2.gguf", "--type", mix, "--dry-run")
    assert plan["parameters"] == 1_026_408_232_448
    assert sum(row["tensors"] for row in plan["types"]) == 1096
    assert math.isclose(sum(row["bytes"] for row in plan["types"]) / 2**20, mebibytes, abs_tol=1)
    assert max(file["bytes"] for file in plan["files"]) <= 48e9


@pytest.mark.parametrize("command", ["dequant", "quantize", "extract"])
def test_k3_plans_fit_the_default_memory(k3, command, tmp_path):
    result = measure(KCONV, command, k3, tmp_path / "out", "--dry-run", "--json")
    plan = json.loads(result.output)
    assert result.peak_bytes < plan["minimum_memory_bytes"] < 2**30
    if command == "extract":
        experts = [file["bytes"] for file in plan["files"] if file["path"].endswith(".bin")]
        assert (len(experts), sum(experts)) == (82_432, 1_446_456_066_048)
        types = {row["type"]: (row["tensors"], row["bytes"]) for row in plan["types"]}
        assert (types["F32"], types["Q8_0"]) == ((1299, 2_425_580_544), (1161, 59_645_831_168))


@pytest.mark.parametrize(
    ("command", "mebibytes"), [("dequant", 64), ("extract", 350), ("krun", 128)]
)
def test_k3_is_refused_within_a_limit_that_is_too_low(k3, command, mebibytes, tmp_path):
    words = [KCONV, command, k3, tmp_path / "out", "--dry-run"]
    if command == "krun":
        words = [KRUN, "perplexity", "-m", k3]
    refusal = run("/usr/bin/time", "-f", "%M", *words, "--max-memory", f"{mebibytes}MiB", status=2)
    assert "--max-memory" in refusal.stderr
    assert int(refusal.stderr.split()[-1]) < mebibytes * 1024


def test_k3_is_written_within_the_least_memory_that_kconv_names(k3, tmp_path):
    command = [KCONV, "extract", k3, tmp_path / "out", "--layers", "7", "--expert-range", "0-39"]
    least = run_json(*command, "--dry-run")["minimum_memory_bytes"]
    assert measure(*command, "--max-memory", least, "--threads", 64).peak_bytes < least
    report = run_json(KCONV, "verify", tmp_path / "out", "--preset", "kimi-k3", status=1)
    assert len(report["problems"]) == 82_432 - 40


def test_k3s_real_headers_give_the_published_hashes(kimi_files, tmp_path):
    source = synthetic.write_k3(tmp_path / "k3", True, kimi_files / "kimi-k3")
    assert sum(path.stat().st_size for path in source.glob("*.safetensors")) == 1_560_936_091_448
    parts = ["--out-meta", tmp_path / "meta", "--out-experts", tmp_path / "experts"]
    few = ["--layers", "92", "--expert-range", "890-895"]
    assert measure(KCONV, "extract", "--src", source, *parts, *few).peak_bytes < 2**30
    inventory = (tmp_path / "meta/tensor_inventory_offsets.json").read_bytes()
    assert hashlib.sha256(inventory).hexdigest() == K3_INVENTORY_SHA256

    resident = tmp_path / "tensors"
    resident.mkdir()
    for name, entry in json.loads(inventory).items():
        if name.startswith("language_model.") and ".experts." not in name:
            with open(resident / name, "wb") as file:
                file.truncate(entry["offsets"][1] - entry["offsets"][0])
    for inputs in (["--src", source], ["--src", resident, "--meta", tmp_path / "meta"]):
        output = ["--out", tmp_path / "spine.gguf", "--primary-experts", "experts"]
        plan = run_json(KCONV, "spine", *inputs, *output, "--dry-run")
        assert (plan["header_bytes"], plan["header_sha256"]) == (2_597_792, K3_HEADER_SHA256)
        assert plan["total_bytes"] == 62_074_009_504
        assert plan["files"][0]["bytes"] == 1_508_530_075_552
        assert plan["minimum_memory_bytes"] < 2**30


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
