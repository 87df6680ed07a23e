"""An Ollama model's Modelfile gives its defaults."""

import pytest

from kvfold import KvfoldError
from kvfold.chat.forms import FORMS
from kvfold.chat.request import Chat
from kvfold.chat.template import Template
from kvfold.models import load_tokenizer
from kvfold.models.files import ollama
from tests.engine.helpers import bit_exact, ids
from tests.models.gguf.writing import save_tiny_gguf
from tests.models.stores import pulled

HELLO = [{"role": "user", "content": "Hello"}]
BY_ROLE = b"{{ range .Messages }}[{{ .Role }}]{{ .Content }}{{ end }}[assistant]"


@pytest.fixture
def create(tmp_path, monkeypatch):
    """Stores `tiny:latest`, whose GGUF has the tiny model's template unless `own` is false."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    monkeypatch.setattr(ollama, "STORES", ())

    def store(own=True, **layers):
        path = save_tiny_gguf(tmp_path / "model.gguf", metadata={} if own else {"tokenizer.chat_template": None})
        pulled(tmp_path, "registry.ollama.ai/library/tiny/latest", model=path.read_bytes(), **layers)
        return "tiny:latest"

    return store


def prompt(llm, messages=HELLO):
    return llm.tokenizer.decode(llm.engine.chats.encode(Chat(messages=messages)))


def test_its_system_message_and_its_examples_open_every_chat(make, create):
    examples = [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}]
    llm = make(create(own=False, template=BY_ROLE, system="Be très brief.".encode(), messages=examples))
    assert prompt(llm) == "[system]Be très brief.[user]A[assistant]B[user]Hello[assistant]"
    assert prompt(llm, [{"role": "system", "content": "No."}, *HELLO]).startswith(
        "[system]No.[user]A[assistant]B[user]"
    )


@bit_exact
def test_its_parameters_are_defaults(make, create, tmp_path):
    stated = {"temperature": 1.5, "seed": 3, "num_predict": 9, "num_ctx": 256, "repeat_penalty": 1.3, "num_gpu": 9}
    llm, plain = make(create(params=stated)), make(tmp_path / "model.gguf")
    same = {"temperature": 1.5, "seed": 3, "repetition_penalty": 1.3, "top_k": 40, "top_p": 0.9, "ignore_eos": True}
    reply = llm.generate(ids(5), ignore_eos=True)
    assert (len(reply.token_ids), llm.max_context) == (9, 256)
    assert reply.token_ids[0] == plain.generate(ids(5), max_tokens=1, **same).token_ids[0]
    assert len(llm.generate(ids(5), max_tokens=20, ignore_eos=True).token_ids) == 20
    assert make("ollama:tiny", max_context=512).max_context == 512


def test_a_stop_may_be_text_or_a_special_token(make, create):
    llm = make(create(params={"stop": ["~", "<|im_start|>"], "num_predict": 5}))
    for stop in ("~", "<|im_start|>"):
        reply = llm.generate("a", logit_bias={llm.tokenizer.find(stop): 100})
        assert (reply.text, reply.finish_reason, len(reply.token_ids)) == ("", "stop", 1)


def test_a_template_that_is_not_followed_is_named(make, create):
    with pytest.warns(UserWarning, match="TEMPLATE of tiny:latest is not followed, since it uses 'call'"):
        assert "[user]" not in prompt(make(create(template=b"{{ call .Prompt }}")))
    with pytest.warns(UserWarning, match="the template in its GGUF knows tools"):
        assert "[user]" not in prompt(make(create(template=BY_ROLE)))


def test_the_form_of_a_call_is_found_in_a_go_template(create):
    source = b"""{{ range .Messages }}<|start|>{{ .Role }}{{ range .ToolCalls -}}
    <|channel|>{{ if eq .Function.Name "python" }}analysis{{ else }}commentary{{ end }} to=functions.
    {{- .Function.Name }} <|constrain|>json<|message|>{{ .Function.Arguments }}<|call|>
    {{- else }}<|message|>{{ .Content }}<|end|>{{ end }}{{ end }}<|start|>assistant"""
    template = Template(load_tokenizer(create(own=False, template=source)))
    assert (template.form.blocks, template.calls) == (FORMS["harmony"].blocks, True)


@pytest.mark.parametrize(("renderer", "form"), [("gemma4", "gemma4"), ("glm-4.7", "glm4.7"), ("lfm2-thinking", "lfm2")])
def test_a_prompt_that_ollama_writes_in_its_own_code(create, renderer, form):
    template = Template(load_tokenizer(create(own=False, config={"renderer": renderer})))
    assert (template.form.blocks, template.tools, template.results) == (FORMS[form].blocks, True, True)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"params": b"{"}, "the params of this Ollama model cannot be read"),
        ({"system": b"\xff"}, "the system of this Ollama model cannot be read"),
        ({"params": {"num_ctx": "long"}}, "num_ctx must be a whole number"),
        ({"messages": ["Hello"]}, "each must have a role"),
    ],
)
def test_a_damaged_modelfile_is_named(make, create, layers, cause):
    with pytest.raises(KvfoldError, match=cause):
        make(create(**layers))


def test_a_name_that_ollama_lacks(make, create):
    create()
    with pytest.raises(KvfoldError, match="Ollama has not pulled tiny:3b"):
        make("tiny:3b")
