"""Tokens per second beside llama-bench, on the same files and threads."""

import json
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import synthetic
from programs import KCONV, KRUN, PEERS, download, run, run_json
from timing import alternate

MIXES = ["Q8_0", "Q4_0", "Q4_K_M"]
PROMPT_TOKENS, DECODED_TOKENS = 256, 32
# Kimi K2's heads, and its share of weights in experts, at a size that one core can time.
NARROW_K2 = synthetic.K2_TRUE_SIZE | {
    "vocab_size": 768,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "intermediate_size": 5120,
    "n_routed_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1024,
    "num_attention_heads": 16,
}
SOURCES = {
    "GPT-2": lambda _: download("openai-community/gpt2"),
    "SmolLM2-135M": lambda _: download("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "Narrow K2": lambda folder: synthetic.write_k2(folder / "k2", **NARROW_K2),
}


def flags(model):
    sizes = ["-p", PROMPT_TOKENS, "-n", DECODED_TOKENS]
    return ["-m", model, *sizes, "-r", 1, "-t", len(os.sched_getaffinity(0))]


def krun_rates(model):
    report = run_json(KRUN, "bench", *flags(model))
    return report["prompt_tokens_per_s"], report["decode_tokens_per_s"]


def llama_bench_rates(program, model):
    return [row["avg_ts"] for row in json.loads(run(program, *flags(model), "-o", "json").stdout)]


def race(title, model, rivals, rounds):
    contenders = [partial(llama_bench_rates, rival, model) for rival in rivals]
    ours, *others = alternate(rounds, partial(krun_rates, model), *contenders)
    for column, work in enumerate(["prompt", "decoding"]):
        rates = [statistics.median(run[column] for run in runs) for runs in (ours, *others)]
        line = f"{title}, {work}: krun {rates[0]:.1f} tokens/s"
        for rival, theirs, rate in zip(rivals, others, rates[1:], strict=True):
            ratio = statistics.median(
                a[column] / b[column] for a, b in zip(ours, theirs, strict=True)
            )
            line += f"; {rival} {rate:.1f}: {ratio:.2f}x"
        print(line, flush=True)


def bench_generation(options):
    rivals = options.llama_bench or [PEERS / "bin/llama-bench"]
    for title, source_in in SOURCES.items():
        with tempfile.TemporaryDirectory(dir=options.disk) as name:
            source = source_in(Path(name))
            for mix in MIXES:
                model = Path(name) / f"{mix}.gguf"
                run(KCONV, "quantize", source, model, mix)
                race(f"{title} {mix}", model, rivals, options.rounds)
