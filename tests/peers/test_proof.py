"""verify on what llama.cpp and the hub's own client wrote."""

import os
import shlex
import shutil

import pytest
from huggingface_hub import snapshot_download

from ggufs import LLAMA_IMATRIX, LLAMA_QUANTIZE
from judges import gguf_tensors, quantize
from programs import KCONV, PEERS, run, run_json
from synthetic import DATA

SCRIBE = DATA / "scribe"


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def flagged(artifact, source):
    problems = run_json(KCONV, "verify", artifact, "--source", source, status=1)["problems"]
    return [(problem["kind"], problem["tensor"]) for problem in problems]


def check_foreign(path, source, victim):
    assert run_json(KCONV, "verify", path, "--source", source)["compared_pieces"] > 0
    tensor = gguf_tensors(path)[victim]
    overwrite(path, tensor.data_offset + tensor.n_bytes // 2, bytes(int(tensor.n_bytes // 2)))
    assert flagged(path, source) == [("large_error", victim)]


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scribe")
    plain = quantize(SCRIBE, folder / "f32.gguf", "F32")
    text = ("-f", "/usr/share/common-licenses/GPL-3", "-c", 128, "--chunks", 8)
    run(LLAMA_IMATRIX, "-m", plain, *text, "-o", folder / "imatrix.gguf")
    return plain, folder / "imatrix.gguf"


@pytest.mark.parametrize("mix", ["BF16", "Q8_0", "Q5_K_M", "Q4_0", "Q3_K_S", "Q2_K", "IQ1_S"])
def test_llama_quantize_passes_until_half_a_tensor_is_zeroed(calibrated, mix, tmp_path):
    run(LLAMA_QUANTIZE, "--imatrix", calibrated[1], calibrated[0], tmp_path / "q.gguf", mix)
    check_foreign(tmp_path / "q.gguf", SCRIBE, "blk.1.ffn_up_exps.weight")


def test_the_same_holds_on_real_models(real_model, tmp_path):
    plain = quantize(real_model, tmp_path / "f32.gguf", "F32")
    run(LLAMA_QUANTIZE, plain, tmp_path / "q.gguf", "Q3_K_M")
    check_foreign(tmp_path / "q.gguf", real_model, "blk.7.ffn_down.weight")


@pytest.mark.parametrize("layout", ["local_dir", "cache_dir"])
def test_the_printed_command_mends_a_download(layout, tmp_path):
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    wanted = ["config.json", "vocab.txt", "1_Pooling/*", "model.safetensors"]
    folder = snapshot_download(repository, allow_patterns=wanted, **{layout: tmp_path / "a b"})
    assert run_json(KCONV, "verify", folder, "--checksums")["file_count"] == 4

    overwrite(os.path.join(folder, "model.safetensors"), 50_000_000, bytes(4096))
    overwrite(os.path.join(folder, "vocab.txt"), 1000, b"?")
    run(KCONV, "verify", folder)
    verdict = run_json(KCONV, "verify", folder, "--checksums", status=1)
    assert [problem["kind"] for problem in verdict["problems"]] == ["bad_checksum"] * 2
    program, *words = shlex.split(verdict["download_command"].replace("OWNER/MODEL", repository))
    run(shutil.which(program, path=PEERS / "bin"), *words)
    run(KCONV, "verify", folder, "--checksums")
