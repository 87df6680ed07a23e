"""Who races, and on what."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

BENCH = "bench:LlamaBench"
TOKEN_IDS = range(1000, 12_000)  # ordinary tokens of every model
SMALL, LARGE, THINKER = "SmolLM2-135M-Instruct", "SmolLM2-1.7B-Instruct", "SmolLM3-3B"


@dataclass(frozen=True)
class Runner:
    """An engine in one setting."""

    name: str
    engine: str  # module:class in `engines`
    file: str  # in the model's folder
    options: dict[str, Any]
    env: dict[str, str] = field(default_factory=dict)
    in_peers: bool = False  # whether it runs in the peers' environment
    packages: tuple[str, ...] = ()  # folders there whose packages come first
    tiled: bool = False  # whether a deep cache is filled by `Engine.tile`


@dataclass(frozen=True)
class Workload:
    """One row of the race. Its runners alternate, and kvfold's are compared with the fastest of the others."""

    league: str  # workloads of a league share a model and their workers
    model: str
    kind: Literal["prefill", "decode"]
    depth: int
    runners: tuple[Runner, ...]
    batch: int = 1
    rounds: int = 5

    @property
    def name(self) -> str:
        return f"{self.league}/batch-{self.batch}" if self.batch > 1 else f"{self.league}/{self.kind}-{self.depth}"


def kvfold(cache: str, weights: str | None = "int4", **env: str) -> Runner:
    return Runner(f"kvfold, {cache} cache", "ours:Kvfold", "hf", {"cache": cache, "weights": weights}, env)


def llama(cache: str, weights: str = "Q4_0", *, tiled: bool = True, packages: tuple[str, ...] = ()) -> Runner:
    name, env = f"llama.cpp, {cache} cache", {"OMP_PROC_BIND": "true"}
    return Runner(name, "llama:LlamaCpp", f"{weights}.gguf", {"cache": cache}, env, True, packages, tiled)


def llama_bench(cache: str) -> Runner:
    """`__main__` gives it a name and the path of its program, or leaves it out."""
    return Runner(f"{{}}, {cache} cache", BENCH, "Q4_0.gguf", {"cache": cache}, {"OMP_PROC_BIND": "true"}, tiled=True)


def openvino(cache: str) -> Runner:
    return Runner(f"OpenVINO, {cache} cache", "openvino:OpenVino", "openvino", {"cache": cache}, in_peers=True)


def transformers(dtype: str, cache: str) -> Runner:
    options = {"cache": cache, "dtype": dtype}
    return Runner(f"transformers, {cache} cache", "stock:Transformers", "hf", options, tiled=True)


OPENVINO = openvino("16-bit"), openvino("u8")  # which is faster depends on the CPU
BENCHES = llama_bench("f16"), llama_bench("q8_0"), llama_bench("q4_0")


def _large() -> list[Workload]:
    batched = kvfold("int8"), llama("f16"), *OPENVINO
    decode = Workload("1.7b", LARGE, "decode", 16, (*batched, *BENCHES), rounds=3)
    return [
        decode,
        replace(decode, depth=4096, runners=(*decode.runners, kvfold("k4v2"))),
        replace(decode, batch=16, runners=batched),
        replace(decode, kind="prefill", depth=512),
        replace(decode, kind="prefill", depth=4096),
    ]


def _small() -> list[Workload]:
    batched = kvfold("int8"), llama("f16"), *OPENVINO, transformers("float32", "f32"), transformers("bfloat16", "bf16")
    decode = Workload("135m", SMALL, "decode", 16, (*batched, *BENCHES), rounds=3)
    caches = *decode.runners, kvfold("k4v2"), llama("q8_0")
    return [
        *(replace(decode, depth=depth, runners=caches) for depth in (16, 1024, 4096, 7680)),
        replace(decode, batch=16, runners=batched),
        replace(decode, kind="prefill", depth=512),
        replace(decode, kind="prefill", depth=7680),
    ]


def _short(league: str, model: str, *runners: Runner, rounds: int = 3) -> list[Workload]:
    decode = Workload(league, model, "decode", 16, runners, rounds=rounds)
    return [decode, replace(decode, kind="prefill", depth=512)]


_SHAPE_RUNNERS = kvfold("int8"), llama("f16"), *BENCHES[:2]
_AS_STORED = replace(llama("f16"), name="llama.cpp, f16 cache, no repacking", options={"cache": "f16", "repack": False})
_SAME_FILE = kvfold("int8", None), llama("f16"), _AS_STORED, *BENCHES[:2]
_ONE_FILE = [replace(each, file="Q4_K_M.gguf") for each in _SAME_FILE]
WORKLOADS = [
    *_short("3b", THINKER, *_ONE_FILE, rounds=5),
    *_large(),
    *_short("recurrent", "qwen3.5-0.8b", *_SHAPE_RUNNERS),
    *_short("experts", "qwen3-30b-a3b-slice", *_SHAPE_RUNNERS),
    *_small(),
    *_short("int8", SMALL, kvfold("int8", "int8"), llama("f16", "Q8_0")),
    *_short("avx2", LARGE, kvfold("int8", KVFOLD_ISA="avx2"), llama("f16", packages=("avx2",))),
]
TITLES = {
    "3b": f"{THINKER}, the same Q4_K_M file in each",
    "1.7b": f"{LARGE}, 4-bit weights",
    "recurrent": "Qwen3.5-0.8B's shape (recurrent), random 4-bit weights",
    "experts": "Four layers of Qwen3-30B-A3B's shape (experts), random 4-bit weights",
    "135m": f"{SMALL}, 4-bit weights",
    "int8": f"{SMALL}, int8 weights against Q8_0",
    "avx2": f"{LARGE}, 4-bit weights, AVX2 against AVX2",
}
