import pickle
import subprocess
import sys

import pytest

from kvfold import __version__
from kvfold.cli import COMMANDS
from kvfold.cli.flags import with_flags
from kvfold.errors import File, KvfoldError, Option


def test_no_help_page_imports_a_heavy_library():
    names = [command.__name__.removesuffix("_") for command in COMMANDS]
    script = f"""
import sys
from kvfold.cli import main
for args in [[], *([name] for name in {names})]:
    try:
        main([*args, "--help"])
    except SystemExit as stopped:
        assert stopped.code == 0, args
heavy = {{"torch", "numpy", "transformers", "matplotlib", "fastapi", "prompt_toolkit", "pypdfium2"}}
assert not heavy & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert all(f"kvfold {name} " in result.stdout for name in names)


def test_info_shows_what_was_chosen(kvfold, monkeypatch):
    monkeypatch.setenv("KVFOLD_BACKEND", "cpu")
    monkeypatch.setenv("KVFOLD_ISA", "portable")
    facts = {line[:14].strip(): line[14:] for line in kvfold("info", "--threads", 3).out.splitlines()}
    assert (facts["kvfold"], facts["path"], facts["threads"]) == (__version__, "portable", "3")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["run", "hi", "--kv", "q4_0"], "'q4_0'"),
        (["run", "hi", "--weights", "sym_int4"], "use 'int4'"),
        (["run", "hi", "--kv-dir", "x", "--no-kv-dir"], "--no-kv-dir"),
        (["run", "hi", "--kv-memory", "lots"], "--kv-memory must"),
        (["run", "hi", "--threads", "0"], "--threads must"),
        (["run", "hi", "--model", "/no/such/[red]\x1b[2J\nfolder"], "[red]\\x1b[2J"),
        (["info", "--device", "tpu"], "--device 'tpu'"),
    ],
)
def test_bad_input_is_one_line(kvfold, args, cause):
    kvfold(*args).assert_refused(cause)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--max-context", 4096], "--max-context is 4096"),
        (["--max-context", 0], "--max-context must"),
        (["--kv-memory", 100], "--kv-memory of 100 bytes"),
        (["--no-kv-dir", "--kv-dir-size", "1GB"], "--kv-dir-size is given without --kv-dir"),
        (["--draft-model", "other"], "--speculate draft and --draft-model"),
        (["--speculate", "guess"], "unknown --speculate 'guess'"),
        (["--revision", "v2"], "--revision 'v2'"),
        (["--top-p", 2], "--top-p must"),
        (["--stop", ""], "--stop must"),
        (["--file", "kv_dir/top_k"], "cannot read kv_dir/top_k: "),
        (["--file", "top_k"], "cannot read top_k: "),
    ],
)
def test_an_error_names_the_flag_and_not_the_keyword(kvfold, tiny, args, cause):
    kvfold("run", "hi", "-m", tiny, *args).assert_refused(cause)


def test_only_an_errors_options_become_flags():
    error = KvfoldError(File("top_k"), " has top_k=-3: unset ", Option("kv_dir"), " or ", Option("speculate", "self"))
    assert with_flags(error) == "top_k has top_k=-3: unset --kv-dir or --speculate self"
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert str(each) == "top_k has top_k=-3: unset kv_dir or speculate='self'"
        assert (each.option, each.file) == ("kv_dir", "top_k")


@pytest.mark.parametrize("args", [("run", "hi", "--file"), ("eval", "--text"), ("chat", "--resume")])
def test_a_tilde_that_the_shell_left_is_the_home_folder(kvfold, tmp_path, monkeypatch, args):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.txt").write_text(" \n")
    kvfold(*args[:-1], f"{args[-1]}=~/a.txt").assert_refused(f"{tmp_path}/a.txt is empty")


def test_an_unknown_flag_is_a_usage_error(kvfold):
    outcome = kvfold("run", "--bogus")
    assert outcome.status == 2
    assert "bogus" in outcome.err


def test_version(kvfold):
    outcome = kvfold("--version")
    assert (outcome.status, outcome.out) == (0, f"kvfold {__version__}\n")


def test_a_closed_standard_input_is_empty(kvfold):
    kvfold("run", stdin=None).assert_refused("no prompt")
