"""`kvfold pull`."""

from typing import Annotated

from typer import Argument

from kvfold.cache.sizes import format_size
from kvfold.cli.options import Revision
from kvfold.cli.terminal import note, progress_bars


def pull(
    model: Annotated[str, Argument(help="OWNER/REPO, or OWNER/REPO:Q4_K_M for a GGUF.", show_default=False)],
    revision: Revision = None,
) -> None:
    """Download a model from the Hugging Face hub, and check that it runs."""
    from kvfold.models.files.fetching import fetch, hub_name
    from kvfold.models.files.installed import check_runs

    name = hub_name(model)
    with progress_bars() as progress:
        files = fetch(name, revision, progress)
    command = "serve" if check_runs(files) is None else "chat"
    taken = format_size(sum(path.stat().st_size for path in files.paths()))
    note(f"{model} is ready ({taken}): try `kvfold {command} -m {model}{f' --revision {revision}' * bool(revision)}`")
