"""A byte-pair vocabulary, learnt over the pieces that Kimi's pattern cuts text into."""

import re
from collections import Counter, defaultdict
from itertools import pairwise

import tiktoken

SIZE = 2048
# Kimi reserves 256 ids after its ranks. Here that would be an eighth of both embeddings.
RANKS = SIZE - 32
# At Kimi's distances from the last rank, and from the end.
SPECIAL = {
    "[BOS]": RANKS,
    "[EOS]": RANKS + 1,
    "<|im_end|>": RANKS + 2,
    "<|im_user|>": RANKS + 3,
    "<|im_assistant|>": RANKS + 4,
    "<|im_system|>": RANKS + 10,
    "<|im_middle|>": RANKS + 17,
    "[UNK]": SIZE - 2,
    "[PAD]": SIZE - 1,
}
# Kimi's pattern, for text that is all ASCII.
PATTERN = (
    r"[^\r\nA-Za-z0-9]?(?:[A-Z]*[a-z]+|[A-Z]+)(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[0-9]{1,3}| ?[^\sA-Za-z0-9]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def join_all(parts: list[bytes], token: bytes) -> list[bytes]:
    """Joins any neighbours that spell `token`, as tiktoken does."""
    joined = []
    for part in parts:
        if joined and joined[-1] + part == token:
            joined[-1] = token
        else:
            joined.append(part)
    return joined


def learn(text: str) -> list[bytes]:
    """The tokens in order of rank: every byte, then the commonest pair again and again."""
    pieces = Counter(piece.encode() for piece in re.findall(PATTERN, text))
    spelling: dict[bytes, list[bytes]] = {}
    counts: Counter[bytes] = Counter()
    holders: dict[bytes, set[bytes]] = defaultdict(set)

    def respell(piece: bytes, parts: list[bytes]) -> None:
        for left, right in pairwise(spelling.get(piece, [])):
            counts[left + right] -= pieces[piece]
        for left, right in pairwise(parts):
            counts[left + right] += pieces[piece]
            holders[left + right].add(piece)
        spelling[piece] = parts

    for piece in pieces:
        respell(piece, [bytes([byte]) for byte in piece])
    tokens = [bytes([byte]) for byte in range(256)]
    while len(tokens) < RANKS:
        token = max(counts, key=lambda pair: (counts[pair], pair))
        for piece in holders.pop(token):
            respell(piece, join_all(spelling[piece], token))
        if token not in tokens:
            tokens.append(token)
    return tokens


def encoding(tokens: list[bytes]) -> tiktoken.Encoding:
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding(
        "scribe", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=SPECIAL
    )
