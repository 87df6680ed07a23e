"""Runs the kernel suite and `running/` under Triton's interpreter, and rehearses the GPU check."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
INTERPRETED = {"KVFOLD_BACKEND": "triton", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
# A GPU machine may have none of these, and kvfold's extension unbuilt.
ABSENT = ("hypothesis", "psutil", "typer", "rich", "sentencepiece", "kvfold.kernels.cpu")


def python(*arguments, **environment):
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name} | environment
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


def test_under_the_interpreter():
    options = ["-q", "-p", "no:cacheprovider", "-p", "tests.triton.plugin"]
    run = python("-m", "pytest", *options, "tests/kernels", "tests/triton/running", **INTERPRETED)
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
    assert int(re.search(r"(\d+) passed", run.stdout)[1]) > 600


def test_the_gpu_check_needs_only_torch_transformers_triton_and_pytest(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))")
    report = tmp_path / "report.md"
    bare = {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = python("benchmarks/gpu_check.py", "--rehearse", "--report", report, **bare)
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
    text = report.read_text()
    assert "not a GPU result" in text
    assert re.search(r"\| tests \| [1-9]\d* passed", text)
    assert len(re.findall(r"\| [\d.]+x \|", text)) == 3


def test_the_gpu_check_fails_without_a_gpu(tmp_path):
    run = python("benchmarks/gpu_check.py", "--report", tmp_path / "report.md", CUDA_VISIBLE_DEVICES="")
    assert run.returncode == 1
    assert "no GPU" in run.stderr
    assert not (tmp_path / "report.md").exists()
