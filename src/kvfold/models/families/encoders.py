"""The families of text encoders: BERT, which RoBERTa and XLM-R follow, and NomicBERT."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from kvfold.kernels.instructions import Function
from kvfold.models.compute.blocks import Mlp
from kvfold.models.compute.blocks.encoder import LayerNorm, SpanAttention, UngatedMlp
from kvfold.models.compute.encoder_spec import EncoderSpec
from kvfold.models.compute.rope import read_rope
from kvfold.models.config import Config
from kvfold.models.families.common import MAX_WIDTH, layer_count

_MOST_POSITIONS = 1 << 17
_FUNCTIONS: Mapping[str, Function] = {
    "gelu": "gelu_erf",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "silu": "silu",
}
# The names that NomicBERT's published configs have for transformers' fields.
_NOMIC_FIELDS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
    "max_position_embeddings": "max_trained_positions",
    "rope_theta": "rotary_emb_base",
}
_NOMIC_ONLY = {
    "activation_function": "swiglu",
    "hidden_act": "silu",
    "rotary_emb_fraction": 1,
    "moe_every_n_layers": 0,
    "rotary_emb_scale_base": None,
    **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), False),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
}


def read_bert(config: Config) -> EncoderSpec:
    config.choice("position_embedding_type", "absolute")
    config.choice("is_decoder", False)
    is_bert, (heads, head_dim) = config.fields["model_type"] == "bert", _heads(config)
    qkv = tuple(f"attention.self.{part}" for part in ("query", "key", "value"))
    attention = SpanAttention(heads=heads, head_dim=head_dim, qkv=qkv, out="attention.output.dense", bias=True)
    width, function = config.size("intermediate_size", most=MAX_WIDTH), config.choice("hidden_act", *_FUNCTIONS)
    mlp = UngatedMlp(width=width, function=_FUNCTIONS[function], up="intermediate.dense", down="output.dense")
    first = 0 if is_bert else config.size("pad_token_id", 1, least=0) + 1
    return EncoderSpec(
        family=config.fields["model_type"],
        vocab=config.size("vocab_size"),
        hidden=heads * head_dim,
        max_context=config.size("max_position_embeddings", least=first + 1, most=_MOST_POSITIONS) - first,
        types=config.size("type_vocab_size", 2),
        first_position=first,
        embedding_norm=_norm(config, "embeddings.LayerNorm"),
        layers=layer_count(config),
        prefix="encoder.layer.{}.",
        blocks=((attention, _norm(config, "attention.output.LayerNorm")), (mlp, _norm(config, "output.LayerNorm"))),
        classifier=_classifier(
            config, ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
        ),
    )


def read_nomic_bert(config: Config) -> EncoderSpec:
    """Only the context that it was trained on is offered, since its RoPE would have to change beyond that."""
    for name, value in _NOMIC_ONLY.items():
        config.choice(name, value)
    if _classifies(config):
        raise config.error("architectures", "kvfold runs NomicBERT only for embeddings")
    renamed = {ours: config.fields[theirs] for ours, theirs in _NOMIC_FIELDS.items() if config.has(theirs)}
    if (rope := config.section("rope_parameters").fields).get("rope_type") == "dynamic":
        renamed["rope_parameters"] = {"rope_type": "default", "rope_theta": rope.get("rope_theta")}
        renamed.setdefault("max_position_embeddings", 2048)
    config = replace(config, fields={"rope_theta": 1000, **config.fields, **renamed})
    heads, head_dim = _heads(config)
    attention = SpanAttention(
        heads=heads,
        head_dim=head_dim,
        qkv=("attn.Wqkv",),
        out="attn.out_proj",
        bias=False,
        rope=read_rope(config, head_dim),
    )
    mlp = Mlp(width=config.size("intermediate_size", most=MAX_WIDTH), gate_up=("fc12", "fc11"), down="fc2")
    return EncoderSpec(
        family="nomic_bert",
        vocab=config.size("vocab_size"),
        hidden=heads * head_dim,
        max_context=config.size("max_position_embeddings", 2048, most=_MOST_POSITIONS),
        types=config.size("type_vocab_size", 2),
        first_position=None,
        embedding_norm=_norm(config, "emb_ln"),
        layers=layer_count(config),
        prefix="encoder.layers.{}.",
        blocks=((attention, _norm(config, "norm1")), (mlp, _norm(config, "norm2"))),
    )


ENCODERS: Mapping[str, Callable[[Config], EncoderSpec]] = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), read_bert),
    "nomic_bert": read_nomic_bert,
}


def _heads(config: Config) -> tuple[int, int]:
    hidden, heads = config.size("hidden_size", most=MAX_WIDTH), config.size("num_attention_heads")
    if hidden % heads:
        raise config.error("num_attention_heads", f"it must divide hidden_size, which is {hidden}")
    return heads, hidden // heads


def _norm(config: Config, module: str) -> LayerNorm:
    return LayerNorm(module, config.number("layer_norm_eps", 1e-12))


def _classifies(config: Config) -> bool:
    return "ForSequenceClassification" in str(config.fields.get("architectures"))


def _classifier(config: Config, modules: tuple[str, str]) -> tuple[tuple[str, int], ...]:
    if not _classifies(config):
        return ()
    if (labels := len(config.section("id2label").fields) or config.size("num_labels", 2)) > 2:
        raise config.error("id2label", "a reranker has one label or two")
    return (modules[0], config.size("hidden_size")), (modules[1], labels)
