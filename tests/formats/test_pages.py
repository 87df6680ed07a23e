"""The page codec: its bytes are where the layout says, and it loses no more than its bits must."""

import math
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfold.formats import pages as codec
from kvfold.formats.catalog import KV_FORMATS, PAGE, Element
from kvfold.formats.fitting import covering_grid, fitted_grid, top_level
from kvfold.formats.layout import PageLayout

PACKED = [format for format in KV_FORMATS.values() if format.packs]
layouts = st.builds(PageLayout, st.sampled_from(PACKED), st.integers(1, 70), st.integers(1, 70), st.booleans())
seeds = st.integers(0, 2**32)
# The largest rounding error, as a share of the distance from a row's offset to its farthest number.
# Fitted rows may be clipped, so they are held to the mean square error of codes that just cover them.
WORST_ERROR = {Element.INT8: 1 / 255, Element.FP8_E4M3: 16 / 448, Element.FP8_E5M2: 32 / 448}


def open_page(layout, keys, values):
    page = torch.full((*keys.shape[:-2], layout.open_bytes), 0xFF, dtype=torch.uint8)
    for view, stored in zip(codec.open_views(layout, page), codec.to_stored(layout, keys, values), strict=True):
        view[:] = stored
    return page


def tokens(layout, seed, *leading):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(*leading, PAGE, dim, generator=generator) for dim in (layout.key_dim, layout.value_dim)]


def number_at(page, section, depth, lane):
    """One number of a packed section, found by the layout's own words."""
    scale, offset = (struct.unpack_from("<e", page, section.start + 2 * at)[0] for at in (depth, section.depth + depth))
    codes = page[section.codes_start : section.end]
    if section.element is Element.INT8:
        return scale * (codes[(depth // 4 * section.lanes + lane) * 4 + depth % 4] - 127.5) + offset
    if section.element is Element.INT4:
        byte = codes[(depth // 8 * section.lanes + lane) * 4 + depth % 4]
        return scale * ((byte >> 4 if depth % 8 >= 4 else byte & 15) - 7.5) + offset
    if section.element is Element.INT2:
        byte = codes[(depth // 16 * section.lanes + lane) * 4 + depth % 4]
        return scale * (byte // 4 ** (depth % 16 // 4) % 4 - 1.5) + offset
    byte, (bits, bias) = codes[depth * section.lanes + lane], (3, 7) if section.element is Element.FP8_E4M3 else (2, 15)
    exponent, fraction = (byte & 127) >> bits, byte % 2**bits / 2**bits
    level = (fraction + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
    return scale * (-level if byte & 128 else level) + offset


@settings(max_examples=40)
@given(layouts, seeds, st.integers(0, PAGE - 1))
def test_bytes_lie_where_the_layout_says(layout, seed, token):
    packed = codec.seal(layout, open_page(layout, *tokens(layout, seed)))
    assert packed.shape == (layout.packed_bytes,)
    reopened, raw = codec.open_views(layout, codec.reopen(layout, packed)), packed.numpy().tobytes()
    for section, numbers in zip(layout.packed_sections, reopened, strict=True):
        places = [
            (channel, token) if section.per_channel else (token, channel) for channel in range(section.padded_dim)
        ]
        expected = torch.tensor([number_at(raw, section, *place) for place in places])
        torch.testing.assert_close(numbers[token].float(), expected, rtol=1e-3, atol=1e-6)


@settings(max_examples=60)
@given(layouts, seeds, st.sampled_from([1e-2, 1, 100, 1e4]), st.sampled_from([0, 3, -200]))
def test_sealing_loses_no_more_than_its_bits_must(layout, seed, spread, centre):
    page = open_page(layout, *(x * spread + centre for x in tokens(layout, seed)))
    reopened = codec.reopen(layout, codec.seal(layout, page))
    views = zip(layout.packed_sections, codec.open_views(layout, page), codec.open_views(layout, reopened), strict=True)
    for section, before, after in views:
        before, axis = before.double(), 0 if section.per_channel else 1
        low, high = before.aminmax(dim=axis, keepdim=True)
        peak = torch.maximum(high, -low)
        reach = (high - low) / 2 if section.element.integer or section.per_channel else peak
        f16_rounding = peak * 2**-9 + 448 * 2**-25  # of the result and the offset, and of a subnormal scale
        if section.element.bits < 8:
            step, error = (high - low) / (2**section.element.bits - 1), (after - before).abs()
            assert (error <= 1.3 * step + f16_rounding).all()
            assert error.square().mean() <= (step + f16_rounding).square().mean() / 12 * 1.2
        else:
            assert ((after - before).abs() <= reach * WORST_ERROR[section.element] + f16_rounding).all()


@pytest.mark.parametrize(("element", "gain"), [(Element.INT4, 0.85), (Element.INT2, 0.65)])
def test_fitting_beats_covering_and_does_not_shrink(element, gain):
    rows, top = torch.randn(2000, PAGE), top_level(element)

    def rounded(grid):
        return (
            ((rows - grid.offsets) / grid.steps).clamp(-top, top).add(top).round() - top
        ) * grid.scales + grid.offsets

    fitted, covered = rounded(fitted_grid(element, rows)), rounded(covering_grid(element, rows, centred=True))
    assert (fitted - rows).square().mean() < gain * (covered - rows).square().mean()
    assert (fitted * rows).sum() / rows.square().sum() == pytest.approx(1, abs=0.01)


@settings(max_examples=30)
@given(layouts, seeds)
def test_an_open_page_reads_back_in_f16_precision(layout, seed):
    originals = tokens(layout, seed)
    for actual, expected in zip(
        codec.read(layout, open_page(layout, *originals), packed=False), originals, strict=True
    ):
        torch.testing.assert_close(actual, expected, rtol=5e-4, atol=1e-3)


@settings(max_examples=30)
@given(layouts, seeds)
def test_reopening_gives_what_reading_gives(layout, seed):
    packed = codec.seal(layout, open_page(layout, *tokens(layout, seed)))
    reopened = codec.read(layout, codec.reopen(layout, packed), packed=False)
    for actual, expected in zip(reopened, codec.read(layout, packed, packed=True), strict=True):
        # f16's rounding, which rotation moves between a token's channels, its padding included.
        assert ((actual - expected).norm(dim=-1) <= 2**-10 * expected.norm(dim=-1) + 1e-5).all()


@settings(max_examples=15)
@given(layouts, seeds)
def test_pages_are_sealed_independently(layout, seed):
    pages = open_page(layout, *tokens(layout, seed, 2, 3))
    assert torch.equal(codec.seal(layout, pages)[1, 2], codec.seal(layout, pages[1, 2]))


@settings(max_examples=40)
@given(layouts, seeds, st.sampled_from([0.0, 1e-30, 6e-8, 65504.0, 1e30, math.inf]), st.floats(0, 1))
def test_no_finite_or_infinite_input_reads_back_as_inf_or_nan(layout, seed, size, share):
    keys, values = (
        torch.where(torch.special.ndtr(x) < share, size * x.flip(0).sign(), x) for x in tokens(layout, seed)
    )
    page = open_page(layout, keys, values)
    packed = codec.seal(layout, page)
    for form, is_packed in ((page, False), (packed, True), (codec.reopen(layout, packed), False)):
        assert all(x.isfinite().all() for x in codec.read(layout, form, packed=is_packed))


@pytest.mark.parametrize("format", PACKED, ids=lambda format: format.name)
def test_constant_channels_and_zero_tokens_are_exact(format):
    layout = PageLayout(format, 20, 32)
    keys, values = tokens(layout, 0)
    keys[:, 3], keys[:, 4], values[7] = 200.125, 0, 0
    read_keys, read_values = codec.read(layout, codec.seal(layout, open_page(layout, keys, values)), packed=True)
    assert torch.equal(read_keys[:, 3:5], keys[:, 3:5])
    assert not read_values[7].any()


@pytest.mark.parametrize("block", [1, 2, 16, 64])
def test_hadamard_is_sylvesters_matrix_in_each_block(block):
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(block)] for row in range(block)]
    matrix = torch.tensor(signs) / block**0.5
    torch.testing.assert_close(codec.hadamard(torch.eye(3 * block), block), torch.block_diag(matrix, matrix, matrix))


@pytest.mark.parametrize(
    ("name", "bits"),
    [("f16", 16), ("int8", 8.5), ("k8v4", 6.5), ("int4", 4.5), ("k4v2", 3.5), ("fp8_e4m3", 8.5), ("fp8_e5m2", 8.5)],
)
def test_bits_an_element(name, bits):
    assert PageLayout(KV_FORMATS[name], 64, 64).packed_bytes * 8 / (PAGE * 128) == bits
