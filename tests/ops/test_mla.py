"""Both routes of latent attention against plain attention over every head's own keys and values."""

import pytest
import torch

from kvfold import KvfoldError, ops
from kvfold.kernels import get_backend
from tests.kernels.rig import assert_close, attention_error, every_kv_format
from tests.ops.batches import PAGES, ROUNDING, Batch, either_form, every_dtype, mixed, scattered

HEADS, NOPE, ROPE, RANK, VALUE, SCALE = 3, 10, 6, 37, 12, 0.3
either_route = pytest.mark.parametrize("route", [ops.mla_attention, ops.mla_prefill])


class Layer:
    def __init__(self, batch, kv="f16", dtype=torch.float32):
        self.batch, self.pool = batch, ops.LatentPool(PAGES, RANK, ROPE, kv=kv)
        self.latents = torch.randn(len(batch.slots), RANK + ROPE).to(dtype).split([RANK, ROPE], dim=1)
        self.pool.append(*self.latents, batch.slots)
        self.pool.seal(batch.table())
        self.matrix = (torch.randn(HEADS * (NOPE + VALUE), RANK) / RANK**0.5).to(dtype)
        self.projection = ops.LatentProjection(self.matrix, HEADS, NOPE)
        self.queries = torch.randn(sum(batch.counts), HEADS, NOPE + ROPE).to(dtype)
        self.q_nope, self.q_pe = self.queries.split([NOPE, ROPE], dim=2)

    def expected(self, **options):
        ckv, k_pe = self.pool.gather(self.batch.table())
        k_nope, values = (ckv.double() @ self.matrix.double().T).unflatten(1, (HEADS, -1)).split([NOPE, VALUE], dim=2)
        keys = torch.cat((k_nope, k_pe[:, None].expand(-1, HEADS, -1)), dim=2)
        return self.batch.attention(self.queries, keys, values, SCALE, **options)


@every_kv_format
@either_form
@either_route
def test_a_ragged_batch_with_cached_prefixes(kv, form, route):
    layer = Layer(mixed(), kv)
    table = layer.batch.table(form)
    out, lse = route(layer.q_nope, layer.q_pe, layer.pool, table, layer.projection, scale=SCALE, return_lse=True)
    tolerance = 2e-3 if route is ops.mla_prefill else 1.5 * attention_error(get_backend(), kv)
    expected, expected_lse = layer.expected()
    assert_close(out, expected, tolerance)
    torch.testing.assert_close(lse.double(), expected_lse, atol=tolerance, rtol=0)


@every_dtype
@either_route
def test_any_dtype_and_layout(dtype, route):
    layer = Layer(Batch((190, 2), (180, 3), (170, 1), (0, 1)), dtype=dtype)
    queries = scattered(layer.q_nope), scattered(layer.q_pe)
    out = route(*queries, layer.pool, layer.batch.table(), layer.projection, scale=SCALE)
    assert out.dtype == dtype
    assert_close(out, layer.expected()[0], ROUNDING[dtype] + 2e-3)


def test_gather_gives_ckv_then_k_pe():
    layer = Layer(mixed(), "k8v4")
    ckv, k_pe = layer.pool.gather(layer.batch.table())
    assert_close(ckv, layer.latents[0], 0.15)
    assert_close(k_pe, layer.latents[1], 0.02)


def test_the_caller_may_absorb_and_mask():
    layer, mask = Layer(mixed()), torch.rand(76, 1, 150) < 0.5
    w_uk, w_uv = layer.matrix.view(HEADS, -1, RANK).split([NOPE, VALUE], dim=1)
    absorbed, options = torch.einsum("thn,hnr->thr", layer.q_nope, w_uk), {"causal": False, "mask": mask}
    out = ops.mla_attention(absorbed, layer.q_pe, layer.pool, layer.batch.table(), None, scale=SCALE, **options)
    assert_close(torch.einsum("thr,hvr->thv", out, w_uv), layer.expected(**options)[0], 5e-5)


@either_route
def test_a_low_bit_projection(route):
    layer = Layer(mixed())
    projection = ops.LatentProjection(layer.matrix, HEADS, NOPE, weights="int8")
    out = route(layer.q_nope, layer.q_pe, layer.pool, layer.batch.table(), projection, scale=SCALE)
    assert_close(out, layer.expected()[0], 0.04)


@either_route
@pytest.mark.parametrize("rows", [0, 1])
def test_an_empty_pool(route, rows):
    layer = Layer(Batch((0, rows), (1, 0)))
    out = route(layer.q_nope, layer.q_pe, layer.pool, layer.batch.table("ragged"), layer.projection, scale=SCALE)
    assert torch.equal(out, torch.zeros(rows, HEADS, VALUE))


@either_route
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q_nope": torch.zeros(1, HEADS, RANK)}, r"q_nope must have shape \[tokens, 3, 10\]"),
        ({"q_pe": torch.zeros(1, 1, ROPE)}, r"q_pe must have shape \[1, 3, 6\]"),
        ({"pool": ops.PagePool(1, 1, 16)}, "pool must be a LatentPool"),
        ({"pool": ops.LatentPool(1, 16, ROPE)}, "projection must be for the pool's kv_lora_rank 16"),
        ({"projection": torch.zeros(66, RANK)}, "projection must be a LatentProjection"),
        ({"table": ops.PaddedTable([[PAGES]], [5])}, "block_tables gives sequence 0 page 24"),
        ({"scale": None}, "scale must be a finite number"),
    ],
)
def test_bad_arguments_are_named(route, change, message):
    layer = Layer(Batch((5, 1)))
    good = {name: getattr(layer, name) for name in ("q_nope", "q_pe", "pool", "projection")}
    with pytest.raises(KvfoldError, match=message):
        route(**good | {"table": layer.batch.table(), "scale": SCALE} | change)


def test_bad_latents_and_projections_are_named():
    with pytest.raises(KvfoldError, match=r"ckv must have shape \[tokens, 37\]"):
        ops.LatentPool(1, RANK, ROPE).append(torch.zeros(1, ROPE), torch.zeros(1, RANK), [0])
    for rows in (65, 30):
        with pytest.raises(KvfoldError, match=f"kv_b_proj has {rows} rows"):
            ops.LatentProjection(torch.zeros(rows, RANK), HEADS, NOPE)
