"""Ollama's own client, and those that embed and rerank, against `kvfold serve --all`."""

import json
from datetime import UTC, datetime, timedelta

import jsonschema
import numpy as np
import ollama
import pytest
import tokenizers

from kvfold import LLM, Encoder
from tests.encoders.tiny import TEXTS, save_encoder, save_modules
from tests.models.gguf.writing import save_tiny_gguf
from tests.models.stores import pulled
from tests.server.front import Front, Script
from tests.server.process import KEY, PATIENCE, ServerProcess, wait_until
from tests.server.scripted_model import CONTEXT, LINES, save_scripted_model
from tests.server.test_serve import CALLED, HELLO, TOOLS, WEATHER
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

CUE = "{% if messages[-1].content.startswith('@') %}{{ messages[-1].content }}{% endif %}"
MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
ENCODERS = ["embedder", "reranker", "decoder"]
SEEDED = {"num_predict": 12, "seed": 1, "temperature": 1}
PRELUDE = """
import os
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=os.path.expanduser("~/hub"), OLLAMA_MODELS="")
from kvfold.models.files import ollama
ollama.STORES = ollama.STORES[:1]
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    save_scripted_model(home / "scripted", LINES, CUE)
    path = str(save_tiny_model(home / "coder", vocab_size=400) / "tokenizer.json")
    (tokenizer := tokenizers.Tokenizer.from_file(path)).add_special_tokens(MARKERS)
    tokenizer.save(path)
    layers = {"system": b"Be brief.", "params": {"num_predict": 3, "num_ctx": 256, "stop": ["\0", "\1"]}}
    gguf = save_tiny_gguf(home / "tiny.gguf").read_bytes()
    pulled(home / ".ollama/models", "registry.ollama.ai/library/tiny/1b", model=gguf, **layers)
    save_encoder(home / "embedder")
    save_encoder(home / "reranker", labels=1)
    save_modules(save_tiny_model(home / "decoder"), "Pooling", **{"1_Pooling/config": {"pooling_mode": "lasttoken"}})
    return home


@pytest.fixture(scope="module")
def server(home):
    arguments = "--all", "-m", f"actor={home / 'scripted'}", "-m", home / "coder", "--kv-dir", home / "pages"
    arguments += tuple(f"--model={home / name}" for name in ENCODERS)
    server = ServerProcess(home, *arguments, "--threads", 1, "--memory", "1GB", home=home, prelude=PRELUDE)
    yield server
    server.stop()
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(server):
    headers = {"Authorization": f"Bearer {KEY}"}
    return ollama.Client(f"127.0.0.1:{server.port}", headers=headers, timeout=PATIENCE, trust_env=False)


def said(text):
    return [{"role": "user", "content": text}]


def both_ways(client, messages, **fields):
    """The plain reply, having checked that the streamed one is the same."""
    fields = {"model": "actor", "messages": messages, "options": {"temperature": 0}} | fields
    plain, parts = client.chat(**fields), list(client.chat(**fields, stream=True))
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    for field in ("content", "thinking"):
        assert "".join(part.message[field] or "" for part in parts if field in part.message) == (
            plain.message.get(field) or ""
        )
    assert [call for part in parts for call in part.message.tool_calls or ()] == (plain.message.tool_calls or [])
    assert (parts[-1].done_reason, parts[-1].eval_count) == (plain.done_reason, plain.eval_count)
    return plain


def test_every_list_has_every_model(client, server):
    listed = {each.model: each for each in client.list().models}
    assert [*listed] == ["actor:latest", "coder:latest", *(f"{name}:latest" for name in ENCODERS), "tiny:1b"]
    assert (listed["tiny:1b"].details.format, listed["tiny:1b"].details.quantization_level) == ("gguf", "Q4_0")
    assert [each.id for each in server.client.models.list()] == ["actor", "coder", *ENCODERS, "tiny:1b"]
    assert [*map(int, server.http.get("/api/version").json()["version"].split("."))] >= [0, 6, 4]
    assert server.http.head("/").status_code == 200


def test_show(client, server):
    shown = client.show("tiny:1b")
    assert {"completion", "tools"} <= set(shown.capabilities) - {"insert"} == set(shown.capabilities)
    assert [line.split() for line in shown.parameters.splitlines()][:2] == [["num_predict", "3"], ["num_ctx", "256"]]
    info = client.show("actor").modelinfo
    assert info[f"{info['general.architecture']}.context_length"] == CONTEXT
    assert ".Suffix" in server.http.post("/api/show", json={"name": "coder"}).json()["template"]


def test_a_chat(client):
    reply = both_ways(client, said("@euro"), logprobs=True, top_logprobs=2)
    assert (reply.model, reply.message.content, reply.done_reason, reply.eval_count) == (
        "actor",
        "costs € only",
        "stop",
        6,
    )
    assert 0 < reply.prompt_eval_duration + reply.eval_duration < reply.total_duration
    assert [len(each.top_logprobs) for each in reply.logprobs] == [2] * 6


def test_thinking(client):
    message = both_ways(client, said("@think"), think=True).message
    assert (message.thinking.strip(), message.content) == ("Let me see.", "Yes.")


def test_calls_come_whole_and_results_are_matched_by_order(client):
    message = both_ways(client, said("@calls"), tools=TOOLS).message
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == CALLED
    results = [{"role": "tool", "content": text} for text in ("Rain.", "@words")]
    assert both_ways(client, [*said("Hi"), message, *results], tools=TOOLS).message.content == "one two; three; four"


def test_format(client):
    reply = client.chat("actor", HELLO, format=WEATHER, think=False, options={"seed": 1})
    jsonschema.validate(json.loads(reply.message.content), WEATHER)
    assert client.generate("actor", "Hi", format="json", think=False, options=SEEDED).response.startswith("{")


def test_options(client, home):
    options = SEEDED | {"top_k": 5, "min_p": 0.01, "num_ctx": 4096, "num_gpu": 0, "unknown": 1}
    with LLM(home / "coder", threads=1) as llm:
        expected = llm.chat(HELLO, max_tokens=12, seed=1, temperature=1, top_k=5, min_p=0.01).content
    assert both_ways(client, HELLO, model="coder", options=options).message.content == expected
    assert both_ways(client, said("@words"), options={"stop": ["; t"], "temperature": 0}).message.content == "one two"


def test_a_modelfile_gives_defaults_on_every_api(client, server):
    reply, own = client.chat("tiny:1b", HELLO), client.chat("tiny:1b", [{"role": "system", "content": "A"}, *HELLO])
    assert reply.eval_count <= 3
    assert reply.prompt_eval_count > own.prompt_eval_count
    usage = server.client.chat.completions.create(
        model="tiny:1b", messages=HELLO, extra_body={"ignore_eos": True}
    ).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (reply.prompt_eval_count, 3)


def test_a_long_chat_loses_its_oldest_turns_at_num_ctx(client):
    messages = [*HELLO, {"role": "assistant", "content": "Well."}] * 20 + HELLO
    counts = [client.chat("tiny:1b", messages, options=each).prompt_eval_count for each in ({}, {"num_ctx": 2048})]
    assert counts[0] < 256 < counts[1]


def test_generate_goes_on_from_its_context(client):
    greedy = {"temperature": 0, "num_predict": 8}
    first = client.generate("actor", "@words", system="Be brief.", options=greedy)
    assert (
        "".join(part.response for part in client.generate("actor", "@words", options=greedy, stream=True))
        == first.response
    )
    messages = [
        {"role": "system", "content": "Be brief."},
        *said("@words"),
        {"role": "assistant", "content": first.response},
    ]
    second, same = (
        client.generate("actor", "Hi", context=first.context, options=greedy),
        client.chat("actor", messages + said("Hi"), options=greedy),
    )
    assert (second.response, second.prompt_eval_count) == (same.message.content, same.prompt_eval_count)
    raw = client.generate("actor", "@words", raw=True, options=greedy)
    assert (raw.response, raw.prompt_eval_count) == ("one two; three; four", 1)


def test_filling_in_the_middle(client, server, home):
    with LLM(home / "coder", threads=1) as llm:
        prefix, suffix, middle, end = map(llm.tokenizer.find, MARKERS)
        prompt = [prefix, *llm.tokenizer.encode("def f("), suffix, *llm.tokenizer.encode("):"), middle]
        expected = llm.generate(prompt, max_tokens=12, seed=1, temperature=1, stop=MARKERS).text
    assert client.generate("coder", "def f(", suffix="):", options=SEEDED).response == expected
    fields = {"model": "coder", "prompt": "def f(", "suffix": "):", "max_tokens": 12, "seed": 1, "temperature": 1}
    assert server.client.completions.create(**fields).choices[0].text == expected
    ended = server.client.completions.create(**fields | {"suffix": MARKERS[2]}, logit_bias={end: 100})
    assert (ended.usage.completion_tokens, ended.usage.prompt_tokens > len(prompt)) == (1, True)


def test_loading_and_unloading_keep_a_chat_cached(client, server):
    def running():
        return {each.model: each for each in client.ps().models}

    messages = said("A long story. " * 30)
    count = client.chat("coder", messages, options=SEEDED).prompt_eval_count
    assert client.generate("coder", keep_alive=0).done_reason == "unload"
    assert "coder:latest" not in running()
    assert client.chat("coder", [], keep_alive="1h").done_reason == "load"
    assert timedelta(minutes=50) < running()["coder:latest"].expires_at - datetime.now(UTC) < timedelta(minutes=61)
    usage = server.client.chat.completions.create(model="coder", messages=messages, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == (count - 1) // 64 * 64
    client.generate("coder", keep_alive="-1s")
    assert running()["coder:latest"].expires_at.year > 2100
    assert server.metric("engine_weight_bytes", model="coder") <= running()["coder:latest"].size


@pytest.mark.parametrize("name", ["embedder", "decoder"])
def test_every_route_gives_the_encoders_own_vectors(client, server, home, name):
    texts = [text for text in TEXTS if text] * 4
    with Encoder(home / name, threads=1) as encoder:
        plain, unit, short = (
            encoder.embed(texts, **each) for each in ({}, {"normalize": True}, {"normalize": True, "dimensions": 8})
        )
    reply = client.embed(name, texts)
    assert np.array_equal(np.float32(reply.embeddings), unit)
    assert np.array_equal(np.float32(client.embeddings(name, texts[0]).embedding), plain[0])
    for format in ({}, {"encoding_format": "float"}):
        found = server.client.embeddings.create(model=name, input=texts, dimensions=8, **format)
        assert np.array_equal(np.float32([each.embedding for each in found.data]), short)
    assert found.usage.prompt_tokens == reply.prompt_eval_count > len(texts)
    assert len(client.embed("embedder", [""]).embeddings) == 1
    assert client.show(name).capabilities == ["embedding"]
    assert client.embed(name, keep_alive=0).embeddings == []
    assert f"{name}:latest" not in [each.model for each in client.ps().models]


def test_only_ollamas_newer_route_cuts_a_long_text_unasked(client, server):
    long = "the " * 300
    assert client.embed("embedder", long).prompt_eval_count == 200
    for route, body in {
        "api/embed": {"truncate": False},
        "api/embeddings": {"prompt": long},
        "v1/embeddings": {},
    }.items():
        response = server.http.post(f"/{route}", json={"model": "embedder", "input": long, **body})
        assert (response.status_code, "302 tokens, and the model reads 200" in response.text) == (400, True)


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_rerank(server, home, route):
    expected = Encoder(home / "reranker", threads=1).rerank("ships?", TEXTS, top_n=2)
    body = {"model": "reranker", "query": "ships?", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 2}
    assert server.http.post(route, json=body | {"return_documents": True}).json()["results"] == [
        {"index": each.index, "relevance_score": each.score, "document": {"text": TEXTS[each.index]}}
        for each in expected
    ]


def test_a_client_that_leaves_stops_its_embeddings(server):
    before = server.metric("engine_steps_total", model="embedder")
    with server.post_and_hold({"model": "embedder", "input": ["the " * 190] * 4096}, "/v1/embeddings"):
        wait_until(lambda: server.metric("engine_steps_total", model="embedder") > before)
    server.wait_until_idle()
    assert server.metric("engine_steps_total", model="embedder") < before + 4096


def test_pull(client):
    assert [each.status for each in client.pull("tiny:1b", stream=True)] == ["pulling manifest", "success"]
    with pytest.raises(ollama.ResponseError, match="Hugging Face hub"):
        client.pull("llama3.2")
    with pytest.raises(ollama.ResponseError, match="Hugging Face hub"):
        list(client.pull("llama3.2", stream=True))


def test_pull_is_off_where_strangers_could_use_it():
    response = Front(Script(), "192.0.2.1").send("POST", "/api/pull", json={"model": "some/model"})
    assert (response.status_code, "--api-key" in response.json()["error"]) == (403, True)


def test_ollamas_store_is_never_changed(client, home):
    def files():
        return {path: path.stat().st_mtime_ns for path in (home / ".ollama").rglob("*")}

    before = files()
    for change in (
        lambda: client.create("new", from_="tiny:1b"),
        lambda: client.copy("tiny:1b", "new"),
        lambda: client.push("tiny:1b"),
        lambda: client.delete("tiny:1b"),
        lambda: client.create_blob(home / "tiny.gguf"),
    ):
        with pytest.raises(ollama.ResponseError, match="never changes them"):
            change()
    assert files() == before


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("chat", {"model": "other", "messages": HELLO}, 404, "actor, coder, embedder"),
        ("show", {"model": "other"}, 404, "not found"),
        ("embed", {"model": "actor", "input": "a"}, 400, "serve an embedding model beside it"),
        ("embed", {"model": "reranker", "input": "a"}, 400, "reranks, and cannot embed"),
        ("embed", {"model": "embedder", "input": [[1, 2]]}, 400, "check_embedding_ctx_length=False"),
        ("chat", {"model": "embedder", "messages": HELLO}, 400, "cannot write text"),
        ("show", {}, 400, "model is required"),
        ("chat", {"model": "actor", "messages": HELLO, "keep_alive": "soon"}, 400, "keep_alive"),
        ("chat", {"model": "actor", "messages": HELLO, "format": "yaml"}, 400, "format"),
        ("chat", {"model": "actor", "messages": HELLO, "options": {"temperature": "hot"}}, 400, "temperature"),
        (
            "chat",
            {"model": "actor", "messages": HELLO, "options": {"repeat_penalty": 2, "repeat_last_n": []}},
            400,
            "whole",
        ),
        ("generate", {"model": "actor", "prompt": "a", "suffix": "b"}, 400, "no tokens for filling"),
        ("generate", {"model": "actor", "prompt": "a", "context": [70_000]}, 400, "context"),
        ("generate", {"model": "actor", "prompt": "a", "images": ["AA=="]}, 400, "images"),
    ],
)
def test_an_error_is_a_text_that_names_its_cause(server, route, body, status, cause):
    response = server.http.post(f"/api/{route}", json=body)
    assert (response.status_code, cause in response.json()["error"]) == (status, True)
