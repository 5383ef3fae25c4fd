"""GPT-2, SmolLM2 and Qwen, against transformers, compressed-tensors and llama.cpp."""

import os
import shutil

import gguf
import numpy as np
import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import judges
from ggufs import llama_quantize, their_types
from judges import gguf_tensors, krun_logits, krun_tokens, quantize, transformers_logits
from programs import KCONV, KRUN, download, run, run_json

TEXT = "In 1843 Ada Lovelace's notes on the Analytical Engine described how it could compute"
AWKWARD_TEXTS = [
    "",
    "  two  spaces,\ttabs\r\n\r\nand ends  \n ",
    "They'RE 1234567 naïve café Привет 你好，世界。 🙂👩‍👩‍👧 ½ ²",
    "a<|endoftext|>b <|im_start|>user\n<|im_end|",
    "def f(x):\n        return x ** 2  # \x00\x04\x7f\xa0\u2003\x85 end",
]


def test_f32_logits_match_transformers(real_model, tmp_path):
    ids = AutoTokenizer.from_pretrained(real_model)(TEXT * 20).input_ids
    expected = transformers_logits(real_model, ids)
    converted = quantize(real_model, tmp_path / "f32.gguf", "F32")
    for model in (real_model, converted):
        assert np.abs(krun_logits(model, ids) - expected).max() < 5e-3

    # llama.cpp takes GELU from a table of F16 values.
    last = expected[len(krun_tokens(converted, TEXT)) - 1]
    assert np.abs(judges.llama_cpp_last_logits(converted, TEXT) - last).max() < 0.1


def test_tokens_and_template_match_transformers(real_model, tmp_path):
    # AutoTokenizer would replace SmolLM2's own pre-tokenizer with GPT-2's.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(real_model)
    converted = quantize(real_model, tmp_path / "a.gguf", "Q8_0")
    for text in AWKWARD_TEXTS:
        expected = tokenizer(text, add_special_tokens=False).input_ids
        assert krun_tokens(real_model, text) == expected
        assert krun_tokens(converted, text) == expected
    template = gguf.GGUFReader(converted).get_field("tokenizer.chat_template")
    assert (template and template.contents()) == tokenizer.chat_template


def test_q4_k_m_continues_a_prompt_in_llama_cpp_and_krun(real_model, tmp_path):
    quantize(real_model, tmp_path / "q.gguf", "Q4_K_M", "--split-max-size", "60M")
    first = min(tmp_path.glob("q-00001-of-*.gguf"))
    prompt = "The days of the week are Monday, Tuesday, Wednesday,"
    assert f"{prompt} Thursday, Friday" in judges.llama_cpp_text(first, prompt, 4)
    assert f"{prompt} Thursday, Friday" in run(KRUN, "-m", first, "-p", prompt, "-n", 4).stdout


def test_a_download_is_checked_against_the_hubs_own_hash(real_model, tmp_path):
    cache = shutil.copytree(real_model.parents[1], tmp_path / "models--a--b", symlinks=True)
    source = cache / "snapshots" / real_model.name
    outputs = {"dequant": tmp_path / "plain", "quantize": tmp_path / "a.gguf"}
    for command, out in outputs.items():
        run(KCONV, command, source, out)
        assert run_json(KCONV, "verify", out, "--source", source)["complete"]
    run(KRUN, "-m", source, "-p", "Hello", "-n", 1)

    # The lowest bit of a weight, which nothing but the hash can tell.
    with (source / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        changed = bytes([file.read(1)[0] ^ 1])
        file.seek(-4, os.SEEK_END)
        file.write(changed)
    for command, out in outputs.items():
        refusal = run(KCONV, command, source, out.with_stem("again"), status=3).stderr
        assert "model.safetensors" in refusal and "hf download a/b" in refusal
        assert "download_command" in run_json(KCONV, "verify", out, "--source", source, status=1)
    assert "hf download a/b" in run(KRUN, "-m", source, "-p", "Hello", "-n", 1, status=3).stderr


@pytest.mark.parametrize("repository", ["Qwen/Qwen3-0.6B", "Qwen/Qwen2.5-0.5B-Instruct"])
def test_qwen_matches_transformers_in_krun_and_llama_cpp(repository, tmp_path):
    try:
        source = download(repository)
    except OSError as error:
        pytest.skip(f"the hub does not serve {repository}: {error}")
    ids = AutoTokenizer.from_pretrained(source)(TEXT).input_ids
    expected = transformers_logits(source, ids)
    converted = quantize(source, tmp_path / "f32.gguf", "F32")
    for model in (source, converted):
        assert krun_tokens(model, TEXT) == ids
        assert np.abs(krun_logits(model, ids) - expected).max() < 5e-3
    assert np.abs(judges.llama_cpp_last_logits(converted, TEXT) - expected[-1]).max() < 5e-3
    converted.unlink()


def test_mixes_choose_the_types_of_llama_quantize(real_model, tmp_path):
    plain = quantize(real_model, tmp_path / "f32.gguf", "F32")
    for mix in ("Q4_K_M", "Q4_0", "Q8_0"):
        ours = gguf_tensors(quantize(real_model, tmp_path / f"{mix}.gguf", mix))
        assert {name: t.tensor_type.name for name, t in ours.items()} == their_types(plain, mix)
    theirs = gguf_tensors(llama_quantize(plain, tmp_path / "theirs.gguf", "Q8_0"))
    assert all(np.array_equal(ours[name].data, theirs[name].data) for name in ours)


@pytest.fixture(scope="module")
def packed(smollm, tmp_path_factory):
    """SmolLM2 in Kimi K2's INT4 scheme, and the library's own decompression of it."""
    folder = tmp_path_factory.mktemp("packed")
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.bfloat16)
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            grouped = module.weight.data.unflatten(1, (-1, 32))
            scale, _ = calculate_qparams(grouped.amin(2), grouped.amax(2), scheme.weights)
            module.weight_scale.data.copy_(scale)
    compressor = ModelCompressor.from_pretrained_model(model, "pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="40MB")
    compressor.update_config(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm / name, folder)
    compressor.decompress_model(model)
    return folder, model.state_dict()


def read_shards(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def test_dequant_equals_the_packing_library(packed, tmp_path):
    source, expected = packed
    report = run_json(KCONV, "inspect", source)
    assert {row["type"]: row["tensors"] for row in report["types"]}["INT4"] == 210
    run(KCONV, "dequant", source, tmp_path / "out", "--max-shard-size", "100M")
    ours = read_shards(tmp_path / "out")
    assert len(ours) == 272
    for name, tensor in ours.items():
        assert torch.equal(tensor.view(torch.int16), expected[name].view(torch.int16)), name
    loaded = judges.load_whole(tmp_path / "out").state_dict()
    assert all(torch.equal(tensor, expected[name].float()) for name, tensor in loaded.items())


def test_native_holds_the_same_codes_and_scales(packed, tmp_path):
    source = read_shards(packed[0])
    report = run_json(KCONV, "quantize", packed[0], tmp_path / "native.gguf")
    ours = gguf_tensors(tmp_path / "native.gguf")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 30)
    modules = [name.removesuffix(".weight_packed") for name in source if "_packed" in name]
    assert len(modules) == 210 and report["inexact_scales"] == 0
    for module in modules:
        pairs = source[module + ".weight_packed"].numpy().view(np.uint8)
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1, 32)
        scales = source[module + ".weight_scale"].float().numpy()
        if module.endswith(("q_proj", "k_proj")):
            rows = np.arange(len(codes)).reshape(-1, 2, 32).swapaxes(1, 2).ravel()
            codes, scales = codes[rows], scales[rows]
        blocks = ours[names.get_name(module) + ".weight"].data.reshape(len(codes), -1, 18)
        assert np.array_equal(np.dstack([blocks[..., 2:] & 15, blocks[..., 2:] >> 4]), codes)
        assert np.array_equal(blocks[..., :2].copy().view(np.float16)[..., 0], scales)
    assert "Paris" in judges.llama_cpp_text(tmp_path / "native.gguf", "The capital of France is", 8)
