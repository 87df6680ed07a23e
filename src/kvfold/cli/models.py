"""`kvfold models`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from kvfold.cache.sizes import format_size
from kvfold.cli.flags import with_flags
from kvfold.cli.options import DEFAULT_MODEL
from kvfold.cli.report import Json, print_json
from kvfold.cli.terminal import printable
from kvfold.errors import Detail, File, KvfoldError

if TYPE_CHECKING:
    from kvfold.models.files.installed import Installed


def models(json: Json = False) -> None:
    """List the models on this machine: in the hub's cache, and Ollama's and LM Studio's."""
    from kvfold.models.files.installed import installed_models

    found = installed_models()
    if json:
        print_json(models=[_fields(model) for model in found])
        return
    if not found:
        print(f"There are no models in the hub's cache, Ollama or LM Studio. `kvfold chat` fetches {DEFAULT_MODEL}.")
        return
    rows = [("model", "size", "from", "runs")]
    rows += [(_pasteable(model.name), format_size(model.bytes), model.source, _verdict(model)) for model in found]
    width = max(len(row[0]) for row in rows)
    for name, taken, source, verdict in rows:  # not a table: a long reason would pad every row until it wrapped
        print(printable(f"{name:<{width}}  {taken:>8}  {source:<9}  {verdict}"))


def _pasteable(name: str) -> str:
    return f"~/{shlex.quote(name[2:])}" if name.startswith("~/") else shlex.quote(name)


def _fields(model: "Installed") -> dict[str, object]:
    problem = str(found) if (found := model.problem()) else None
    return {"name": model.name, "source": model.source, "bytes": model.bytes, "problem": problem, "runs": not problem}


def _verdict(model: "Installed") -> str:
    """A row names its model already, and has no room for details such as all that kvfold does read."""
    from kvfold.models.files.encoder import plan_encoder

    if (problem := model.problem()) is None:
        plan = plan_encoder(model.open())
        return "yes" if plan is None else f"yes, to {'rerank' if plan.reranks else 'embed'}"

    def is_own(file: str) -> bool:
        return Path(file) == model.path or Path(file).name.startswith("sha256-")

    def briefly(part: str) -> str:
        if isinstance(part, File):
            return "it" if is_own(part) else Path(part).name
        return "" if isinstance(part, Detail) else part

    parts = problem.args
    if is_own(parts[0]) and parts[1:2] == (": ",):
        parts = parts[2:]
    return "no: " + with_flags(KvfoldError(*map(briefly, parts)))
