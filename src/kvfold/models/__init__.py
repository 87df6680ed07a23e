"""Models: their specs, checkpoints and tokenizers, and the one decoder that runs every family."""

from kvfold.models.compute.decoder import Decoder
from kvfold.models.compute.matrix import Matrix, pack_matrix
from kvfold.models.compute.model import Model
from kvfold.models.compute.spec import ModelSpec, weight_bytes
from kvfold.models.families import FAMILIES
from kvfold.models.files.builder import build_model, requantize
from kvfold.models.files.converted import open_converted, save_converted
from kvfold.models.files.interface import ModelFiles
from kvfold.models.files.loader import load_model, open_files, read_spec
from kvfold.models.files.spec import parse_spec
from kvfold.models.files.tokenizer import load_tokenizer
from kvfold.models.progress import Progress
from kvfold.models.text.tokenizer import Tokenizer

__all__ = [
    "FAMILIES",
    "Decoder",
    "Matrix",
    "Model",
    "ModelFiles",
    "ModelSpec",
    "Progress",
    "Tokenizer",
    "build_model",
    "load_model",
    "load_tokenizer",
    "open_converted",
    "open_files",
    "pack_matrix",
    "parse_spec",
    "read_spec",
    "requantize",
    "save_converted",
    "weight_bytes",
]
