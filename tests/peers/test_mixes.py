"""The type of every tensor, beside llama-quantize --dry-run."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

import ggml
import ggufs
import synthetic
from ggufs import LLAMA_QUANTIZE, their_types
from judges import quantize
from programs import KCONV, measure, run_json

# kconv reads these and cannot make them.
UNMADE = {"Q1_0", "Q2_0"}
# The rules of no other mix ask whether there is an imatrix.
CALIBRATED = ["Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS", "IQ3_XXS"]


class Model(NamedTuple):
    gguf: object
    imatrix: object
    checkpoint: object = None
    has_int4_experts: bool = False  # in the checkpoint


@pytest.fixture(scope="module")
def mixes():
    usage = subprocess.run([LLAMA_QUANTIZE, "--help"], capture_output=True, text=True).stdout
    numbers = {name: number for number, name in re.findall(r"^ *(\d+) +or +(\w+)", usage, re.M)}
    assert len(numbers) >= 37
    return {name: number for name, number in numbers.items() if name not in UNMADE}


def our_types(*words):
    plan = run_json(KCONV, "quantize", "--dry-run", *words)
    return {tensor["name"]: tensor["type"] for tensor in plan["tensors"]}


def from_shapes(folder, architecture, keys, shapes, checkpoint=None):
    gguf = ggufs.write_model(folder / "model.gguf", architecture, keys, shapes)
    return Model(gguf, ggufs.write_imatrix(folder / "imatrix", shapes, holes=True), checkpoint)


def shapes_of(checkpoint):
    plan = run_json(KCONV, "quantize", "--dry-run", checkpoint, "F16")
    return {tensor["name"]: tensor["shape"] for tensor in plan["tensors"]}


def dense(folder):
    sizes = {"layers": 34, "hidden": 512, "heads": 8, "key_heads": 2}
    checkpoint = synthetic.write_llama(folder / "checkpoint", **sizes)
    return from_shapes(folder, "llama", *ggufs.decoder(**sizes), checkpoint)


def deepseek2(folder, **sizes):
    checkpoint = synthetic.write_k2(folder / "checkpoint", True, **sizes)
    c = json.loads((checkpoint / "config.json").read_text())
    names = {
        "block_count": "num_hidden_layers",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "vocab_size": "vocab_size",
        "leading_dense_block_count": "first_k_dense_replace",
        "expert_count": "n_routed_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_shared_count": "n_shared_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.q_lora_rank": "q_lora_rank",
        "attention.kv_lora_rank": "kv_lora_rank",
        "attention.value_length_mla": "v_head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    }
    keys = {key: c[name] for key, name in names.items()}
    keys |= {"context_length": 128, "attention.head_count_kv": 1}
    keys["attention.key_length_mla"] = c["qk_nope_head_dim"] + c["qk_rope_head_dim"]
    model = from_shapes(folder, "deepseek2", keys, shapes_of(checkpoint), checkpoint)
    return model._replace(has_int4_experts=True)


def converted(folder, kind, **settings):
    """Both a checkpoint in transformers' own shapes, and kconv's GGUF of it."""
    sizes = {"vocab_size": 768, "hidden_size": 256, "intermediate_size": 256, "eos_token_id": 514}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64}
    checkpoint = synthetic.write_hollow(folder / "checkpoint", kind, sizes | settings)
    gguf = quantize(checkpoint, folder / "model.gguf", "F16")
    return Model(
        gguf, ggufs.write_imatrix(folder / "imatrix", shapes_of(checkpoint), True), checkpoint
    )


def gguf_only(architecture, *sizes, **options):
    return lambda folder: from_shapes(folder, architecture, *ggufs.decoder(*sizes, **options))


MODELS = {
    "dense": dense,
    "mixtral": gguf_only("llama", 32, 512, 8, 2, experts=8),
    "8 experts and a shared one": lambda f: deepseek2(f, num_hidden_layers=17, n_routed_experts=8),
    "tied, with rows of 576": gguf_only("llama", 30, 576, 9, 3, is_tied=True),
    "70B": gguf_only("llama", 80, 256, 4, 2),
    "Mixtral's checkpoint": lambda f: converted(f, "mixtral", num_hidden_layers=9),
    "Qwen2 of 72B": lambda f: converted(f, "qwen2", num_hidden_layers=80, num_key_value_heads=2),
    "Qwen3-MoE": lambda f: converted(
        f,
        "qwen3_moe",
        norm_topk_prob=True,
        num_hidden_layers=17,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=256,
    ),
    "falcon": gguf_only("falcon", 32, 256, 4, 1, is_fused=True),
}


def repacked(types):
    """With Q4_0, which holds INT4 in 4.5 bits, for experts that would have as many or more."""
    wide = [name for name, (weights, size) in ggml.BLOCKS.items() if 8 * size >= 4.5 * weights]
    return types | {name: "Q4_0" for name in types if "_exps" in name and types[name] in wide}


def compare(model, mixes, calibrated, imatrix_for_them=None):
    def differences(case):
        mix, imatrix = case
        flags = ["--imatrix", imatrix] if imatrix else []
        their_flags = ["--imatrix", imatrix_for_them] if imatrix and imatrix_for_them else flags
        theirs = their_types(*their_flags, model.gguf, mix)
        expected = {model.gguf: theirs}
        if model.checkpoint:
            expected[model.checkpoint] = repacked(theirs) if model.has_int4_experts else theirs
        return [case for path, types in expected.items() if our_types(*flags, path, mix) != types]

    cases = [(mix, None) for mix in mixes] + [(mix, model.imatrix) for mix in calibrated]
    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(differences, cases), []) == []


@pytest.mark.parametrize("name", MODELS)
def test_every_mix_gives_the_same_types(name, mixes, tmp_path):
    compare(MODELS[name](tmp_path), mixes, mixes if name in ("dense", "mixtral") else CALIBRATED)


@pytest.fixture(scope="module")
def k2(tmp_path_factory):
    return deepseek2(tmp_path_factory.mktemp("k2"), **synthetic.K2_TRUE_SIZE)


def test_every_mix_gives_the_same_types_for_kimi_k2(k2, mixes, tmp_path):
    # A checkpoint of 384 experts takes seconds to plan, and no rule tells 384 from 9.
    sizes = synthetic.K2_TRUE_SIZE | {"n_routed_experts": 9}
    few = synthetic.write_k2(tmp_path / "few", True, **sizes)
    one = ggufs.write_imatrix(tmp_path / "one", {"blk.0.attn_q_a.weight": [1536, 7168]})
    compare(Model(k2.gguf, one, few, True), mixes, CALIBRATED[:-1])
    assert len(their_types(k2.gguf, "Q4_K_M")) == 1096


def test_kimi_k2s_imatrix_of_gigabytes_is_not_held_in_memory(k2, tmp_path):
    assert k2.imatrix.stat().st_size > 1.4e9
    words = [KCONV, "quantize", "--imatrix", k2.imatrix, k2.checkpoint, "IQ3_XXS"]
    result = measure(*words, "--dry-run", "--json")
    plan = json.loads(result.output)
    assert result.peak_bytes < plan["minimum_memory_bytes"] < 2**29
    assert plan["unreached_experts"] == 60 * 384
    one = ggufs.write_imatrix(tmp_path / "one", {"blk.0.attn_q_a.weight": [1536, 7168]})
    theirs = their_types("--imatrix", one, k2.gguf, "IQ3_XXS")
    assert {tensor["name"]: tensor["type"] for tensor in plan["tensors"]} == repacked(theirs)


@pytest.mark.parametrize(
    "flags",
    [
        "--pure",
        "--leave-output-tensor",
        "--output-tensor-type q8_0",
        "--token-embedding-type Q5_0",
        "--token-embedding-type f16 --output-tensor-type bf16 --tensor-type embd|output=q5_1",
        r"--tensor-type blk\.[0-5]\.ffn_down=q8_0 --tensor-type FFN_DOWN|blk\.2\.attn_v=iq4_xs",
        r"--tensor-type blk\.[03]\.(ffn_down|attn_v)=q6_K",
        "--prune-layers 0,5,6,29",
    ],
)
@pytest.mark.parametrize("name", ["dense", "mixtral", "tied, with rows of 576"])
def test_flags_give_the_same_types(name, flags, tmp_path):
    model = MODELS[name](tmp_path)
    for mix in ("Q4_K_M", "IQ3_XS"):
        words = [*flags.split(), model.gguf, mix]
        theirs = their_types(*words)
        assert our_types(*words) == theirs


def test_numbers_and_names_give_the_same_file_type(mixes, tmp_path):
    keys, shapes = ggufs.decoder(1, 256, 4, 4)
    shapes = {name: shape for name, shape in shapes.items() if len(shape) == 1}
    source = ggufs.write_model(tmp_path / "norms.gguf", "llama", keys, shapes)
    for name, number in mixes.items():
        written = run_json(KCONV, "quantize", source, name)["artifact"]
        assert ggufs.keys_of(written)["general.file_type"][1] == int(number)
        by_number = run_json(KCONV, "quantize", "--dry-run", source, number)["artifact"]
        assert mixes[re.search(r"ggml-model-(\w+)", by_number)[1]] == number
