"""Writes tests/data/blocks.safetensors, with ggml and its gguf package as the authorities.

The argument is a libggml-base.so that has Q2_0, as the one from "install.sh --kimi-k3" does.
"""

import sys

import gguf
import numpy as np
from safetensors.numpy import save_file

import ggml
from synthetic import DATA


def main():
    random = np.random.default_rng(1)
    tensors = {}
    for name in ggml.BLOCKS:
        blocks, weights = ggml.random_blocks(sys.argv[1], name, 2048, random)
        tensors |= {f"{name}.blocks": blocks, f"{name}.weights": weights}

    # Q8_1 is Q8_0 with a sum after the scale, which decoding ignores.
    tensors["Q8_1.blocks"] = np.insert(tensors["Q8_0.blocks"], [2, 2], 0x55, axis=1).copy()
    tensors["Q8_1.weights"] = tensors["Q8_0.weights"]

    # The first row has exact halves, and the second is zero.
    weights = random.normal(0, 0.02, (32, 32)).astype(np.float32)
    weights[0], weights[1] = np.append(np.arange(-15, 16) + 0.5, 127), 0
    tensors["input"] = weights
    tensors["Q8_0.encoded"] = gguf.quantize(weights, gguf.GGMLQuantizationType.Q8_0)
    save_file(tensors, DATA / "blocks.safetensors")


if __name__ == "__main__":
    main()
