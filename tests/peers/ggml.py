"""ggml's decoders, called in its shared library."""

import ctypes

import numpy as np

# Weights and bytes in a block. Q8_1 is not here, because ggml has no decoder for it.
BLOCKS = {
    **{"Q4_0": (32, 18), "Q4_1": (32, 20), "Q5_0": (32, 22), "Q5_1": (32, 24), "Q8_0": (32, 34)},
    **{"Q2_K": (256, 84), "Q3_K": (256, 110), "Q4_K": (256, 144), "Q5_K": (256, 176)},
    **{"Q6_K": (256, 210), "IQ1_S": (256, 50), "IQ1_M": (256, 56), "IQ2_XXS": (256, 66)},
    **{"IQ2_XS": (256, 74), "IQ2_S": (256, 82), "IQ3_XXS": (256, 98), "IQ3_S": (256, 110)},
    **{"IQ4_NL": (32, 18), "IQ4_XS": (256, 136), "TQ1_0": (256, 54), "TQ2_0": (256, 66)},
    **{"MXFP4": (32, 17), "NVFP4": (64, 36), "Q1_0": (128, 18), "Q2_0": (64, 18)},
}


def random_blocks(library, name, weights, random):
    """Those of the blocks that decode to finite values, and the values."""
    block_weights, block_bytes = BLOCKS[name]
    blocks = random.integers(0, 256, (weights // block_weights, block_bytes), np.uint8)
    values = np.empty((len(blocks), block_weights), np.float32)
    symbol = "dequantize_row_" + name.lower().replace("_k", "_K")
    getattr(ctypes.CDLL(library), symbol)(blocks.ctypes, values.ctypes, ctypes.c_int64(values.size))
    usable = np.isfinite(values).all(axis=1)
    if name == "MXFP4":
        usable &= blocks[:, 0] != 255  # NaN by the OCP's specification, and refused by llama.cpp
    return blocks[usable], values[usable]
