"""Real models as llama.cpp's own tools prepare them."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file, save_file

from programs import KCONV, PEER_FILES, PEERS, download, measure, run

MODELS = ["openai-community/gpt2", "EleutherAI/pythia-160m"]
CALIBRATION_CHUNKS = 16


def text_path(name):
    default = Path(__file__).resolve().parents[3] / "shared/fixtures"
    path = Path(os.environ.get("KCONV_FIXTURES", default)) / "text" / name
    if not path.exists():
        sys.exit("set KCONV_FIXTURES to a folder with text/calibration.txt and text/evaluation.txt")
    return path


def llama_cpp(program, model, *flags):
    return run(PEERS / "bin" / program, "-m", model, *flags)


def copy_for_converter(repository, folder):
    """The converter fails on GPT-2's stored masks, and on Pythia's config in transformers 5."""
    shutil.copytree(download(repository), folder)
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "gpt2":
        tensors = load_file(folder / "model.safetensors")
        kept = {name: tensor for name, tensor in tensors.items() if not name.endswith(".attn.bias")}
        save_file(kept, folder / "model.safetensors")
    if config["model_type"] == "gpt_neox":
        del config["model_type"]
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def run_converter(source, out):
    script = PEER_FILES / "convert_hf_to_gguf.py"
    return measure(sys.executable, script, source, "--outtype", "f16", "--outfile", out)


class Subject:
    """A model in F16, with its importance matrix. Files that exist are kept.

    A path is a bundled model, whose vocabulary llama.cpp's converter does not know.
    """

    def __init__(self, repository, folder, chunks=CALIBRATION_CHUNKS, *flags):
        self.folder = folder / Path(repository).name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.source = self.folder / "f16.gguf"
        self.imatrix = self.folder / "imatrix.gguf"
        if isinstance(repository, Path):
            run(KCONV, "quantize", repository, self.source, "F16")
        if not self.source.exists():
            with tempfile.TemporaryDirectory(dir=self.folder) as name:
                run_converter(copy_for_converter(repository, Path(name) / "source"), self.source)
        if not self.imatrix.exists():
            text = ["-f", text_path("calibration.txt"), "--chunks", chunks]
            llama_cpp("llama-imatrix", self.source, *text, *flags, "-o", self.imatrix)
