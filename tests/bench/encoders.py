"""Each encoder beside ggml's, on rows of real matrices with their own importance."""

import json
import math
import statistics
import tempfile

import gguf
import numpy as np
from safetensors.numpy import save_file

from programs import ENCODER_RACE, GGML, run
from subjects import MODELS, Subject

UNSEARCHED = ["Q8_0", "TQ1_0", "TQ2_0", "MXFP4"]
WEIGHTS_PER_MATRIX = 96 * 1024


def sample_matrices(subject):
    """Every fifth matrix, which takes each of a layer's four roles in turn."""
    sums = {t.name: np.ravel(t.data) for t in gguf.GGUFReader(subject.imatrix).tensors}
    tensors = [t for t in gguf.GGUFReader(subject.source).tensors if t.name + ".counts" in sums]
    samples = {}
    for tensor in tensors[::5]:
        name, rows = f"{subject.folder.name}.{tensor.name}", len(tensor.data)
        picks = np.linspace(0, rows - 1, WEIGHTS_PER_MATRIX // tensor.data.shape[1]).astype(int)
        samples[name] = np.array(tensor.data[picks], np.float32)
        mean_squares = sums[tensor.name + ".in_sum2"] / sums[tensor.name + ".counts"]
        samples[name + ".importance"] = np.array(mean_squares)
    return samples


def draw_chart(results, path):
    """A line for each type, from ggml's rate to ours, on a logarithmic axis."""

    def place(rate):
        return round(110 + 165 * math.log10(rate / 1e6 / 0.8))

    bottom = 44 + 20 * len(results)
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    parts.append('<text x="110" y="20">M weights/s on one core, with an imatrix:')
    parts.append('<tspan fill="#777">● ggml</tspan> <tspan fill="#0969da">● kconv</tspan></text>')
    for tick in (1, 3, 10, 30, 100, 300, 1000):
        x = place(tick * 1e6)
        parts.append(f'<path d="M{x} 32V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{tick}</text>')
    for row, (name, result) in enumerate(results.items()):
        y, ours, theirs = 48 + 20 * row, place(result["rate"]), place(result["ggml_rate"])
        parts.append(f'<text x="12" y="{y + 4}">{name}</text>')
        parts.append(f'<path d="M{theirs} {y}H{ours}" stroke="#9cc3f0" stroke-width="3"/>')
        parts.append(f'<circle cx="{theirs}" cy="{y}" r="5" fill="#777"/>')
        parts.append(f'<circle cx="{ours}" cy="{y}" r="5" fill="#0969da"/>')
        ratio = result["rate"] / result["ggml_rate"]
        parts.append(f'<text x="{ours + 10}" y="{y + 4}">{ratio:.0f}×</text>')
    size = f'width="680" height="{bottom + 28}" font-family="sans-serif" font-size="13"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"]
    path.write_text("\n".join(lines))


def bench_encoders(options):
    samples = {}
    for repository in MODELS:
        samples |= sample_matrices(Subject(repository, options.keep))
    with tempfile.TemporaryDirectory(dir=options.memory) as folder:
        save_file(samples, f"{folder}/matrices.safetensors")
        race = run(ENCODER_RACE, GGML, f"{folder}/matrices.safetensors", options.rounds)
    results = json.loads(race.stdout)
    searched = [name for name in results if name not in UNSEARCHED]
    for case in ("weighted", "plain"):
        print(f"Encoding on one core, {case}, in M weights/s and relative RMS error:")
        ratios = {}
        for name in searched + UNSEARCHED:
            r = results[name][case]
            ratios[name] = r["rate"] / r["ggml_rate"]
            print(
                f"  {name}: kconv {r['rate'] / 1e6:.0f}, ggml {r['ggml_rate'] / 1e6:.1f}:"
                f" {ratios[name]:.1f}x; error {r['error']:.4f}, ggml {r['ggml_error']:.4f}:"
                f" {r['error'] / r['ggml_error']:.3f}, at worst {r['worst_error_ratio']:.3f}"
            )
        mean = statistics.geometric_mean(ratios[name] for name in searched)
        print(f"  geometric mean of the first {len(searched)}: {mean:.1f}x")
    print("With compensation, and over ggml's rate with and without an imatrix:")
    for name in searched:
        rate = results[name]["compensated_rate"]
        ratios = [rate / results[name][case]["ggml_rate"] for case in ("weighted", "plain")]
        print(f"  {name}: {rate / 1e6:.0f}: {ratios[0]:.1f}x, {ratios[1]:.1f}x")
    for title, key in (("kconv", "start_seconds"), ("ggml", "ggml_start_seconds")):
        print(f"The slowest start-up of {title}: {max(r[key] for r in results.values()):.4f} s")
    if options.charts:
        weighted = {name: results[name]["weighted"] for name in searched}
        draw_chart(weighted, options.charts / "encoder-speed.svg")
