import subprocess
import sys

import pytest

from kvfold import __version__
from kvfold.cli import COMMANDS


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
assert not {{"torch", "numpy", "transformers", "matplotlib", "fastapi"}} & set(sys.modules)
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
        (["run", "hi", "--kv-memory", "lots"], "'lots'"),
        (["run", "hi", "--threads", "0"], "threads"),
        (["run", "hi", "--model", "/no/such/[red]\x1b[2J\nfolder"], "[red]\\x1b[2J"),
        (["info", "--device", "tpu"], "'tpu'"),
    ],
)
def test_bad_input_is_one_line(kvfold, args, cause):
    kvfold(*args).assert_refused(cause)


def test_an_unknown_flag_is_a_usage_error(kvfold):
    outcome = kvfold("run", "--bogus")
    assert outcome.status == 2
    assert "bogus" in outcome.err


def test_version(kvfold):
    outcome = kvfold("--version")
    assert (outcome.status, outcome.out) == (0, f"kvfold {__version__}\n")


def test_a_closed_standard_input_is_empty(kvfold):
    kvfold("run", stdin=None).assert_refused("no prompt")
