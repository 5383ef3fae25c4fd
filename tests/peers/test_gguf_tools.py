"""GGUFs in and out, beside llama-quantize, llama-gguf-split and llama-imatrix."""

import gguf
import numpy as np
import pytest

import ggufs
import synthetic
from ggufs import LLAMA_IMATRIX, LLAMA_QUANTIZE, LLAMA_SPLIT, keys_of, tensors_of
from programs import KCONV, PEERS, run, run_json


@pytest.fixture(scope="module")
def k2(tmp_path_factory):
    path = tmp_path_factory.mktemp("k2") / "k2.gguf"
    run(KCONV, "quantize", synthetic.DATA / "kimi-k2", path, "F16")
    return path


@pytest.fixture(scope="module")
def imatrices(k2):
    """Both formats, from so dull a text that some experts get no token."""
    text = k2.with_name("text")
    text.write_text("a " * 40)
    paths = {kind: k2.with_name(f"imatrix.{kind}") for kind in ("gguf", "dat")}
    for kind, path in paths.items():
        few = ["-c", 16, "-b", 16, "--chunks", 1, "--no-ppl", "--output-format", kind]
        run(LLAMA_IMATRIX, "-m", k2, "-f", text, "-o", path, *few)
    return paths


def files_in(folder):
    return {path.name: (keys_of(path), tensors_of(path)) for path in folder.glob("*.gguf")}


def both(tmp_path, ours, theirs, *words):
    """Runs each with OUT in a folder of its own, and gives what they wrote."""
    for side, program in (("ours", ours), ("theirs", theirs)):
        (tmp_path / side).mkdir()
        run(*program, *[str(word).replace("OUT", str(tmp_path / side / "out")) for word in words])
    return files_in(tmp_path / "ours"), files_in(tmp_path / "theirs")


def complete(path):
    words = ["-m", path, "-p", "Hello", "-n", 4, "--temp", 0, "-c", 64, "-no-cnv"]
    return run(PEERS / "bin/llama-completion", *words, "--check-tensors").stdout


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--split --split-max-tensors 7",
        "--split-max-size 4M",
        "--split-max-tensors 20 --no-tensor-first-split",
        "--split-max-size 5M --no-tensor-first-split",
    ],
)
def test_splits_are_those_of_llama_gguf_split(k2, flags, tmp_path):
    ours, theirs = both(tmp_path, [KCONV, "split"], [LLAMA_SPLIT], *flags.split(), k2, "OUT")
    assert ours and ours == theirs


def test_each_merges_the_others_splits(k2, tmp_path):
    flags = ["--split-max-tensors", 20, "--no-tensor-first-split"]
    both(tmp_path, [KCONV, "split"], [LLAMA_SPLIT], *flags, k2, "OUT")
    first = "out-00001-of-00004.gguf"
    run(KCONV, "merge", tmp_path / "theirs" / first, tmp_path / "theirs/out.gguf")
    assert (tmp_path / "theirs/out.gguf").read_bytes() == k2.read_bytes()
    # llama-gguf-split leaves split keys in what it merges.
    run(LLAMA_SPLIT, "--merge", tmp_path / "ours" / first, tmp_path / "merged.gguf")
    run(KCONV, "quantize", tmp_path / "merged.gguf", tmp_path / "copy.gguf", "COPY")
    assert (tmp_path / "copy.gguf").read_bytes() == k2.read_bytes()


def test_llama_cpp_runs_an_edited_first_split(k2, tmp_path):
    run(LLAMA_SPLIT, "--no-tensor-first-split", k2, tmp_path / "k2")
    first = tmp_path / "k2-00001-of-00002.gguf"
    (tmp_path / "template").write_text("{{ messages[0].content }}")
    run(KCONV, "edit", first, "--chat-template-file", tmp_path / "template")
    assert keys_of(first)["tokenizer.chat_template"][1] == "{{ messages[0].content }}"
    assert complete(first) == complete(k2)


def by_name(files):
    return {name: (keys, sorted(tensors)) for name, (keys, tensors) in files.items()}


@pytest.mark.parametrize(
    "words",
    [
        "SRC OUT.gguf COPY",
        "SRC OUT.gguf 7 2",
        "SRC OUT.gguf BF16",
        "--prune-layers 2 SRC OUT.gguf q8_0",
        "--override-kv a=int:7 --override-kv b=float:0.5 --override-kv c=bool:true "
        "--override-kv general.name=str:x=y:z SRC OUT.gguf Q8_0",
        "--keep-split SPLITS OUT.gguf Q8_0",
        "SPLITS OUT.gguf Q8_0",
        "--allow-requantize --pure Q4_K_M OUT.gguf Q8_0",
        "--allow-requantize Q4_K_M OUT.gguf F32",
    ],
)
def test_files_are_those_of_llama_quantize_where_nothing_is_searched(k2, words, tmp_path):
    sources = {"SRC": k2, "SPLITS": tmp_path / "s-00001-of-00003.gguf", "Q4_K_M": tmp_path / "q"}
    if "SPLITS" in words:
        run(LLAMA_SPLIT, "--split-max-tensors", 20, k2, tmp_path / "s")
    if "Q4_K_M" in words:
        run(LLAMA_QUANTIZE, k2, tmp_path / "q", "Q4_K_M")
    words = [sources.get(word, word) for word in words.split()]
    ours, theirs = both(tmp_path, [KCONV, "quantize"], [LLAMA_QUANTIZE], *words)
    assert ours and by_name(ours) == by_name(theirs)


def test_llama_cpp_runs_a_model_without_its_dense_layer(k2, tmp_path):
    run(KCONV, "quantize", "--prune-layers", 0, k2, tmp_path / "pruned.gguf", "Q8_0")
    assert complete(tmp_path / "pruned.gguf").startswith("Hello")
    # llama-quantize renames the tensors here, but fills them from the layers that had those names.
    run(LLAMA_QUANTIZE, k2, tmp_path / "whole.gguf", "Q8_0")
    whole = {name: data for name, _, _, data in tensors_of(tmp_path / "whole.gguf")}
    for name, _, _, data in tensors_of(tmp_path / "pruned.gguf"):
        assert data == whole[name.replace("blk.1.", "blk.2.").replace("blk.0.", "blk.1.")], name


def test_another_alignment_is_read(tmp_path):
    keys, shapes = ggufs.decoder(2, 96, 3, 1, width=40)
    source = ggufs.write_model(tmp_path / "a.gguf", "llama", keys, shapes, False, alignment=4096)
    run(KCONV, "quantize", source, tmp_path / "copy.gguf", "COPY")
    run(KCONV, "split", source, tmp_path / "s")
    for name in ("copy.gguf", "s-00001-of-00001.gguf"):
        assert tensors_of(tmp_path / name) == tensors_of(source)


def mean_squares(path):
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    for name, counts in tensors.items():
        if name.endswith(".counts"):
            stem, counts = name.removesuffix(".counts"), counts.reshape(-1, 1)
            sums = tensors[f"{stem}.in_sum2"].reshape(len(counts), -1).astype(np.float64)
            pooled = sums.sum(0) / counts.sum()
            yield stem, np.where(counts > 0, sums / np.maximum(counts, 1), pooled), counts


@pytest.mark.parametrize("kind", ["gguf", "dat"])
def test_llama_imatrixs_files_give_the_keys_counts_and_errors(k2, imatrices, kind, tmp_path):
    words = ["--imatrix", imatrices[kind], k2]
    report = run_json(KCONV, "quantize", *words, tmp_path / "ours.gguf", "Q4_K_S")
    run(LLAMA_QUANTIZE, *words, tmp_path / "theirs.gguf", "Q4_K_S")
    theirs = keys_of(tmp_path / "theirs.gguf")
    for key in ("quantize.imatrix.file", "quantize.imatrix.dataset"):
        theirs[key] = (theirs[key][0], theirs[key][1].rpartition("/")[2])
    assert keys_of(tmp_path / "ours.gguf") == theirs

    entries = list(mean_squares(imatrices["gguf"]))
    unreached = sum((counts == 0).sum() for name, _, counts in entries if "down_exps" in name)
    assert report["unreached_experts"] == unreached > 0

    means = {name: values for name, values, _ in entries}
    originals = {tensor.name: tensor.data for tensor in gguf.GGUFReader(k2).tensors}
    reported = {tensor["name"]: tensor for tensor in report["tensors"]}
    for tensor in gguf.GGUFReader(tmp_path / "ours.gguf").tensors:
        weights, row = originals[tensor.name].astype(np.float64), reported[tensor.name]
        errors = gguf.dequantize(tensor.data, tensor.tensor_type) - weights
        assert row["error"] == pytest.approx(np.linalg.norm(errors) / np.linalg.norm(weights), 1e-4)
        # The older format has no counts to pool by.
        if row["has_importance"] and (kind == "gguf" or not row["unreached"]):
            importance = means[tensor.name].reshape(*weights.shape[:-2], 1, -1)
            ratio = (importance * errors**2).sum() / (importance * weights**2).sum()
            assert row["weighted_error"] == pytest.approx(np.sqrt(ratio), 1e-4)
    weighed = {name for name, row in reported.items() if row["has_importance"]}
    assert weighed == {name for name in means if "ffn_gate_inp" not in name}
