"""The numbers that a page's bytes stand for, in float64, by the layout's description and with none of its code."""

import numpy as np
import torch

TOKENS = 64
# Each format's keys and values: the bits of an integer code, or the name of a float.
CODES = {
    "f16": ("f16", "f16"),
    "int8": (8, 8),
    "k8v4": (8, 4),
    "int4": (4, 4),
    "k4v2": (4, 2),
    "fp8_e4m3": ("e4m3", "e4m3"),
    "fp8_e5m2": ("e5m2", "e5m2"),
}


def read(shape, pages, *, packed):
    """The keys and the values, each [..., 64, dim], of pages [..., bytes]."""
    key_code, value_code = CODES[shape.kv]
    is_rotated = value_code in (2, 4) and not shape.latent
    if not packed:
        key_code = value_code = "f16"
    key_width, value_width = (-(-dim // 16) * 16 for dim in (shape.key_dim, shape.value_dim))
    keys, rest = _matrix(pages.numpy(), key_code, key_width, TOKENS)
    if shape.latent:
        values, rest = _matrix(rest, 4 if value_code == 2 else value_code, value_width, TOKENS)
        values = values.swapaxes(-1, -2)
    else:
        values, rest = _matrix(rest, value_code, TOKENS, value_width)
    assert rest.shape[-1] == 0
    values = torch.from_numpy(values) @ _rotation(value_width) if is_rotated else torch.from_numpy(values)
    return torch.from_numpy(keys.swapaxes(-1, -2)[..., : shape.key_dim]), values[..., : shape.value_dim]


def _matrix(data, code, depth, lanes):
    """[..., depth, lanes] from the start of `data`, and the bytes after it."""
    down, across = np.ogrid[:depth, :lanes]
    if code == "f16":
        return _halves(data, depth * lanes)[..., down * lanes + across], data[..., 2 * depth * lanes :]
    header, codes = _halves(data, 2 * depth), data[..., 4 * depth :]
    if isinstance(code, int):
        per_word = 32 // code
        stored = codes[..., (down // per_word * lanes + across) * 4 + down % 4] >> (down % per_word // 4 * code)
        levels, size = stored % 2**code - (2**code - 1) / 2, depth * lanes * code // 8
    else:
        levels, size = _fp8(code)[codes[..., down * lanes + across]], depth * lanes
    return levels * header[..., down] + header[..., depth + down], codes[..., size:]


def _halves(data, count):
    return data[..., : 2 * count].copy().view("<f2").astype(float)


def _fp8(code):
    """The value of each byte that is finite."""
    byte, (bits, bias) = np.arange(256), (3, 7) if code == "e4m3" else (2, 15)
    exponent, fraction = byte % 128 >> bits, byte % 2**bits / 2**bits
    return np.where(byte < 128, 1, -1) * (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)


def _rotation(width):
    """Sylvester's Hadamard matrix along the diagonal, in the largest blocks of up to 64 that divide the width."""
    block = next(size for size in (64, 32, 16) if width % size == 0)
    signs = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(block)] for i in range(block)]).double()
    return torch.block_diag(*[signs / block**0.5] * (width // block))
