"""Writes corpus/. Inputs whose names start with "bad-" must be refused, and the others read."""

import base64
import json
import struct
from pathlib import Path

U8, U16, U32, I32, F32, BOOL, STRING, ARRAY, U64 = 0, 2, 4, 5, 6, 7, 8, 9, 10
FORMATS = {U8: "B", U16: "H", U32: "I", I32: "i", F32: "f", BOOL: "?", U64: "Q"}
HASH = "0123456789abcdef" * 2
MARK = "\u2581"


def encoded(part):
    if isinstance(part, dict):
        part = json.dumps(part, separators=(",", ":"), ensure_ascii=False)
    return part.encode() if isinstance(part, str) else part


def bundle(files):
    return b"\n".join(f"==> {name} <==\n".encode() + encoded(part) for name, part in files.items())


def table(tensors, offsets_key="data_offsets"):
    entries, end = {}, 0
    for name, dtype, shape, size in tensors:
        entries[name] = {"dtype": dtype, "shape": shape, offsets_key: [end, end + size]}
        end += size
    return entries, end


def shard(*tensors):
    """Without the header's length, which the target adds."""
    entries, size = table(tensors)
    return encoded({"__metadata__": {"format": "pt"}} | entries) + b"\n" + b"x" * size


def safetensors_inputs():
    a, b = ("a.weight", "BF16", [2, 3], 12), ("b", "F4", [4], 2)
    plain = shard(a, b, ("scalar", "I64", [], 8), ("empty", "F32", [0, 5], 0))
    config = (
        '\ufeff{"transformers_weights":"w.safetensors","n":[NaN,-Infinity,1e30,true,null],'
        '"text_config":{"s":"\\u00e9\\ud83d\\ude00\\n\u202e\x9b","e":{}}}'
    )

    def indexed(second):
        return bundle(
            {
                "model.safetensors.index.json": {
                    "metadata": {"total_size": 14},
                    "weight_map": {"a.weight": "m-1-of-2.safetensors", "b": second},
                },
                "m-1-of-2.safetensors": shard(a),
                "m-2-of-2.safetensors": shard(b),
            }
        )

    inventory = table([a, b], "offsets")[0]
    return {
        "plain": plain,
        "with-length": struct.pack("<Q", plain.index(b"\n") + 1) + plain,
        "config": bundle({"config.json": config, "w.safetensors": shard(a)}),
        "indexed": indexed("m-2-of-2.safetensors"),
        "inventory": bundle(
            {"config.json": {}, "tensor_inventory_offsets.json": inventory, "b": "xx"}
        ),
        "bad-shard-outside": indexed("../m-2-of-2.safetensors"),
        "bad-rank": shard(("a", "U8", [1] * 17, 1)),
        "bad-empty-and-vast": shard(("a", "U8", [0, 2**60, 2**60], 0)),
        "bad-depth": bundle({"config.json": '{"a":' + "[" * 101 + "]" * 101 + "}"}),
    }


def gguf_value(kind, value):
    if isinstance(value, list):
        return struct.pack("<IQ", kind, len(value)) + b"".join(gguf_value(kind, v) for v in value)
    if kind == STRING:
        return struct.pack("<Q", len(encoded(value))) + encoded(value)
    return struct.pack("<" + FORMATS[kind], value)


def gguf(keys, tensors=(), data=None):
    """A tensor is its name, its dimensions from the innermost, its type and its size."""
    out = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    for key, (kind, value) in keys.items():
        out += gguf_value(STRING, key) + gguf_value(U32, ARRAY if isinstance(value, list) else kind)
        out += gguf_value(kind, value)
    offset = 0
    for name, shape, kind, size in tensors:
        out += gguf_value(STRING, name)
        out += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset % 2**64)
        offset += size + -size % 32
    return out + bytes(-len(out) % 32) + (bytes(offset) if data is None else data)


def gguf_inputs():
    keys = {
        "general.architecture": (STRING, "m"),
        "general.alignment": (U32, 32),
        "f": (F32, 0.5),
        "b": (BOOL, True),
        "counts": (I32, [1, -2, 3]),
        "bytes": (U8, [1, 2]),
        "texts": (STRING, ["a", "", "bc"]),
    }
    norm, matrix = ("norm", [4], 0, 16), ("matrix", [32, 2], 8, 68)
    counts = {
        "leading_dense_block_count": 1,
        "block_count": 2,
        "expert_count": 2,
        "expert_feed_forward_length": 32,
        "embedding_length": 32,
        "experts.group_size": 32,
    }
    spine = {f"m.{key}": (U32, count) for key, count in counts.items()} | {
        "general.architecture": (STRING, "m"),
        "m.experts.source": (STRING, "kconv-int4-v1"),
        "m.experts.scale_type": (STRING, "BF16"),
        "m.experts.primary_dir": (STRING, "experts"),
        "m.experts.file_bytes": (U64, 1728),
    }
    # Their sizes add up to 2^64, which would put the next tensor at the start again.
    vast = [(f"{i}_exps.w", [2**56], 0, 2**58) for i in range(64)]

    def split(number, tensor):
        own = {"split.no": (U16, number), "split.count": (U16, 2), "split.tensors.count": (I32, 2)}
        return {f"model-0000{number + 1}-of-00002.gguf": gguf(own, [tensor])}

    return {
        "plain": gguf(keys, [norm, matrix]),
        "splits": bundle(split(0, norm) | split(1, matrix)),
        "spine": gguf(spine, [norm, ("up_exps.weight", [32, 32, 2], 2, 1152)], bytes(32)),
        "bad-offsets-wrap": gguf(spine, [*vast, norm], bytes(32)),
        "bad-tensor-count": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    }


def records(text):
    """Without checksums, which the target adds."""
    lines = [line.strip().replace(" ", "\t") for line in text.strip().splitlines()]
    return "\n".join([*lines, "check\n"]).replace("#", HASH)


def manifest_inputs():
    def manifest(head):
        return records(f"""
            kconv-manifest 1
            plan quantize # 2
            option type Q4%25%09
            source model.safetensors 100 1 2
            zeros 0 8 64
            origin # # #
            {head}
            body
            check
            piece 0 0 32 header  # # # 0
            piece 1 32 32 a.weight Q8_0 # # # 1 0.5 2 1e-3 4
            config {{}}
            tensor 0 8 a.weight BF16 [2,3]
            end""")

    def journal(file):
        text = f"""
            kconv-journal 1
            plan dequant # replace
            source model.safetensors 100 1 2
            file {file}
            check
            done 0 # # 0 1 2 3 4
            undone 0
            zeros 0 8 64
            published 0 5"""
        return bundle({"out.kconv.journal": records(text) + "done\t1"})

    store = """artifact folder out
        experts 1 3 4 1728
        folder .
        home experts-b ../b /drive/b
        file experts-b/L1-E0.bin 64 1 0
        entry spine.gguf 128 1 64"""
    splits = """artifact file out.gguf
        entry out-00001-of-00002.gguf 64 1 0
        file out.gguf.sparse.json 64 1 0"""
    return {
        "store": manifest(store),
        "splits": manifest(splits),
        "link": records("kconv-home 1\nmanifest out.kconv /drive/out.kconv"),
        "journal": journal("experts/L1-E0.bin"),
        "bad-file-outside": manifest(store.replace("spine.gguf", "%2E%2E/spine.gguf")),
        "bad-empty-place": manifest(store.replace("../b /drive/b", ".  x")),
        "bad-journal-names-folder": journal("./"),
    }


def imatrix_inputs():
    keys = {
        "general.type": (STRING, "imatrix"),
        "imatrix.datasets": (STRING, ["text"]),
        "imatrix.chunk_count": (U32, 3),
    }
    tensors = [
        ("a.in_sum2", [4], 0, 16),
        ("a.counts", [1], 0, 4),
        ("e.in_sum2", [4, 2], 0, 32),
        ("e.counts", [1, 2], 0, 8),
    ]
    extended = keys | {
        "imatrix.covariance.weights": (STRING, ["a", "e"]),
        "imatrix.covariance.inputs": (STRING, ["a", "a"]),
        "imatrix.covariance.band_columns": (I32, [32, 32]),
        "imatrix.sensitivity.names": (STRING, ["a", "token_embd.look_up"]),
    }
    extras = [
        ("a.covariance", [8, 1], 0, 32),
        ("a.covariance_tokens", [1], 0, 4),
        ("sensitivities", [2], 0, 8),
    ]
    entries = struct.pack("<i", 2)
    for name in b"a", b"b":
        entries += struct.pack("<i1sii2f", 1, name, 3, 2, 0.5, 2)
    return {
        "gguf": gguf(keys, tensors, struct.pack("<f", 2) * 32),
        "covariance": gguf(extended, tensors + extras, struct.pack("<f", 2) * 56),
        "bad-no-covariance": gguf(extended, tensors + extras[1:]),
        "legacy": entries,
        "legacy-with-dataset": entries + struct.pack("<ii4s", 3, 4, b"text"),
        "bad-no-counts": gguf(keys, tensors[:1]),
        "bad-entry-count": struct.pack("<i", 2**31 - 1) + entries[4:],
    }


def protobuf(*fields):
    def varint(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    out = b""
    for number, value in fields:
        if isinstance(value, float):
            out += varint(number << 3 | 5) + struct.pack("<f", value)
        elif isinstance(value, int):
            out += varint(number << 3) + varint(value)
        else:
            out += varint(number << 3 | 2) + varint(len(encoded(value))) + encoded(value)
    return out


def vocabulary_inputs():
    def checkpoint(files, size=12):
        config = {"vocab_size": size, "model_type": "gpt2", "eos_token_id": [1]}
        return bundle({"config.json": config, "model.safetensors": "{}\n"} | files)

    def numbered(tokens):
        return {token: i for i, token in enumerate(tokens)}

    tokens = ["a", "b", "\u0120", "ab", "\u0120ab", "<|endoftext|>"]
    settings = {
        "tokenizer_config.json": {
            "added_tokens_decoder": {"7": {"content": "<x>", "special": True, "lstrip": True}},
            "bos_token": {"content": "<x>"},
            "additional_special_tokens": ["a"],
            "chat_template": [{"name": "default", "template": "x"}, {"name": "t", "template": "y"}],
            "add_bos_token": True,
            "legacy": False,
        }
    }
    byte_level = {
        "added_tokens": [{"id": 6, "content": "<y>", "normalized": True}],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}],
        },
        "post_processor": {"single": [{"SpecialToken": {}}, {"Sequence": {}}]},
        "model": {"type": "BPE", "vocab": numbered(tokens), "merges": ["a b", [" ", "ab"]]},
    }
    types = {"<unk>": 2, "<s>": 3, "<0x0A>": 6, MARK: 1, "a": 4, MARK + "a": 1}
    pieces = list(types)
    sentence_piece = protobuf(
        *[(1, protobuf((1, p), (2, -1.5), (3, t))) for p, t in types.items()],
        (2, protobuf((3, 2), (35, 1), (42, 1))),
        (3, protobuf((3, 1), (4, 0))),
    )

    def with_fallback(listed, steps):
        model = {"byte_fallback": True, "vocab": numbered(listed), "merges": [MARK + " a"]}
        return {"tokenizer.json": steps | {"model": model}}

    metaspace = {"type": "Metaspace", "replacement": MARK, "prepend_scheme": "first"}
    normalizers = [
        {"type": "Prepend", "prepend": MARK},
        {"type": "Replace", "pattern": {"String": " "}, "content": MARK},
    ]
    ranks = [bytes([byte]) for byte in range(256)] + [b"ab", b"abc", b"abab"]
    tiktoken = "".join(f"{base64.b64encode(t).decode()} {i}\n" for i, t in enumerate(ranks))

    def in_gguf(model, others):
        keys = {
            "tokenizer.ggml.model": (STRING, model),
            "tokenizer.ggml.tokens": (STRING, tokens),
            "tokenizer.ggml.token_type": (I32, [1, 1, 1, 1, 4, 3]),
            "tokenizer.ggml.eos_token_id": (U32, 5),
        }
        return bundle({"model.gguf": gguf(keys | others)})

    return {
        "byte-level": checkpoint({"tokenizer.json": byte_level} | settings),
        "byte-fallback": checkpoint(
            with_fallback(
                pieces + [f"<0x{byte:02X}>" for byte in range(0x80, 0xC0)],
                {"pre_tokenizer": metaspace},
            ),
            72,
        ),
        "json-and-pieces": checkpoint(
            with_fallback(
                pieces,
                {
                    "added_tokens": [{"id": 4, "content": "a"}],
                    "normalizer": {"type": "Sequence", "normalizers": normalizers},
                },
            )
            | {"tokenizer.model": sentence_piece}
        ),
        "sentence-piece": checkpoint(
            {"tokenizer.model": sentence_piece, "added_tokens.json": {"<z>": 8}} | settings
        ),
        "vocab-and-merges": checkpoint(
            {
                "vocab.json": numbered(tokens),
                "merges.txt": "#version: 0.2\r\na b\n\u0120 ab\n",
                "special_tokens_map.json": {"unk_token": "b"},
                "chat_template.jinja": "x\r\n",
            }
        ),
        "tiktoken": checkpoint({"tokenizer_config.json": {}, "tiktoken.model": tiktoken}, 515),
        "gguf-gpt2": in_gguf(
            "gpt2",
            {
                "tokenizer.ggml.pre": (STRING, "qwen2"),
                "tokenizer.ggml.merges": (STRING, ["a b"]),
                "kconv.tokenizer.lstrip_ids": (I32, [5]),
                "tokenizer.chat_template": (STRING, "x"),
            },
        ),
        "gguf-llama": in_gguf(
            "llama",
            {
                "tokenizer.ggml.scores": (F32, [-1.0] * 6),
                "kconv.tokenizer.prepend_scheme": (STRING, "first"),
                "kconv.tokenizer.merges": (STRING, ["a b"]),
            },
        ),
        "gguf-ds4": in_gguf("kimi-k3-tiktoken", {}),
        "bad-rule-id": in_gguf("llama", {"kconv.tokenizer.rstrip_ids": (I32, [6])}),
    }


def template_inputs():
    return {
        "loop": "{%- set n = namespace(a=[]) %}{% for m in messages if m.role != 'x' -%}\n"
        "{% set n.a = n.a + [m.content[::-1] | trim, loop.index * 2 // 3] %}{% else %}{% endfor %}"
        "{# c #}{{ n.a | map('string') | sort | join(', ') }}{% raw %}{{{% endraw %}",
        "macro": "{% macro f(x, y=1.5) %}{{ '%s {}\\u00e9'.format(y) % x if x is not none }}"
        "{% endmacro %}{% filter indent(2) %}{{ f(messages | tojson(indent=1)) }}{% endfilter %}"
        "{{ {'a': (1, 2)}.items() | list ~ 'a b'.rsplit(' ', 1)[0].upper() ~ 2.5 | round | int }}",
        "bad-unclosed": "{% if messages %}",
    }


def main():
    corpora = {
        "safetensors": safetensors_inputs(),
        "gguf": gguf_inputs(),
        "manifest": manifest_inputs(),
        "imatrix": imatrix_inputs(),
        "vocabulary": vocabulary_inputs(),
        "template": template_inputs(),
    }
    for target, inputs in corpora.items():
        folder = Path(__file__).parent / "corpus" / target
        folder.mkdir(parents=True, exist_ok=True)
        for name, contents in inputs.items():
            (folder / name).write_bytes(encoded(contents))


if __name__ == "__main__":
    main()
