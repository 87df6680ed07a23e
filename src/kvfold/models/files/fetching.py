"""Getting all of a model's files ahead of its use."""

import re
from contextlib import suppress

from kvfold.errors import KvfoldError
from kvfold.models.files.encoder import plan_encoder
from kvfold.models.files.hub import without_host
from kvfold.models.files.interface import ModelFiles
from kvfold.models.files.loader import open_files
from kvfold.models.progress import Progress


def fetch(source: str, revision: str | None = None, progress: Progress | None = None) -> ModelFiles:
    """Download whatever is missing. The config comes first, so that weights which cannot be run are left there."""
    files = open_files(source, revision, progress)
    plan_encoder(files)
    files.tokenizer_files()
    files.paths()
    with suppress(KvfoldError):  # a fault in it is for the first image to show
        files.tower()
    return files


def hub_name(name: str) -> str:
    """The name in a form that cannot be taken for a path."""
    plain = without_host(name).removesuffix(":latest")
    if not re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(:\w[\w./-]{0,255})?", plain, re.ASCII):
        raise KvfoldError(
            f"models are pulled from the Hugging Face hub, where {name!r:.100} is not a name: "
            "give owner/repo, or owner/repo:Q4_K_M for a GGUF"
        )
    return f"hf.co/{plain}"
