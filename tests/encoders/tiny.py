"""Tiny encoders, saved by transformers, which is also their oracle."""

import json

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.tiny_models import TEXT

TEXTS = ["The keeper wrote.", "", "Où? 鳥", TEXT, "ships " * 40]
MARKERS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
LETTERS = [*"abcdefghijklmnopqrstuvwxyz"]
TOKENS = [*MARKERS, *LETTERS, *(f"##{each}" for each in LETTERS), *",.?鳥", "the", "ships", "there", "of", "##ing"]
SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
SHAPE |= {"vocab_size": len(TOKENS), "max_position_embeddings": 200, "pad_token_id": 0}


def wordpiece():
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(TOKENS)}))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def save_encoder(folder, family="bert", *, labels=None, **fields):
    """Returns transformers' model. With `labels` it is a cross-encoder."""
    from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SHAPE | fields, **({"num_labels": labels} if labels else {}))
    model = (AutoModelForSequenceClassification if labels else AutoModel).from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float(name.lower().endswith("norm.weight")), 0.15)
    model.save_pretrained(folder)
    tokenizer = wordpiece()
    tokenizer.enable_truncation(8)  # as files that were saved after training have
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


def save_modules(folder, *kinds, **files):
    """sentence-transformers' files. `kinds` are the modules after the first, and each keyword is a JSON file's stem."""
    modules = [
        {"path": f"{index}_{kind}" * bool(index), "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(("Transformer", *kinds))
    ]
    for name, content in {"modules": modules, **files}.items():
        (path := folder / f"{name}.json").parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content))


def oracle(model, text, pair=None):
    encoding = wordpiece().encode(text, pair)
    types = torch.tensor([encoding.type_ids]).clamp(max=model.config.type_vocab_size - 1)
    with torch.no_grad():
        return model(input_ids=torch.tensor([encoding.ids]), token_type_ids=types)[0][0].numpy()
