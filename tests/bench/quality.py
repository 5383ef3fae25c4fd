"""KL divergence of each mix beside llama-quantize's, as llama-perplexity measures it."""

import json
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ggufs import llama_cpp_divergence
from programs import KCONV, PEERS, run
from subjects import MODELS, Subject, llama_cpp, text_path

MIXES = [
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "Q2_K_S", "Q2_K"),
    *("IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M", "Q3_K_S", "Q3_K_M", "Q3_K_L"),
    *("IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M"),
    *("Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"),
]
EVALUATION_CHUNKS = 8


def write_logits(subject):
    if not (subject.folder / "logits").exists():
        text = ["-f", text_path("evaluation.txt"), "--chunks", EVALUATION_CHUNKS]
        saving = ["--kl-divergence-base", subject.folder / "logits"]
        llama_cpp("llama-perplexity", subject.source, *text, *saving)


def divergence_of(subject, model):
    """Removes the model."""
    found = llama_cpp_divergence(model, subject.folder / "logits")
    for path in subject.folder.glob(model.name + "*"):
        path.unlink()
    return found


def divergence(subject, quantizer, mix):
    """Both quantizers take the same arguments."""
    out = subject.folder / f"{quantizer[0].name}-{mix}.gguf"
    run(*quantizer, "--imatrix", subject.imatrix, subject.source, out, mix, 1)
    return divergence_of(subject, out)


def both_divergences(subject, mix):
    kept = subject.folder / f"{mix}.json"
    if not kept.exists():
        kept.write_text(json.dumps(divergence(subject, [PEERS / "bin/llama-quantize"], mix)))
    return divergence(subject, [KCONV, "quantize"], mix), json.loads(kept.read_text())


def bench_quality(options):
    for repository in MODELS:
        subject, ratios = Subject(repository, options.keep), {}
        write_logits(subject)
        print(f"Mean KL divergence of {repository}:")
        with ThreadPoolExecutor(min(os.cpu_count(), 8)) as pool:
            results = pool.map(partial(both_divergences, subject), MIXES)
            for mix, (ours, theirs) in zip(MIXES, results, strict=True):
                ratios[mix] = ours / theirs
                figures = f"kconv {ours:.6f}, llama-quantize {theirs:.6f}: {ratios[mix]:.3f}"
                print(f"  {mix}: {figures}", flush=True)
        worst = max(ratios, key=ratios.get)
        mean = statistics.geometric_mean(ratios.values())
        print(f"  geometric mean {mean:.3f}; the highest is {worst}, {ratios[worst]:.3f}")
