"""Random modules of any size in each vendor's packing, with their values by its definition.

Each takes rows and columns, and gives the stored tensors and a function that makes the F32 values.
"""

import json

import numpy as np
import torch
from safetensors.torch import save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def octets(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def fields(packed, bits):
    """Along the last dimension, as one stream."""
    stream = np.unpackbits(packed.contiguous().numpy().view(np.uint8), -1, bitorder="little")
    grouped = stream.reshape(*packed.shape[:-1], -1, bits)
    return torch.from_numpy(np.packbits(grouped, -1, bitorder="little")[..., 0]).long()


def scales_near(size, *shape):
    return size * (0.5 + torch.rand(shape))


def fp8(rows, columns):
    codes = (octets(rows, columns) & 0xF7).view(torch.float8_e4m3fn)
    scales = scales_near(0.002, -(-rows // 128), -(-columns // 128))

    def values():
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return codes.float() * spread[:rows, :columns]

    return {"weight": codes, "weight_scale_inv": scales}, values


def fp8_tensor(rows, columns):
    codes = (octets(rows, columns) & 0xF7).view(torch.float8_e4m3fn)
    scale = scales_near(0.002, 1).reshape(())
    return {"weight": codes, "weight_scale": scale}, lambda: codes.float() * scale


def gptq(rows, columns, bits=4, group=64, sym=False, desc_act=False):
    groups = torch.arange(columns, dtype=torch.int32) // group
    groups = groups[torch.randperm(columns)] if desc_act else groups
    codes, zeros = words(columns * bits // 32, rows), words(columns // group, rows * bits // 32)
    if sym:
        zeros[:] = {2: 0x55555555, 4: 0x77777777, 8: 0x7F7F7F7F}[bits]
    scales = scales_near(0.3 / 2**bits, columns // group, rows).half()

    def values():
        if bits == 3:
            points = (fields(zeros, 3) + 1) % 8
        else:
            points = fields(zeros + (2**32 - 1) // (2**bits - 1), bits)
        return (fields(codes.T, bits) - points[groups].T) * scales[groups].T.float()

    return {"qweight": codes, "qzeros": zeros, "scales": scales, "g_idx": groups}, values


def awq(rows, columns, group=64, sym=False):
    codes, zeros = words(columns, rows // 8), words(columns // group, rows // 8)
    scales = scales_near(0.02, columns // group, rows).half()
    if sym:
        zeros.fill_(0x88888888 - 2**32)

    def unpack(packed):
        return fields(packed, 4).unflatten(1, (-1, 8))[..., [0, 4, 1, 5, 2, 6, 3, 7]].flatten(1)

    def values():
        groups = torch.arange(columns) // group
        return ((unpack(codes) - unpack(zeros)[groups]) * scales[groups].float()).T

    return {"qweight": codes, "qzeros": zeros, "scales": scales}, values


def nvfp4(rows, columns):
    codes, factor = octets(rows, columns // 2), scales_near(0.001)
    scales = scales_near(40, rows, columns // 16).to(torch.float8_e4m3fn)

    def values():
        return (E2M1[fields(codes, 4)] + 0) * (scales.float() * factor).repeat_interleave(16, 1)

    return {"weight": codes, "weight_scale": scales, "weight_scale_2": factor}, values


def gptq_packing(**changes):
    settings = {"bits": 4, "group": 64, "sym": False, "desc_act": False} | changes
    config = {key.replace("group", "group_size"): value for key, value in settings.items()}
    return config | {"quant_method": "gptq"}, lambda *shape: gptq(*shape, **settings)


def awq_packing(group=64):
    config = {"quant_method": "awq", "bits": 4, "group_size": group}
    return config, lambda *shape: awq(*shape, group)


PACKINGS = {
    "fp8": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, fp8),
    "fp8-tensor": ({"quant_method": "modelopt", "quant_algo": "FP8"}, fp8_tensor),
    "gptq": gptq_packing(sym=True),
    "gptq-2": gptq_packing(bits=2, sym=True),
    "gptq-3": gptq_packing(bits=3, group=32),
    "gptq-8": gptq_packing(bits=8, sym=True),
    "gptq-act-order": gptq_packing(desc_act=True),
    "awq": awq_packing(),
    "nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4),
}


def save(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_modules(folder, packing, shapes):
    """Loose modules with these shapes. Gives each weight's function."""
    settings, pack = packing
    tensors, makers = {}, {}
    for number, shape in enumerate(shapes):
        parts, makers[f"{number}.weight"] = pack(*shape)
        tensors |= {f"{number}.{name}": part for name, part in parts.items()}
    save(folder, {"quantization_config": settings}, tensors)
    return makers
