"""What `run` and `chat` share: the options of a reply, and showing one as it is made."""

import sys
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from kvfold.cache.sizes import format_size
from kvfold.chat.request import Chat
from kvfold.cli.options import option
from kvfold.cli.terminal import dimmed, printable

if TYPE_CHECKING:
    from kvfold.engine import LLM, Chunk, Completion

Files = Annotated[
    list[str] | None,
    Option(
        "--file",
        "-f",
        metavar="DOC",
        help="A text file, PDF, folder or quoted glob to ask about; - is standard input. Can be repeated.",
    ),
]
System = Annotated[str | None, Option(metavar="TEXT", help="The system message.")]


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """Keywords of `LLM.generate`. Those left unset come from the model's generation_config.json."""

    max_tokens: Annotated[int | None, option("Sampling", "N", "The longest reply.", min=1)] = None
    temperature: Annotated[float | None, option("Sampling", "X", "0 always takes the likeliest token.")] = None
    top_k: Annotated[int | None, option("Sampling", "N", "Draw from the N likeliest tokens.")] = None
    top_p: Annotated[float | None, option("Sampling", "X", "Draw from the likeliest that add up to X.")] = None
    min_p: Annotated[float | None, option("Sampling", "X", "Drop tokens under X times the likeliest.")] = None
    repetition_penalty: Annotated[float | None, option("Sampling", "X", "Above 1, discourages repeats.")] = None
    seed: Annotated[int | None, option("Sampling", "N", "Makes the draws repeatable.", "--seed")] = None
    stop: Annotated[list[str] | None, option("Sampling", "TEXT", "End the reply here. Can be repeated.")] = None

    def arguments(self) -> dict[str, Any]:
        return asdict(self)

    def check(self) -> None:
        """Refuse before the model loads what the first reply would refuse."""
        from kvfold.engine.options import Options

        Options.resolve(self.arguments(), {}, vocab=0)


def start_reply(llm: "LLM", chat: Chat, sampling: SamplingOptions) -> Generator["Chunk", None, None]:
    return llm.engine.stream(llm.engine.chats.prompt(chat), sampling.arguments())


def show(stream: Generator["Chunk", None, None], shown: list[str], *, markdown: bool = True) -> "Completion":
    """Write a reply to standard output as it comes. `shown` gets its pieces, which outlive an interruption.

    A terminal gets thoughts dimmed and Markdown drawn. A pipe gets the answer alone, as it is.
    """
    from kvfold.cli.markdown import MarkdownStream

    to_terminal, thinking, drawn = sys.stdout.isatty(), False, MarkdownStream()
    draws = markdown and to_terminal and drawn.can_draw
    with closing(stream):
        try:
            for chunk in stream:
                shown.append(chunk.content)
                if to_terminal and chunk.reasoning:
                    drawn.finish()
                    thinking = True
                    print(dimmed(chunk.reasoning), end="", flush=True)
                if chunk.content and thinking:
                    thinking = False
                    print("\n", flush=True)
                if draws:
                    drawn.write(chunk.content)
                else:
                    print(printable(chunk.content) if to_terminal else chunk.content, end="", flush=True)
        finally:
            if drawn.started:
                drawn.finish()
            elif shown:
                print(flush=True)
    assert chunk.completion is not None
    return chunk.completion


def why_no_answer(reply: "Completion", llm: "LLM", sampling: SamplingOptions) -> str | None:
    if reply.content:
        return None
    if reply.finish_reason == "stop":
        ended = reply.token_ids[-1] in llm.engine.eos_ids or not sampling.stop
        return f"no answer: {'the model ended its turn' if ended else 'a --stop string came'} before any"
    limit = "--max-tokens" if len(reply.token_ids) == sampling.max_tokens else "the end of the context"
    return f"no answer: the reply reached {limit} first{', while the model was thinking' * bool(reply.reasoning)}"


def closing_line(reply: "Completion", llm: "LLM") -> str:
    from kvfold.measure.costs import cache_bytes

    made = len(reply.token_ids)
    cached = f" ({reply.cached_tokens:,} cached)" if reply.cached_tokens else ""
    rate = f" at {(made - 1) / reply.timings.decode:,.1f} tokens/s" if made > 1 else ""
    cut = ", cut short" if reply.finish_reason == "length" else ""
    prompt = f"prompt: {reply.prompt_tokens:,} tokens{cached} in {reply.timings.prefill:.2f} s"
    # The engine's own count would leave out the open page, which it has freed by now.
    held = cache_bytes(llm.engine.model.spec, llm.kv, reply.prompt_tokens + made - 1)
    return f"[{prompt} | reply: {made:,} tokens{rate}{cut} | {llm.kv} cache: {format_size(held)}]"
