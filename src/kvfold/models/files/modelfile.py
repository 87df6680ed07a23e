"""What an Ollama model's Modelfile adds to its GGUF: defaults for a chat, and perhaps the only chat template."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvfold.errors import KvfoldError
from kvfold.models.text.go_template import to_jinja
from kvfold.models.text.template import render

# Ollama's converter loses a template that has a file of its own, and its code writes those prompts in its place.
_RENDERERS = {"gemma4": "gemma4", "glm-4.7": "glm4.7", "lfm2": "lfm2"}
_TEMPLATES = Path(__file__).parents[1] / "text" / "templates"
_TURNS = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]


@dataclass(frozen=True, kw_only=True)
class Modelfile:
    name: str
    template: str = ""  # in Go's language
    renderer: str = ""  # the part of Ollama that writes the prompt, in place of a template
    projector: Path | None = None  # the GGUF of its vision tower, if that has one of its own
    defaults: Mapping[str, Any] = field(default_factory=dict)  # "system", "messages" and "parameters"

    def chat_template(self, config: Mapping[str, Any], own: str | None, bos: str | None) -> str | None:
        """In Jinja. The GGUF's `own` is kept if it knows tools, since it is the one that the model was trained with.

        `bos` is the token that starts every text, if there is one. Go templates leave that to the tokenizer.
        """
        if self.renderer:
            return own or self._rendered(config)
        if not self.template or (own is not None and self.template.strip() == "{{ .Prompt }}"):
            return own
        try:
            lacks_bos = bos is not None and not self.template.startswith(bos)
            translated = "{{ bos_token }}" * lacks_bos + to_jinja(self.template)
            written = _sample(translated)
        except KvfoldError as error:
            self._passed_over(str(error), own)
            return own
        if own is None or "tools" not in own:
            return translated
        if not _writes(own, written):
            self._passed_over("the template in its GGUF knows tools", own)
        return own

    def _rendered(self, config: Mapping[str, Any]) -> str | None:
        if (name := next((ours for key, ours in _RENDERERS.items() if self.renderer.startswith(key)), None)) is None:
            warnings.warn(f"{self.name} cannot chat: its prompt is Ollama's {self.renderer!r:.40}", stacklevel=1)
            return None
        # The larger models of Gemma 4, which have no inputs for each layer, open a reply with an empty thought.
        large = name == "gemma4" and not config.get("hidden_size_per_layer_input")
        return "{% set is_large = true %}" * large + (_TEMPLATES / f"{name}.jinja").read_text("utf-8")

    def _passed_over(self, reason: str, own: str | None) -> None:
        instead = "it cannot chat" if own is None else "that of its GGUF is used"
        warnings.warn(f"the Go TEMPLATE of {self.name} is not followed, since {reason}: {instead}", stacklevel=1)


def _sample(template: str) -> str:
    data = {"messages": _TURNS, "tools": None, "add_generation_prompt": True}
    return render(template, {"bos_token": ""}, None, data)


def _writes(template: str, sample: str) -> bool:
    try:
        return _sample(template) == sample
    except KvfoldError:
        return False
