"""What it costs to check a download's own hashes while converting it."""

import hashlib
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

from disks import k2_experts
from programs import KCONV, download, measure
from timing import alternate, clear, report

REPOSITORIES = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def with_records(plain):
    """The same files, with the records that "hf download --local-dir" leaves."""
    folder = shutil.copytree(plain, plain.with_name("recorded"), copy_function=os.link)
    records = folder / ".cache/huggingface/download"
    records.mkdir(parents=True)
    for shard in folder.glob("*.safetensors"):
        with shard.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        (records / f"{shard.name}.metadata").write_text(f"{0:040}\n{digest}\n1\n")
    return folder


def seconds_for(out, command, source, *words):
    clear(out)
    return measure(KCONV, command, source, out / words[0], *words[1:]).seconds


def bench_downloads(options):
    sources = {name: partial(shutil.copytree, download(name)) for name in REPOSITORIES}
    sources["Kimi K2's experts"] = partial(k2_experts, layers=2, experts=48)
    jobs = [("dequant", "bf16"), ("quantize", "a.gguf"), ("quantize", "a.gguf", "Q3_K_M")]
    for title, make in sources.items():
        with tempfile.TemporaryDirectory(dir=options.disk) as name:
            plain = Path(name) / "plain"
            make(plain)
            recorded = with_records(plain)
            for command, *words in jobs:
                job = partial(seconds_for, Path(name) / "out", command)
                ours, theirs = alternate(
                    options.rounds, partial(job, recorded, *words), partial(job, plain, *words)
                )
                report(f"{title}, {command} {' '.join(words)}", ours, "without hashes", theirs)
