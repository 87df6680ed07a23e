"""Several models under one budget."""

import asyncio
import gc
import random
import shutil
import weakref
from contextlib import aclosing
from dataclasses import replace

import pytest
from huggingface_hub import constants

from kvfold import LLM
from kvfold.engine.encoding import EncoderEngine
from kvfold.engine.footprint import Footprint
from kvfold.models import open_files
from kvfold.models.files import ollama
from kvfold.server import inbox
from kvfold.server.budget import fit_together
from kvfold.server.catalog import Catalog
from kvfold.server.errors import Failure
from kvfold.server.loading import Loader
from kvfold.server.options import RegistryOptions
from kvfold.server.registry import Registry
from kvfold.server.service import Delta, Encoding, Job
from tests.encoders.tiny import save_encoder
from tests.engine.helpers import bit_exact, ids
from tests.models.gguf.writing import save_tiny_gguf
from tests.models.stores import pulled, write
from tests.models.test_source import REPO, hub  # noqa: F401
from tests.server.process import PATIENCE
from tests.tiny_models import save_tiny_model

GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
CONTEXT = 20_000


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    made = (save_tiny_model(folder / name, seed=ord(name), max_position_embeddings=CONTEXT) for name in "abc")
    return {path.name: str(path) for path in made}


@pytest.fixture
def serve(models, tmp_path, monkeypatch):
    """Runs a coroutine function on a registry whose budget `holds` that many of the models."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(ollama, "STORES", ())
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    footprint = Footprint.of(open_files(models["a"]), weights=None, kv="int8", speculate=None, draft_model=None)

    def run(test, holds=3, context=512, models=models, **options):
        least = footprint.cache(context)
        arguments = {"threads": 1, "kv_dir": tmp_path / "pages", "max_context": context, "kv_memory": least}
        options = {"memory": holds * (footprint.fixed + least), **options}
        registry = Registry(RegistryOptions(models=models, arguments=arguments, **options))
        try:
            registry.prepare()
            asyncio.run(asyncio.wait_for(test(registry), PATIENCE))
        finally:
            registry.close()

    return run


def job(model, prompt=None, tokens=4, **fields):
    return Job([prompt or ids(5)], GREEDY | {"max_tokens": tokens}, True, model=model, **fields)


async def events(registry, job):
    return [event async for batch in registry.generate(job) for event in batch]


async def loaded(registry):
    (status,) = await registry.status()
    return sorted(model.name for model in status.loaded)


async def until(condition):
    while not await condition():
        await asyncio.sleep(0.005)


def scores(events):
    return [each.logprob for event in events if isinstance(event, Delta) for each in event.logprobs]


def test_the_idle_model_that_was_used_longest_ago_makes_room(serve):
    async def test(registry):
        seen = [await loaded(registry)]
        for name in "abacb":
            await events(registry, job(name))
            seen.append(await loaded(registry))
        assert ["".join(each) for each in seen] == ["", "a", "ab", "ab", "ac", "bc"]

    serve(test, holds=2)


def test_an_unloaded_model_is_freed_and_its_prefixes_come_back(serve):
    async def test(registry):
        await events(registry, job("a", ids(200)))
        model = weakref.ref(next(each for each in gc.get_objects() if type(each) is LLM and each._engine).engine.model)
        await events(registry, Job([], {}, False, model="a", keep_alive=0))
        assert (await loaded(registry), model()) == ([], None)
        assert sum(each.cached_tokens for each in (await events(registry, job("a", ids(200))))[1:]) == 192

    gc.collect()
    serve(test)


def test_an_encoder_is_freed_before_the_next_model_loads(serve, models, tmp_path, monkeypatch):
    save_encoder(folder := tmp_path / "encoder")
    load, alive = Loader.load, []

    def watched(*arguments):
        alive.append(sum(type(each) is EncoderEngine for each in gc.get_objects()))
        return load(*arguments)

    async def test(registry):
        await events(registry, Job(["ships"], {}, False, model="e", encoding=Encoding()))
        await events(registry, job("a"))
        assert (await loaded(registry), alive[1]) == (["a"], alive[0])

    gc.collect()
    monkeypatch.setattr(Loader, "load", watched)
    serve(test, models=models | {"e": str(folder)}, memory="9MB")


def test_two_models_of_long_context_can_run_at_once(models):
    options = RegistryOptions(models=models, memory="20MB")
    footprint = Footprint.of(open_files(models["a"]), weights=None, kv="int8", speculate=None, draft_model=None)
    plan = Loader(options, Catalog(options)).plan("a", replace(footprint, max_context=10**6))
    assert fit_together([plan.claim] * 2, 20e6)
    assert plan.context > 16_384


def test_a_gguf_answers_to_each_name_that_pulls_it(serve, tmp_path):
    repo = tmp_path / "cache/models--me--tiny"
    write(repo / "refs/main", b"c" * 40)
    write(repo / "snapshots" / ("c" * 40) / "tiny-UD-Q4_K_XL.gguf", save_tiny_gguf(tmp_path / "tiny.gguf").read_bytes())

    async def test(registry):
        for name in ("hf.co/me/tiny:Q4_K_XL", "huggingface.co/me/tiny:UD-Q4_K_XL", "me/tiny:tiny-UD-Q4_K_XL.gguf"):
            assert (await registry.model(name)).name == "me/tiny:UD-Q4_K_XL"

    serve(test, all=True)


def test_keep_alive(serve):
    async def test(registry):
        await events(registry, job("a", keep_alive=float("inf")))
        await events(registry, job("b"))

        async def unloaded():
            return (await registry.status())[0].stats["unloads"]

        await until(unloaded)
        assert await loaded(registry) == ["a"]

    serve(test, keep_alive="20ms")


@bit_exact
def test_a_crowd_gets_the_cold_answers_within_the_budget(serve, models):
    rng, expected = random.Random(0), {}
    for name, path in models.items():
        with LLM(path, threads=1) as llm:
            for seed in range(3):
                reply = llm.generate(ids(150, seed), max_tokens=20, **GREEDY)
                expected[name, seed] = [each.logprob for each in reply.logprobs]

    async def client(registry):
        for _ in range(6):
            name, seed = rng.choice(list(expected))
            asking = asyncio.create_task(events(registry, job(name, ids(150, seed), 20)))
            if rng.random() < 0.3:
                await asyncio.sleep(rng.random() / 20)
                asking.cancel()
            else:
                assert scores(await asking) == expected[name, seed]
            (status,) = await registry.status()
            assert status.stats["reserved_bytes"] <= status.stats["memory_bytes"]
            assert len(status.loaded) <= 2

    async def test(registry):
        await asyncio.gather(*(client(registry) for _ in range(6)))
        for name in models:  # no lease is left behind
            await events(registry, Job([], {}, False, model=name, keep_alive=0))

        async def empty():
            return not await loaded(registry)

        await until(empty)

    serve(test, holds=2)


def test_a_request_that_waits_for_room_is_not_overtaken(serve):
    async def test(registry):
        order = []

        async def ask(name):
            await events(registry, job(name))
            order.append(name)

        async def queued(count):
            return (await registry.status())[0].stats["waiting"] == count

        async with aclosing(registry.generate(job("a", tokens=CONTEXT))) as holding:
            await anext(holding)
            first = asyncio.create_task(ask("b"))
            await until(lambda: queued(1))
            second = asyncio.create_task(ask("a"))
            await until(lambda: queued(2))
        await asyncio.gather(first, second)
        assert order == ["b", "a"]

    serve(test, holds=1, context=CONTEXT)


def test_a_reply_that_is_not_read_gives_way(serve, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_BACKLOG", 8)
    monkeypatch.setattr(inbox, "STALL_SECONDS", 0.01)

    async def test(registry):
        unread = registry.generate(job("a", tokens=400))
        await anext(unread)
        assert len(scores(await events(registry, job("b")))) == 4
        assert [event async for batch in unread for event in batch][-1].code == "reply_not_read"

    serve(test, holds=1)


def test_a_model_that_is_damaged_or_gone_fails_only_its_own_requests(serve, models, tmp_path):
    copies = {name: shutil.copytree(models["a"], tmp_path / name) for name in ("cut", "gone")}

    async def test(registry):
        (copies["cut"] / "model.safetensors").write_bytes(b"cut")
        shutil.rmtree(copies["gone"])
        cut, gone, fine = await asyncio.gather(*(events(registry, job(name)) for name in ("cut", "gone", "a")))
        for (failure,), cause in ((cut, "model.safetensors"), (gone, "gone")):
            assert (failure.status, failure.code) == (500, "model_failed")
            assert cause in failure.message.partition("cannot be loaded")[2]
            assert str(tmp_path) not in failure.message
        assert (len(scores(fine)), (await registry.status())[0].failed) == (4, ["cut", "gone"])
        shutil.copytree(models["a"], copies["gone"])
        assert scores(await events(registry, job("gone"))) == scores(fine)

    serve(test, models=models | {name: str(path) for name, path in copies.items()})


def test_a_model_that_can_never_fit_is_refused_with_both_sizes(serve, models, tmp_path):
    large = save_tiny_model(tmp_path / "large", intermediate_size=20_480)

    async def test(registry):
        await events(registry, job("a"))
        (failure,) = await events(registry, job("large"))
        assert (failure.status, failure.code, await loaded(registry)) == (400, "model_too_large", ["a"])
        assert "large needs 10 MB, and the server has 3 MB" in failure.message

    serve(test, models=models | {"large": str(large)}, memory="3MB")


def test_an_unknown_name_is_never_a_path_nor_a_download(serve, models, hub):  # noqa: F811
    async def test(registry):
        for name in (models["a"], REPO, "../a", ""):
            (failure,) = await events(registry, job(name))
            assert (failure.status, failure.message.endswith("this server has a, b, c")) == (404, True)
        assert hub.requests == []

    serve(test, all=True)


def test_all_sees_models_come_change_and_go(serve, tmp_path):
    manifest = "registry.ollama.ai/library/tiny/latest"
    gguf = save_tiny_gguf(tmp_path / "tiny.gguf").read_bytes()

    async def test(registry):
        assert await registry.models() == []
        pulled(tmp_path / "ollama", "registry.ollama.ai/library/cut/latest", model=gguf[:999])
        for count in (3, 12):
            pulled(tmp_path / "ollama", manifest, model=gguf, params={"num_predict": count})
            assert len(scores(await events(registry, Job([ids(5)], GREEDY, True, model="Tiny")))) == count
        assert [card.name for card in await registry.models()] == ["tiny:latest"]
        (tmp_path / "ollama/manifests" / manifest).unlink()
        assert (await events(registry, job("tiny")))[0].status == 404

    serve(test, models={}, all=True)


def test_a_pulled_model_is_served(serve, hub):  # noqa: F811
    async def test(registry):
        for name, cause in (("llama3.2", "Hugging Face hub"), ("../../etc", "not a name"), ("no/such", "no/such")):
            (failure,) = [event async for event in registry.pull(name)]
            assert (failure.code, cause in failure.message) == ("pull_failed", True)
        bars = {event.total: event.done async for event in registry.pull(f"hf.co/{REPO}")}
        assert (hub.folder / "model.safetensors").stat().st_size in bars
        assert all(done == total for total, done in bars.items())
        hub.requests.clear()
        assert len(scores(await events(registry, job(f"hf.co/{REPO}:latest")))) == 4
        assert hub.requests == []

    serve(test, all=True)


def test_only_a_server_of_all_models_pulls(serve, hub):  # noqa: F811
    async def test(registry):
        assert [event async for event in registry.pull("a")] == []
        (failure,) = [event async for event in registry.pull(REPO)]
        assert isinstance(failure, Failure)
        assert (failure.status, hub.requests) == (403, [])

    serve(test)
