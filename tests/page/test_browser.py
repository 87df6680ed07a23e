"""The page in headless Chromium, against a real server. One of its models answers a cue with a line that it knows."""

import base64
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.cli.pdfs import lines, pdf
from tests.server.process import KEY, ServerProcess, wait_until
from tests.server.scripted_model import save_scripted_model
from tests.tiny_models import TEXT, save_tiny_model
from tests.vision.tiny import picture, save_seeing_model

CODE = 'def f():\n\treturn "<b>"'
HOSTILE = '<img src="http://localhost:9/a" onerror="alert(1)"> ![a](http://localhost:9/b) [c](javascript:alert(1))'
LINES = {
    "@yes": ["Ye", "s."],
    "@no": ["N", "o!"],
    "@off": ["Off", " it is."],
    "@rich": ["<think>Let me", " see.</think>", "A **bo", "ld** one:\n\n```pyt", f"hon\n{CODE}\n```"],
    "@hostile": [HOSTILE],
}
CUE = (
    "{% if enable_thinking is defined and not enable_thinking %}@off"
    "{% elif '@' in messages[-1].content %}@{{ messages[-1].content.split('@')[-1] }}{% endif %}"
)
expect.set_options(timeout=30_000)  # only a failing test waits this long


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    save_scripted_model(folder / "scripted", LINES, CUE)
    save_seeing_model(folder / "seeing", "smolvlm")
    save_tiny_model(folder / "short", max_position_embeddings=128)
    endless = save_tiny_model(folder / "endless", max_position_embeddings=10**6, eos_token_id=None)
    (endless / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}\n{% endfor %}")
    (endless / "tokenizer_config.json").write_text("{}")
    models = [f"--model={folder / name}" for name in ("scripted", "seeing", "short", "endless")]
    server = ServerProcess(folder, *models, "--threads", 1, "--no-kv-dir", home=folder)
    yield SimpleNamespace(server=server, folder=folder, url=f"http://127.0.0.1:{server.port}/")
    server.stop()
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, served):
    """It has the key. No test may raise in it, break its policy, or make it ask anything of another host."""
    context = browser.new_context(
        permissions=["clipboard-read", "clipboard-write"], viewport={"width": 1100, "height": 700}
    )
    page, faults = context.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith((served.url, "data:")) or faults.append(request.url))
    page.goto(served.url)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Model", exact=True)).to_have_value("scripted")
    yield page
    context.close()
    assert not faults


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, text):
    page.locator("#message").fill(text)
    page.keyboard.press("Enter")


def ask(page, text):
    turns = page.locator("article .figures")
    before = turns.count()
    send(page, text)
    expect(turns).to_have_count(before + 1)


def attach(page, name, data):
    page.locator("#files").set_input_files({"name": name, "mimeType": "application/octet-stream", "buffer": data})


def test_a_reply_is_drawn_copied_and_kept(page):
    ask(page, "@rich")
    expect(page.locator(".reply strong")).to_have_text("bold")
    expect(page.locator("pre .keyword")).to_have_text(["def", "return"])
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Thoughts").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()
    button(page, "Copy code").click()
    wait_until(lambda: page.evaluate("navigator.clipboard.readText()"))
    assert page.evaluate("navigator.clipboard.readText()") == CODE
    page.locator("#message").fill("half a thought")
    page.get_by_role("link", name="New chat").click()
    expect(page.locator("#welcome")).to_be_visible()
    page.reload()
    page.get_by_role("link", name="@rich").click()
    expect(page.locator(".reply strong")).to_have_text("bold")
    expect(page.locator("#message")).to_have_value("half a thought")
    button(page, "Delete @rich").click()
    expect(page.locator("#chats li")).to_have_count(0)
    button(page, "Undo").click()
    expect(page.locator("#chats li")).to_have_count(1)


def test_other_peoples_text_stays_text(page):
    attach(page, "<img src=a>.txt", HOSTILE.encode())
    expect(page.locator("#attached")).to_have_text("<img src=a>.txt")
    ask(page, f"{HOSTILE} @hostile")
    expect(page.locator(".reply")).to_contain_text('<img src="http://localhost:9/a" onerror="alert(1)">')
    assert page.locator("#turns img, #chats img").count() == 0
    assert page.locator("#turns a").evaluate_all("links => links.map(a => a.href)") == ["http://localhost:9/b"]
    refusal = "() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } }"
    assert page.evaluate(refusal) == "TypeError"


def test_edit_retry_and_undo_from_the_keyboard(page):
    ask(page, "@yes")
    ask(page, "again @yes")
    page.keyboard.press("ArrowUp")
    page.keyboard.type(" or @no")
    page.keyboard.press("Enter")
    expect(page.locator(".reply")).to_have_text(["Yes.", "No!"])
    expect(button(page, "Undo")).to_be_visible()
    for _ in range(12):
        page.keyboard.press("Shift+Tab")
        if button(page, "Retry").first.evaluate("button => button === document.activeElement"):
            break
    page.keyboard.press("Enter")
    expect(page.locator(".reply")).to_have_text(["Yes."])
    expect(button(page, "Undo")).to_be_visible()
    page.reload()
    button(page, "Undo").press("Enter")
    expect(page.locator(".reply")).to_have_text(["Yes.", "No!"])


def test_a_change_just_before_a_reload_is_kept(page):
    ask(page, "@yes")
    page.keyboard.press("ArrowUp")
    page.keyboard.type(" or @no")
    page.keyboard.press("Enter")
    for shown in ["Yes.", "No!"] * 4:
        expect(button(page, "Undo")).to_be_visible()
        with page.expect_event("load"):
            button(page, "Undo").evaluate("button => { location.reload(); button.click() }")
        expect(page.locator(".reply")).to_have_text([shown])


def test_settings_reach_the_model(page):
    button(page, "Think").click()
    button(page, "Settings").click()
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("Longest reply").fill("1")
    button(page, "Done").click()
    with page.expect_request("**/page/chat") as sent:
        ask(page, "@yes")
    assert sent.value.post_data_json["messages"] == [{"role": "system", "content": "Be brief."}]
    expect(page.locator(".reply")).to_have_text("Off")
    expect(page.locator(".figures")).to_contain_text("Cut short")


def test_a_long_prompt_shows_its_progress_and_can_be_stopped(page, served):
    page.get_by_label("Model", exact=True).select_option("endless")
    attach(page, "long.txt", (TEXT * 2000).encode())
    expect(page.locator("#attached")).to_have_text("long.txt")
    send(page, "Why?")
    expect(page.get_by_role("progressbar")).to_contain_text(" left")
    page.keyboard.press("Escape")
    expect(page.locator("#message")).to_have_value("Why?")
    button(page, "Remove long.txt").click()
    send(page, TEXT)
    expect(page.locator(".reply")).not_to_be_empty()
    button(page, "Stop").click()
    expect(page.locator(".figures")).to_have_text("Stopped")
    expect(page.locator(".reply")).not_to_be_empty()
    served.server.wait_until_idle()


def test_a_second_tab_cannot_write_over_a_reply(page, served):
    page.get_by_label("Model", exact=True).select_option("endless")
    send(page, TEXT)
    expect(page.locator(".reply")).not_to_be_empty()
    other = page.context.new_page()
    other.add_init_script(f"sessionStorage.setItem('key', '{KEY}')")
    other.goto(page.url)
    expect(other.locator(".reply")).not_to_be_empty()
    send(other, "Me too")
    expect(other.locator("#notice")).to_contain_text("Another tab")
    expect(other.locator("#message")).to_have_value("Me too")
    button(page, "Stop").click()
    served.server.wait_until_idle()


def test_files_are_dropped_and_pasted_and_the_export_resumes(page, served, tmp_path):
    give = """([kind, name, data]) => {
        const files = new DataTransfer();
        files.items.add(new File([Uint8Array.from(atob(data), (each) => each.charCodeAt(0))], name));
        const event = kind === "drop" ? DragEvent : ClipboardEvent;
        document.dispatchEvent(new event(kind, { dataTransfer: files, clipboardData: files }));
    }"""
    page.get_by_label("Model", exact=True).select_option("seeing")
    button(page, "Settings").click()
    page.get_by_label("Longest reply").fill("4")
    button(page, "Done").click()
    for kind, name, data in (
        ("drop", "log.pdf", pdf(lines("No ships."))),
        ("paste", "a.jpg", picture(0, format="JPEG")),
    ):
        page.evaluate(give, [kind, name, base64.b64encode(data).decode()])
        expect(button(page, f"Remove {name}")).to_be_visible()
    ask(page, TEXT)
    ask(page, "And then?")
    expect(page.locator("article img")).to_have_js_property("naturalWidth", 90)
    assert not page.locator(".figures").last.inner_text().startswith("0 of")
    with page.expect_download() as download:
        button(page, "Export").click()
    download.value.save_as(path := tmp_path / "chat.json")
    exported = json.loads(path.read_text())
    assert exported["documents"][0]["text"] == "No ships."
    command = [sys.executable, "-m", "kvfold", "chat", "--resume", path, "-m", served.folder / "seeing"]
    subprocess.run([*command, "--max-tokens", "2"], input=b"More\n/save", check=True, capture_output=True)
    resumed = json.loads(path.read_text())
    assert (resumed["messages"][:4], len(resumed["messages"])) == (exported["messages"], 6)
    assert resumed["documents"] == exported["documents"]
    assert resumed["options"]["no_kv_dir"]


def test_each_failure_has_a_message_and_keeps_what_was_typed(page):
    notice, message = page.locator("#notice"), page.locator("#message")
    message.fill(TEXT * 3)
    attach(page, "a.docx", b"PK\0\0")
    expect(notice).to_contain_text("a.docx is a binary file")
    attach(page, "a.png", picture(0))
    expect(notice).to_contain_text("scripted cannot see images")
    page.get_by_label("Model", exact=True).select_option("short")
    button(page, "Send").click()
    expect(notice).to_contain_text("more than the model can hold")
    expect(message).to_have_value(TEXT * 3)
    page.get_by_label("Model", exact=True).select_option("scripted")
    ask(page, "@yes")
    page.context.set_offline(True)
    send(page, "Are you there?")
    expect(notice).to_contain_text("The server is not answering")
    expect(message).to_have_value("Are you there?")
    button(page, "Edit").click()
    page.get_by_label("Edit message").fill("@no")
    page.keyboard.press("Enter")
    expect(notice).to_contain_text("The server is not answering")
    page.get_by_role("link", name="New chat").click()
    expect(page.locator("#welcome")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Edit message")).to_have_value("@no")
    expect(page.locator(".reply")).to_have_text(["Yes."])


def test_the_memory_view_on_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    ask(page, "a" * 200 + " @rich")
    for name in ("html", "#scroller"):
        assert page.locator(name).evaluate("each => each.scrollWidth") <= 360
    button(page, "Chats").click()
    page.get_by_role("link", name="Models and memory").click()
    expect(page.locator("#sidebar")).to_be_hidden()
    expect(page.locator("#loaded section").filter(has_text="scripted")).to_contain_text("Pages cached")


def test_a_wrong_key_is_asked_for_again(page):
    page.evaluate("sessionStorage.setItem('key', 'wrong')")
    send(page, "@yes")
    expect(page.get_by_text("That is not the key.")).to_be_visible()
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator(".reply")).to_have_text("Yes.")
