"""`kvfold convert`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kvfold.cache.sizes import format_size
from kvfold.cli.options import DEFAULT_MODEL, Model, Revision, Threads, Weights
from kvfold.cli.terminal import note, progress_bars
from kvfold.conversation.text import read_text
from kvfold.errors import File, KvfoldError
from kvfold.formats.weight_format import weight_format

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.engine import LLM

SEQUENCES, LENGTH = 16, 256  # of calibration text
_PASSAGE = 32 * LENGTH  # characters, enough for a sequence in any language


def convert(
    out: Annotated[Path, Argument(metavar="OUT", help="The folder to write.", show_default=False)],
    model: Model = DEFAULT_MODEL,
    revision: Revision = None,
    weights: Weights = None,
    threads: Threads = None,
    calibrate: Annotated[
        bool,
        Option("--calibrate", metavar="", help="Round int4, int5 or int6 weights to suit the model's activations."),
    ] = False,
    calibration_text: Annotated[
        Path | None,
        Option(metavar="FILE", help="Calibrate on this text.", show_default="text that the model samples itself"),
    ] = None,
) -> None:
    """Save a model with its weights quantized, to be used as --model OUT."""
    if weights is not None:
        weight_format(weights)
    if calibration_text is not None and not calibrate:
        raise KvfoldError("--calibration-text needs --calibrate")
    if calibrate and weights not in ("int4", "int5", "int6"):
        raise KvfoldError("--calibrate needs --weights int4, int5 or int6")
    text = None if calibration_text is None else read_text(calibration_text)

    from kvfold.kernels import get_backend
    from kvfold.models import load_model, open_files, read_spec
    from kvfold.models.files.converted import check_destination, companion_files, has_own_tokenizer, save_converted
    from kvfold.models.files.heads import inner_head

    if has_own_tokenizer(check_destination(out)):
        raise KvfoldError(File(out), " already has a tokenizer that kvfold did not write: choose another folder")
    with progress_bars() as progress:
        original = open_files(model, revision, progress)
        if (saved := read_spec(original).saved_weights) is not None:
            raise KvfoldError(f"{model} is already converted, to {saved}: convert the original")
        files = companion_files(original)
        input_rms = (
            calibration(model, text, revision=revision, threads=threads, progress=progress) if calibrate else None
        )
        backend = get_backend("cpu", threads)
        loaded = load_model(original, backend=backend, weights=weights, progress=progress, input_rms=input_rms)
        try:
            head = inner_head(original, loaded)
        except KvfoldError as error:
            head = None
            note(f"leaving out the model's draft head: {error}")
        save_converted(
            out,
            {**loaded.tensors, **({} if head is None else head.tensors)},
            config=loaded.config,
            weights=loaded.weights,
            backend=backend,
            files=files,
            watch=original.watch(),
            progress=progress,
        )
    note(f"wrote {out}: {format_size(loaded.weight_bytes)} of {'calibrated ' * calibrate}{loaded.weights} weights")


def calibration(model: str, text: str | None, **options: Any) -> dict[str, "Tensor"]:
    """The size of each matrix's inputs. The 8-bit model has the float model's, and is freed before the next is made."""
    from kvfold.engine import LLM
    from kvfold.models.compute.calibration import measure_inputs

    with LLM(model, weights="int8", **options) as llm:
        sequences = _sample(llm) if text is None else _passages(llm, text)
        return measure_inputs(llm.engine.model, sequences, options.get("progress"))


def _sample(llm: "LLM") -> list[list[int]]:
    """Text from the model's own distribution. A line break to start from commits it to no language or topic."""
    start = [0] if llm.tokenizer is None else llm.tokenizer.encode("\n")
    samples = llm.generate(
        start,
        n=SEQUENCES,
        max_tokens=min(LENGTH, llm.max_context) - len(start),
        ignore_eos=True,
        seed=0,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        min_p=0.0,
        repetition_penalty=1.0,
    )
    return [start + sample.token_ids for sample in samples]


def _passages(llm: "LLM", text: str) -> list[list[int]]:
    """Sequences from evenly spaced places in the text. A long one is not tokenized whole."""
    if llm.tokenizer is None:
        raise KvfoldError("this model has no tokenizer, so it can calibrate only on text that it samples itself")
    length = min(LENGTH, llm.max_context)
    if len(text) >= SEQUENCES * _PASSAGE:
        starts = (len(text) * index // SEQUENCES for index in range(SEQUENCES))
        return [llm.tokenizer.encode(text[start : start + _PASSAGE])[:length] for start in starts]
    ids = llm.tokenizer.encode(text)
    if len(ids) < length:
        raise KvfoldError(f"the calibration text has {len(ids)} tokens, and needs at least {length}")
    return [ids[start : start + length] for start in range(0, len(ids), max(length, -(-len(ids) // SEQUENCES)))]
