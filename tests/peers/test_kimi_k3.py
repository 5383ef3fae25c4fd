"""Kimi K3 against ds4's tools, its real vocabulary and llama.cpp, and at its true width."""

import hashlib
import json
import shutil
import struct

import gguf
import jinja2
import numpy as np
import pytest
from safetensors.numpy import load_file

import synthetic
from judges import gguf_tensors, krun_logits, krun_tokens, quantize
from programs import KCONV, run

TINY = synthetic.DATA / "kimi-k3"
GOLDEN = load_file(TINY / "golden.safetensors")
IDS = GOLDEN["input_ids"].tolist()

# From tiktoken, on Moonshot's vocabulary.
TOKENS = {
    "The capital of France is": "1008 10484 318 15383 387",
    "The three main financial statements are": "1008 3499 2777 6811 18574 554",
    "Hello\n\nworld  ": "19180 382 23617 256",
    "I'M we're they'LL 1234567": "40 103645 13810 1129 6 5847 220 6694 12972 22",
    "你好，世界！漢字": "33845 378 2243 856 1435 95 1855",
    "Привет — café naïve": "159025 63694 4275 70591 7915 44187 367",
    "Tabs\tand\r\nlines\u00a0end": "46154 58443 462 11541 5406 517",
    " \x1c a": "220 216 261",
    "a <|": "64 22652",
    "<|open|>message<|sep|>Hi[BOS]": "163587 2778 163589 18699 163584",
}


def overlaid(folder, *layers):
    folder.mkdir()
    for layer in layers:
        for file in filter(lambda path: path.is_file(), layer.iterdir()):
            shutil.copyfile(file, folder / file.name)
    return folder


def test_every_file_has_the_reference_tools_hash(kimi_files, tmp_path, monkeypatch):
    tiny = kimi_files / "kimi-k3/tiny"
    k31 = overlaid(tmp_path / "k31", tiny / "checkpoint", tiny / "k31-overlay")
    monkeypatch.chdir(tmp_path)
    parts = ["--out-experts", "experts", "--out-resident", "resident", "--out-meta", "meta"]
    run(KCONV, "extract", "--src", tiny / "checkpoint", *parts, "--workers", 1)
    spine = ["spine", "--meta", "meta", "--src", "resident/tensors", "--primary-experts", "experts"]
    run(KCONV, *spine, "--name", "Kimi K3 tiny", "--out", "k3-spine.gguf")
    run(KCONV, *spine, "--name", "Kimi K3 tiny", "--out", "k3-spine-compact.gguf", "--compact")
    run(KCONV, "extract", "--src", k31, "--out-indexer", "k31-indexer")
    shutil.rmtree(k31)

    lines = (tiny / "expected/SHA256SUMS").read_text().splitlines()
    written = [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".kconv"]
    assert {
        str(path.relative_to(tmp_path)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in written
    } == {name: digest for digest, name in map(str.split, lines)}
    run(KCONV, "verify", ".", "--checksums")
    theirs = [tiny / "expected/k3-spine-compact.gguf", IDS, "--experts", "experts"]
    assert np.abs(krun_logits(*theirs) - GOLDEN["q8.logits"]).max() < 1e-3


def test_the_real_vocabulary_gives_the_known_tokens_from_every_form(kimi_files, tmp_path):
    source = synthetic.write_k3(tmp_path / "k3", vocab_size=163840)
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copyfile(kimi_files / "kimi-k3" / name, source / name)
    run(KCONV, "extract", source, tmp_path / "store")
    # A special token between the texts keeps each apart from the next.
    expected = " 163585 ".join(TOKENS.values())
    for model in (source, tmp_path / "store", quantize(source, tmp_path / "k3.gguf", "native")):
        assert " ".join(map(str, krun_tokens(model, "[EOS]".join(TOKENS)))) == expected

    # One user turn with thinking off, as Moonshot's encoding_k3.py gives it.
    turn = "163587 2778 6244 878 2482 1 163589 18699 163588 2778 163589 163586"
    answer = "163587 2778 6244 878 69702 1 163589 163587 12092 163589"
    template = gguf.GGUFReader(model).fields["tokenizer.chat_template"].contents()
    chat = {"messages": [{"role": "user", "content": "Hi"}], "add_generation_prompt": True}
    prompt = jinja2.Template(template).render(**chat, thinking=False)
    assert " ".join(map(str, krun_tokens(model, prompt))) == f"{turn} {answer}"


def recode(path):
    """Rewrites an expert of K3's size with two bits for each scale."""
    sections, recoded = np.fromfile(path, np.uint8).reshape(3, -1), b""
    for section, rows in zip(sections, (3072, 3584, 3072), strict=True):
        scales = section[5_505_024:].reshape(rows, -1)
        bases = scales.max(axis=1)
        codes = (bases[:, None] - scales).reshape(-1, 4)
        assert codes.max() < 3
        block = bases.tobytes() + (codes << np.arange(0, 8, 2)).sum(1).astype(np.uint8).tobytes()
        block = block.ljust(89_600, b"\0") + struct.pack("<H", 0)
        recoded += section[:5_505_024].tobytes() + block.ljust(90_112, b"\0")
    path.write_bytes(recoded)


def test_a_model_of_true_width_gives_one_result_with_any_cache(tmp_path, request):
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    source = synthetic.write_k3(tmp_path / "k3", **synthetic.K3_TRUE_WIDTH)
    store, table, ids = tmp_path / "store", tmp_path / "sums", IDS[:4]
    run(KCONV, "extract", source, store)
    run(KCONV, "verify", store, "--checksums", "--write-crc-table", table)
    exact, expected = krun_logits(source, ids), krun_logits(store, ids)
    assert np.sqrt(np.mean((expected - exact) ** 2)) < 0.15 * exact.std()

    for path in store.glob("experts/L*-E1*.bin"):
        recode(path)
    run(KCONV, "verify", store, "--checksums", "--crc-table", table)
    for size in ("0", "60M", "2G"):
        assert np.array_equal(krun_logits(store, ids, "--expert-cache", size), expected)


def llama_cpp_logits(path):
    import llama_cpp

    exact = {"type_k": 0, "type_v": 0, "flash_attn": False}
    model = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False, **exact)
    model.eval(IDS)
    return np.array(model.scores[: len(IDS)])


@pytest.mark.parametrize("overlays", [[], [TINY / "k31-overlay"]], ids=["k3", "k31"])
def test_llama_cpp_runs_the_gguf_as_krun_does(overlays, tmp_path):
    source = overlaid(tmp_path / "source", TINY, *overlays)
    # llama.cpp has one epsilon for every norm, and the model's latent norms always have this one.
    config = json.loads((source / "config.json").read_text())
    config["text_config"]["rms_norm_eps"] = 1e-6
    (source / "config.json").write_text(json.dumps(config))
    ours = krun_logits(source, IDS)
    exact, native = (quantize(source, tmp_path / f"{mix}.gguf", mix) for mix in ("F32", "native"))
    assert np.abs(llama_cpp_logits(exact) - ours).max() < 1e-3

    values = gguf_tensors(exact)
    for name, tensor in gguf_tensors(native).items():
        assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), values[name].data)
    # With MXFP4 and BF16 weights llama.cpp rounds the activations, and past 8 positions that
    # changes what the indexer keeps.
    assert np.median(np.abs(llama_cpp_logits(native) - ours)[:8]) < 0.05 * ours.std()
