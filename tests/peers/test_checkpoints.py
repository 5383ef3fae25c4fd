"""Small checkpoints and GGUFs, each with one peculiarity that published ones have.

tests/data/README.md describes a case's files. A form is what is checked: krun on the "source", on
the F32 "gguf" or on the result of "dequant", or the tensors of a named mix.
"""

import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file

from ggufs import keys_of
from judges import gguf_tensors, krun_logits, krun_tokens, quantize
from programs import KCONV, KRUN, run, run_json

CASES = Path(__file__).resolve().parents[1] / "data/checkpoints"
EXPECTED = {
    path.parent.name: json.loads(path.read_text()) for path in sorted(CASES.glob("*/expected.json"))
}
# What krun does not apply, and the word that its refusal must have.
REFUSED = {"gguf-hadamard": "prism.hadamard"}
# llama.cpp ends a reply at the tokens that these keys name, and at some that it knows by sight.
END_KEYS = [f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom")]
END_SPELLINGS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>"}


def values_of(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type).reshape(tensor.shape[::-1].tolist())


def letters(text):
    return re.sub(r"[^a-z0-9]", "", str(text).lower())


class Case:
    def __init__(self, name, folder, monkeypatch):
        self.expected, self.folder = EXPECTED[name], folder
        answers = CASES / name / "expected.safetensors"
        tensors = load_file(answers) if answers.exists() else {}
        self.answers = {key: value.float().numpy() for key, value in tensors.items()}
        self.source = CASES / name / self.expected["model"]
        if hub := self.expected.get("hub"):
            repository = folder / hub["cache"] / ("models--" + hub["id"].replace("/", "--"))
            shutil.copytree(self.source, repository / "snapshots" / hub["commit"])
            (repository / "refs").mkdir()
            (repository / "refs/main").write_text(hub["commit"])
            for variable in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"):
                monkeypatch.delenv(variable, raising=False)
            monkeypatch.setenv("HOME", str(folder))
            monkeypatch.setenv(hub["variable"], hub["value"].format(home=folder))
            self.source = hub["id"]

    def quantize(self, mix):
        flags = ["--allow-requantize"] if str(self.source).endswith(".gguf") else []
        return quantize(self.source, self.folder / f"{mix}.gguf", mix, *flags)

    def check_source(self):
        self.check_running(self.source)

    def check_gguf(self):
        model = self.quantize("F32")
        keys = {key: value for key, (_, value) in keys_of(model).items()}
        for key, wanted in self.expected.get("keys", {}).items():
            if isinstance(wanted, dict) and "like" in wanted:
                assert letters(keys[key]) == letters(wanted["like"])
            elif isinstance(wanted, dict):
                assert keys[key] in wanted["any_of"]
            else:
                assert keys[key] == pytest.approx(wanted, abs=1e-6)
        for name in self.expected.get("tensors", []):
            assert np.array_equal(values_of(gguf_tensors(model)[name]), self.answers[name])
        for token in self.expected.get("end_tokens", []):
            spelling = keys["tokenizer.ggml.tokens"][token]
            assert token in map(keys.get, END_KEYS) or spelling in END_SPELLINGS
        self.check_running(model)

    def check_dequant(self):
        plain = self.folder / "plain"
        # Logits are compared in F32, and weights in what the command writes by default.
        flags = ["--dtype", "f32"] if "logits" in self.expected else []
        run(KCONV, "dequant", self.source, plain, *flags)
        assert "quantization_config" not in json.loads((plain / "config.json").read_text())
        assert not list(plain.glob("adapter_*"))
        tensors = {}
        for shard in plain.glob("model*.safetensors"):
            tensors |= load_file(shard)
        assert {str(each.dtype) for each in tensors.values()} <= {"torch.float32", "torch.bfloat16"}
        assert not [name for name in tensors if re.search("_scale|lora_|base_layer", name)]
        for name in self.expected.get("weights", []):
            found = tensors[name].float().numpy()
            np.testing.assert_allclose(found, self.answers[name], rtol=2**-7, strict=True)
        self.check_running(plain)

    def check_mix(self, mix):
        tensors = gguf_tensors(self.quantize(mix))
        for name, most_bytes in self.expected["exact"].items():
            sample = values_of(tensors[name]).ravel()[:: self.expected["stride"]]
            assert np.array_equal(sample, self.answers[name])
            assert tensors[name].n_bytes <= most_bytes

    def check_running(self, model):
        if logits := self.expected.get("logits"):
            found = krun_logits(model, logits["tokens"])
            # Where engines disagree, a case has the answer of each.
            errors = [
                np.abs(found[-len(wanted) :] - wanted).max()
                for name, wanted in self.answers.items()
                if name.startswith("logits")
            ]
            assert min(errors) <= logits["tolerance"]
        if text := self.expected.get("tokenize"):
            assert krun_tokens(model, text["text"]) == text["ids"]
        if prompt := self.expected.get("prompt"):
            reply = prompt.get("reply")
            flags = ["-p", prompt["text"], "-n", 24 if reply else 1, "--exact", "--temp", 0]
            done = run_json(KRUN, "-m", model, *flags)
            assert done["prompt_ids"] == prompt["ids"]
            if reply:
                assert (done["ids"], done["stop"]) == (reply[:-1], "end_token")


@pytest.mark.parametrize(
    ("name", "form"), [(name, form) for name, case in EXPECTED.items() for form in case["forms"]]
)
def test_an_ordinary_checkpoint_means_what_it_does_elsewhere(name, form, tmp_path, monkeypatch):
    case = Case(name, tmp_path, monkeypatch)
    if name in REFUSED:
        with pytest.raises(AssertionError, match=f"gave 3: .*{REFUSED[name]}"):
            getattr(case, f"check_{form}")()
    elif form.isupper():
        case.check_mix(form)
    else:
        getattr(case, f"check_{form}")()
