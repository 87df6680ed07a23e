"""`kvfold eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from kvfold.cache.sizes import format_size
from kvfold.cli.options import DEFAULT_MODEL, Device, Model, Revision, Threads, option
from kvfold.cli.report import Json, KvList, Plot, WeightsList, kv_list, print_json, print_table, weights_list
from kvfold.cli.terminal import printable, progress_bars
from kvfold.conversation.text import read_text
from kvfold.errors import KvfoldError
from kvfold.formats.weight_format import WEIGHT_FORMATS, weight_format
from kvfold.measure.charts import check_chart, draw_accuracy

if TYPE_CHECKING:
    from kvfold.measure.accuracy import Accuracy
    from kvfold.models import Tokenizer

DEFAULT_CONTEXT = 2048
HEADINGS = "weights", "cache", "size", "bytes a\ntoken", "KL", "same\ntop-1", "perplexity"


def eval_(
    model: Model = DEFAULT_MODEL,
    revision: Revision = None,
    device: Device = "auto",
    threads: Threads = None,
    weights: WeightsList = None,
    kv: KvList = "int8,k8v4,int4",
    reference: Annotated[
        str | None, option("Reference", "NAME", "The original of a quantized model.", show_default="the model itself")
    ] = None,
    reference_weights: Annotated[str, option("Reference", "FORMAT", "bf16 takes half the memory.")] = "f32",
    text: Annotated[
        Path | None, Option(metavar="FILE", help="UTF-8 text; - is standard input.", show_default="a built-in sample")
    ] = None,
    context: Annotated[
        int | None, Option(metavar="TOKENS", help="How much of the text to read.", show_default="up to 2,048")
    ] = None,
    passkeys: Annotated[int, Option(min=0, max=100, metavar="N", help="Keys to hide at each of five depths.")] = 1,
    max_kl: Annotated[float, Option(min=0, metavar="NATS", help="The loss that the advice stays under.")] = 0.01,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Show what formats cost in accuracy, on your model and your text."""
    formats, caches = [None] if weights is None else weights_list(weights), kv_list(kv)
    weight_format(reference_weights)
    if plot is not None:
        check_chart(plot)
    document = None if text is None else read_text(text)

    from kvfold.kernels import get_backend
    from kvfold.measure import accuracy, passkey
    from kvfold.models import load_model, load_tokenizer, open_files, read_spec

    backend = get_backend(device, threads)
    with progress_bars() as progress:
        spec = read_spec(open_files(model, revision, progress))
    if reference is None and spec.saved_weights not in (None, reference_weights):
        raise KvfoldError(f"{model} holds only {spec.saved_weights} weights: name its original with --reference")
    if spec.saved_weights is not None and set(formats) - {None, spec.saved_weights}:
        raise KvfoldError(f"{model} holds only {spec.saved_weights} weights: leave --weights out")
    if reference is not None and (saved := read_spec(reference).saved_weights) not in (None, reference_weights):
        raise KvfoldError(f"{reference} holds only {saved} weights: name the original, or --reference-weights {saved}")
    tokens = min(DEFAULT_CONTEXT, spec.max_context) if context is None else context
    if not accuracy.MIN_TOKENS <= tokens <= spec.max_context:
        span = f"from {accuracy.MIN_TOKENS} to the model's limit of {spec.max_context:,}"
        raise KvfoldError(f"--context must be {span}, not {tokens:,}")

    with progress_bars() as progress:
        tokenizer = load_tokenizer(model, revision, progress)
        ids = None if document is None else _first_ids(tokenizer, document, tokens)
        if ids is not None and len(ids) < (least := context or accuracy.MIN_TOKENS):
            raise KvfoldError(f"the text has {len(ids):,} tokens, and {least:,} are needed")
        tokens = tokens if ids is None else len(ids)
        trials = [] if tokenizer is None else passkey.passkeys(tokenizer, tokens, passkeys)
        source, at = (model, revision) if reference is None else (reference, None)
        exact = load_model(source, backend=backend, weights=reference_weights, revision=at, progress=progress)
        exam = accuracy.Exam(exact, tokenizer, ids or accuracy.sample_ids(exact, tokenizer, tokens, progress), trials)
        rows = accuracy.evaluate(exam, exact, ["f16"], progress)
        for name in formats:
            if reference is None and name == exact.weights:
                loaded = exact
            else:
                loaded = load_model(model, backend=backend, weights=name, revision=revision, progress=progress)
            rows += accuracy.evaluate(exam, loaded, [c for c in caches if loaded is not exact or c != "f16"], progress)
            del loaded  # before the next format is loaded beside it

    title = printable(f"{model} on {text or 'the built-in sample'}, positions {tokens // 2:,} to {tokens - 1:,}")
    tried = rows[1:] or rows
    best = _smallest(tried, max_kl, tokens)
    if json:
        advice = {"max_kl": max_kl, "flags": best and _flags(best)}
        print_json(model=model, tokens=tokens, reference=rows[0], results=rows[1:], advice=advice)
    else:
        print(f"{title}\nThe first row is the reference.\n")
        depths = [f"passkeys at depth %\n{' '.join(f'{depth:>3}' for depth in rows[0].passkeys)}"] if trials else []
        print_table([*HEADINGS, *depths], (_cells(row, passkeys) for row in rows), labels=2)
        if best is None:
            closest = min(tried, key=lambda row: row.kl)
            print(f"\nNone of these has a KL under {max_kl:g}. The closest, at {closest.kl:.2g}: {_flags(closest)}")
        else:
            print(f"\nThe smallest of these at {tokens:,} tokens with a KL under {max_kl:g}: {_flags(best)}")
    if plot is not None:
        draw_accuracy(rows, title, plot)


def _first_ids(tokenizer: "Tokenizer | None", text: str, count: int) -> list[int]:
    if tokenizer is None:
        raise KvfoldError("this model has no tokenizer, so it cannot read --text")
    # A corpus would take minutes to tokenize, and no token is longer than this.
    return tokenizer.encode(text[: (count + 1) * max(map(len, tokenizer.token_bytes))])[:count]


def _smallest(rows: list["Accuracy"], max_kl: float, tokens: int) -> "Accuracy | None":
    """By the bytes of the weights and of `tokens` in the cache, and among equals by KL."""
    good = [row for row in rows if row.kl <= max_kl]
    return min(good, key=lambda row: (row.weight_bytes + tokens * row.bytes_per_token, row.kl), default=None)


def _flags(row: "Accuracy") -> str:
    """A quantized model's own weights, such as Q4_K_M, are what it runs with when --weights is left out."""
    return f"--weights {row.weights} " * (row.weights in WEIGHT_FORMATS) + f"--kv {row.kv}"


def _cells(row: "Accuracy", passkeys: int) -> list[str]:
    found = [" ".join(f"{round(share * passkeys)}/{passkeys}" for share in row.passkeys.values())]
    sizes = format_size(row.weight_bytes), format_size(row.bytes_per_token)
    scores = f"{row.kl:.5f}", f"{row.top1:.1%}", f"{row.perplexity:,.3f}"
    return [row.weights, row.kv, *sizes, *scores, *(found if row.passkeys else ())]
