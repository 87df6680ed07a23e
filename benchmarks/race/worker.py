"""Each runner lives in a process of its own, so that engines share no libraries or threads and take turns when warm."""

import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.race.course import Runner

ROOT = Path(__file__).parents[2]


class Worker:
    """A runner's process. `call` runs a method of its `engines.Engine`."""

    def __init__(self, runner: Runner, peers: Path, model: str, threads: int) -> None:
        self.runner = runner
        # The caller's OpenMP settings could slow a peer, so they are left behind.
        env = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "KVFOLD_"))}
        env["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, *(peers / folder for folder in runner.packages)]))
        python = peers / "bin" / "python" if runner.in_peers else sys.executable
        self.process = subprocess.Popen(
            [python, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env | runner.env
        )
        path = peers / "models" / model / runner.file
        self.version = self.call(runner.engine, model=str(path), threads=threads, **runner.options)

    def call(self, name: str, /, **arguments: Any) -> Any:
        print(json.dumps([name, arguments]), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout.readline()):
            raise SystemExit(f"{self.runner.name} stopped with status {self.process.wait()}")
        return json.loads(reply)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever an engine prints stays out of the replies
    name, arguments = json.loads(sys.stdin.readline())
    engine = pkgutil.resolve_name(f"benchmarks.race.engines.{name}")(**arguments)
    print(json.dumps(engine.version), file=replies, flush=True)
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(getattr(engine, name)(**arguments)), file=replies, flush=True)


if __name__ == "__main__":
    serve()
