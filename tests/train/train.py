"""Trains the model in tests/data/scribe on Debian's sword-text-web, the World English Bible.

With the Python that tests/peers/install.sh installs:

    apt-get download sword-text-web && dpkg -x sword-text-web_*.deb web
    python tests/train/train.py web scribe.pt
    python tests/train/export.py scribe.pt tests/data/scribe

The bundled weights come from version 426.0-1. Training takes about half an hour on one core.
It is seeded, but another CPU or PyTorch rounds differently and so ends at
other weights. Beside scribe.pt it leaves scribe.held-out.txt, the text that it did not train on.
"""

import argparse
import math
import random
import time
from collections.abc import Iterator
from pathlib import Path

import tiktoken
import torch
from torch import Tensor
from torch.nn import functional

import corpus
import vocabulary
from model import CONTEXT, Int4Linear, Linear, Router, Scribe
from muon import Muon

SEED = 1
STEPS, WARM_UP_STEPS, REPORT_EVERY = 600, 20, 100
# A step sums the gradients of several batches, each small enough to stay in cache.
BATCHES, BATCH_TOKENS = 6, 1024
SHORT_CONTEXT = 128
# As shares of the whole run.
FULL_CONTEXT_FROM, COOL_FROM, INT4_FROM = 0.6, 0.3, 0.9
BALANCING_RATE = 0.01


def windows(
    chapters: list[list[str]], encoding: tiktoken.Encoding, chance: random.Random
) -> Iterator[list[int]]:
    """Endless runs of CONTEXT tokens and the one that follows, cut anew on each pass."""
    while True:
        ids = corpus.shuffled_pass(chapters, encoding, chance)
        starts = range(0, len(ids) - CONTEXT, CONTEXT)
        for start in chance.sample(starts, len(starts)):
            yield ids[start : start + CONTEXT + 1]


def mean_loss(model: Scribe, batch: Tensor, context: int = CONTEXT) -> Tensor:
    logits = model(batch[:, :-1].reshape(-1, context))
    return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


@torch.no_grad()
def perplexity(model: Scribe, ids: list[int]) -> float:
    rows = torch.tensor(ids).unfold(0, CONTEXT + 1, CONTEXT)
    total = sum(len(batch) * mean_loss(model, batch).item() for batch in rows.split(4))
    return math.exp(total / len(rows))


def make_optimizers(model: Scribe) -> list[torch.optim.Optimizer]:
    """Muon for the layers' matrices, and Adam for embeddings, routers and norms."""
    matrices = [part.weight for part in model.parts(Linear).values() if part is not model.lm_head]
    groups = [
        {"params": [model.model.embed_tokens.weight], "lr": 0.05, "weight_decay": 0.02},
        {"params": [model.lm_head.weight], "lr": 0.004, "weight_decay": 0.3},
        {"params": [router.weight for router in model.parts(Router).values()], "lr": 0.001},
        {"params": [vector for vector in model.parameters() if vector.ndim == 1], "lr": 0.004},
    ]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)
    return [Muon(matrices, lr=0.015, weight_decay=0.15), adam]


def pace(step: int) -> float:
    """The share of the peak learning rate: a quick rise, a plateau, and a straight fall to 0."""
    return min((step + 1) / WARM_UP_STEPS, 1, (1 - step / STEPS) / (1 - COOL_FROM))


def train(model: Scribe, source: Iterator[list[int]]) -> Iterator[float]:
    """Yields the loss of each step."""
    optimizers = make_optimizers(model)
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, pace) for each in optimizers]
    for step in range(STEPS):
        context = CONTEXT if step >= FULL_CONTEXT_FROM * STEPS else SHORT_CONTEXT
        for linear in model.parts(Int4Linear).values():
            linear.rounded = step >= INT4_FROM * STEPS
        model.zero_grad()
        for router in model.parts(Router).values():
            router.load.zero_()
        total = 0.0
        for _ in range(BATCHES):
            batch = torch.tensor([next(source) for _ in range(BATCH_TOKENS // CONTEXT)])
            loss = mean_loss(model, batch, context) / BATCHES
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for stepper in optimizers + schedules:
            stepper.step()
        for router in model.parts(Router).values():
            router.rebalance(BALANCING_RATE * pace(step))
        yield total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path, help="where sword-text-web is unpacked")
    parser.add_argument("state", type=Path, help="the file to write, for export.py")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(SEED)

    chapters, held_out = corpus.read_chapters(arguments.root)
    arguments.state.with_suffix(".held-out.txt").write_text(corpus.as_prose(held_out))
    tokens = vocabulary.learn(corpus.as_prose(chapters))
    encoding = vocabulary.encoding(tokens)
    held_out_ids = encoding.encode(corpus.as_prose(held_out))

    model = Scribe()
    for step, loss in enumerate(train(model, windows(chapters, encoding, random.Random(SEED))), 1):
        print(f"step {step}: loss {loss:.3f}, {time.process_time():.0f} s", flush=True)
        if step % REPORT_EVERY == 0:
            print(f"held-out perplexity {perplexity(model, held_out_ids):.2f}", flush=True)
            torch.save({"tokens": tokens, "weights": model.state_dict()}, arguments.state)


if __name__ == "__main__":
    main()
