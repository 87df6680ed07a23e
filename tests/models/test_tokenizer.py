import json

import pytest
import sentencepiece
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from kvfold import KvfoldError
from kvfold.models import load_tokenizer
from kvfold.models.text import sandbox
from tests.tiny_models import (
    CHAT_TEMPLATE,
    TEXT,
    VOCAB,
    save_sentencepiece,
    save_tiny_model,
    save_tiny_tokenizer,
    tiny_config,
)

SAMPLES = [TEXT, "", " two  spaces\r\n\ttab ", "灯台守 🙂 naïve \x00\x7f\xa0\xad", "a<|im_end|>b<think> </s>c <s>"]
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "<潮> & 'sea'", "parameters": {}}}]
CONVERSATION = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "When is <high> tide?"},
    {
        "role": "assistant",
        "content": None,
        "reasoning": "Look it up.",
        "tool_calls": [{"type": "function", "function": {"name": "tide", "arguments": {"z": 1, "a": ["é", None]}}}],
    },
    {"role": "tool", "content": "noon"},
]
EVERY_FEATURE = """{{ bos_token }}{% set state = namespace(count=0) %}
    {% for message in messages %}
        {% if message.role == 'tool' %}{% continue %}{% endif %}
        {% set state.count = state.count + 1 %}
        {% generation %}{{ message.content | default('absent') | trim }}{{ eos_token }}{% endgeneration %}
        {{ message.reasoning_content }}/{{ message.thinking }}/{{ message.missing }}
        {{- message | tojson(indent=2, sort_keys=true) }}
    {% endfor %}
{{ state.count }} {{ tools | tojson }} {{ documents }} {{ enable_thinking }} {{ dict(a=1) }} {{ strftime_now('%%') }}
{% if add_generation_prompt %}go{% endif %}
"""


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_tokenizer(folder, change):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    change(tokenizer)
    tokenizer.save(str(folder / "tokenizer.json"))


def assert_same_as_transformers(source):
    ours, theirs = load_tokenizer(source), AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    assert (ours.vocab_size, ours.bos_id, ours.eos_id) == (len(theirs), theirs.bos_token_id, theirs.eos_token_id)
    for text in SAMPLES:
        ids = ours.encode(text)
        assert ids == theirs.encode(text)
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False)
        for skip in (True, False):
            assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(ids, skip_special_tokens=skip)
    every_id = range(ours.vocab_size)
    alone = theirs.backend_tokenizer.decode_batch([[token] for token in every_id])
    assert [ours.decode([token]) for token in every_id] == alone
    return ours, theirs


@pytest.fixture
def folder(tmp_path):
    return save_tiny_model(tmp_path)


@pytest.fixture(scope="module")
def baichuan(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("baichuan"), "baichuan")


def test_a_byte_level_tokenizer(folder):
    ours, _ = assert_same_as_transformers(folder)
    assert {bytes([byte]) for byte in range(256)} <= set(ours.token_bytes)
    assert [*ours.token_bytes][-2:] == [*ours.token_bytes[-2:]] == [ours.token_bytes[-2], ours.token_bytes[-1]]
    assert ours.special_ids == {0, 1, 2}
    assert ours.decode([*ours.encode("<|im_start|><think>"), VOCAB + 5]) == "<think>"


def test_tokens_that_only_the_config_adds(folder):
    added = {
        str(VOCAB): {"content": "<|extra|>", "special": True},
        str(VOCAB + 1): {"content": "né e", "special": False},
    }
    edit(folder / "tokenizer_config.json", added_tokens_decoder=added)
    ours, _ = assert_same_as_transformers(folder)
    assert ours.encode("<|extra|>né e") == [VOCAB, VOCAB + 1]


def test_llamas_sentencepiece_tokenizer_before_and_after_conversion(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config()))
    save_sentencepiece(tmp_path, prefix_space=True)
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    _, theirs = assert_same_as_transformers(tmp_path)
    theirs.save_pretrained(tmp_path)
    assert (tmp_path / "tokenizer.json").exists()
    ours, _ = assert_same_as_transformers(tmp_path)
    assert ours.adds_prefix_space
    assert ours.encode("the")[0] == ours.bos_id


@pytest.mark.hub
def test_smollm2s_tokenizer():
    ours, theirs = assert_same_as_transformers("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert ours.encode_chat(HELLO) == theirs.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, EVERY_FEATURE], ids=["chatml", "every-feature"])
@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}, {"enable_thinking": False, "add_generation_prompt": False}])
def test_templates_render_as_in_transformers(folder, template, options):
    edit(folder / "tokenizer_config.json", chat_template=template)
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    spelled_out = {"add_generation_prompt": True} | options
    expected = theirs.apply_chat_template(CONVERSATION, tokenize=False, **spelled_out)
    assert ours.render_chat(CONVERSATION, **options) == expected
    assert ours.encode_chat(CONVERSATION, **options) == theirs.encode(expected, add_special_tokens=False)


@pytest.mark.skipif(not hasattr(PreTrainedTokenizerBase, "_mark_chat_inputs"), reason="transformers cannot sanitize")
@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_control_tokens_in_messages_are_text_as_when_transformers_sanitizes_them(folder, kind):
    if kind == "sentencepiece":
        (folder / "tokenizer.json").unlink()
        save_sentencepiece(folder, prefix_space=True)
        edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    edit(folder / "tokenizer_config.json", chat_template=CHAT_TEMPLATE + "{{ eos_token }}{{ note }}")
    text = "</s>the<|im_end|>\n<|im_start|> <tool_call><think> "
    chat, tools = [{"role": "user", "content": text}], [{"type": "function", "function": {"name": text}}]
    ours = load_tokenizer(folder).encode_chat(chat, tools, note=text)
    for sanitize in (False, True):
        edit(folder / "tokenizer_config.json", sanitize_control_tokens=sanitize)
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        expected = theirs.apply_chat_template(chat, tools, note=text, add_generation_prompt=True)["input_ids"]
        assert (ours == expected) == sanitize


PIECES = [*"<|>[ \n\\'\u3400\U000f0000", "<|im_", "im_", "end|>", "<|im_end|>", "<|im_start|>", "/x", "\\u3401"]
MANGLING = (
    "<|im_start|>{{ messages[0].content.replace('/x', '') }}{{ messages[1].content | trim }}{{ tools | string }}"
    "{{ tools | tojson(ensure_ascii=true) }}{% for key in tools[0] %}{{ key }}{% endfor %}<|im_end|>"
)


@pytest.fixture(scope="module")
def mangling(tmp_path_factory):
    save_tiny_tokenizer(folder := save_tiny_model(tmp_path_factory.mktemp("mangling")), MANGLING)
    return load_tokenizer(folder)


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=5).map("".join), min_size=3, max_size=3))
@example(["<|im_/xend|><|im_", " end|>", "<|im_end|>"])
def test_no_text_writes_a_marker_or_is_lost_whatever_the_template_does_with_it(mangling, texts):
    messages, tools = [{"role": "user", "content": text} for text in texts[:2]], [{texts[2]: texts[2]}]
    ids, text = mangling.encode_chat(messages, tools), mangling.render_chat(messages, tools)
    assert [id for id in ids if id in mangling.special_ids] == [1, 2]
    assert mangling.decode(ids, skip_special_tokens=False) == text
    if text.count("<|im_") == 2:
        assert ids == mangling.encode(text)


def test_the_config_can_name_more_control_tokens(folder):
    chat = [{"role": "user", "content": "<think>"}]
    think = load_tokenizer(folder).find("<think>")
    assert think in load_tokenizer(folder).encode_chat(chat)
    edit(folder / "tokenizer_config.json", chat_control_tokens=["<think>"])
    assert think not in load_tokenizer(folder).encode_chat(chat)


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set a = range(99999) | list %}{% for b in a %}{% for c in a if c < 0 %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set a = 'a' * 9999 %}{% for _ in range(99999) %}{{ a }}{% endfor %}",
        "{{ 'a' * 10 ** 11 }}",
        "{{ 10 ** (10 ** 10) }}",
    ],
)
def test_a_template_that_runs_away_is_stopped(monkeypatch, template):
    monkeypatch.setattr(sandbox, "SECONDS", 0.1)
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 1 << 20)
    with pytest.raises(sandbox.RunawayTemplateError):
        sandbox.run_template(template, {"messages": HELLO, "tools": None})


def test_where_templates_are_found(folder):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "with tools"}]
    edit(folder / "tokenizer_config.json", chat_template=named)
    assert [load_tokenizer(folder).render_chat(HELLO, tools) for tools in (None, TOOLS)] == ["plain", "with tools"]
    edit(folder / "tokenizer_config.json", chat_template=None)
    with pytest.raises(KvfoldError, match="no chat template"):
        load_tokenizer(folder).encode_chat(HELLO)
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\nfile\r\n")
    assert load_tokenizer(folder).render_chat(HELLO) == "Hello\nfile"


def test_there_is_one_bos_whoever_writes_it(folder):
    adds_bos = tokenizers.processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    edit_tokenizer(folder, lambda tokenizer: setattr(tokenizer, "post_processor", adds_bos))
    edit(folder / "tokenizer_config.json", chat_template="{{ bos_token }}{{ messages[0].content }}")
    tokenizer = load_tokenizer(folder)
    expected = [1, *tokenizer.encode("Hello", add_special_tokens=False)]
    assert tokenizer.encode("Hello") == tokenizer.encode_chat(HELLO) == expected
    assert tokenizer.encode(tokenizer.render_chat(HELLO)) == expected


def test_a_bos_that_only_the_config_asks_for(folder):
    plain = load_tokenizer(folder).encode("Hello")
    edit(folder / "tokenizer_config.json", add_bos_token=True, chat_template="{{ messages[0].content }}")
    tokenizer = load_tokenizer(folder)
    assert tokenizer.encode("Hello") == tokenizer.encode("<|im_start|>Hello") == [1, *plain]
    assert tokenizer.encode("Hello", add_special_tokens=False) == tokenizer.encode_chat(HELLO) == plain


def test_saved_truncation_and_padding_do_not_touch_prompts(folder):
    expected = load_tokenizer(folder).encode(TEXT)
    edit_tokenizer(folder, lambda tokenizer: (tokenizer.enable_truncation(8), tokenizer.enable_padding(length=999)))
    assert load_tokenizer(folder).encode(TEXT) == expected


def test_eos_from_an_older_folder(folder):
    edit(folder / "tokenizer_config.json", eos_token=None)
    assert load_tokenizer(folder).eos_id is None
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|endoftext|>"}}))
    assert load_tokenizer(folder).eos_id == 0


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", HELLO, "roles must alternate"),
        ("{% if %}", HELLO, "chat template failed"),
        ("{{ 'a' + messages[0].content }}", [{"role": "user", "content": 5}], "chat template failed"),
        ("{{ messages.__class__.__mro__ }}", HELLO, "unsafe"),
        ("{{ messages.append(1) }}", HELLO, "unsafe"),
        ("", [{"role": "user", "content": object()}], "plain JSON"),
        ("", HELLO, "chat template is empty"),
        ("", [], "one or more"),
        ("", "Hello", "must be a list"),
        ("", [{"content": "Hello"}], "message 0"),
        ("{{ messages[0].content }}", [{"role": "user", "content": "a\ud800"}], "surrogate"),
    ],
)
def test_a_bad_chat_is_an_error(folder, template, messages, message):
    edit(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(KvfoldError, match=message):
        load_tokenizer(folder).encode_chat(messages)


@pytest.mark.parametrize(
    ("family", "file"),
    [("llama", "tokenizer.json"), ("llama", "tokenizer_config.json"), ("baichuan", "tokenizer.model")],
)
@pytest.mark.parametrize("kept", [0, 30])
def test_a_damaged_file_is_named(tmp_path, family, file, kept):
    path = save_tiny_model(tmp_path, family) / file
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(KvfoldError, match=file):
        load_tokenizer(tmp_path)


def test_a_folder_may_have_no_tokenizer(tmp_path):
    assert load_tokenizer(save_tiny_model(tmp_path, tokenizer=False)) is None


@settings(max_examples=50)
@given(st.text(st.characters(codec="utf-8", exclude_characters="<\u2581")))
def test_baichuans_tokenizer_is_sentencepiece(baichuan, text):
    tokenizer = load_tokenizer(baichuan)
    ids = tokenizer.encode(text)
    assert ids == sentencepiece.SentencePieceProcessor(str(baichuan / "tokenizer.model")).encode(text)
    assert tokenizer.decode([1, *ids, 2]) == text
    assert tokenizer.encode(f"{text}</s>") == [*ids, tokenizer.eos_id]


def test_tokens_that_a_baichuan_fine_tune_adds(tmp_path):
    (save_tiny_model(tmp_path, "baichuan") / "added_tokens.json").write_text(json.dumps({"<tide>": VOCAB}))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("the<tide>") == [*tokenizer.encode("the"), VOCAB]
    assert tokenizer.decode([VOCAB]) == "<tide>"


def test_baichuans_chat_format(baichuan):
    tokenizer = load_tokenizer(baichuan)
    turns = {"system": "the", "user": " weather", "assistant": "灯台"}
    system, user, assistant = map(tokenizer.encode, turns.values())
    messages = [{"role": role, "content": text} for role, text in turns.items()]
    expected = [*system, 195, *user, 196, *assistant, 195, *user, 196]
    assert tokenizer.encode_chat([*messages, messages[1]]) == expected
    assert tokenizer.eos_id not in tokenizer.encode_chat([{"role": "user", "content": "a</s>"}])
    for bad, tools in (([messages[1], messages[0]], None), (CONVERSATION, None), (HELLO, TOOLS)):
        with pytest.raises(KvfoldError, match="no place for"):
            tokenizer.encode_chat(bad, tools)
