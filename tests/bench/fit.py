"""The best model of each size, beside llama-quantize's, and the cost of planning one."""

import math
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import synthetic
from programs import KCONV, KRUN, PEERS, measure, run, run_json
from quality import divergence_of, write_logits
from subjects import Subject, text_path
from timing import alternate, clear, report, spread

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", synthetic.DATA / "scribe"]
MIXES = ["IQ2_XS", "Q3_K_M", "Q4_K_M"]
CALIBRATION_CHUNKS = 32


class Result(NamedTuple):
    size: int
    divergence: float
    prediction: float | None


class Race(NamedTuple):
    """Each adds one thing to the one before."""

    theirs: Result
    encoders: Result
    allocation: Result
    rounding: Result

    def ratios(self):
        return [ours.divergence / self.theirs.divergence for ours in self[1:]]


def covariances_of(subject):
    path = subject.folder / "covariance.gguf"
    if not path.exists():
        text = ["-f", text_path("calibration.txt"), "--chunks", CALIBRATION_CHUNKS]
        run(KRUN, "imatrix", "-m", subject.source, *text, "--covariance", "-o", path)
    return path


def race(subject, mix):
    def ours(name, *flags):
        out = subject.folder / f"{name}-{mix}.gguf"
        plan = run_json(KCONV, "quantize", subject.source, out, "--threads", 1, *flags)
        prediction = plan.get("forecast", {}).get("predicted_loss")
        return Result(plan["total_bytes"], divergence_of(subject, out), prediction)

    out = subject.folder / f"theirs-{mix}.gguf"
    run(PEERS / "bin/llama-quantize", "--imatrix", subject.imatrix, subject.source, out, mix, 1)
    theirs = Result(out.stat().st_size, divergence_of(subject, out), None)
    fitting = ["--target-size", theirs.size, "--imatrix", covariances_of(subject)]
    return Race(
        theirs,
        ours("encoders", "--type", mix, "--imatrix", subject.imatrix),
        ours("allocation", *fitting, "--no-covariance"),
        ours("rounding", *fitting),
    )


def draw_panel(left, title, races):
    sizes = [race.theirs.size / 1e6 for race in races]
    values = [math.log10(result.divergence) for race in races for result in race]
    low, high = min(values) - 0.1, max(values) + 0.1

    def x(size):
        return round(left + 65 + 170 * (size - sizes[0]) / (sizes[-1] - sizes[0]))

    def y(value):
        return round(260 - 200 * (math.log10(value) - low) / (high - low))

    parts = [f'<text x="{left + 150}" y="48" text-anchor="middle">{title}</text>']
    for tick in (f * 10**power for power in range(-4, 2) for f in (1, 3)):
        if low <= math.log10(tick) <= high:
            parts.append(f'<path d="M{left + 50} {y(tick)}h200" stroke="#ddd"/>')
            parts.append(
                f'<text x="{left + 44}" y="{y(tick) + 4}" text-anchor="end">{tick:g}</text>'
            )
    for step, (size, mix) in enumerate(zip(sizes, MIXES, strict=True)):
        place = f'x="{x(size)}" y="{276 + step % 2 * 15}" font-size="11" text-anchor="middle"'
        parts.append(f"<text {place}>{mix} {size:.3g}</text>")
    for line, colour in (("theirs", "#777"), ("allocation", "#9cc3f0"), ("rounding", "#0969da")):
        results = [getattr(race, line) for race in races]
        points = [(x(result.size / 1e6), y(result.divergence)) for result in results]
        path = "L".join(f"{a} {b}" for a, b in points)
        parts.append(f'<path d="M{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{a}" cy="{b}" r="4" fill="{colour}"/>' for a, b in points]
    return parts


def draw_chart(results, path):
    size = f'width="{270 * len(results) + 10}" height="302" font-family="sans-serif" font-size="13"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}>',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="20">KL divergence against MB: <tspan fill="#777">● llama-quantize</tspan>',
        '<tspan fill="#6ea8e8">● kconv, choosing types</tspan>',
        '<tspan fill="#0969da">● and compensating</tspan></text>',
    ]
    for panel, (title, races) in enumerate(results.items()):
        lines += draw_panel(270 * panel, title, races)
    path.write_text("\n".join([*lines, "</svg>\n"]))


def print_races(title, races):
    print(f"{title}, in bytes and mean KL divergence:")
    for mix, results in zip(MIXES, races, strict=True):
        for step, (size, divergence, prediction) in results._asdict().items():
            predicted = f", predicted {prediction:.4f}" if prediction else ""
            print(f"  {mix}, {step}: {size}, {divergence:.6f}{predicted}")
    steps = zip(*(results.ratios() for results in races), strict=True)
    encoders, allocation, rounding = map(statistics.geometric_mean, steps)
    factors = encoders, allocation / encoders, rounding / allocation
    shares = ", ".join(f"{f:.3f} ({math.log(f) / math.log(rounding):.0%})" for f in factors)
    print(f"  geometric mean {rounding:.3f}; from encoders, allocation and rounding: {shares}")


def bench_fit(options):
    results = {}
    for model in MODELS:
        subject = Subject(model, options.keep / "fit", CALIBRATION_CHUNKS, "--process-output")
        write_logits(subject)
        covariances_of(subject)
        with ThreadPoolExecutor(2) as pool:
            results[subject.folder.name] = list(pool.map(partial(race, subject), MIXES))
        print_races(subject.folder.name, results[subject.folder.name])
    if options.charts:
        draw_chart(results, options.charts / "best-fit.svg")


def bench_compensation(options):
    """Whole commands on one thread, in which factoring is paid for by few rows."""
    subject = Subject(MODELS[0], options.keep / "fit", CALIBRATION_CHUNKS, "--process-output")
    with tempfile.TemporaryDirectory(dir=options.memory) as name:
        out = Path(name) / "out"

        def seconds(quantizer, mix):
            clear(out)
            words = ["--imatrix", covariances_of(subject), subject.source, out / "a.gguf", mix, 1]
            return measure(*quantizer, *words).seconds

        for mix in MIXES:
            quantizers = [KCONV, "quantize"], [PEERS / "bin/llama-quantize"]
            runs = (partial(seconds, words, mix) for words in quantizers)
            ours, theirs = alternate(options.rounds, *runs)
            report(f"GPT-2 to {mix}, compensated", ours, "llama-quantize", theirs)


def bench_fitting(options):
    """Kimi K2's true shapes with random weights, at two depths."""
    seconds = {}
    for layers in (2, 4):
        with tempfile.TemporaryDirectory(dir=options.disk) as name:
            sizes = synthetic.K2_TRUE_SIZE | {"num_hidden_layers": layers, "n_routed_experts": 16}
            source, imatrix = synthetic.write_k2(Path(name) / "k2", **sizes), Path(name) / "imatrix"
            text = ["-f", text_path("calibration.txt"), "-c", 64, "--chunks", 1]
            flags = ["--covariance", "--probe-chunks", 0]
            run(KRUN, "imatrix", "-m", source, *text, *flags, "-o", imatrix)
            words = [KCONV, "quantize", source, Path(name) / "out.gguf", "--imatrix", imatrix]
            plan = partial(measure, *words, "--target-bpw", 3, "--dry-run")
            (runs,) = alternate(options.rounds, plan)
            seconds[layers] = statistics.median(result.seconds for result in runs)
            peak = max(result.peak_bytes for result in runs) >> 20
            print(
                f"Planning {layers} layers of K2: {spread([result.seconds for result in runs])},"
                f" peak {peak} MiB, with {imatrix.stat().st_size / 1e6:.0f} MB of statistics"
            )
    each = (seconds[4] - seconds[2]) / 2
    whole = seconds[4] + 57 * each
    print(f"Projected to 61 layers: {seconds[4]:.1f} + 57 x {each:.2f} = {whole:.0f} s")
