import io
import re
import signal
import subprocess
import sys

import pytest

from kvfold import LLM
from kvfold.cli import start
from kvfold.kernels.memory import WeightArena
from tests.tiny_models import TEXT, save_tiny_model

GREEDY = {"max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny) as llm:
        yield llm


@pytest.fixture
def run(kvfold, tiny):
    return lambda *args, **stdin: kvfold("run", "-m", tiny, "--max-tokens", 12, *args, **stdin)


def user(text):
    return {"role": "user", "content": text}


def test_the_reply_is_on_stdout_and_the_closing_line_on_stderr(run, llm):
    reply = llm.chat([{"role": "system", "content": "Be brief."}, user("Hello")], **GREEDY)
    outcome = run("Hello", "--system", "Be brief.")
    assert (outcome.status, outcome.out) == (0, reply.text + "\n")
    line = rf"\[prompt: {reply.prompt_tokens} tokens in \S+ s \| reply: 12 tokens at \S+ tokens/s, cut short"
    assert re.fullmatch(line + r" \| int8 cache: 16.4 kB\]\n", outcome.err)


def test_the_prompt_can_come_from_standard_input(run, llm):
    assert run(stdin="\ufeff长 one\r\ntwo\r\n".encode()).out == llm.chat([user("长 one\ntwo")], **GREEDY).text + "\n"


def test_documents_come_before_the_question(run, llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "doc").write_bytes("\ufeff第一\r\nline\r\n".encode())
    outcome = run("Why?", "--file", tmp_path / "doc", "--file", "-", stdin=b"second")
    asked = '<file name="doc">\n第一\nline\n</file>\n\n<file name="standard input">\nsecond\n</file>\n\nWhy?'
    assert outcome.out == llm.chat([user(asked)], **GREEDY).text + "\n"
    assert run("Why?", "--file", "doc").out == llm.chat([user("第一\nline\n\nWhy?")], **GREEDY).text + "\n"


def test_raw_continues_the_text_as_written(run, llm, tmp_path):
    (tmp_path / "doc").write_text("The keeper\n")
    assert run("of ", "--raw", "--file", tmp_path / "doc").out == llm.generate("The keeper\nof ", **GREEDY).text + "\n"
    assert run("--raw", "--file", tmp_path / "doc").out == llm.generate("The keeper\n", **GREEDY).text + "\n"


def test_a_reply_survives_an_ascii_locale(run, llm, monkeypatch):
    text = llm.generate("The", **GREEDY).text
    assert not text.isascii()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run("The", "--raw").status == 0
    assert sys.stdout.buffer.getvalue() == text.encode("ascii", "backslashreplace") + b"\n"


def test_sampling_flags_reach_the_engine(run, llm):
    options = {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3, "seed": 7}
    flags = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]
    expected = llm.generate("The", max_tokens=12, **options).text
    assert expected != llm.generate("The", **GREEDY).text
    assert run("The", "--raw", *flags).out == expected + "\n"
    stop = expected[3:]
    assert run("The", "--raw", *flags, "--stop", stop).out == expected[: expected.index(stop)] + "\n"


def test_a_second_run_finds_its_prefix_in_the_users_cache_folder(run, tmp_path):
    cold = run(TEXT, "--no-kv-dir")
    assert not (tmp_path / "user-cache" / "kvfold" / "pages").exists()
    first, second = run(TEXT), run(TEXT)
    assert ["cached" in each.err for each in (cold, first, second)] == [False, False, True]
    assert cold.out == first.out == second.out
    assert "cached" not in run(TEXT, "--kv-dir", tmp_path / "other").err


@pytest.mark.parametrize(
    ("args", "stdin", "causes"),
    [
        ([], b" \n", ["no prompt"]),
        ([], b"caf\xe9", ["standard input is not UTF-8"]),
        (["caf\udce9"], b"", ["not valid Unicode"]),
        (["Why?", "--file", "-"], b"", ["standard input is empty"]),
        (["hi", "--raw", "--system", "x"], b"", ["--system", "--raw"]),
        (["hi", "--temperature", "nan"], b"", ["--temperature must"]),
        (["~" * 100, "--raw", "--max-context", "64"], b"", ["100", "64"]),
    ],
)
def test_refusals(run, args, stdin, causes):
    run(*args, stdin=stdin).assert_refused(*causes)


def test_a_model_without_a_tokenizer_is_refused(kvfold, tmp_path):
    kvfold("run", "hi", "-m", save_tiny_model(tmp_path / "bare", tokenizer=False)).assert_refused("tokenizer")


@pytest.mark.parametrize("command", [("run", "hi"), ("chat",)])
def test_an_empty_chat_template_is_named(kvfold, tmp_path, command):
    (save_tiny_model(tmp_path) / "chat_template.jinja").write_text("\n")
    kvfold(*command, "-m", tmp_path).assert_refused("chat template is empty")


@pytest.mark.parametrize(("ending", "status"), [("ctrl-c", 130), ("closed pipe", 1)])
def test_a_reply_that_is_cut_off_ends_quietly(tmp_path, ending, status):
    folder = save_tiny_model(tmp_path, max_position_embeddings=10**6, eos_token_id=None)
    (folder / "tokenizer_config.json").write_text("{}")  # with no EOS, the reply does not end by itself
    command = [sys.executable, "-m", "kvfold", "run", "The", "--raw", "--no-kv-dir", "--threads", "1", "-m", folder]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background test run ignores it
    ) as process:
        assert process.stdout.read(1)
        if ending == "ctrl-c":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        else:
            process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", status)


def test_memory_is_made_ready_for_what_the_weights_took_last_time(run, llm, monkeypatch):
    sizes, ready = [], start.ReadyZeros
    monkeypatch.setattr(start, "LEAST_BYTES", 0)
    monkeypatch.setattr(start, "ReadyZeros", lambda size: sizes.append(size) or ready(size))
    monkeypatch.setattr(WeightArena, "_SMALL", 1)
    expected = run("Hello", "--temperature", 0).out
    assert run("Hello", "--temperature", 0).out == expected
    assert sizes == [llm.engine.model.weight_bytes]
    (memo,) = (start.user_cache_path("kvfold") / "sizes").iterdir()
    for wrong in ("9000", "-1", "9" * 30, "", "\xff"):
        memo.write_text(wrong)
        assert run("Hello", "--temperature", 0).out == expected
