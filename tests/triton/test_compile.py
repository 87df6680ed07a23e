"""The interpreter accepts code that the compiler rejects, so every kernel is also compiled for real chips."""

import importlib
import pkgutil
import re

import pytest

import kvfold.kernels.triton
from tests.triton import absent_chips as absent

# Every kernel, element type and kind of tile, at least once. benchmarks/gpu_compile.py has the full sweep.
CASES = {
    "decode": absent.attention("k8v4", 2, every_option=True),
    "decode, two bits": absent.attention("k4v2", 1),
    "prefill": absent.attention("fp8_e4m3", 512),
    "latent": absent.attention("f16", 1, 16, 1, 64, 512, latent=True),
    "write": absent.cache_write("k8v4"),
    "write, two bits": absent.cache_write("k4v2"),
    "write without rope": absent.cache_write("fp8_e4m3", 80, 80, rope=False),
    "few rows": absent.linear("int8", 1, "store", (3584, 512, 512)),
    "many rows": absent.linear("int4", 2048, "gated", (18944,)),
    "many rows, exact": absent.linear("f32", 16, "add"),
    "few rows, act-order": absent.linear("AWQ", 1, "store", ordered=True),
    "many rows, blocks": absent.linear("Q6_K", 2048, "add"),
    "per head": absent.head_linear("bf16", 16),
    "few experts": absent.experts("int4", 1, every_option=True),
    "few experts, two formats": absent.experts("Q4_K", 1, up="MXFP4"),
    "many experts": absent.experts("fp8_e5m2", 64),
    "scans": absent.scans(4),
    "encoder": absent.encoder(64),
    "rowwise": absent.rowwise("fp8_e4m3"),
}
every_chip = pytest.mark.parametrize("capability", absent.CHIPS, ids="sm_{}".format)


@every_chip
@pytest.mark.parametrize("case", CASES)
def test_compiles_and_fits_in_registers_and_shared_memory(case, capability):
    kernels = absent.compile_for(capability, CASES[case])
    assert [fault for kernel in kernels for fault in kernel.faults(absent.CHIPS[capability])] == []


def test_the_cases_launch_every_kernel():
    names = [module.name for module in pkgutil.iter_modules(kvfold.kernels.triton.__path__)]
    modules = [importlib.import_module(f"kvfold.kernels.triton.{name}") for name in names]
    kernels = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert {each.kernel.__name__ for work in CASES.values() for each in absent.plan(work, absent.CHIPS[90])} == kernels


@every_chip
@pytest.mark.parametrize("case", ["decode", "prefill", "many rows"])
def test_codes_are_fetched_ahead_in_16_bytes_and_multiplied_on_matrix_units(case, capability):
    (kernel,) = (k for k in absent.compile_for(capability, CASES[case]) if k.name in ("_attend_kernel", "_many_kernel"))
    assert "cp.async.cg.shared.global" in kernel.ptx  # .cg exists only for 16 bytes
    if case == "many rows":  # where the rows would pass that alone. Only scales may come in smaller pieces.
        assert kernel.ptx.count("cp.async.ca.shared.global") < kernel.ptx.count("cp.async.cg.shared.global") // 2
    assert "mma.sync" in kernel.ptx or "wgmma.mma_async" in kernel.ptx


@every_chip
def test_sealing_rounds_each_product_and_divides_exactly(capability):
    """The interpreter does both whatever a kernel asks for. ptxas may fuse a `mul` only if it names no rounding."""
    _, *seals = absent.compile_for(capability, CASES["write, two bits"])
    for kernel in seals:
        found = set(re.findall(r"\b(?:fma|mad|mul|div|rcp)\.[a-z.]*f32", kernel.ptx))
        assert found == {"mul.rn.f32", "div.rn.f32"}


def test_rope_and_the_cache_write_are_one_launch():
    names = [each.kernel.__name__ for each in absent.plan(CASES["write"], absent.CHIPS[90])]
    assert names == ["_append_kernel", "_seal_kernel", "_seal_kernel"]
