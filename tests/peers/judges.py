"""Logits, tokens and text from krun, transformers and llama.cpp."""

import re
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from answers import cached
from programs import KCONV, KRUN, PEERS, run, run_json


def quantize(source, path, kind, *flags):
    run(KCONV, "quantize", source, path, "--type", kind, *flags)
    return path


def gguf_tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def load_whole(folder):
    """Loads with transformers, which must find every weight and no others."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert all(name.endswith((".attn.bias", "inv_freq")) for name in report["unexpected_keys"])
    return model


@cached
def transformers_logits(folder, ids):
    with torch.no_grad():
        return load_whole(folder)(torch.tensor([ids])).logits[0].numpy()


def krun_logits(model, ids, *flags):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "logits.safetensors"
        run(KRUN, "logits", "-m", model, "--tokens", ",".join(map(str, ids)), "-o", path, *flags)
        return load_file(path)["logits"]


def krun_tokens(model, text):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(text.encode())
        return run_json(KRUN, "tokenize", "-m", model, "-f", file.name)["ids"]


@cached
def llama_cpp_last_logits(model, prompt, *flags):
    """With an F32 cache, so that only the file decides the result."""
    with tempfile.TemporaryDirectory() as folder:
        exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "256", *flags]
        saving = ["--save-logits", "--logits-output-dir", folder, "--tensor-filter", "none"]
        run(PEERS / "bin/llama-debug", "-m", model, "-p", prompt, *exact, *saving)
        return np.fromfile(Path(folder) / f"llamacpp-{model.stem}.bin", np.float32)


@cached
def llama_cpp_text(model, prompt, count, *flags):
    options = ["-n", count, "--temp", "0", "-c", "256", "-no-cnv", "--check-tensors", *flags]
    return run(PEERS / "bin/llama-completion", "-m", model, "-p", prompt, *options).stdout


def notes_on(source, folder, *flags):
    output = folder / "unwritten.gguf"
    return run_json(KCONV, "quantize", source, output, "--dry-run", *flags)["notes"]


def suggested_flags(source, folder):
    """What kconv says that llama.cpp needs for this model."""
    return " ".join(re.findall(r"run it with (.*)", "\n".join(notes_on(source, folder)))).split()
