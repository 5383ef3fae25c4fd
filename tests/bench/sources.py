"""Vendors' packings to BF16, beside cp of the result."""

import shutil
import tempfile
from pathlib import Path

from packers import PACKINGS, awq_packing, gptq_packing, write_modules
from programs import KCONV, measure
from timing import alternate, clear, report

# A layer of Llama 3 70B: 856 M weights.
LAYER = [(8192, 8192), (1024, 8192)] * 2 + [(28672, 8192)] * 2 + [(8192, 28672)]
CONTENDERS = {
    "FP8 blocks": PACKINGS["fp8"],
    "GPTQ": gptq_packing(group=128, sym=True),
    "GPTQ with act-order": gptq_packing(group=128, desc_act=True),
    "AWQ": awq_packing(128),
}


def race_cp(options, work, source, *flags):
    """Both end synced."""
    out, result, peaks = source.parent / "out", source.parent / "result", []

    def dequant():
        clear(out)
        measured = measure(KCONV, "dequant", source, out / "bf16", *flags)
        peaks.append(measured.peak_bytes)
        return measured.seconds

    def copy():
        clear(out)
        return measure("sh", "-c", 'cp -r "$0" "$1" && sync -f "$1"', result, out).seconds

    dequant()
    (out / "bf16").rename(result)
    copy()
    ours, theirs = alternate(options.rounds, dequant, copy)
    report(work, ours, "cp of the result", theirs, f", peak {max(peaks) >> 20} MiB")
    clear(out)
    shutil.rmtree(result)


def bench_sources(options):
    for place, folder in (("in memory", options.memory), ("on disk", options.disk)):
        for name, packing in CONTENDERS.items():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                source = Path(scratch) / "source"
                write_modules(source, packing, LAYER)
                race_cp(options, f"{name} to BF16 {place}", source)
