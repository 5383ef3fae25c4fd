"""verify on what llama.cpp and the hub's own client wrote."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import LlamaTokenizer

import vocabularies
from ggufs import llama_imatrix, llama_quantize
from judges import gguf_tensors, quantize
from programs import KCONV, PEER_FILES, PEERS, run, run_json
from synthetic import DATA
from test_architectures import CASES, write_random_model

SCRIBE = DATA / "scribe"


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def flagged(artifact, source):
    problems = run_json(KCONV, "verify", artifact, "--source", source, status=1)["problems"]
    return [(problem["kind"], problem["tensor"]) for problem in problems]


def check_foreign(path, source, victim):
    verdict = run_json(KCONV, "verify", path, "--source", source)
    assert verdict["complete"] and not verdict["warnings"]
    tensor = gguf_tensors(path)[victim]
    rows = tensor.data.view("u1").reshape(-1, tensor.data.shape[-1] * tensor.data.itemsize)
    first, second = rows[10].tobytes(), rows[11].tobytes()
    for damage in (second + first, first + bytes(len(second))):
        overwrite(path, tensor.data_offset + 10 * len(first), damage)
        assert flagged(path, source) == [("large_error", victim)]


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scribe")
    plain = quantize(SCRIBE, folder / "f32.gguf", "F32")
    text = ("-f", "/usr/share/common-licenses/GPL-3", "-c", 128, "--chunks", 8)
    return plain, llama_imatrix(plain, folder / "imatrix.gguf", *text)


PLAIN_MIXES = "BF16 F16 Q8_0 Q6_K Q5_1 Q5_0 Q5_K_M Q4_1 Q4_0 Q4_K_S IQ4_NL Q3_K_S Q2_K TQ1_0 TQ2_0"
CALIBRATED_MIXES = "Q6_K Q5_1 Q4_1 Q4_0 Q4_K_S IQ4_XS Q3_K_S IQ3_XXS Q2_K IQ2_XXS IQ1_S"


@pytest.mark.parametrize(
    ("mix", "is_calibrated"),
    [(mix, False) for mix in PLAIN_MIXES.split()]
    + [(mix, True) for mix in CALIBRATED_MIXES.split()],
)
def test_llama_quantize_passes_until_a_row_is_damaged(calibrated, mix, is_calibrated, tmp_path):
    flags = ["--imatrix", calibrated[1]] if is_calibrated else []
    llama_quantize(calibrated[0], tmp_path / "q.gguf", mix, *flags)
    check_foreign(tmp_path / "q.gguf", SCRIBE, "blk.1.ffn_up_exps.weight")


def test_the_keys_and_tensors_of_llama_cpps_converter_pass(tmp_path):
    names = ["llama3", "mixtral", "qwen2-yarn", "qwen3-yarn", "qwen3-moe", "groups", "v2-lite"]
    names += ["yarn", "untruncated"]
    sources = [write_random_model(tmp_path / name / "source", *CASES[name]) for name in names]
    run(sys.executable, Path(__file__).with_name("their_converter.py"), "--fuse-qkv", *sources)
    for source in sources:
        theirs = source.with_name("theirs.gguf")
        problems = run_json(KCONV, "verify", theirs, "--source", source, status=1)["problems"]
        # These were written without a vocabulary.
        keys = [problem["key"] for problem in problems]
        keys = [key for key in keys if "tokenizer." not in key and "vocab_size" not in key]
        # transformers saves no scoring_func, and the converter then leaves V3 a softmax. It leaves
        # out a null rank, without which llama.cpp loads only a model as deep as V2 Lite.
        faults = {"groups": ["expert_gating_func"]}.get(source.parent.name, [])
        if json.loads((source / "config.json").read_text()).get("q_lora_rank", 0) is None:
            faults.append("attention.q_lora_rank")
        assert keys == [f"deepseek2.{key}" for key in faults]


def test_a_sentencepiece_model_may_be_saved_as_its_merges(tmp_path):
    source = vocabularies.mistral(tmp_path / "source", legacy=False)
    by_score = vocabularies.from_pieces(source, legacy=False, add_bos_token=True)
    # This one ranks Mistral's runs of spaces first, and so cuts texts otherwise.
    by_id = LlamaTokenizer.from_pretrained(source, add_bos_token=True)
    for name, tokenizer, status in (("by-score", by_score, 0), ("by-id", by_id, 1)):
        saved = vocabularies.carrier(tmp_path / name, 32832)
        tokenizer.save_pretrained(saved)
        verdict = run_json(KCONV, "verify", saved, "--source", source, "--sample", 1, status=status)
        keys = [problem["key"] for problem in verdict["problems"]]
        assert ("tokenizer.ggml.scores" in keys) == (status == 1)


def test_llama_cpps_converter_passes_on_a_real_model(smollm, tmp_path):
    theirs = tmp_path / "theirs.gguf"
    converter = PEER_FILES / "convert_hf_to_gguf.py"
    run(sys.executable, converter, smollm, "--outtype", "q8_0", "--outfile", theirs)
    assert run_json(KCONV, "verify", theirs, "--source", smollm)["complete"]


def test_the_same_holds_on_real_models(real_model, tmp_path):
    plain = quantize(real_model, tmp_path / "f32.gguf", "F32")
    llama_quantize(plain, tmp_path / "q.gguf", "Q3_K_M")
    check_foreign(tmp_path / "q.gguf", real_model, "blk.7.ffn_down.weight")


@pytest.mark.parametrize("layout", ["local_dir", "cache_dir"])
def test_the_printed_command_mends_a_download(layout, tmp_path):
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    wanted = ["config.json", "vocab.txt", "1_Pooling/*", "model.safetensors"]
    folder = snapshot_download(repository, allow_patterns=wanted, **{layout: tmp_path / "a b"})

    def mend():
        verdict = run_json(KCONV, "verify", folder, "--checksums", status=1)
        command = verdict["download_command"].replace("OWNER/MODEL", repository)
        program, *words = shlex.split(command)
        run(shutil.which(program, path=PEERS / "bin"), *words)
        run(KCONV, "verify", folder, "--checksums")
        return [problem["kind"] for problem in verdict["problems"]]

    # The filter left out the tokenizer's settings and the list of modules.
    assert set(mend()) == {"missing"}
    overwrite(os.path.join(folder, "model.safetensors"), 50_000_000, bytes(4096))
    overwrite(os.path.join(folder, "vocab.txt"), 1000, b"?")
    run(KCONV, "verify", folder)
    assert mend() == ["bad_checksum"] * 2
