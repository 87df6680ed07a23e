import base64
import json
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from kvfold import LLM, KvfoldError
from kvfold.chat.request import Chat
from kvfold.kernels import get_backend
from kvfold.models import open_files
from kvfold.models.files import ollama
from kvfold.models.files.gguf.projector import find_tower
from kvfold.models.files.tower import TowerPlan
from kvfold.models.files.tower_names import renamed
from tests.engine.helpers import bit_exact, finish, submit
from tests.models.gguf.writing import save_tiny_gguf, write
from tests.models.stores import pulled
from tests.tiny_models import CHAT_TEMPLATE, TEXT, save_tiny_model
from tests.vision.tiny import CASES, MARKERS, asking, picture

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:`past_key_values` is deprecated")

FIRST, SECOND, TWIN = picture(0), picture(1, (40, 100)), picture(2)
TWO = asking("Look. ", FIRST, TEXT, SECOND, "Which?")
GREEDY = {"max_tokens": 6, "temperature": 0, "logprobs": 1, "ignore_eos": True}
every_case = pytest.mark.parametrize("case", CASES)


def exact(folder, **options):
    return LLM(folder, weights="f32", kv="f16", threads=1, **options)


def prompt_of(llm, messages):
    return llm.engine.chats.prompt(Chat(messages=messages))


def logits(llm, messages):
    return torch.cat(list(llm.engine.stream_logits(prompt_of(llm, messages))))


@every_case
def test_two_images_and_text_have_transformers_logits(seeing, case):
    folder, oracle = seeing(case)
    with exact(folder, step_tokens=50) as llm:
        ids, found = prompt_of(llm, TWO).token_ids, logits(llm, TWO)
    torch.testing.assert_close(found, oracle(ids, [FIRST, SECOND]), atol=5e-3, rtol=0)
    assert (found[-1] - oracle(ids, [TWIN, SECOND])[-1]).abs().max() > 0.02


@bit_exact
@every_case
def test_an_answer_has_the_same_bits_in_any_steps_and_in_a_crowd(seeing, case):
    folder, chats = seeing(case)[0], [TWO, asking(TEXT), asking(TWIN, "What?"), asking(TEXT, FIRST)]
    with LLM(folder, threads=1, step_tokens=1024, prefix_cache=False, speculate=None) as llm:
        expected = [llm.chat(each, **GREEDY).logprobs for each in chats]
    with LLM(folder, threads=1, step_tokens=20) as llm, ThreadPoolExecutor(4) as threads:
        assert [*threads.map(lambda each: llm.chat(each, **GREEDY).logprobs, chats * 2)] == expected * 2
        llm.engine.scheduler.check()


@bit_exact
@every_case
def test_the_tower_does_not_run_for_a_second_question_even_after_a_restart(seeing, case, tmp_path):
    folder, second = seeing(case)[0], asking("See ", FIRST, "Why?")
    with LLM(folder, threads=1, prefix_cache=False) as llm:
        expected = llm.chat(second, **GREEDY).logprobs
    with LLM(folder, threads=1, kv_dir=tmp_path) as llm:
        llm.chat(asking("See ", FIRST, "What?"), **GREEDY)
        runs = llm.engine.vision.runs
        assert (llm.chat(second, **GREEDY).logprobs, llm.engine.vision.runs) == (expected, runs)
    with LLM(folder, threads=1, kv_dir=tmp_path) as llm:
        reply = llm.chat(second, **GREEDY)
        assert (reply.logprobs, llm.engine.vision.weight_bytes, reply.cached_tokens >= 64) == (expected, 0, True)
        llm.chat(second, cache_salt="another", **GREEDY)
        assert llm.engine.vision.runs == runs


def test_the_file_of_an_images_rows(seeing, tmp_path):
    with LLM(seeing("gemma3")[0], threads=1, kv_dir=tmp_path) as llm:
        llm.chat(asking(FIRST), max_tokens=1)
        (rows,) = llm.engine.vision._kept.values()
    (path,), data = tmp_path.glob("*/*.image"), rows.astype("<f4").tobytes()
    header = struct.pack("<4sIQI", b"KVFP", 1, 81 * 64 * 4, zlib.crc32(data))
    assert path.read_bytes() == header + bytes.fromhex(path.stem) + b".image" + data


@every_case
def test_two_images_of_one_size_share_no_page_from_their_first_token_on(seeing, case):
    with LLM(seeing(case)[0], threads=1) as llm:
        prompts = [prompt_of(llm, asking(TEXT, each, TEXT)) for each in (FIRST, TWIN)]
        requests = [llm.engine.request(each, {}, listener=print) for each in prompts]
    assert prompts[0].token_ids == prompts[1].token_ids
    shared = requests[0].cache.names.common_pages(requests[1].cache.names, 99)
    assert 0 < shared == prompts[0].images.spans[0].start // 64


def test_a_template_that_knows_no_images_gives_the_same_prompt(seeing, tmp_path):
    folder = shutil.copytree(seeing("qwen3_5")[0], tmp_path / "copy")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    assert prompt_of(exact(folder), TWO).token_ids == prompt_of(exact(seeing("qwen3_5")[0]), TWO).token_ids


def test_a_template_that_takes_only_parts(seeing, tmp_path):
    folder = shutil.copytree(seeing("smolvlm")[0], tmp_path / "copy")
    source = "{% for m in messages %}{% for p in m.content %}{{ p.text if p.type == 'text' }}{% endfor %};{% endfor %}"
    (folder / "chat_template.jinja").write_text(source)
    assert exact(folder).tokenizer.render_chat([{"role": "user", "content": "Hi"}]) == "Hi;"


def test_a_placeholder_in_a_message_stays_text(seeing):
    llm = exact(seeing("qwen3_5")[0])
    prompt = prompt_of(llm, asking("<|image_pad|>", FIRST, "<|image_pad|>"))
    (span,) = prompt.images.spans
    assert prompt.token_ids.count(llm.tokenizer.find("<|image_pad|>")) == span.end - span.start


def test_a_tools_image_comes_in_a_turn_after_its_result(seeing):
    llm, call = exact(seeing("gemma3")[0]), {"id": "1", "function": {"name": "look", "arguments": {}}}
    result = {"role": "tool", "tool_call_id": "1", "content": asking("Here.", FIRST)[0]["content"]}
    prompt = prompt_of(llm, [*asking("Look."), {"role": "assistant", "tool_calls": [call]}, result])
    assert "Here.\n[The image follows.]" in llm.tokenizer.decode(prompt.token_ids[: prompt.images.spans[0].start])


def test_every_way_to_give_an_image(seeing, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FIRST)
    url = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(FIRST).decode()}"}}
    llm, chats = (
        exact(seeing("gemma3")[0]),
        [asking(path), asking(Image.open(path)), [{"role": "user", "content": [url]}]],
    )
    assert all(torch.equal(logits(llm, each), logits(llm, asking(FIRST))) for each in chats)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "user", "content": [{"type": "image", "image": "/etc/passwd"}]}], "pathlib.Path"),
        (asking(FIRST[:200]), "damaged or cut off"),
        (asking(b"BM a bitmap"), "a PNG, a JPEG"),
        (asking(*[FIRST] * 101), "101 images; the limit is 100"),
        (asking(picture(0, (402, 2))), "200 times the other"),
        ([asking(FIRST)[0] | {"role": "system"}], "only in a user's message"),
    ],
    ids=range(6),
)
def test_what_is_wrong_with_an_image_is_named(seeing, messages, cause):
    with pytest.raises(KvfoldError, match=cause):
        exact(seeing("qwen3_5")[0]).chat(messages)


def test_a_fault_in_the_tower_fails_only_the_request_with_the_image(seeing, monkeypatch):
    llm = exact(seeing("qwen3_5")[0])
    monkeypatch.setattr(TowerPlan, "load", lambda *_: 1 / 0)
    (_, text), (_, image) = (submit(llm, prompt_of(llm, each), max_tokens=4) for each in (asking("Hi"), asking(FIRST)))
    finish(llm)
    assert (len(text[-1].completion.token_ids), type(image[-1])) == (4, ZeroDivisionError)


def test_a_large_gemma_4_from_a_gguf_attends_both_ways(seeing):
    files = open_files(seeing("gemma4")[0]).tower()
    configs = ({"hidden_size": 64, "hidden_size_per_layer_input": width} for width in (0, 8))
    assert [TowerPlan(files, each, None).spec.sight.both_ways for each in configs] == ["in windows", None]


def test_a_model_with_no_tower_says_so(tmp_path):
    with pytest.raises(KvfoldError, match="reads only text"):
        exact(save_tiny_model(tmp_path)).chat(asking(FIRST))


def as_gguf(folder, case):
    """The keys and the tensors of a checkpoint's tower, as llama.cpp's converter writes them."""
    tensors = {name: x.numpy() for name, x in renamed(load_file(folder / "model.safetensors")).items()}
    tensors = {name: x.reshape(x.shape or 1) for name, x in tensors.items()}
    kernel = tensors[name := "v.patch_embd.weight"]
    if case == "gemma3":
        tensors["mm.soft_emb_norm.weight"] = tensors["mm.soft_emb_norm.weight"] + 1
    elif case == "gemma4":
        tensors[name] = kernel.reshape(32, 4, 4, 3).transpose(0, 3, 1, 2).copy()
    elif case == "qwen3_5":
        tensors |= {name: kernel[:, :, 0].copy(), f"{name}.1": kernel[:, :, 1].copy()}
    keys = {"embedding_length": 32, "attention.head_count": 2, "block_count": 2, "patch_size": 4, "projection_dim": 64}
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    keys |= {"projector.scale_factor": 2, "image_mean": processor["image_mean"], "image_std": processor["image_std"]}
    return keys | ({"preproc_image_size": 148, "image_size": 74} if case == "smolvlm" else {}), tensors


@pytest.mark.parametrize(
    ("case", "architecture", "kind"),
    [
        ("smolvlm", "llama", "idefics3"),
        ("gemma3", "gemma3", "gemma3"),
        ("gemma4", "gemma4", "gemma4v"),
        ("qwen3_5", "qwen35", "qwen3vl_merger"),
    ],
)
@pytest.mark.parametrize("inside", [False, True], ids=["mmproj", "ollama"])
def test_a_ggufs_tower_computes_what_its_checkpoints_does(seeing, tmp_path, case, architecture, kind, inside):
    folder, metadata = seeing(case)[0], {"general.architecture": architecture, f"{architecture}.embedding_length": 64}
    metadata["tokenizer.ggml.tokens"] = MARKERS
    keys, tensors = as_gguf(folder, case)
    if case == "gemma4":  # a GGUF's has the usual 280 tokens
        tensors["v.position_embd.weight"] = np.pad(tensors["v.position_embd.weight"], [(0, 0), (0, 600), (0, 0)])
    if case == "gemma3":  # as the first converters had them
        tensors = {
            name.replace("_up", "_was").replace("_down", "_up").replace("_was", "_down"): x
            for name, x in tensors.items()
        }
    prefix, own = architecture if inside else "clip", {"token_embd.weight": np.ones((2, 64), np.float32)}
    stated = {f"{prefix}.vision.{key}": value for key, value in keys.items()}
    path = write(tmp_path / "model.gguf", architecture, stated if inside else {}, own | tensors if inside else own)
    if not inside:
        write(tmp_path / "mmproj-F32.gguf", "clip", stated | {"clip.projector_type": kind}, tensors)
    pixels = np.random.default_rng(0).integers(256, size=(72, 72, 3), dtype=np.uint8)
    both = find_tower(path, metadata, None), open_files(folder).tower()
    found, expected = (TowerPlan(each, {"hidden_size": 64}, "f32").load(get_backend())(pixels) for each in both)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_gguf_finds_its_own_projector(seeing, tmp_path, monkeypatch):
    keys, tensors = as_gguf(seeing("smolvlm")[0], "smolvlm")
    stated = {f"clip.vision.{key}": value for key, value in keys.items()} | {"clip.projector_type": "idefics3"}
    tokens = open_files(save_tiny_gguf(tmp_path / "model.gguf"))._metadata["tokenizer.ggml.tokens"]
    metadata = {"general.name": "Mine", "tokenizer.ggml.tokens": [*tokens[:-1], MARKERS[1]]}
    path = save_tiny_gguf(tmp_path / "model.gguf", gguf.GGMLQuantizationType.Q8_0, metadata=metadata)
    for name in ("Other", "Third"):
        write(tmp_path / f"mmproj-{name}.gguf", "clip", stated | {"general.name": name}, tensors)
    with pytest.raises(KvfoldError, match=r"any of mmproj-Other\.gguf, mmproj-Third\.gguf could be"):
        LLM(path, threads=1).chat(asking(FIRST))
    own = write(tmp_path / "model.mmproj.gguf", "clip", stated | {"general.name": "Mine"}, tensors)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    monkeypatch.setattr(ollama, "STORES", ())
    pulled(tmp_path, "registry.ollama.ai/library/eyes/latest", model=path.read_bytes(), projector=own.read_bytes())
    replies = [LLM(each, threads=1).chat(asking(FIRST), **GREEDY) for each in (path, "ollama:eyes")]
    assert replies[0].prompt_tokens == replies[1].prompt_tokens > 5 * 81
    assert replies[0].logprobs[0] == replies[1].logprobs[0]
