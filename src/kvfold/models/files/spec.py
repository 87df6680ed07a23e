"""From a config to a spec, which also records how the weights were saved."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvfold.models.compute.spec import ModelSpec
from kvfold.models.config import Config
from kvfold.models.families import family_of
from kvfold.models.files.converted import saved_format
from kvfold.models.multimodal import text_config


def parse_spec(fields: Mapping[str, Any]) -> ModelSpec:
    """The spec for the contents of a config.json, or of a transformers config's `to_dict()`."""
    config = Config(text_config(fields))
    read, saved_weights = family_of(config), saved_format(config)
    return replace(read(config), saved_weights=saved_weights)
