"""GGUFs and importance matrices written by the gguf package, with random data or with holes."""

import math
import re
import tempfile
from pathlib import Path

import gguf
import numpy as np

from answers import cached
from programs import PEERS, run

LLAMA_QUANTIZE = PEERS / "bin/llama-quantize"
LLAMA_SPLIT = PEERS / "bin/llama-gguf-split"
LLAMA_PERPLEXITY = PEERS / "bin/llama-perplexity"
LLAMA_IMATRIX = PEERS / "bin/llama-imatrix"


def finish(writer, holes):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    if holes:
        sizes = [info.nbytes for info in writer.tensors[0].values()]
        writer.write_ti_data_to_file()
        file = writer.fout[0]
        file.truncate(sum(writer.ggml_pad(size, 32) for size in [file.tell(), *sizes]))
    else:
        writer.write_tensors_to_file()
    writer.close()


def write_model(path, architecture, keys, shapes, holes=True, alignment=None):
    """Matrices are F16, and vectors and routers F32, as llama.cpp's converter makes them."""
    writer = gguf.GGUFWriter(path, architecture)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in keys.items():
        adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        adders[type(value)](f"{architecture}.{key}", value)
    random = np.random.default_rng(1)
    for name, shape in shapes.items():
        is_wide = len(shape) == 1 or re.search("ffn_gate_inp|position_embd", name)
        dtype = np.dtype(np.float32 if is_wide else np.float16)
        if holes:
            writer.add_tensor_info(name, shape, dtype, math.prod(shape) * dtype.itemsize)
        else:
            writer.add_tensor(name, (0.02 * random.standard_normal(shape)).astype(dtype))
    finish(writer, holes)
    return path


def write_imatrix(path, shapes, holes=False):
    """An entry for each matrix of a layer. With holes, the sums and counts are all zero."""
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["/somewhere/calibration.txt"])
    writer.add_uint32("imatrix.chunk_count", 3)
    writer.add_uint32("imatrix.chunk_size", 512)
    random = np.random.default_rng(2)
    for name, shape in shapes.items():
        if len(shape) == 1 or not name.startswith("blk."):
            continue
        matrices = math.prod(shape[:-2])
        parts = {"in_sum2": (matrices, shape[-1]), "counts": (matrices if "exps" in name else 1, 1)}
        for ending, size in parts.items():
            if holes:
                writer.add_tensor_info(
                    f"{name}.{ending}", size, np.dtype(np.float32), 4 * math.prod(size)
                )
            else:
                values = np.ceil(100 * random.lognormal(0, 1, size)).astype(np.float32)
                writer.add_tensor(f"{name}.{ending}", values)
    finish(writer, holes)
    return path


@cached
def their_types(*words):
    """Each tensor's type, by llama-quantize --dry-run."""
    log = run(LLAMA_QUANTIZE, "--dry-run", *words).stderr
    rows = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .* type = +(\w+),.*?(?:\((\w+)\))?$", log, re.M)
    assert rows, log
    return {name: (new or old).upper() for name, old, new in rows}


@cached
def llama_cpp_divergence(model, logits):
    """The mean KL divergence from logits that llama-perplexity saved."""
    flags = ["-t", 1, "--no-warmup", "--kl-divergence-base", logits, "--kl-divergence"]
    result = run(LLAMA_PERPLEXITY, "-m", model, *flags)
    return float(re.search(r"Mean +KLD: +(\S+)", result.stdout + result.stderr)[1])


@cached
def their_output(program, *words):
    """The file that a program writes where the words have "OUT"."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "out.gguf"
        run(program, *(out if word == "OUT" else word for word in words))
        return out.read_bytes()


def llama_quantize(source, out, mix, *flags):
    out.write_bytes(their_output(LLAMA_QUANTIZE, *flags, source, "OUT", mix))
    return out


def llama_imatrix(model, out, *flags):
    out.write_bytes(their_output(LLAMA_IMATRIX, "-m", model, *flags, "-o", "OUT"))
    return out


def keys_of(path):
    fields = gguf.GGUFReader(path).fields.items()
    return {key: (field.types, field.contents()) for key, field in fields if "GGUF." not in key}


def tensors_of(path):
    return [
        (tensor.name, tensor.tensor_type.name, list(tensor.shape), tensor.data.tobytes())
        for tensor in gguf.GGUFReader(path).tensors
    ]


def decoder(layers, hidden, heads, key_heads, experts=0, is_tied=False, is_fused=False, width=512):
    """The keys and shapes of a Llama, a Mixtral or, with fused attention, a Falcon."""
    keys = {"block_count": layers, "context_length": 128, "embedding_length": hidden}
    keys |= {"feed_forward_length": width, "vocab_size": 768}
    keys |= {"attention.head_count": heads, "attention.head_count_kv": key_heads}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-5, "attention.layer_norm_epsilon": 1e-5}
    narrow = hidden // heads * key_heads
    layer = {"attn_norm": [hidden], "ffn_norm": [hidden], "attn_output": [hidden, hidden]}
    if is_fused:
        layer |= {"attn_qkv": [hidden + 2 * narrow, hidden]}
    else:
        layer |= {
            "attn_q": [hidden, hidden],
            "attn_k": [narrow, hidden],
            "attn_v": [narrow, hidden],
        }
    forward = {"ffn_gate": [width, hidden], "ffn_up": [width, hidden], "ffn_down": [hidden, width]}
    if experts:
        keys |= {"expert_count": experts, "expert_used_count": 2}
        forward = {f"{name}_exps": [experts, *shape] for name, shape in forward.items()}
        forward |= {"ffn_gate_inp": [experts, hidden]}
    shapes = {"token_embd.weight": [768, hidden], "output_norm.weight": [hidden]}
    shapes |= {} if is_tied else {"output.weight": [768, hidden]}
    for number in range(layers):
        shapes |= {f"blk.{number}.{name}.weight": size for name, size in (layer | forward).items()}
    return keys, shapes
