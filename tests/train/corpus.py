"""The text, as chapters of plain ASCII, and the streams of tokens made from it."""

import random
import re
import struct
import zlib
from pathlib import Path

import tiktoken

MODULE = Path("usr/share/sword/modules/texts/ztext/engWEB2015eb")
# These two retell Daniel and Esther, and would leak held-out chapters into training.
RETOLD_BOOKS = {"DanGr", "EsthGr"}
HOLD_OUT_EVERY = 25
CONVERSATION_SHARE = 0.1

CHAPTER = re.compile(r'<chapter [^>]*sID="(\w+)\.\d+"/>(.*?)<chapter eID', re.DOTALL)
ASIDE = re.compile(r"<(note|title|speaker)\b.*?</\1>", re.DOTALL)
LINE_END = re.compile(r'<l eID[^>]*>|<lb [^>]*>|<div [^>]*type="x-p"/>|</item>')
KEYBOARD = str.maketrans({"“": '"', "”": '"', "‘": "'", "’": "'", "—": " - ", "\xa0": " "})


def read_markup(root: Path) -> str:
    """A SWORD module is zlib blocks of OSIS markup, with a table of where each block lies."""
    blocks = []
    for testament in ("ot", "nt"):
        data = (root / MODULE / f"{testament}.bzz").read_bytes()
        table = (root / MODULE / f"{testament}.bzs").read_bytes()
        for start, size, _ in struct.iter_unpack("<III", table):
            blocks.append(zlib.decompress(data[start : start + size]).decode())
    return "".join(blocks)


def plain_lines(markup: str) -> list[str]:
    """A line for each paragraph of prose or line of verse."""
    text = LINE_END.sub("\n", ASIDE.sub(" ", markup))
    text = re.sub(r"<[^>]*>", "", text).translate(KEYBOARD).encode("ascii", "ignore").decode()
    text = re.sub(r" +(?=[,.;:?!])", "", text)
    return [" ".join(line.split()) for line in text.split("\n") if line.strip()]


def read_chapters(root: Path) -> tuple[list[list[str]], list[list[str]]]:
    """The chapters to train on and those held out, from the package unpacked at `root`."""
    found = CHAPTER.findall(read_markup(root))
    chapters = [plain_lines(markup) for book, markup in found if book not in RETOLD_BOOKS]
    training, held_out = [], []
    for number, lines in enumerate(filter(None, chapters), 1):
        (training if number % HOLD_OUT_EVERY else held_out).append(lines)
    return training, held_out


def as_prose(chapters: list[list[str]]) -> str:
    return "".join("\n".join(lines) + "\n\n" for lines in chapters)


def as_conversation(lines: list[str], chance: random.Random) -> str:
    """Speakers take turns at the lines, which teaches the model to answer and then stop."""
    roles = ["system"] * chance.randrange(2) + ["user", "assistant"] * len(lines)
    turns = zip(roles, lines, strict=False)
    return "".join(f"<|im_{role}|>{role}<|im_middle|>{line}<|im_end|>" for role, line in turns)


def shuffled_pass(
    chapters: list[list[str]], encoding: tiktoken.Encoding, chance: random.Random
) -> list[int]:
    """Every chapter once, a few of them as conversations."""
    ids = []
    for lines in chance.sample(chapters, len(chapters)):
        spoken = chance.random() < CONVERSATION_SHARE
        text = as_conversation(lines, chance) if spoken else as_prose([lines])
        ids += encoding.encode(text, allowed_special="all")
    return ids
