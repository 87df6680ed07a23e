"""Tiny models that read images, saved by transformers, which is also their oracle."""

import io
import json
from functools import cache

import numpy as np
import tokenizers
import torch
from PIL import Image

from tests.tiny_models import save_tiny_tokenizer, tiny_config, tiny_model

MARKERS = ["<image>", "<fake_token_around_image>", "<global-img>", "<start_of_image>", "<end_of_image>"]
MARKERS += [
    "<image_soft_token>",
    "<|image>",
    "<|image|>",
    "<image|>",
    "<|vision_start|>",
    "<|image_pad|>",
    "<|vision_end|>",
]
MARKERS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
SQUARE = TOWER | {"image_size": 72}  # 81 tokens, so that a view crosses a page
GEMMA4 = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
QWEN |= {"out_hidden_size": 64, "num_position_embeddings": 25}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.75, "mrope_section": [3, 2, 1]}
LARGE = {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
HALVES = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.6, 0.4]}
# The outer model_type, its fields, the text model's family and fields, the image processor and its fields, and what
# the template writes for an image.
CASES = {
    "smolvlm": (
        ("idefics3", {"vision_config": SQUARE | {"image_size": 74}, "scale_factor": 2}),
        ("llama", {}),
        ("Idefics3", HALVES | {"size": {"longest_edge": 148}, "max_image_size": {"longest_edge": 74}}),
        ("<image>", "<image>"),
    ),
    "gemma3": (
        ("gemma3", {"vision_config": SQUARE, "mm_tokens_per_image": 81}),
        ("gemma3_text", {"sliding_window": 100}),
        ("Gemma3", HALVES | {"size": {"height": 72, "width": 72}}),
        ("<start_of_image>", "<image_soft_token>"),
    ),
    "gemma4": (
        ("gemma4", {"vision_config": GEMMA4 | {"use_clipped_linears": True}}),
        ("gemma4_text", {}),
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
        ("<|image|>", "<|image|>"),
    ),
    "gemma4, large": (
        ("gemma4", {"vision_config": GEMMA4 | {"standardize": True}}),
        ("gemma4_text", LARGE | {"sliding_window": 100}),
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
        ("<|image|>", "<|image|>"),
    ),
    "qwen3_5": (
        ("qwen3_5", {"vision_config": QWEN}),
        ("qwen3_5_text", {"rope_parameters": ROPE, "head_dim": 16, "partial_rotary_factor": 0.75}),
        ("Qwen2VL", HALVES | {"patch_size": 4, "size": {"shortest_edge": 1024, "longest_edge": 6000}}),
        ("<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>"),
    ),
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'PLACE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture(seed, size=(90, 61), format="PNG"):
    """The bytes of a file of coloured blobs."""
    coarse = Image.fromarray(np.random.default_rng(seed).integers(256, size=(9, 9, 3), dtype=np.uint8))
    coarse.resize(size, Image.Resampling.BICUBIC).save(file := io.BytesIO(), format)
    return file.getvalue()


def asking(*parts):
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each} for each in parts
    ]
    return [{"role": "user", "content": content}]


def save_seeing_model(folder, case):
    """Returns a function from a prompt's ids and its images' files to transformers' logits."""
    import transformers

    from tests.models.test_families import F16Cache

    (wrapper, fields), (family, text_fields), (kind, settings), (placeholder, token) = CASES[case]
    folder.mkdir(exist_ok=True)
    save_tiny_tokenizer(folder, TEMPLATE.replace("PLACE", placeholder))
    tokenizer = tokenizers.Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(path)

    text_fields = (
        text_fields | {"vocab_size": 400} | ({"vocab_size_per_layer_input": 400} if wrapper == "gemma4" else {})
    )
    text, image_id = tiny_config(family, **text_fields), tokenizer.token_to_id(token)
    outer = fields | {
        "text_config": text,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "image_token_id": image_id,
    }
    config = transformers.AutoConfig.for_model(wrapper, **json.loads(json.dumps(outer)))
    torch.manual_seed(0)
    whole = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for name, tensor in whole.state_dict().items():
        if name.endswith(("_min", "_max")):
            tensor.fill_(1.5 if name.endswith("_max") else -1.0)
        else:
            tensor.normal_(float(("norm" in name and name.endswith("weight")) or "std_scale" in name), 0.15)
    alone = tiny_model(family, **text_fields)
    getattr(whole.model, "text_model" if wrapper == "idefics3" else "language_model").load_state_dict(
        alone.model.state_dict()
    )
    whole.lm_head.load_state_dict(alone.lm_head.state_dict())
    whole.save_pretrained(folder)
    (processor := getattr(transformers, f"{kind}ImageProcessorPil")(**settings)).save_pretrained(folder)

    def oracle(ids, files):
        pictures, ids = [Image.open(io.BytesIO(each)) for each in files], torch.tensor([ids])
        inputs = processor([pictures] if wrapper == "idefics3" else pictures, return_tensors="pt")
        inputs = {name: x for name, x in inputs.items() if not name.startswith("num_")}
        if wrapper != "idefics3":
            inputs["token_type_ids" if wrapper == "gemma3" else "mm_token_type_ids"] = (ids == image_id).long()
        with torch.no_grad():
            return whole(input_ids=ids, past_key_values=F16Cache(config=config), **inputs).logits[0]

    return oracle


def seeing_models(tmp_path_factory):
    """A function from a case to its folder and its oracle."""

    @cache
    def get(case):
        return (folder := tmp_path_factory.mktemp("seeing")), save_seeing_model(folder, case)

    return get
