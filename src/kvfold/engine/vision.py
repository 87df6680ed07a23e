"""An engine's eyes: it lays images out in a prompt, and gives their rows when a step needs them."""

import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextvars import copy_context
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import torch

from kvfold.cache.disk import DiskStore
from kvfold.engine.image_spans import ImageSpan, ImageSpans
from kvfold.errors import KvfoldError
from kvfold.forks import fork_safe_lock
from kvfold.images import Image
from kvfold.models import Model, ModelFiles, Tokenizer
from kvfold.models.compute.decoder import Floats
from kvfold.models.compute.matrix import Matrix
from kvfold.models.compute.tower import Tower
from kvfold.models.compute.tower_spec import Size, TowerSpec, View
from kvfold.models.files.tower import TowerPlan
from kvfold.models.text.control import Rendered

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

KEPT_BYTES = 32 << 20  # of the latest views' rows
_KEPT_SIZES = 4096


class Vision:
    """Nothing is opened until the first image comes, and the tower is not loaded until a view has to be computed.

    A prompt is picked up at the start of a page, which is often inside its last image. So a view's rows are kept too.
    `rows` is for the thread that is stepping the engine, and the rest for any.
    """

    def __init__(self, open_files: Callable[[], ModelFiles], model: Model, weights: str | None) -> None:
        self._open, self._model, self._weights = open_files, model, weights
        self._context = copy_context()  # which says whether files may be downloaded
        self._lock = fork_safe_lock()
        self._plan: TowerPlan | None = None
        self._tower: Tower | None = None
        self._sizes: dict[bytes, Size] = {}  # of images that are known to decode
        self._kept: OrderedDict[bytes, Floats] = OrderedDict()
        self._scaled: tuple[object, Picture] | None = None  # the picture that an image's tiles are cut from
        self.runs = 0

    @property
    def spec(self) -> TowerSpec:
        return self._planned().spec

    @property
    def weight_bytes(self) -> int:
        tensors = () if self._tower is None else self._tower.weights.tensors.values()
        return sum(each.nbytes for each in tensors if isinstance(each, Matrix | torch.Tensor))

    def place(
        self, rendered: Rendered, mark: str, frame: tuple[str, str], images: Sequence[Image], tokenizer: Tokenizer
    ) -> tuple[list[int], ImageSpans]:
        """The ids of a prompt in which each `mark` stands for the next image, in its `frame`."""
        plan, texts = self._planned(), rendered.split(mark)
        if len(texts) != len(images) + 1:
            raise KvfoldError(f"the model's chat template shows {len(texts) - 1} of the chat's {len(images)} images")
        pieces: list[Rendered | tuple[Image, View]] = [texts[0]]
        for image, text in zip(images, texts[1:], strict=True):
            layout = [frame[0], *plan.spec.layout(*self._size(image)), frame[1]]
            pieces += [*(Rendered(each, each) if isinstance(each, str) else (image, each) for each in layout), text]
        token = tokenizer.find(plan.spec.token)
        token = token if token is not None and token < self._model.spec.vocab else 0  # some GGUFs leave it out
        ids: list[int] = []
        spans = []
        for is_text, run in groupby(pieces, lambda piece: isinstance(piece, Rendered)):
            if is_text:
                ids += tokenizer.encode_masked(Rendered.joined([each for each in run if isinstance(each, Rendered)]))
                continue
            for image, view in (each for each in run if not isinstance(each, Rendered)):
                digest = hashlib.sha256(image.digest + f"{tuple(view)} {plan.fingerprint}".encode()).digest()
                rows, columns = plan.spec.grid(view)
                spans.append(
                    ImageSpan(start=len(ids), rows=rows, columns=columns, image=image, view=view, digest=digest)
                )
                ids += [token] * (rows * columns)
        return ids, ImageSpans(tuple(spans), plan.spec.sight)

    def rows(self, span: ImageSpan, name: bytes, store: DiskStore | None) -> Floats:
        """[tokens, hidden], which are kept under `name`."""
        if (rows := self._kept.pop(name, None)) is None:
            rows = np.empty((span.end - span.start, self._model.spec.hidden), "<f4")
            data = torch.from_numpy(rows.reshape(-1).view(np.uint8))
            if store is None or not store.read(name, data):
                rows[:] = self._encode(span)
            if store is not None:
                store.keep(name, data, time.time_ns())
        self._kept[name] = rows
        while len(self._kept) > 1 and sum(each.nbytes for each in self._kept.values()) > KEPT_BYTES:
            self._kept.popitem(last=False)
        return rows

    def _planned(self) -> TowerPlan:
        with self._lock:
            if self._plan is None:
                if (files := self._context.run(lambda: self._open().tower())) is None:
                    raise KvfoldError("this model reads only text, or its files lack the tower that reads images")
                plan = TowerPlan(files, self._model.config, self._weights)
                _, self._plan = plan.fingerprint, plan
            return self._plan

    def _size(self, image: Image) -> Size:
        """It is decoded when it is first seen, so that damage is refused with its request."""
        if (size := self._sizes.get(image.digest)) is None:
            if len(self._sizes) >= _KEPT_SIZES:
                self._sizes = {}
            size = self._sizes[image.digest] = image.decode().size
        return size

    def _encode(self, span: ImageSpan) -> Floats:
        plan, (sizes, box) = self._planned(), span.view
        if self._tower is None:
            self._tower = plan.load(self._model.backend)
        scaled, self._scaled, shared = self._scaled, None, sizes if box else sizes[:-1]
        if scaled is not None and scaled[0] == (span.image, shared):
            picture, sizes = scaled[1], sizes[len(shared) :]
        else:
            picture = span.image.decode()
        for size in sizes:
            picture = picture.resize(size, plan.spec.pixels.resample)
        if box is not None:
            self._scaled, picture = ((span.image, shared), picture), picture.crop(box)
        self.runs += 1
        return self._tower(np.asarray(picture))
