"""The page's routes and its Markdown, without a browser."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfold.conversation.markup import content, parse
from kvfold.server.page.files import FILES
from kvfold.server.page.markdown import MAX_CHARACTERS, elements
from tests.cli.pdfs import PICTURE, lines, pdf
from tests.server.front import Front, Script

BROWSER = {"Accept": "text/html,*/*;q=0.8", "User-Agent": "Mozilla/5.0"}
CHAT = {"began": "2026-03-04T09:30:00", "asked": "Why?"}


def text_of(nodes):
    return "".join(node if isinstance(node, str) else text_of(node[2:]) for node in nodes)


def test_only_a_browser_gets_the_page():
    front = Front(Script())
    page = front.send("GET", "/", headers=BROWSER)
    assert page.text.startswith("<!doctype html>")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    for headers in (
        {},
        {"User-Agent": "Mozilla/5.0"},
        {"Accept": "text/html, image/gif, */*", "User-Agent": "Java/17"},
    ):
        assert front.send("GET", "/", headers=headers).json()["server"] == "kvfold"


def test_the_key_guards_all_but_the_pages_own_files():
    front = Front(Script(), api_key="key")
    for path in ("/", *(f"/page/{name}" for name in FILES)):
        assert front.send("GET", path, headers=BROWSER).status_code == 200
    for path in ("/page/models", "/page/memory", "/page/files.py", "/page/%2e%2e/guard.py", "/v1/models"):
        assert front.send("GET", path, headers=BROWSER).status_code == 401
    for path in ("/", "/page/chat", "/page/file", "/page/markdown", "/page/main.js"):
        assert front.send("POST", path, headers=BROWSER).status_code == 401
    assert front.send("GET", "/").status_code == 401
    assert Front(Script()).send("GET", "/page/files.py").status_code == 404


@pytest.mark.parametrize(
    ("host", "origin", "options", "status"),
    [
        ("localhost:8000", "http://localhost:8000", {}, 200),
        ("192.0.2.1:8000", "http://192.0.2.1:8000", {}, 200),
        ("localhost:8000", "http://localhost:3000", {}, 403),
        ("localhost:8000", "null", {}, 403),
        ("192.0.2.1", "http://other.example", {"api_key": "key"}, 403),
        ("rebound.example", "http://rebound.example", {}, 403),
        ("rebound.example", "http://rebound.example", {"allowed_hosts": ["*"]}, 403),
        ("llm.example", "https://llm.example", {"allowed_hosts": ["llm.example"]}, 200),
        ("llm.example", "https://llm.example", {"api_key": "key"}, 200),
    ],
)
def test_only_the_servers_own_page_may_post(host, origin, options, status):
    headers = {"Host": host, "Origin": origin, "x-api-key": "key"}
    response = Front(Script(), "192.0.2.1", **options).send("POST", "/page/chat", json=CHAT, headers=headers)
    assert response.status_code == status


@pytest.mark.parametrize(
    "fields",
    [
        {"began": "yesterday"},
        {"messages": [{"role": "user", "content": "No reply"}]},
        {"messages": [{"role": "user"}, {}]},
        {"documents": [{"name": "a", "text": "", "image": "https://other.example/a.png"}]},
        {"stream": False},
    ],
)
def test_a_chat_that_cannot_be_read_is_refused(fields):
    assert Front(Script()).send("POST", "/page/chat", json=CHAT | fields).status_code == 400


def test_files_read_as_they_do_for_the_commands():
    def read(name, data):
        return Front(Script()).send("POST", "/page/file", params={"name": name}, content=data).json()

    assert read("a.txt", "\ufeffCafé\r\nsecond\r".encode())["text"] == "Café\nsecond\n"
    partly = read("a.pdf", pdf(lines("No ships."), PICTURE))
    assert partly["text"] == "No ships."
    assert "a.pdf gave no text for page 2" in partly["warnings"][0]
    refusals = {b"": "is empty", "hi".encode("utf-16"): "save it as UTF-8", b"\x89PNG\r\n": "damaged"}
    for data, cause in (refusals | {b"a" * (9 << 20): "more than 8 MiB"}).items():
        assert cause in read("a", data)["error"]["message"]


def test_markdown_becomes_elements():
    assert elements("3. **a** <b>\n4. ![](https://other.example/a.png) [b](javascript:c)") == [
        [
            "ol",
            {"start": 3},
            ["li", {}, ["strong", {}, "a"], " <b>"],
            ["li", {}, "!", ["a", {"href": "https://other.example/a.png"}], " [b](javascript:c)"],
        ]
    ]
    assert elements("```py\nif a:") == [["pre", {"lang": "py"}, ["span", {"class": "keyword"}, "if"], " a:"]]
    too_long = json.dumps({"text": "a" * (MAX_CHARACTERS + 1)})
    assert Front(Script()).send("POST", "/page/markdown", content=too_long).status_code == 400


PIECES = [
    "\n",
    "\n\n",
    " ",
    "    ",
    "\t",
    "*",
    "**",
    "`",
    "# ",
    "> ",
    "- ",
    "|",
    "|-:|",
    "<i>",
    "&lt;",
    "é",
    "if",
    '"',
    "\\",
]
texts = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)


@given(texts)
def test_no_text_is_lost(text):
    shown = iter(text_of(elements(text)))
    assert all(character in shown for character in content(text, parse(text)))


@given(texts, st.sampled_from(["python", "js", "console", "html", "yaml", "diff", "c++", "", "unknown"]))
def test_coloured_code_is_the_code(code, language):
    assert text_of(elements(f"~~~{language}\n{code}\n~~~")) == code
