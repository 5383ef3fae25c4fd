"""Where the programs under test and their rivals are, and how to run them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

BIN = Path(os.environ.get("KCONV_BIN", Path(__file__).resolve().parents[2] / "build/bin"))
KCONV, KRUN = BIN / "kconv", BIN / "krun"
ENCODER_RACE, KERNEL_BENCH = BIN / "encoder_race", BIN / "kernel_bench"
PEERS = Path(sys.prefix)
PEER_FILES = PEERS / "share/kconv"
GGML = PEERS / "lib/libggml-base.so"

# Expected values and speeds are the CPU's, whatever GPU the machine has.
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
# llama.cpp's Python bindings, over the library that install.sh built.
sys.path.append(str(PEER_FILES / "bindings"))
os.environ["LLAMA_CPP_LIB_PATH"] = str(PEERS / "lib")


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def run(*command, status=0):
    words = [str(word) for word in command]
    result = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False
    )
    assert result.returncode == status, f"{words} gave {result.returncode}: {result.stderr[-3000:]}"
    return result


def run_json(*command, status=0):
    return json.loads(run(*command, "--json", status=status).stdout)


def measure(*command):
    """Goes through GNU time, since a child of this process would inherit its peak memory."""
    with tempfile.NamedTemporaryFile("r") as report:
        start = time.perf_counter()
        result = run("/usr/bin/time", "-f", "%M", "-o", report.name, *command)
        return Measurement(time.perf_counter() - start, 1024 * int(report.read()), result.stdout)


def download(repository):
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(repository, allow_patterns=wanted, ignore_patterns=["onnx/*"]))
