"""Runs a decoder without the engine."""

import torch

from kvfold.cache.pool import CachePool
from kvfold.cache.table import PageTable, plan
from kvfold.formats.catalog import kv_format
from kvfold.kernels import get_backend
from kvfold.models import Decoder, load_model
from tests.tiny_models import VOCAB

IDS = torch.randint(VOCAB, (300,), generator=torch.Generator().manual_seed(0)).tolist()


def load(folder, weights="f32", **options):
    return load_model(folder, backend=get_backend(), weights=weights, **options)


def new_table(model, kv="f16"):
    return PageTable(CachePool(model.spec.cache_groups, kv_format(kv), model.backend.device))


def next_batches(table, count):
    table.settle()
    table.extend(count)
    return plan([table], [count])


def logits(model, ids=IDS[:70], *, kv="f16", chunk=128, positions=None):
    """float32 [len(ids), vocab]."""
    decoder, table, blocks = Decoder(model, chunk), new_table(model, kv), []
    positions = positions or range(len(ids))
    for start in range(0, len(ids), chunk):
        step = ids[start : start + chunk]
        decoder.forward(step, positions[start : start + chunk], next_batches(table, len(step)))
        blocks.append(decoder.logits(range(len(step))).clone())
    return torch.cat(blocks)


def kl(expected, found):
    """The mean KL divergence between two sets of logits."""
    expected, found = expected.log_softmax(-1), found.log_softmax(-1)
    return (expected.exp() * (expected - found)).sum(-1).mean().item()
