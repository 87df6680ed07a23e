"""An image, on each of the four APIs."""

import base64

import ollama
import pytest

from kvfold import LLM
from kvfold.server import limits
from tests.server.process import KEY, ServerProcess
from tests.vision.tiny import asking, picture, save_seeing_model

IMAGE = picture(0)
DATA = base64.b64encode(IMAGE).decode()
URL = f"data:image/png;base64,{DATA}"
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_seeing_model(folder := tmp_path_factory.mktemp("seeing"), "smolvlm")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    server = ServerProcess(folder, "--model", folder, "--threads", 1, "--no-kv-dir", home=folder)
    yield server
    server.stop()
    assert "Traceback" not in server.log


def answers(server, chat, responses, messages, ollamas):
    client = ollama.Client(f"127.0.0.1:{server.port}", headers={"Authorization": f"Bearer {KEY}"}, trust_env=False)
    fields = {"model": "any", "temperature": 0}
    return [
        server.client.chat.completions.create(messages=chat, max_tokens=8, **fields).choices[0].message.content,
        server.client.responses.create(input=responses, max_output_tokens=8, **fields).output_text,
        server.http.post("/v1/messages", json={"messages": messages, "max_tokens": 8, **fields}).json()["content"][0][
            "text"
        ],
        client.chat("any", ollamas, options={"temperature": 0, "num_predict": 8}).message.content,
    ]


def expected(folder, messages):
    with LLM(folder, threads=1) as llm:
        return [llm.chat(messages, max_tokens=8, temperature=0).content] * 4


def user(*parts):
    return {"role": "user", "content": list(parts)}


def test_a_users_image(server, folder):
    text = {"type": "text", "text": "What?"}
    found = answers(
        server,
        [user({"type": "image_url", "image_url": {"url": URL}}, text)],
        [user({"type": "input_image", "image_url": URL}, text | {"type": "input_text"})],
        [user(BLOCK, text)],
        [{"role": "user", "content": "What?", "images": [IMAGE]}],
    )
    assert found == expected(folder, asking(IMAGE, "What?")) != expected(folder, asking(picture(1), "What?"))
    body = {"prompt": "What?", "images": [DATA], "stream": False, "options": {"temperature": 0, "num_predict": 8}}
    assert server.http.post("/api/generate", json=body).json()["response"] == found[0]
    assert "vision" in server.http.post("/api/show", json={"model": "any"}).json()["capabilities"]


def test_a_tools_image(server, folder):
    start = [{"role": "user", "content": "Look."}, {"role": "assistant", "tool_calls": [CALL]}]
    result, use = {"role": "tool", "tool_call_id": "1"}, {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    items = [{"type": "function_call", "call_id": "1", **CALL["function"]}]
    items += [{"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": URL}]}]
    calling = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
    found = answers(
        server,
        [*start, result | {"content": [{"type": "image_url", "image_url": URL}]}],
        [start[0], *items],
        [
            start[0],
            {"role": "assistant", "content": [use]},
            user({"type": "tool_result", "tool_use_id": "1", "content": [BLOCK]}),
        ],
        [start[0], calling, {"role": "tool", "images": [IMAGE]}],
    )
    assert found == expected(folder, [*start, result | {"content": asking(IMAGE)[0]["content"]}])


def test_no_url_or_path_is_taken(server, folder):
    (path := folder / "a.png").write_bytes(IMAGE)
    for place in (f"http://127.0.0.1:{server.port}/health", str(path), path.as_uri()):
        for route, body in {
            "/v1/chat/completions": {"messages": [user({"type": "image_url", "image_url": {"url": place}})]},
            "/v1/responses": {"input": [user({"type": "input_image", "image_url": place})]},
            "/v1/messages": {"messages": [user({"type": "image", "source": {"type": "url", "url": place}})]},
            "/api/chat": {"messages": [{"role": "user", "images": [place]}]},
        }.items():
            response = server.http.post(route, json=body)
            assert (response.status_code, "an image must be" in response.text) == (400, True)


def test_images_may_make_a_body_larger_than_text_may(server):
    large = base64.b64encode(IMAGE + bytes(limits.MAX_TEXT_BYTES)).decode()
    body = {"messages": [{"role": "user", "images": [large]}], "options": {"num_predict": 1}}
    assert server.http.post("/api/chat", json=body).status_code == 200
    assert server.http.post("/api/chat", json=body | {"padding": "a" * limits.MAX_TEXT_BYTES}).status_code == 413


def test_a_damaged_image_is_refused_before_the_stream(server):
    response = server.http.post("/api/chat", json={"messages": [{"role": "user", "images": [DATA[:400]]}]})
    assert (response.status_code, response.json()) == (400, {"error": "an image is damaged or cut off"})
