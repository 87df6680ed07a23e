"""Every operation under `torch.compile(fullgraph=True)`."""

import pytest
import torch
import torch._inductor.config

from kvfold import KvfoldError, ops

MASKS = ops.MaskCache()


class Layer:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.pool, self.latents = ops.PagePool(4, 1, 16), ops.LatentPool(4, 16, 16)
        self.weight = ops.LowBitWeight(torch.randn(32, 32) / 6, weights="int4")
        self.projection = ops.LatentProjection(torch.randn(64, 16) / 4, 2, 16)
        self.gain, self.frequencies = torch.nn.Parameter(torch.randn(32)), torch.rand(8)


def step(layer, x, positions, pages, lengths):
    table = ops.PaddedTable(pages, lengths)
    slots, x = table.slots(x.shape[0]), ops.gated_mlp(ops.rms_norm(x, layer.gain), *[layer.weight] * 3)
    q = ops.rope(ops.linear(x, layer.weight).view(-1, 2, 16), positions, layer.frequencies)
    layer.pool.append(q[:, :1], q[:, 1:], slots)
    layer.latents.append(q[:, 0], q[:, 1], slots)
    options = {"window": 100, "softcap": 9.0, "alibi_slopes": ops.alibi_slopes(2), "return_lse": True}
    before = ops.attention(q, layer.pool, table, **options)
    layer.pool.seal(table)
    after = ops.attention(q.mT.contiguous().mT, layer.pool, table, **options)
    latent = q, q, layer.latents, table, layer.projection
    return (
        before[0],
        *ops.merge(*before, *after),
        ops.mla_attention(*latent, scale=0.2),
        ops.mla_prefill(*latent, scale=0.2),
    )


def run(function, layer, chunks):
    pages, length, outs = torch.tensor([[2, 0, 3]]), 0, []
    for count in chunks:
        x, positions = torch.randn(count, 32), torch.arange(length, length := length + count)
        outs.append(function(layer, x, positions, pages, torch.tensor([length])))
    return outs


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_layer_and_length():
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch.no_grad():
        for seed in (1, 2):
            torch.testing.assert_close(run(compiled, Layer(seed), [70, 5, 60]), run(step, Layer(seed), [70, 5, 60]))


@torch._inductor.config.patch({"cpp.vec_isa_ok": False})  # probing the C++ compiler would take most of the time
def test_inductor_keeps_reads_and_writes_in_order():
    def cycle(pool, x, pages, indptr, last):
        table = ops.RaggedTable(indptr, pages, last)
        pool.append(x, x, table.slots(64))
        out = ops.attention(x, pool, table)
        pool.seal(pages)
        keys, _ = pool.gather(table)
        pool.free(pages)
        return out, keys

    arguments = torch.randn(64, 1, 16), torch.tensor([1]), torch.tensor([0, 1]), torch.tensor([64])
    pool, compiled = ops.PagePool(2, 1, 16, kv="int4"), torch.compile(cycle, fullgraph=True)
    torch.testing.assert_close(compiled(pool, *arguments), cycle(pool, *arguments), atol=0, rtol=0)
    assert pool.nbytes == 0
    with pytest.raises(KvfoldError, match=r"slots\[0\] is 128"):
        compiled(pool, arguments[0], torch.tensor([2]), *arguments[2:])


def test_with_gradients_on_only_the_backward_pass_fails():
    layer, x = Layer(0), torch.randn(3, 32)
    out = torch.compile(lambda x: x + ops.rms_norm(x, layer.gain), backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(out, x + ops.rms_norm(x, layer.gain))
    with pytest.raises(KvfoldError, match="no gradients"):
        out.sum().backward()


def test_a_graph_that_outlives_its_weight_says_so():
    handle, x = ops.LowBitWeight(torch.ones(8, 8))._packed._handle, torch.ones(1, 8)
    with pytest.raises(KvfoldError, match="no longer exists"):
        torch.ops.kvfold.linear(x, handle, None, torch.empty(1, 8))


def test_a_wrong_shape_is_named_while_compiling():
    with pytest.raises(Exception, match=r"weight must have shape \[8\], not \[7\]"):
        torch.compile(ops.rms_norm, backend="eager", fullgraph=True)(torch.ones(2, 8), torch.ones(7))


def test_masks():
    def masked(scores):
        return MASKS.apply(scores, window=4, alibi_heads=3), MASKS.get(scores.shape[1], 2), MASKS.apply(scores)

    compiled = torch.compile(masked, backend="aot_eager", fullgraph=True, dynamic=True)
    for scores in (torch.randn(3, 2, 9), torch.randn(3, 5, 11)):
        torch.testing.assert_close(compiled(scores), masked(scores))
