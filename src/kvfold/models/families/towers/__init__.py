"""The families of vision towers. Each turns a checkpoint's config, and its image processor's, into a `TowerSpec`."""

from collections.abc import Callable, Mapping

from kvfold.models.compute.tower_spec import TowerSpec
from kvfold.models.config import Config
from kvfold.models.families.towers import gemma4, qwen3_5, siglip

# By the outer model_type. Each takes the text model's config last.
TOWERS: Mapping[str, Callable[[Config, Config, Config], TowerSpec]] = {
    "idefics3": siglip.read_smolvlm,
    "smolvlm": siglip.read_smolvlm,
    "gemma3": siglip.read_gemma3,
    "gemma4": gemma4.read,
    "qwen3_5": qwen3_5.read,
    "qwen3_5_moe": qwen3_5.read,
}
# By the text model's family: the most tokens that attend to each other both ways, and so must be in one step.
LONGEST_SPANS = {"gemma3_text": siglip.GEMMA3_TOKENS, "gemma4_text": gemma4.MOST_TOKENS}
