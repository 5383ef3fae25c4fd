"""Our time and memory beside each rival's, in one run. See docs/benchmarks.md."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import synthetic
from disks import FIO, k2_experts, k3_experts
from downloads import bench_downloads
from encoders import bench_encoders
from fit import bench_compensation, bench_fit, bench_fitting
from generation import bench_generation
from jobs import bench_job, bench_threads
from programs import KCONV, KERNEL_BENCH, KRUN, measure, run, run_json
from proof import bench_proof, bench_scaling
from quality import bench_quality
from sources import bench_sources, race_cp
from timing import alternate, clear, report, spread

CONVERT_CHECKPOINT = """
import sys, time
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer, convert_checkpoint
plain = ["re:.*embed_tokens", "re:.*norm", "re:.*mlp.gate$"]
start = time.perf_counter()
convert_checkpoint(sys.argv[1], sys.argv[2], CompressedTensorsDequantizer(sys.argv[1], plain), 2)
print(time.perf_counter() - start)
"""


def bench_memory(options):
    with tempfile.TemporaryDirectory(dir=options.memory) as name:
        scratch = Path(name)
        source, out = k2_experts(scratch / "source", 1, 32), scratch / "out"
        work = "INT4 to BF16, 1.4 G weights in memory"
        race_cp(options, work, source, "--max-memory", "512MiB")
        rival = measure(sys.executable, "-c", CONVERT_CHECKPOINT, source, out)
        seconds = float(rival.output.split()[-1])
        print(f"{work}: convert_checkpoint {seconds:.1f} s, peak {rival.peak_bytes >> 20} MiB")


def fio_seconds(source, out, read_bytes, written_bytes):
    """Reads and writes at once, directly and deeply queued, ending with a sync."""
    shards = [path for path in source.glob("*.safetensors") if path.stat().st_size > 2**26]
    result = run(
        *FIO,
        *("--name=read", "--rw=read", "--file_service_type=sequential"),
        *("--filename=" + ":".join(map(str, shards)), f"--io_size={read_bytes}"),
        *("--name=write", "--rw=write", f"--filename={out}/fio", f"--size={written_bytes}"),
        "--end_fsync=1",
    )
    return max(job["job_runtime"] for job in json.loads(result.stdout)["jobs"]) / 1000


def race_disk(options, work, source, command, *flags):
    out = source.parent / "out"
    clear(out)
    words = [KCONV, command, source, out / "artifact", *flags, "--json"]
    written = json.loads(run(*words).stdout)["total_bytes"]
    read = sum(path.stat().st_size for path in source.glob("*.safetensors"))
    read = written if command == "extract" else read

    def convert():
        clear(out)
        return measure(*words).seconds

    def transfer():
        clear(out)
        return fio_seconds(source, out, read, written)

    ours, theirs = alternate(options.rounds, convert, transfer)
    report(f"{work}, {read / 1e9:.1f} GB in and {written / 1e9:.1f} GB out", ours, "fio", theirs)


def bench_disk(options):
    with tempfile.TemporaryDirectory(dir=options.disk) as name:
        source = k2_experts(Path(name) / "source", 1, 128)
        race_disk(options, "dequant on disk", source, "dequant")
    with tempfile.TemporaryDirectory(dir=options.disk) as name:
        source = k2_experts(Path(name) / "source", 2, 160)
        race_disk(options, "native on disk", source, "quantize", "--type", "native")
        race_disk(options, "extract of K2 on disk", source, "extract")
    with tempfile.TemporaryDirectory(dir=options.disk) as name:
        source = k3_experts(Path(name) / "source", 224)
        race_disk(options, "extract of K3 on disk", source, "extract")


def bench_sizes(options):
    size = 17_547_264
    with tempfile.TemporaryDirectory(dir=options.disk) as folder:
        names = [f"L{layer}-E{expert}.bin" for layer in range(1, 93) for expert in range(896)]
        for name in names:
            with open(os.path.join(folder, name), "wb") as file:
                file.truncate(size)
        os.sync()

        def verify():
            start = time.perf_counter()
            run(KCONV, "verify", folder, "--preset", "kimi-k3")
            return time.perf_counter() - start

        def with_pathlib():
            start, root = time.perf_counter(), Path(folder)
            for layer in range(1, 93):
                for expert in range(896):
                    path = root / f"L{layer}-E{expert}.bin"
                    assert path.exists() and path.stat().st_size == size
            return time.perf_counter() - start

        def bare():
            start = time.perf_counter()
            for layer in range(1, 93):
                for expert in range(896):
                    assert os.stat(f"{folder}/L{layer}-E{expert}.bin").st_size == size
            return time.perf_counter() - start

        ours, usual, least = alternate(3 * options.rounds, verify, with_pathlib, bare)
        report("Sizes of 82,432 experts", ours, "a pathlib loop of exists and stat", usual)
        report("Sizes of 82,432 experts", ours, "a bare os.stat loop", least)


def drop_from_cache(folder):
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bench_store(options):
    """Both start cold and end synced."""
    with tempfile.TemporaryDirectory(dir=options.disk) as name:
        scratch = Path(name)
        sizes = synthetic.K3_TRUE_WIDTH | {"num_experts": 128, "first_k_dense_replace": 0}
        source = synthetic.write_k3(scratch / "source", **sizes | {"num_hidden_layers": 2})
        out, result = scratch / "out", scratch / "result"
        written = run_json(KCONV, "extract", source, result)["total_bytes"]

        def extract():
            clear(out)
            drop_from_cache(source)
            return measure(KCONV, "extract", source, out / "store").seconds

        def copy():
            clear(out)
            drop_from_cache(result)
            return measure("sh", "-c", f"cp -r --reflink=never {result} {out} && sync").seconds

        ours, theirs = alternate(options.rounds, extract, copy)
        report(f"A K3 store of {written / 1e9:.1f} GB", ours, "cp of the result", theirs)


def numpy_spine_seconds(weights):
    """The spine's Q8_0 of BF16 bits, in batches that suit numpy, with no files."""
    start = time.perf_counter()
    for batch in np.split(weights.reshape(-1, 32), 1024):
        values = (batch.astype(np.uint32) << 16).view(np.float32)
        scales = np.abs(values).max(axis=1, keepdims=True) / np.float32(127)
        blocks = np.empty((len(values), 34), np.uint8)
        blocks[:, :2] = scales.astype(np.float16).view(np.uint8)
        blocks[:, 2:] = (
            np.rint(values * (1 / scales)).clip(-128, 127).astype(np.int8).view(np.uint8)
        )
    return time.perf_counter() - start


def bench_spine(options):
    with tempfile.TemporaryDirectory(dir=options.disk) as name:
        sizes = synthetic.K3_TRUE_WIDTH | {"num_experts": 16}
        source, out = synthetic.write_k3(Path(name) / "source", **sizes), Path(name) / "out"
        words = [KCONV, "spine", "--src", source, "--out", out / "a.gguf", "--primary-experts", "x"]
        count = run_json(*words, "--dry-run")["parameters"]
        normal = 0.02 * np.random.default_rng(1).standard_normal(2**26, np.float32)
        sample = (normal.view(np.uint32) >> 16).astype(np.uint16)

        def spine():
            clear(out)
            return measure("taskset", "-c", "0", *words, "--threads", 1).seconds

        def encoder():
            choice = ["--benchmark_filter=spine/", "--benchmark_format=json"]
            (result,) = json.loads(run(KERNEL_BENCH, *choice).stdout)["benchmarks"]
            return count / (result["bytes_per_second"] / 4)

        def numpy():
            return numpy_spine_seconds(sample) * count / sample.size

        alone, whole, theirs = alternate(options.rounds, encoder, spine, numpy)
        for title, ours in (("encoding alone", alone), ("the whole command", whole)):
            rates = [count / statistics.median(times) / 1e6 for times in (ours, theirs)]
            work = f"A spine of {count / 1e9:.1f} G weights on one core, {title}"
            report(work, ours, "numpy", theirs, ", {:.0f} and {:.0f} M weights/s".format(*rates))


def bench_experts(options):
    with tempfile.TemporaryDirectory(dir=options.disk) as name:
        sizes = {"moe_intermediate_size": 3072, "routed_expert_hidden_size": 3584}
        sizes |= {"num_experts": 64, "num_experts_per_token": 16}
        store = Path(name) / "store"
        run(KCONV, "extract", synthetic.write_k3(Path(name) / "source", **sizes), store)
        experts = store / "experts"

        def fio_rate():
            result = run(
                *FIO, "--name=read", "--rw=read", f"--opendir={experts}", "--bs=5712k",
                "--file_service_type=sequential", "--readonly",
            )  # fmt: skip
            return json.loads(result.stdout[result.stdout.index("{") :])["jobs"][0]["read"][
                "bw_bytes"
            ]

        def krun_rates(tokens, *flags):
            start = time.perf_counter()
            read = run_json(KRUN, "-m", store, "-p", "a", "-n", tokens, *flags)["experts"]
            return read["read_bytes_per_s"], read["read_bytes"] / (time.perf_counter() - start)

        cases = {
            "a cache of 16, 12 tokens": lambda: krun_rates(12, "--expert-cache", "281M"),
            "the default cache, 12 tokens": lambda: krun_rates(12),
            "the default cache, 72 tokens": lambda: krun_rates(72),
        }
        theirs, *results = alternate(options.rounds, fio_rate, *cases.values())
        for cache, ours in zip(cases, results, strict=True):
            for title, rates in zip(
                ("while reading", "overall"), zip(*ours, strict=True), strict=True
            ):
                share = statistics.median(a / b for a, b in zip(rates, theirs, strict=True))
                print(
                    f"Cold experts with {cache}, {title}: krun {statistics.median(rates) / 1e9:.2f}"
                    f" GB/s, fio {statistics.median(theirs) / 1e9:.2f} GB/s: {share:.2f}x"
                )


def bench_planning(options):
    with tempfile.TemporaryDirectory(dir=options.disk) as name:
        source = synthetic.write_true_k3(Path(name) / "source")
        words = [KCONV, "extract", source, Path(name) / "out", "--dry-run"]
        (runs,) = alternate(options.rounds, lambda: measure(*words))
        peak = max(result.peak_bytes for result in runs) >> 20
        print(f"Planning Kimi K3's store: {spread([r.seconds for r in runs])}, peak {peak} MiB")


BENCHMARKS = {
    "memory": bench_memory,
    "disk": bench_disk,
    "sources": bench_sources,
    "downloads": bench_downloads,
    "proof": bench_proof,
    "scaling": bench_scaling,
    "encoders": bench_encoders,
    "quality": bench_quality,
    "fit": bench_fit,
    "compensation": bench_compensation,
    "fitting": bench_fitting,
    "job": bench_job,
    "threads": bench_threads,
    "sizes": bench_sizes,
    "store": bench_store,
    "spine": bench_spine,
    "experts": bench_experts,
    "planning": bench_planning,
    "generation": bench_generation,
}


def main():
    parser = argparse.ArgumentParser(prog="tests/bench/run", description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(BENCHMARKS), help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--disk", default="/var/tmp", help="a folder with 22 GB free on the disk")
    parser.add_argument("--memory", default="/dev/shm", help="a memory-backed folder, 7 GB free")
    parser.add_argument("--keep", type=Path, help="a folder for imatrices and the rival's KL")
    parser.add_argument("--charts", type=Path, help="a folder in which to draw SVG charts")
    parser.add_argument("--llama-bench", action="append", help="rivals in place of the pinned one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.disk) as name:
        options.keep = options.keep or Path(name)
        for benchmark in options.names or BENCHMARKS:
            BENCHMARKS[benchmark](options)


if __name__ == "__main__":
    main()
