"""Install the peers in an environment of their own, and convert the models for them. What is there is skipped."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download
from platformdirs import user_cache_path

from benchmarks.race.course import WORKLOADS
from benchmarks.race.files import make
from benchmarks.race.worker import ROOT
from benchmarks.shapes import SHAPES, write_shape

DEFAULT_PEERS = user_cache_path("kvfold-peers")
LLAMA_CPP = "llama-cpp-python==0.3.38"  # engines/llama.py knows this version's saved state
PACKAGES = "gguf==0.19.0", "optimum-intel[openvino]==2.2.0", "openvino-genai==2026.4.1.0"
NATIVE = "-DGGML_NATIVE=ON"
AVX2 = " ".join(["-DGGML_NATIVE=OFF", *(f"-DGGML_{flag}=ON" for flag in ("AVX", "AVX2", "FMA", "F16C", "BMI2"))])


def run(*command: str | Path, **env: str) -> None:
    print("+", *command, flush=True)
    if status := subprocess.run(command, env=os.environ | env, cwd=ROOT, check=False).returncode:
        raise SystemExit(status)


def write_original(model: str, target: Path) -> None:
    if model in SHAPES:
        write_shape(model, target)
    else:
        files = ["model*.safetensors", "chat_template.jinja", "*.json", "merges.txt"]
        shutil.copytree(snapshot_download(f"HuggingFaceTB/{model}", allow_patterns=files), target)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race.setup", description=__doc__)
    parser.add_argument("--peers", type=Path, default=DEFAULT_PEERS, help="a folder outside the checkout (25 GB)")
    peers = parser.parse_args().peers.resolve()
    python = peers / "bin" / "python"
    pip = python, "-m", "pip"
    if not python.exists():
        run(sys.executable, "-m", "venv", peers)
    if not any(peers.glob("lib/*/site-packages/openvino_genai-*")):
        run(*pip, "install", *PACKAGES)
    if any(peers.glob("lib/*/site-packages/openvino_telemetry-*")):
        run(*pip, "uninstall", "--yes", "openvino-telemetry")
    # Without --no-cache-dir, pip would hand the second build the first one's wheel.
    build = *pip, "install", "--no-cache-dir", "--no-binary", "llama-cpp-python", LLAMA_CPP
    if not any(peers.glob("lib/*/site-packages/llama_cpp_python-*")):
        run(*build, CMAKE_ARGS=NATIVE)
    if platform.machine() == "x86_64" and not any(peers.glob("avx2/llama_cpp_python-*")):
        run(*build, "--no-deps", "--target", peers / "avx2", CMAKE_ARGS=AVX2)
    for model in {workload.model for workload in WORKLOADS}:
        make(peers / "models" / model / "hf", partial(write_original, model))
    run(python, "-m", "benchmarks.race.convert", peers / "models")


if __name__ == "__main__":
    main()
