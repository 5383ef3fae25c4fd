"""Real vocabularies, rebuilt as their makers ship them from the files that install.sh unpacks."""

import base64
import json
import re
import shutil
import struct

import tiktoken
from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaTokenizer, Qwen2Tokenizer
from transformers.tokenization_utils_base import generate_merges

import synthetic
from programs import PEER_FILES

MISTRAL_V3 = "mistral_instruct_tokenizer_240323.model.v3"
LLAMA_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = (
    rf"[{kinds}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for kinds in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
KIMI_PATTERN = (
    r"[\p{Han}]+"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def carrier(folder, vocabulary_size):
    """A model whose weights are holes, for a vocabulary that is then put in its folder."""
    synthetic.write_k2(folder, True, vocab_size=vocabulary_size, num_hidden_layers=1)
    for name in ("tiktoken.model", "tokenizer_config.json"):
        (folder / name).unlink()
    return folder


def stock_gguf(name):
    return PEER_FILES / f"models/ggml-vocab-{name}.gguf"


def stock_strings(name, key):
    """The gguf package takes seconds over arrays this long."""
    data, key = stock_gguf(name).read_bytes(), f"tokenizer.ggml.{key}".encode()
    at = data.index(key) + len(key) + 16
    strings = []
    for _ in range(struct.unpack_from("<Q", data, at - 8)[0]):
        end = at + 8 + struct.unpack_from("<Q", data, at)[0]
        strings.append(data[at + 8 : end].decode())
        at = end
    return strings


def stock_count(name, key):
    data, key = stock_gguf(name).read_bytes(), f"tokenizer.ggml.{key}".encode()
    return struct.unpack_from("<I", data, data.index(key) + len(key) + 4)[0]


def with_pre_tokenizer(template, name):
    """Of a GGUF whose own is 64 question marks. A key of padding keeps the tensors in place."""

    def string(text):
        return struct.pack("<Q", len(text)) + text.encode()

    padding = string("x") + struct.pack("<I", 8) + string("?" * (43 - len(name)))
    data = bytearray(template.replace(string("?" * 64), string(name) + padding))
    struct.pack_into("<Q", data, 16, struct.unpack_from("<Q", data, 16)[0] + 1)
    return data


def stock_bpe(name, size):
    """The first `size` tokens by spelling, the merges, and the remaining tokens."""
    tokens = stock_strings(name, "tokens")
    merges = [tuple(merge.split(" ")) for merge in stock_strings(name, "merges")]
    return {token: i for i, token in enumerate(tokens[:size])}, merges, tokens[size:]


def stock_patterns(kind):
    source = (PEER_FILES / "src/llama-vocab.cpp").read_text()
    listed = re.search(rf"case LLAMA_VOCAB_PRE_TYPE_{kind}:.*?{{\n(.*?)\n *}};", source, re.DOTALL)
    return [json.loads(line.rstrip(",")) for line in listed[1].split("\n")]


def byte_level(model, patterns, *more_steps):
    tokenizer = Tokenizer(model)
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    last = pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, *more_steps, last])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def small_bpe():
    """The bytes, and two merges."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "bc"]
    ids = {token: i for i, token in enumerate(tokens)}
    return byte_level(models.BPE(ids, [("a", "b"), ("b", "c")]), [LLAMA_PATTERN])


def llama3(renamed, patterns=(LLAMA_PATTERN,), ignore_merges=True):
    ids, merges, rest = stock_bpe("llama-bpe", 128000)
    tokenizer = byte_level(models.BPE(ids, merges, ignore_merges=ignore_merges), patterns)
    added = [renamed.get(i, text) for i, text in enumerate(rest, 128000)]
    tokenizer.add_tokens([AddedToken(text, special="think" not in text) for text in added])
    return tokenizer


def deepseek_llm():
    """The model's own file has a Digits step where llama.cpp has its last pattern."""
    ids, merges, _ = stock_bpe("deepseek-llm", 100000)
    patterns = stock_patterns("DEEPSEEK_LLM")[:-1]
    tokenizer = byte_level(models.BPE(ids, merges), patterns, pre_tokenizers.Digits(True))
    tokenizer.add_special_tokens(["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"])
    return tokenizer


def qwen():
    """The pre-tokenizer and the normalizer are the class's own."""
    ids, merges, _ = stock_bpe("qwen2", 151643)
    tokenizer = Qwen2Tokenizer(ids | {"<|endoftext|>": 151643}, merges)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tags = ["<tool_response>", "</tool_response>", "<think>", "</think>"]
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    return tokenizer


def mistral(folder, name="tokenizer.model.v1", **settings):
    """A checkpoint with Mistral's own tokenizer.model, and no tokenizer.json."""
    carrier(folder, 32832)
    shutil.copyfile(PEER_FILES / "mistral" / name, folder / "tokenizer.model")
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | settings))
    return folder


def from_pieces(folder, **options):
    """transformers' class, with merges by score as in the published tokenizer.json files.

    Left to read a tokenizer.model, it ranks them by id, which moves Mistral's runs of spaces from
    last to first.
    """
    pieces = SentencePieceProcessor(str(folder / "tokenizer.model"))
    ids = {pieces.id_to_piece(i): i for i in range(len(pieces))}
    merges = generate_merges(ids, {piece: pieces.get_score(i) for piece, i in ids.items()})
    tokenizer = LlamaTokenizer(ids, merges, **options)
    controls = [piece for piece, i in ids.items() if pieces.is_control(i)]
    tokenizer.add_tokens(controls, special_tokens=True)
    return tokenizer


def kimi(folder):
    lines = map(str.split, (folder / "tiktoken.model").read_text().splitlines())
    added = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    return tiktoken.Encoding(
        "kimi",
        pat_str=KIMI_PATTERN,
        mergeable_ranks={base64.b64decode(token): int(rank) for token, rank in lines},
        special_tokens={token["content"]: int(i) for i, token in added.items()},
    )
