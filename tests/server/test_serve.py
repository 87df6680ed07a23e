"""The official clients against `kvfold serve`, as one process and as two replicas on Ray."""

import ipaddress
import json
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import anthropic
import jsonschema
import openai
import psutil
import pytest

from kvfold import LLM
from kvfold.cache.names import Names, file_name
from kvfold.server import limits
from tests.server.process import KEY, PATIENCE, ServerProcess, is_alive, wait_until
from tests.server.scripted_model import CONTEXT, EOS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

MAX_REQUESTS = 8
ORIGIN = "https://app.example"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"max_tokens": 100_000, "ignore_eos": True, "temperature": 0}
WEATHER = {
    "type": "object",
    "properties": {"where": {"type": "object", "properties": {"city": {"enum": ["Oslo", "Zürich"]}}}},
    "required": ["where"],
    "additionalProperties": False,
}
WEATHER["properties"]["where"] |= {"required": ["city"], "additionalProperties": False}
DAYS = {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2}
FORECAST = WEATHER | {"properties": WEATHER["properties"] | {"days": DAYS}}
CALLED = [("find", {"where": {"city": "Zürich"}, "days": [1, 2]}), ("now", {})]
TOOLS = [
    {"type": "function", "function": {"name": "find", "description": "The weather.", "parameters": FORECAST}},
    {"type": "function", "function": {"name": "now"}},
]
# Keep-alives come sooner, and a replica is not passed over just because the machine is busy.
PRELUDE = "from kvfold.server import exchange; exchange.KEEP_ALIVE_SECONDS = 0.5"
RAY_PRELUDE = f"""{PRELUDE}
from kvfold.server.replicas import client, router
client.REPLY_SECONDS = router.PrefixRouter.queue_len_response_deadline_s = {PATIENCE}
"""


@pytest.fixture(scope="module", params=[0, 2], ids=["one_process", "ray"])
def replicas(request):
    if request.param > psutil.cpu_count():
        pytest.skip("each replica needs a core")
    return request.param


@pytest.fixture(scope="module")
def server(replicas, model, tmp_path_factory):
    """Shared by the tests, since Ray takes long to start. The last one stops it."""
    folder = tmp_path_factory.mktemp("server")
    arguments = ["--model", model, "--threads", 1, "--kv-dir", folder / "pages", "--kv-memory", "24MB"]
    arguments += ["--max-requests", MAX_REQUESTS, "--cors-origin", ORIGIN, *(["--replicas", 2] if replicas else [])]
    arguments += ["--allowed-host", "proxy.example", "--thinking-budget", 400]
    server = ServerProcess(folder, *arguments, home=folder, prelude=RAY_PRELUDE if replicas else PRELUDE)
    server.kv_dir = folder / "pages"
    yield server
    server.stop()


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, threads=1) as llm:
        yield llm


def ids(seed, count):
    return random.Random(seed).choices(range(3, 300), k=count)


def chat(server, messages=HELLO, *, cue="", extra=None, **fields):
    extra = {"chat_template_kwargs": {"cue": cue}, **(extra or {})}
    fields = {"model": "any name", "temperature": 0, "seed": 1, **fields}
    return server.client.chat.completions.create(messages=messages, extra_body=extra, **fields)


def complete(server, prompt, *, extra=None, **fields):
    return server.client.completions.create(
        prompt=prompt, extra_body=extra, **{"model": "x", "temperature": 0} | fields
    )


def both_ways(server, messages=HELLO, **fields):
    """The choices of a plain reply, having checked that the streamed one, as the client joins it, is the same."""
    plain = chat(server, messages, **fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat(server, messages, stream=True, stream_options={"include_usage": True}, **fields):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot

    def summary(choice):
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        scores = choice.logprobs and [token.model_dump() for token in choice.logprobs.content]
        return message.content or "", getattr(message, "reasoning_content", None), calls, scores, choice.finish_reason

    assert [*map(summary, streamed.choices)] == [*map(summary, plain.choices)]
    assert streamed.usage.total_tokens == plain.usage.total_tokens
    return plain.choices


def cached(response):
    return response.usage.prompt_tokens_details.cached_tokens


def test_models_and_health(server, model, replicas):
    (listed,) = server.client.models.list()
    assert (listed.id, listed.context_length, listed.max_model_len) == (model.name, CONTEXT, CONTEXT)
    assert server.client.models.retrieve("any/name").id == model.name
    health = {"status": "ok", "replicas": replicas or 1, "models": {"loaded": 1, "failed": 0}}
    assert server.http.get("/health").json() == health


def test_the_root_says_what_is_served_and_where(server, model, replicas):
    about, base = server.http.get("/").json(), f"http://127.0.0.1:{server.port}"
    assert (about["model"], about["context_length"], about["replicas"]) == (model.name, CONTEXT, replicas or 1)
    assert about["base_urls"] == {"openai": f"{base}/v1", "anthropic": base, "ollama": base}
    statuses = [server.http.request(*route.split()).status_code for route in about["routes"]]
    assert statuses == [400] * 13 + [200] * 5  # a POST with no body
    refusal = server.http.get("/", headers={"Authorization": ""})
    assert (refusal.status_code, model.name in refusal.text) == (401, False)


def test_a_chat_is_the_engines_own(server, llm):
    expected = llm.chat(HELLO, max_tokens=20, temperature=0.8, top_p=0.9, seed=5)
    reply = chat(server, max_tokens=20, temperature=0.8, top_p=0.9, seed=5)
    assert reply.choices[0].message.content == expected.content
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        expected.prompt_tokens,
        len(expected.token_ids),
    )


def test_n_and_seed(server):
    fields = {"temperature": 1, "max_tokens": 12, "extra": {"ignore_eos": True}}

    def texts(seed):
        return [each.message.content for each in both_ways(server, n=3, seed=seed, **fields)]

    assert len({*texts(1), *texts(-2)}) == 6
    assert chat(server, n=3, max_tokens=1).usage.prompt_tokens == chat(server, max_tokens=1).usage.prompt_tokens


def test_chat_logprobs(server):
    (choice,) = both_ways(server, cue="@euro", logprobs=True, top_logprobs=3)
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens[:-1]).decode() == choice.message.content == "costs € only"
    assert tokens[1].token == "bytes:\\xe2"
    assert all(len(token.top_logprobs) == 3 and token.top_logprobs[0].logprob == token.logprob for token in tokens)


@pytest.mark.parametrize("length", [64, 65])
def test_echo_scores_a_prompt_in_full_however_often_it_is_sent(server, llm, length):
    prompt = ids(length, length)
    first, again = (complete(server, prompt, echo=True, logprobs=2, max_tokens=0).choices[0] for _ in range(2))
    assert first == again
    assert first.text == llm.tokenizer.decode(prompt)
    expected = llm.logits(prompt).log_softmax(-1)[range(length - 1), prompt[1:]].tolist()
    assert first.logprobs.token_logprobs == [None, *(pytest.approx(each, abs=1e-4) for each in expected)]


def test_completions_of_many_prompts(server):
    fields = {"echo": True, "logprobs": 1, "n": 2}
    reply = complete(server, ["Say @words", "It @euro"], **fields)
    texts = ["Say @wordsone two; three; four"] * 2 + ["It @eurocosts € only"] * 2
    assert [(each.index, each.text) for each in reply.choices] == [*enumerate(texts)]
    scores = reply.choices[3].logprobs
    assert texts[3][scores.text_offset[scores.tokens.index(" only")] :] == " only"
    streamed = [""] * 4
    for chunk in complete(server, ["Say @words", "It @euro"], stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts
    assert complete(server, [ids(0, 5), ids(1, 6)], extra={"ignore_eos": True}).usage.total_tokens == 11 + 2 * 16


@pytest.mark.parametrize(("limit", "text"), [(3, "costs �"), (4, "costs €")])
def test_a_character_split_across_tokens(server, limit, text):
    (choice,) = both_ways(server, cue="@euro", max_completion_tokens=limit)
    assert (choice.message.content, choice.finish_reason) == (text, "length")


@pytest.mark.parametrize(
    ("stop", "text"),
    [("ne", "o"), ("two; three", "one "), (["four", "; t"], "one two"), (["two; threw", ""], "one two; three; four")],
)
def test_stop_strings(server, stop, text):
    (choice,) = both_ways(server, cue="@words", stop=stop)
    assert (choice.message.content, choice.finish_reason) == (text, "stop")


def test_logit_bias(server):
    assert chat(server, logit_bias={str(EOS): 100}).usage.completion_tokens == 1


def test_thoughts_go_to_reasoning_content(server):
    (choice,) = both_ways(server, cue="@think")
    assert (choice.message.reasoning_content, choice.message.content) == ("Let me see.", "Yes.")
    (opened,) = both_ways(server, cue="<think>\n", max_tokens=5)
    assert (bool(opened.message.reasoning_content), opened.message.content) == (True, "")


def test_a_stop_string_does_not_end_a_thought(server):
    (choice,) = both_ways(server, cue="@both", stop=";", reasoning_effort="low")
    assert (choice.message.reasoning_content, choice.message.content) == ("One; two.", "Three")


def test_tool_calls_with_nested_arguments_and_with_none(server):
    (choice,) = both_ways(server, cue="@calls", tools=TOOLS)
    calls = choice.message.tool_calls
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == CALLED
    assert (choice.message.content, choice.finish_reason, len({call.id for call in calls})) == (
        "On it.",
        "tool_calls",
        2,
    )
    assert chat(server, cue="@calls", tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None


def test_a_random_model_is_held_to_its_tools(server):
    fields = {"tools": TOOLS, "temperature": 1, "n": 3}
    for choice in both_ways(server, tool_choice="required", parallel_tool_calls=False, **fields):
        (call,) = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
        jsonschema.validate(json.loads(call.function.arguments), {"find": FORECAST, "now": {}}[call.function.name])
    for choice in both_ways(server, tool_choice={"type": "function", "function": {"name": "now"}}, **fields):
        assert [(call.function.name, call.function.arguments) for call in choice.message.tool_calls] == [("now", "{}")]


def test_a_random_model_is_held_to_json(server, llm):
    shape = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER, "strict": True}}
    brief = {str(llm.tokenizer.encode("</think>")[0]): 5}
    for cue in ("", "<think>"):
        for choice in both_ways(server, response_format=shape, cue=cue, logit_bias=brief, temperature=1, n=2):
            jsonschema.validate(json.loads(choice.message.content), WEATHER)
    closers = {str(llm.tokenizer.encode(text)[0]): 20 for text in '{}"'}
    reply = chat(server, response_format={"type": "json_object"}, logit_bias=closers, temperature=1, max_tokens=500)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_history_as_agents_send_it(server, llm):
    def history(role, parts, arguments, content):
        call = {"id": "call_1", "type": "function", "function": {"name": "find", "arguments": arguments}}
        return [
            {"role": role, "content": "Be brief."},
            {"role": "user", "content": parts},
            {"role": "assistant", "content": content, "tool_calls": [call]},
            {"role": "tool", "content": parts, "tool_call_id": "call_1"},
        ]

    sent = history("developer", [{"type": "text", "text": text} for text in "ab"], '{"x": "é"}', None)
    expected = llm.chat(history("system", "a\nb", {"x": "é"}, ""), max_tokens=8, temperature=0)
    reply = chat(server, sent, max_tokens=8, user="me", store=False, extra={"not_openais": {"x": 1}, "stop": None})
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (expected.prompt_tokens, expected.content)


def test_a_reply_goes_on_from_the_last_message(server):
    messages = [*HELLO, {"role": "assistant", "content": "Counting: @words"}]
    (choice,) = both_ways(server, messages, extra={"continue_final_message": True})
    assert choice.message.content == message(server, messages).content[0].text == "one two; three; four"


def respond(server, given="Hello", *, cue="", **fields):
    """A response, having checked that the streamed one, as the client joins it, is the same."""
    fields = {"model": "x", "input": given, "temperature": 0, **fields}
    fields["extra_body"] = {"chat_template_kwargs": {"cue": cue}, "seed": 1}
    plain = server.client.responses.create(**fields)
    with server.client.responses.stream(**fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert events[-1].type == f"response.{plain.status}"

    def summary(item):
        texts = [part.text for part in getattr(item, "content", ())]
        return item.type, texts, *(getattr(item, name, None) for name in ("name", "arguments", "input"))

    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert [*map(summary, done)] == [*map(summary, events[-1].response.output)] == [*map(summary, plain.output)]
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == plain.output_text
    return events[-1].response


FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]


def test_responses_with_a_thought_and_cut_short(server):
    response = respond(server, cue="@think", instructions="Be brief.", reasoning={"effort": "low"}, store=False)
    assert (response.output[0].content[0].text, response.output_text) == ("Let me see.", "Yes.")
    assert response.usage.output_tokens_details.reasoning_tokens > 0
    assert respond(server, cue="@words", max_output_tokens=1).incomplete_details.reason == "max_output_tokens"


def test_a_responses_tool_loop_has_the_prompt_of_a_chat(server, llm):
    items = [{"role": "developer", "content": "Be brief."}, *HELLO]
    tools = [*FUNCTIONS, {"type": "web_search"}]
    text, *calls = respond(server, items, cue="@calls", tools=tools).output
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLED
    items += [item.model_dump(exclude_none=True) for item in (text, *calls)]
    items += [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain."} for call in calls]
    usage = respond(server, items, tools=tools, max_output_tokens=1).usage
    assert usage.input_tokens == second_round(llm).prompt_tokens
    assert usage.input_tokens_details.cached_tokens == (usage.input_tokens - 1) // 64 * 64


def second_round(llm):
    opening = [{"role": "system", "content": "Be brief."}, *HELLO]
    first = llm.chat(opening, tools=TOOLS, temperature=0, chat_template_kwargs={"cue": "@calls"})
    said = {"role": "assistant", "content": first.content, "tool_calls": first.tool_calls}
    return llm.chat([*opening, said, *[{"role": "tool", "content": "Rain."}] * 2], tools=TOOLS, max_tokens=1)


def test_responses_with_namespaces_custom_tools_and_a_schema(server):
    space = {"type": "namespace", "name": "clock", "description": "Times.", "tools": FUNCTIONS[1:]}
    (call,) = respond(server, cue="</think>", tools=[space], tool_choice="required", parallel_tool_calls=False).output
    assert (call.namespace, call.name, call.arguments) == ("clock", "now", "{}")
    custom = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "ab"}}
    (call,) = respond(server, cue="</think>", tools=[custom], tool_choice={"type": "custom", "name": "patch"}).output
    assert (call.type, call.input) == ("custom_tool_call", "ab")
    shape = {"format": {"type": "json_schema", "name": "weather", "schema": WEATHER, "strict": True}}
    jsonschema.validate(json.loads(respond(server, text=shape, cue="</think>").output_text), WEATHER)
    with pytest.raises(openai.BadRequestError, match=r"previous_response_id.*stores nothing"):
        respond(server, previous_response_id="resp_1")


def message(server, messages=HELLO, *, cue="", **fields):
    """A message, having checked that the streamed one, as the client joins it, is the same."""
    fields = {"model": "x", "max_tokens": 32_000, "messages": messages, **fields}
    fields["extra_body"] = {"chat_template_kwargs": {"cue": cue}, "temperature": 0}
    plain = server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    kept = {"type", "text", "thinking", "name", "input"}
    first, second = ([block.model_dump(include=kept) for block in each.content] for each in (plain, streamed))
    assert (first, plain.stop_reason, plain.stop_sequence) == (second, streamed.stop_reason, streamed.stop_sequence)
    return streamed


def test_messages_with_a_thought_and_each_way_to_end(server):
    reply = message(server, cue="@both", thinking={"type": "adaptive"}, stop_sequences=[";"])
    assert (reply.content[0].thinking, reply.content[1].text) == ("One; two.", "Three")
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ";")
    reasons = [message(server, cue="@words", max_tokens=most).stop_reason for most in (1, 99)]
    assert reasons == ["max_tokens", "end_turn"]
    shape = {"format": {"type": "json_schema", "schema": WEATHER}}
    jsonschema.validate(json.loads(message(server, output_config=shape, cue="</think>").content[0].text), WEATHER)


def test_a_messages_tool_loop_has_the_prompt_of_a_chat(server, llm):
    def system(number):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: {number}"}
        return [billing, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]

    tools = [{"name": "find", "description": "The weather.", "input_schema": FORECAST}, {"name": "now"}]
    reply = message(server, cue="@calls", system=system(1), tools=tools)
    _, *calls = reply.content
    assert ([(call.name, call.input) for call in calls], reply.stop_reason) == (CALLED, "tool_use")
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Rain."} for call in calls]
    messages = [*HELLO, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    usage = message(server, messages, system=system(2), tools=tools, max_tokens=1).usage
    counted = server.anthropic.messages.count_tokens(model="x", messages=messages, system=system(3), tools=tools)
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens == second_round(llm).prompt_tokens
    assert 0 < usage.input_tokens <= 64


def test_messages_have_anthropics_errors(server):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > \d+ maximum"):
        message(server, [{"role": "user", "content": "word " * 500_000}])
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        server.anthropic.with_options(api_key="wrong").models.list()
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "authentication_error")
    assert [each.type for each in server.anthropic.models.list()] == ["model"]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_leaving_cancels_and_is_counted_on_every_route(server, route):
    left, made = server.metric("requests_total", route=route, status="499"), tokens_by_replica(server)
    with server.post_and_hold({"messages": HELLO, "input": "Hello", "stream": True, **ENDLESS}, route):
        wait_until(lambda: tokens_by_replica(server) != made)
    server.wait_until_idle()
    assert server.metric("requests_total", route=route, status="499") == left + 1


def test_every_refusal_is_logged_and_counted_with_its_code(server):
    for code, line, send in [
        ("unknown_route", "GET '/props' 404", lambda: server.http.get("/props")),
        ("invalid_api_key", "GET '/metrics' 401", lambda: server.http.get("/metrics", headers={"Authorization": ""})),
        ("invalid_request", "/v1/messages 400", lambda: server.http.post("/v1/messages", json={})),
    ]:
        before = server.metric("errors_total", code=code)
        send()
        wait_until(lambda code=code, before=before: server.metric("errors_total", code=code) == before + 1)
        wait_until(lambda code=code, line=line: re.search(f"{line}.*: {code}", server.log))


def test_prefixes_are_reused_within_a_salt(server):
    def send(salt):
        return cached(complete(server, ids("salted", 200), max_tokens=1, extra={"cache_salt": salt}))

    assert [send("a"), send("a"), send("b"), send(""), send("b")] == [0, 192, 0, 0, 192]


def test_questions_that_arrive_together_reuse_one_document(server):
    document = ids("document", 640)
    complete(server, [*document, 5], max_tokens=1)
    with ThreadPoolExecutor(4) as threads:
        replies = threads.map(lambda seed: complete(server, document + ids(seed, 9), max_tokens=4), range(4))
    assert [*map(cached, replies)] == [640] * 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_longer_than_the_context(server, stream):
    with pytest.raises(openai.BadRequestError, match=r"140000.*131072") as refusal:
        complete(server, [7] * 140_000, stream=stream)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match=r"at least.*131072"):
        chat(server, [{"role": "user", "content": "word " * 1_500_000}], stream=stream)
    assert chat(server, cue="@words").choices[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"modalities": ["audio"]}, "modalities"),
        ({"n": limits.MAX_CHOICES + 1}, "n: "),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"extra": {"chat_template_kwargs": {"messages": []}}}, "messages"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "no"}}}}, "schema"),
    ],
)
def test_a_refusal_comes_before_the_stream_and_names_its_cause(server, fields, named):
    with pytest.raises(openai.BadRequestError, match=named) as refusal:
        chat(server, stream=True, **fields)
    assert refusal.value.type == "invalid_request_error"


def test_bad_requests_get_openais_error_shape(server):
    too_large = b" " * (limits.MAX_BODY_BYTES + 1)
    for status, response in [
        (400, server.http.post("/v1/completions", content=b"{")),
        (400, server.http.post("/v1/completions", content=b"[" * 100_000)),
        (400, server.http.post("/v1/completions", json={"prompt": []})),
        (400, server.http.post("/v1/completions", json={"prompt": [-1], "echo": True})),
        (400, server.http.post("/v1/completions", json={"prompt": [2**80], "echo": True})),
        (404, server.http.get("/docs")),
        (405, server.http.get("/v1/completions")),
        (413, server.http.post("/v1/completions", content=too_large)),
        (413, server.http.post("/v1/completions", content=iter([too_large]))),
    ]:
        assert (response.status_code, {*response.json()["error"]}) == (status, {"message", "type", "param", "code"})


def test_the_api_key(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key=KEY[:-1]).completions.create(model="x", prompt="a")
    for header in (b"", KEY.encode(), f"Basic {KEY}".encode(), b"Bearer \xe9"):
        statuses = [
            server.http.get(path, headers={"Authorization": header}).status_code for path in ("/metrics", "/health")
        ]
        assert statuses == [401, 200]


def test_the_flag_names_the_only_other_host(server):
    statuses = [server.http.get("/", headers={"Host": f"{name}.example"}).status_code for name in ("proxy", "other")]
    assert statuses == [200, 403]


def test_the_flag_is_the_default_budget_of_a_thought(server, llm):
    fields = {"cue": "<think>\n", "max_tokens": 4000, "logit_bias": {str(llm.tokenizer.encode("~")[0]): 100}}
    assert chat(server, stop="~", **fields).choices[0].message.reasoning_content.count("~") == 400


def test_cors_is_for_the_origins_asked_for(server):
    for origin, allowed in ((ORIGIN, ORIGIN), ("https://other.example", None)):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        assert (
            server.http.options("/v1/completions", headers=headers).headers.get("access-control-allow-origin")
            == allowed
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_in_decode(server, stream):
    before, left = server.metric("engine_generated_tokens_total"), server.metric("requests_total", status="499")
    with server.post_and_hold({"prompt": "Go", "n": 2, "stream": stream, **ENDLESS}):
        wait_until(lambda: server.metric("engine_generated_tokens_total") > before)
    server.wait_until_idle()
    assert server.metric("engine_generated_tokens_total") - before < ENDLESS["max_tokens"]
    assert server.metric("requests_total", status="499") == left + 1


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_in_prefill_and_while_queued(server, stream):
    before = server.metric("engine_generated_tokens_total")
    start = ids(f"start {stream}", 64)  # shared, so both go to one replica, whose memory holds only one of them
    with server.post_and_hold({"prompt": start + ids(1, 130_000), "stream": stream}):
        wait_until(lambda: server.metric("engine_running") == 1)
        with server.post_and_hold({"prompt": start + ids(2, 130_000), "stream": stream}):
            wait_until(lambda: server.metric("engine_waiting") == 1)
        wait_until(lambda: server.metric("engine_waiting") == 0)
    server.wait_until_idle()
    assert server.metric("engine_generated_tokens_total") == before


def test_a_long_prefill_sends_keep_alive_comments(server):
    with server.http.stream("POST", "/v1/completions", json={"prompt": ids(3, 130_000), "stream": True}) as response:
        assert next(response.iter_lines()) == ": keep-alive"
    server.wait_until_idle()


def test_a_stream_that_is_not_read_pauses_and_holds_no_memory_until_it_is(server):
    def paused():
        samples = {sample.name: sample.value for sample in server.samples() if sample.value}
        return "kvfold_engine_running" not in samples and "kvfold_engine_kv_active_bytes" not in samples

    before = server.metric("engine_generated_tokens_total")
    body = {"messages": HELLO, "n": 16, "logprobs": True, "top_logprobs": 20, "stream": True, **ENDLESS}
    with server.post_and_hold(body, "/v1/chat/completions") as connection:
        wait_until(lambda: server.metric("engine_generated_tokens_total") > before)
        wait_until(paused)
        made = server.metric("engine_generated_tokens_total")
        assert made - before < 30_000  # sockets hold some
        assert chat(server, cue="@words").choices[0].finish_reason == "stop"
        connection.settimeout(PATIENCE)
        while server.metric("engine_generated_tokens_total") < made + 100:
            assert all(connection.recv(1 << 16) for _ in range(16))
    server.wait_until_idle()


def test_a_full_queue(server):
    with ExitStack() as stack:
        for seed in range(MAX_REQUESTS):
            stack.enter_context(server.post_and_hold({"prompt": ids(seed, 3), **ENDLESS}))
        wait_until(lambda: server.metric("active_requests") == MAX_REQUESTS)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            chat(server)
    server.wait_until_idle()
    assert chat(server, cue="@words").choices[0].finish_reason == "stop"


def test_metrics_count_what_usage_reports(server):
    names = ("prompt_tokens_total", "cached_tokens_total", "completion_tokens_total", "first_token_seconds_count")
    complete(server, ids("metrics", 100))
    server.wait_until_idle()
    before = [server.metric(name) for name in names]
    usage = complete(server, ids("metrics", 100)).usage
    server.wait_until_idle()
    added = [server.metric(name) - count for name, count in zip(names, before, strict=True)]
    assert added == [100, 64, usage.completion_tokens, 1]


def test_prompts_are_not_logged(server):
    secret = [{"role": "user", "content": "a private matter"}]
    chat(server, secret, max_tokens=1)
    with pytest.raises(openai.BadRequestError):
        chat(server, secret, logit_bias={"99999": 1})
    server.wait_until_idle()
    assert "/v1/chat/completions 400" in server.log
    assert not any(text in server.log for text in ("private matter", KEY, "Traceback"))


def test_every_socket_is_on_loopback(server):
    sockets, commands = [], []
    for process in server.family():
        with suppress(psutil.NoSuchProcess):  # Ray ends idle workers when it likes
            sockets += process.net_connections()
            commands += process.cmdline()
    addresses = {ipaddress.ip_address(each.laddr.ip) for each in sockets}
    assert addresses
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)
    assert not any("dashboard.py" in word for word in commands)


def tokens_by_replica(server):
    name = "kvfold_engine_generated_tokens_total"
    return {sample.labels["replica"]: sample.value for sample in server.samples() if sample.name == name}


def test_a_chat_stays_on_its_replica(server, replicas):
    if not replicas:
        pytest.skip("for replicas")
    for number in range(4):
        messages, before = [], tokens_by_replica(server)
        for turn in range(3):
            messages += [{"role": "user", "content": f"Chat {number}, turn {turn}."}]
            reply = chat(server, messages, cue="@words").choices[0].message
            messages += [{"role": "assistant", "content": reply.content}]
        after = tokens_by_replica(server)
        assert sorted(after[replica] - before[replica] for replica in after) == [0, 12]


def test_a_killed_replica_fails_only_its_own_requests_and_comes_back(server, replicas):
    if not replicas:
        pytest.skip("for replicas")
    cores = [set(replica.cpu_affinity()) for replica in server.replicas() if hasattr(replica, "cpu_affinity")]
    assert not cores or not cores[0] & cores[1]
    prompts, made = [ids(f"killed {number}", 130) for number in range(2)], tokens_by_replica(server)
    streams = [complete(server, prompt, stream=True, extra=ENDLESS) for prompt in prompts]
    failures = []

    def read_until_one_fails(stream):
        try:
            any(failures for _ in stream)
        except openai.APIError as error:
            failures.append(error.code)

    wait_until(lambda: all(count > made[replica] for replica, count in tokens_by_replica(server).items()))
    pages = [file_name(Names(prompt, "").page(page, 0)) for prompt in prompts for page in range(2)]
    wait_until(lambda: all(any(server.kv_dir.glob(f"*/{page}")) for page in pages))
    server.replicas()[0].kill()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(read_until_one_fails, streams))
    assert failures == ["replica_lost"]
    for stream in streams:
        stream.close()
    assert [cached(complete(server, prompt)) for prompt in prompts] == [128, 128]  # one of them from the shared disk
    wait_until(lambda: server.http.get("/health").json().get("replicas") == 2)


def test_sigterm_drains_requests_and_flushes_the_disk_cache(server, model):
    prompt, family = ids("drained", 100), server.family()
    stream = complete(server, prompt, stream=True, logprobs=0, extra=ENDLESS | {"max_tokens": 600})
    chunks = [next(stream)]
    server.process.send_signal(signal.SIGTERM)
    chunks += stream
    assert sum(len(chunk.choices[0].logprobs.tokens) for chunk in chunks) == 600
    assert server.process.wait(PATIENCE) == 0
    wait_until(lambda: not any(map(is_alive, family)))
    with LLM(model, threads=1, kv_dir=server.kv_dir) as restarted:
        reply = restarted.generate(prompt, max_tokens=600, ignore_eos=True, temperature=0, cache_salt="elsewhere")
        assert restarted.generate(prompt + reply.token_ids, max_tokens=1).cached_tokens == 640
