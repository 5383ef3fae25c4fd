"""A model that git-lfs has checked out, and one among Ollama's blobs."""

import hashlib
import shutil
import subprocess

import pytest

from programs import KCONV, run
from synthetic import DATA

SHARD = "model-00003-of-000004.safetensors"


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


def commit(clone, start, index_version=2):
    for words in (
        start,
        "remote add origin ../nowhere",
        "lfs install --local",
        "lfs track *.safetensors",
        "add .",
        "-c user.name=kconv -c user.email=kconv@example.com commit -qm model",
        f"update-index --index-version {index_version}",
    ):
        subprocess.run(["git", "-C", clone, *words.split()], check=True)


@pytest.mark.parametrize("index_version", [2, 4])
def test_a_damaged_clone_is_refused_with_the_command_that_mends_it(index_version, tmp_path):
    clone = tmp_path / "clone"
    source = shutil.copytree(DATA / "scribe", clone / "model")
    commit(clone, "init -q", index_version)
    config = source / "config.json"
    config.write_bytes(config.read_bytes().replace(b"\n", b"\r\n"))
    run(KCONV, "verify", source, "--checksums")
    (clone / ".cache/huggingface/download").mkdir(parents=True)
    flip_bit(source / SHARD)
    refusal = run(KCONV, "quantize", source, tmp_path / "a.gguf", "--consume-source", status=3)
    assert f"{SHARD}: does not have the hash" in refusal.stderr
    subprocess.run(refusal.stderr.split("otherwise run ")[1], shell=True, check=True)
    run(KCONV, "quantize", source, tmp_path / "a.gguf", "--consume-source")
    run(KCONV, "verify", tmp_path / "a.gguf", "--source", DATA / "scribe")


def test_a_submodule_without_its_objects_is_checked_too(tmp_path):
    source = shutil.copytree(DATA / "scribe", tmp_path / "model")
    commit(source, f"init -q --separate-git-dir {tmp_path / 'git'}")
    shutil.rmtree(tmp_path / "git/lfs")
    (source / "config.json").write_text((source / "config.json").read_text() + " ")
    edited = run(KCONV, "quantize", source, tmp_path / "a.gguf", "--consume-source")
    assert "config.json: does not have the hash" in edited.stderr
    flip_bit(source / SHARD)
    assert SHARD in run(KCONV, "dequant", source, tmp_path / "b", status=3).stderr


def test_a_pointer_is_not_its_file(tmp_path):
    source = shutil.copytree(DATA / "scribe", tmp_path / "model")
    commit(source, "init -q")
    pointer = subprocess.check_output(["git", "-C", source, "show", f"HEAD:{SHARD}"])
    (source / SHARD).write_bytes(pointer)
    assert SHARD in run(KCONV, "verify", source, "--checksums", status=1).stdout


def test_a_damaged_blob_is_refused(tmp_path):
    run(KCONV, "quantize", DATA / "scribe", tmp_path / "a.gguf")
    data = (tmp_path / "a.gguf").read_bytes()
    blob = tmp_path / "blobs" / f"sha256-{hashlib.sha256(data).hexdigest()}"
    blob.parent.mkdir()
    blob.write_bytes(data)
    run(KCONV, "quantize", blob, tmp_path / "b.gguf", "--consume-source")
    flip_bit(blob)
    assert "ollama pull" in run(KCONV, "quantize", blob, tmp_path / "c.gguf", status=3).stderr
