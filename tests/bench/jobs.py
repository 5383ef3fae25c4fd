"""Whole quantization jobs, from safetensors to a finished GGUF."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from programs import KCONV, PEERS, measure
from subjects import Subject, copy_for_converter, run_converter
from timing import alternate, clear, report

MODEL = "openai-community/gpt2-medium"
MIXES = ["Q4_K_M", "IQ2_XXS"]


def prepare(options, scratch):
    imatrix = Subject(MODEL, options.keep, chunks=4).imatrix
    return copy_for_converter(MODEL, scratch / "source"), imatrix


def quantize(source, imatrix, mix, out, *flags):
    return measure(KCONV, "quantize", source, out, "--type", mix, "--imatrix", imatrix, *flags)


def describe(steps, folder):
    peak = max(step.peak_bytes for step in steps) >> 20
    written = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    seconds = " + ".join(f"{step.seconds:.1f}" for step in steps)
    return f"{seconds} s, peak {peak} MiB, {written:.0f} MB written"


def bench_job(options):
    """One round, since the rival takes minutes."""
    with tempfile.TemporaryDirectory(dir=options.disk) as name:
        out = Path(name) / "out"
        source, imatrix = prepare(options, Path(name))
        for mix in MIXES:
            clear(out)
            ours = quantize(source, imatrix, mix, out / "model.gguf")
            print(f"{MODEL} to {mix}: kconv {describe([ours], out)}")
            clear(out)
            words = ["--imatrix", imatrix, out / "f16.gguf", out / "model.gguf", mix]
            theirs = [run_converter(source, out / "f16.gguf")]
            theirs.append(measure(PEERS / "bin/llama-quantize", *words, os.cpu_count()))
            ratio = sum(step.seconds for step in theirs) / ours.seconds
            print(f"{MODEL} to {mix}: llama.cpp {describe(theirs, out)}: {ratio:.1f}x", flush=True)


def seconds_for_each(source, imatrix, mix, out, jobs):
    """With two threads in all, shared by `jobs` jobs that run at once."""
    clear(out)
    start = time.perf_counter()
    with ThreadPoolExecutor(jobs) as pool:
        paths = [out / f"{job}.gguf" for job in range(jobs)]
        list(
            pool.map(
                lambda path: quantize(source, imatrix, mix, path, "--threads", 2 // jobs), paths
            )
        )
    return (time.perf_counter() - start) / jobs


def bench_threads(options):
    with tempfile.TemporaryDirectory(dir=options.disk) as name:
        source, imatrix = prepare(options, Path(name))
        for mix in MIXES:
            case = partial(seconds_for_each, source, imatrix, mix, Path(name) / "out")
            together, apart = alternate(options.rounds, partial(case, 1), partial(case, 2))
            report(f"{mix} on two threads", together, "each of two jobs on one", apart)
