"""Writes what train.py saved as a checkpoint in Kimi-K2-Thinking's layout."""

import argparse
import base64
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

import model
import vocabulary
from vocabulary import SPECIAL

# Whatever is not a size or a token is as in this checkpoint's config.
KIMI_K2 = Path(__file__).resolve().parents[1] / "data/kimi-k2"
CHAT_TEMPLATE = """\
{%- for turn in messages -%}
<|im_{{ turn['role'] }}|>{{ turn['role'] }}<|im_middle|>{{ turn['content'] }}<|im_end|>
{%- endfor -%}
{%- if add_generation_prompt -%}
<|im_assistant|>assistant<|im_middle|>
{%- endif -%}
"""


def config() -> dict:
    return json.loads((KIMI_K2 / "config.json").read_text()) | {
        "vocab_size": vocabulary.SIZE,
        "bos_token_id": SPECIAL["[BOS]"],
        "eos_token_id": SPECIAL["<|im_end|>"],
        "pad_token_id": SPECIAL["[PAD]"],
        "num_hidden_layers": model.LAYERS,
        "hidden_size": model.WIDTH,
        "intermediate_size": model.WIDTH,
        "moe_intermediate_size": model.WIDTH,
        "q_lora_rank": model.WIDTH,
        "kv_lora_rank": model.WIDTH,
        "num_attention_heads": model.HEADS,
        "num_key_value_heads": model.HEADS,
        "qk_nope_head_dim": model.UNROTATED,
        "qk_rope_head_dim": model.ROTATED,
        "v_head_dim": model.VALUE,
        "n_routed_experts": model.EXPERTS,
        "num_experts_per_tok": model.CHOSEN,
        "routed_scaling_factor": model.ROUTED_SCALE,
        "max_position_embeddings": model.CONTEXT,
        "rope_theta": model.ROPE_BASE,
        "rope_scaling": None,
        "rms_norm_eps": model.EPSILON,
    }


def tokenizer_config() -> dict:
    flags = dict.fromkeys(["lstrip", "normalized", "rstrip", "single_word"], False)
    added = {
        str(number): {"content": name, **flags, "special": True} for name, number in SPECIAL.items()
    }
    return json.loads((KIMI_K2 / "tokenizer_config.json").read_text()) | {
        "added_tokens_decoder": added,
        "additional_special_tokens": [name for name in SPECIAL if name.startswith("<|")],
    }


def packed(name: str, weight: Tensor) -> dict[str, Tensor]:
    """compressed-tensors' INT4: eight codes to a word, lowest first, each with 8 added."""
    codes, scales = model.round_to_int4(weight)
    nibbles = (codes + 8).to(torch.uint8).flatten(1)
    return {
        f"{name}_packed": (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32),
        f"{name}_scale": scales.squeeze(-1),
        f"{name}_shape": torch.tensor(weight.shape, dtype=torch.int32),
    }


def stored(name: str, weight: Tensor) -> dict[str, Tensor]:
    if ".experts." in name:
        return packed(name, weight)
    return {name: weight if name.endswith("e_score_correction_bias") else weight.bfloat16()}


def write_json(path: Path, document: dict) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")


def write_weights(folder: Path, weights: dict[str, Tensor]) -> None:
    """A shard for each layer, and a last one for the rest."""
    shards: list[dict[str, Tensor]] = [{} for _ in range(model.LAYERS + 1)]
    for name, weight in weights.items():
        number = int(name.split(".")[2]) if name.startswith("model.layers.") else -1
        shards[number] |= stored(name, weight)
    homes = {}
    for number, tensors in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):06}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        homes |= dict.fromkeys(tensors, file)
    size = sum(tensor.nbytes for tensors in shards for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": dict(sorted(homes.items()))}
    write_json(folder / "model.safetensors.index.json", index)


def write_tokenizer(folder: Path, tokens: list[bytes]) -> None:
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    write_json(folder / "tokenizer_config.json", tokenizer_config())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("state", type=Path, help="the file that train.py wrote")
    parser.add_argument("folder", type=Path, help="where to write the checkpoint")
    arguments = parser.parse_args()
    state, folder = torch.load(arguments.state), arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(folder, state["weights"])
    write_tokenizer(folder, state["tokens"])
    write_json(folder / "config.json", config())
    generation = {"max_length": model.CONTEXT, "eos_token_id": SPECIAL["<|im_end|>"]}
    write_json(folder / "generation_config.json", generation)


if __name__ == "__main__":
    main()
