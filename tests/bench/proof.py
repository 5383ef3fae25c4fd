"""Checking and reusing artifacts, and how time and memory grow with a model."""

import json
import statistics
import tempfile
from pathlib import Path

import synthetic
from disks import FIO, k2_experts
from programs import KCONV, measure, run, run_json
from timing import alternate, clear, report, spread


def race_reading(options, work, artifact, files):
    size = sum(path.stat().st_size for path in files)

    def fio():
        names = "--filename=" + ":".join(map(str, files))
        read = ("--name=read", "--rw=read", "--readonly", "--file_service_type=sequential", names)
        job = json.loads(run(*FIO, *read).stdout)["jobs"][0]["read"]
        return size / job["bw_bytes"]

    def verify():
        return measure(KCONV, "verify", artifact, "--checksums").seconds

    ours, theirs = alternate(options.rounds, verify, fio)
    report(f"verify --checksums of {work}, {size / 1e9:.1f} GB", ours, "fio", theirs)


def bench_proof(options):
    with tempfile.TemporaryDirectory(dir=options.disk) as name:
        source, out = k2_experts(Path(name) / "source", 2, 128), Path(name) / "out"
        gguf = out / "a.gguf"
        run(KCONV, "quantize", source, gguf)
        race_reading(options, "a GGUF", gguf, [gguf])
        clear(out)
        run(KCONV, "extract", source, out / "store")
        # fio takes only whole transfers of each file, so it reads the same amount of the source.
        race_reading(options, "a store", out / "store", sorted(source.glob("*.safetensors")))
        compared = [
            measure(KCONV, "verify", out / "store", "--source", source)
            for _ in range(options.rounds)
        ]
        print(f"verify --source of the store: {spread([one.seconds for one in compared])}")
        clear(out)

        first = measure(KCONV, "quantize", source, gguf, "--type", "Q3_K_S").seconds
        words = [KCONV, "quantize", source, out / "b.gguf", "--type", "Q3_K_S", "--force"]
        words += ["--tensor-type", "attn_|shexp=Q6_K", "--reuse", gguf]
        again = [measure(*words).seconds for _ in range(options.rounds)]
        print(f"Q3_K_S: {first:.1f} s, and with wider attention by --reuse {spread(again)}")


def time_commands(options, folder, **sizes):
    source = synthetic.write_k2(folder / "source", first_k_dense_replace=0, **sizes)
    out = folder / "out"
    commands = {
        "quantize": ("quantize", source, out / "a.gguf"),
        "verify --checksums": ("verify", out / "a.gguf", "--checksums"),
        "verify --source": ("verify", out / "a.gguf", "--source", source),
    }
    results = {name: [] for name in commands}
    for _ in range(options.rounds):
        clear(out)
        for name, words in commands.items():
            results[name].append(measure(KCONV, *words))
    tensors = sum(row["tensors"] for row in run_json(KCONV, "inspect", source)["types"])
    print(f"{tensors} tensors, {(out / 'a.gguf').stat().st_size / 1e9:.2f} GB")
    return {
        name: (
            statistics.median(one.seconds for one in runs),
            max(one.peak_bytes for one in runs) >> 20,
        )
        for name, runs in results.items()
    }


def bench_scaling(options):
    many = {"hidden_size": 256, "moe_intermediate_size": 32, "n_routed_experts": 384}
    large = {"hidden_size": 7168, "num_hidden_layers": 2, "n_routed_experts": 96}
    for what, sizes, key, small in (
        ("tensors", many, "num_hidden_layers", 6),
        ("bytes", large, "moe_intermediate_size", 256),
    ):
        results = []
        for factor in (1, 10):
            with tempfile.TemporaryDirectory(dir=options.disk) as name:
                results.append(time_commands(options, Path(name), **sizes, **{key: small * factor}))
        for name, (seconds, peak) in results[0].items():
            more, higher = results[1][name]
            times = f"{seconds:.2f} s to {more:.2f} s, {more / seconds:.1f}x"
            print(f"{name} with ten times the {what}: {times}; {peak} MiB to {higher} MiB")
