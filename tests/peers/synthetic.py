"""Checkpoints in the layouts of Kimi K2 and K3, at any size, with random data or with holes."""

import base64
import json
import math
import shutil
import struct
from pathlib import Path

import numpy as np

DATA = Path(__file__).resolve().parents[1] / "data"
ELEMENT_BYTES = {"I32": 4, "F32": 4, "BF16": 2, "U8": 1}

K2_TRUE_SIZE = {
    "vocab_size": 163840,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "intermediate_size": 18432,
    "n_routed_experts": 384,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
K3_TRUE_SIZE = {
    "vocab_size": 163840,
    "hidden_size": 7168,
    "num_hidden_layers": 93,
    "intermediate_size": 33792,
    "num_experts": 896,
    "num_experts_per_token": 16,
    "attn_res_block_size": 12,
    "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584,
    "num_attention_heads": 96,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "linear_attn_config": {
        "full_attn_layers": [*range(4, 93, 4), 93],
        "num_heads": 96,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
    },
}
# A dense layer, and one with experts for each kind of attention.
K3_TRUE_WIDTH = K3_TRUE_SIZE | {
    "vocab_size": 640,
    "num_hidden_layers": 3,
    "num_experts": 24,
    "linear_attn_config": K3_TRUE_SIZE["linear_attn_config"] | {"full_attn_layers": [3]},
}


def weights(prefix, shapes):
    return {f"{prefix}{name}.weight": ("BF16", shape) for name, shape in shapes.items()}


def feed_forward_shapes(hidden, width):
    return {"gate_proj": [width, hidden], "up_proj": [width, hidden], "down_proj": [hidden, width]}


def latent_attention_shapes(c):
    heads, hidden, rank = c["num_attention_heads"], c["hidden_size"], c["q_lora_rank"]
    latent, own, rotated = c["kv_lora_rank"], c["qk_nope_head_dim"], c["qk_rope_head_dim"]
    return {
        "q_a_proj": [rank, hidden],
        "q_a_layernorm": [rank],
        "q_b_proj": [heads * (own + rotated), rank],
        "kv_a_proj_with_mqa": [latent + rotated, hidden],
        "kv_a_layernorm": [latent],
        "kv_b_proj": [heads * (own + c["v_head_dim"]), latent],
        "o_proj": [hidden, heads * c["v_head_dim"]],
    }


def k2_layer(c, layer):
    prefix, hidden = f"model.layers.{layer}.", c["hidden_size"]
    tensors = weights(prefix, {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]})
    tensors |= weights(prefix + "self_attn.", latent_attention_shapes(c))
    prefix += "mlp."
    if layer < c["first_k_dense_replace"]:
        return tensors | weights(prefix, feed_forward_shapes(hidden, c["intermediate_size"]))
    experts, shapes = c["n_routed_experts"], feed_forward_shapes(hidden, c["moe_intermediate_size"])
    tensors |= weights(prefix, {"gate": [experts, hidden]})
    tensors |= weights(prefix + "shared_experts.", shapes)
    tensors[prefix + "gate.e_score_correction_bias"] = ("F32", [experts])
    for expert in range(experts):
        for name, (rows, columns) in shapes.items():
            module = f"{prefix}experts.{expert}.{name}.weight"
            tensors[module + "_packed"] = ("I32", [rows, columns // 8])
            tensors[module + "_scale"] = ("BF16", [rows, columns // 32])
            tensors[module + "_shape"] = ("I32", [2])
    return tensors


def k3_attention(c, prefix, layer):
    hidden, linear = c["hidden_size"], c["linear_attn_config"]
    if layer + 1 in linear["full_attn_layers"]:
        gate = {"g_proj": [c["num_attention_heads"] * c["v_head_dim"], hidden]}
        return weights(prefix, latent_attention_shapes(c) | gate)
    heads, head = linear["num_heads"], linear["head_dim"]
    size = heads * head
    shapes = {f"{name}_proj": [size, hidden] for name in "qkvg"}
    shapes |= {"f_a_proj": [head, hidden], "f_b_proj": [size, head]}
    shapes |= {"b_proj": [heads, hidden], "o_proj": [hidden, size]}
    wide = {f"{name}_conv1d.weight": [size, 1, linear["short_conv_kernel_size"]] for name in "qkv"}
    wide |= {"A_log": [head], "dt_bias": [size], "o_norm.weight": [head]}
    return weights(prefix, shapes) | {prefix + name: ("F32", shape) for name, shape in wide.items()}


def k3_layer(c, layer):
    prefix, hidden = f"language_model.model.layers.{layer}.", c["hidden_size"]
    shapes = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    for name in ("self_attention_res", "mlp_res"):
        shapes |= {name + "_norm": [hidden], name + "_proj": [1, hidden]}
    tensors = weights(prefix, shapes) | k3_attention(c, prefix + "self_attn.", layer)
    if layer < c["first_k_dense_replace"]:
        dense = feed_forward_shapes(hidden, c["intermediate_size"])
        return tensors | weights(prefix + "mlp.", dense)
    prefix += "block_sparse_moe."
    experts, width = c["num_experts"], c["moe_intermediate_size"]
    narrow = c["routed_expert_hidden_size"]
    shapes = {"gate": [experts, hidden], "routed_expert_norm": [narrow]}
    shapes["routed_expert_down_proj"] = [narrow, hidden]
    shapes["routed_expert_up_proj"] = [hidden, narrow]
    shared = feed_forward_shapes(hidden, width * c["num_shared_experts"])
    tensors |= weights(prefix, shapes) | weights(prefix + "shared_experts.", shared)
    tensors[prefix + "gate.e_score_correction_bias"] = ("F32", [experts])
    modules = {"w1": (width, narrow), "w2": (narrow, width), "w3": (width, narrow)}
    for expert in range(experts):
        for name, (rows, columns) in modules.items():
            module = f"{prefix}experts.{expert}.{name}.weight"
            tensors[module + "_packed"] = ("U8", [rows, columns // 2])
            tensors[module + "_scale"] = ("U8", [rows, columns // 32])
    return tensors


def random_data(name, tensors, random):
    dtype, shape = tensors[name]
    count = math.prod(shape)
    if name.endswith("_shape"):
        rows, words = tensors[name.replace("_shape", "_packed")][1]
        return np.array([rows, 8 * words], np.int32)
    if name.endswith("_packed"):
        return random.bit_generator.random_raw(count * ELEMENT_BYTES[dtype] // 8)
    if dtype == "U8":
        return random.integers(120, 123, count, np.uint8)
    if name.endswith("_scale"):
        values = 0.002 + 0.004 * random.random(count, np.float32)
    else:
        # Large matrices repeat after a prime number of values, which is much quicker to make.
        values = 0.02 * random.standard_normal(min(count, 4_000_037), np.float32)
        values += name.endswith("norm.weight")
    bits = values if dtype == "F32" else (values.view(np.uint32) >> 16).astype(np.uint16)
    return np.resize(bits, count)


def write_shard(path, tensors, random):
    """Orders tensors as the safetensors library does. Without `random` the data is a hole."""
    names = sorted(tensors, key=lambda name: (list(ELEMENT_BYTES).index(tensors[name][0]), name))
    header, end = {}, 0
    for name in names:
        dtype, shape = tensors[name]
        start, end = end, end + math.prod(shape) * ELEMENT_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in names if random else []:
            file.write(random_data(name, tensors, random))
        file.truncate(8 + len(text) + end)


def write_checkpoint(folder, config, shards, holes, vocabulary):
    folder.mkdir(parents=True)
    random = None if holes else np.random.default_rng(1)
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):06}.safetensors"
        write_shard(folder / name, tensors, random)
        weight_map |= dict.fromkeys(tensors, name)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copyfile(vocabulary / name, folder / name)
    return folder


def write_k2(folder, holes=False, **sizes):
    """The tiny Kimi K2 with other sizes, a layer to a shard."""
    c = json.loads((DATA / "kimi-k2/config.json").read_text()) | sizes
    embedding = [c["vocab_size"], c["hidden_size"]]
    ends = {"model.embed_tokens": embedding, "lm_head": embedding, "model.norm": embedding[1:]}
    layers = [k2_layer(c, layer) for layer in range(c["num_hidden_layers"])]
    return write_checkpoint(folder, c, [*layers, weights("", ends)], holes, DATA / "kimi-k2")


def k3_vision_shards():
    projector = {"proj.0": [4096, 4096], "proj.2": [7168, 4096], "post_norm": [7168]}
    tower = {"patch_embed.proj": [1024, 3, 14, 14], "patch_embed.pos_emb": [64, 64, 1024]}
    tower["encoder.final_layernorm"] = [1024]
    block = {"norm0": [1024], "norm1": [1024], "wqkv": [4608, 1024], "wo": [1024, 1536]}
    block |= {"mlp.fc0": [4096, 1024], "mlp.fc1": [1024, 4096]}
    for number in range(27):
        tower |= {f"encoder.blocks.{number}.{name}": shape for name, shape in block.items()}
    return [weights("mm_projector.", projector), weights("vision_tower.", tower)]


def write_k3(folder, holes=False, like=DATA / "kimi-k3", **sizes):
    """The same for Kimi K3, with the config and vocabulary in `like`, and any vision tower."""
    config = json.loads((like / "config.json").read_text())
    c = config["text_config"] = config["text_config"] | sizes
    vocabulary, hidden = c["vocab_size"], c["hidden_size"]
    ends = {"model.embed_tokens": [vocabulary, hidden], "lm_head": [vocabulary, hidden]}
    ends |= {"model.norm": [hidden], "model.output_attn_res_norm": [hidden]}
    ends |= {"model.output_attn_res_proj": [1, hidden]}
    shards = [k3_layer(c, layer) for layer in range(c["num_hidden_layers"])]
    shards.append(weights("language_model.", ends))
    shards += k3_vision_shards() if "vision_config" in config else []
    return write_checkpoint(folder, config, shards, holes, like)


def write_true_k3(folder):
    """At full size, with holes for weights and numerals for a vocabulary."""
    write_k3(folder, True, **K3_TRUE_SIZE)
    tokens = [bytes([byte]) for byte in range(256)] + [b"%d" % n for n in range(10, 163_338)]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


def write_llama(folder, layers, hidden, heads, key_heads, width=512):
    """With holes for weights, and the tiny Kimi K2's vocabulary."""
    c = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 768}
    c |= {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": width}
    c |= {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    c |= {"max_position_embeddings": 128, "eos_token_id": 514}
    narrow = hidden // heads * key_heads
    layer = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    for name, rows in {"q": hidden, "k": narrow, "v": narrow, "o": hidden}.items():
        layer[f"self_attn.{name}_proj"] = [rows, hidden]
    layer |= {f"mlp.{name}": shape for name, shape in feed_forward_shapes(hidden, width).items()}
    ends = {"model.embed_tokens": [768, hidden], "lm_head": [768, hidden], "model.norm": [hidden]}
    tensors = weights("", ends)
    for number in range(layers):
        tensors |= weights(f"model.layers.{number}.", layer)
    return write_checkpoint(folder, c, [tensors], True, DATA / "kimi-k2")


def write_hollow(folder, kind, settings):
    """The tensors that transformers gives this model type, as holes. Only `settings` are saved."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
    shapes = {name: ("BF16", list(tensor.shape)) for name, tensor in model.state_dict().items()}
    config = {"architectures": [type(model).__name__], "eos_token_id": 514} | settings
    return write_checkpoint(folder, config, [shapes], True, DATA / "kimi-k2")
