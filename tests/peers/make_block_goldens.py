"""Writes tests/data/blocks.safetensors, with llama.cpp's gguf package as the authority."""

import gguf
import numpy as np
from safetensors.numpy import save_file

from synthetic import DATA

TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"]


def main():
    random = np.random.default_rng(1)
    tensors = {}
    for name in TYPES:
        kind = gguf.GGMLQuantizationType[name]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (4096 // weights, size), np.uint8)
        with np.errstate(all="ignore"):
            blocks = blocks[np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)]
        tensors[f"{name}.blocks"] = blocks
        tensors[f"{name}.weights"] = gguf.dequantize(blocks, kind)

    # The first row has exact halves, and the second is zero.
    weights = random.normal(0, 0.02, (32, 32)).astype(np.float32)
    weights[0], weights[1] = np.append(np.arange(-15, 16) + 0.5, 127), 0
    tensors["input"] = weights
    tensors["Q8_0.encoded"] = gguf.quantize(weights, gguf.GGMLQuantizationType.Q8_0)
    save_file(tensors, DATA / "blocks.safetensors")


if __name__ == "__main__":
    main()
