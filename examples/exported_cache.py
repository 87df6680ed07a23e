"""An attention layer with an int8 static cache, exported once and then run for prefill and for decode."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from kvfold.export import KVCache, QuantizedCacheType, QuantizedKVCache

LENGTH, HEADS, DIM = 32, 4, 16


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = KVCache(1, LENGTH, HEADS, DIM, transpose_cache=True, enable_dynamic_shape=True)

    def forward(self, input_pos, q, k, v):
        keys, values = self.cache.update(input_pos, k, v)
        return scaled_dot_product_attention(q, keys, values, attn_mask=torch.arange(LENGTH) <= input_pos[:, None])


def main():
    torch.manual_seed(0)
    layer = Attention()
    layer.cache = QuantizedKVCache.from_float(layer.cache, QuantizedCacheType.AffineAsymmetric)
    tokens = torch.export.Dim("tokens", min=1, max=LENGTH)
    example = torch.arange(3), *(torch.randn(1, HEADS, 3, DIM) for _ in "qkv")
    shapes = {0: tokens}, {2: tokens}, {2: tokens}, {2: tokens}
    program = torch.export.export(layer, example, dynamic_shapes=shapes, strict=True).module()

    # The program keeps its cache in its own buffers, so later calls see the earlier tokens.
    qkv = torch.randn(3, 1, HEADS, 24, DIM)
    steps = torch.arange(24).split([20, 1, 1, 1, 1])
    out = torch.cat([program(positions, *qkv[:, :, :, positions]) for positions in steps], dim=2)

    error = (out - scaled_dot_product_attention(*qkv, is_causal=True)).abs().max()
    print(f"prefill of 20 tokens and 4 decode steps: at most {error:.4f} from attention in float32")
    assert error < 0.03


if __name__ == "__main__":
    main()
