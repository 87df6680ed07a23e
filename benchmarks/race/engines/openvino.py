"""OpenVINO GenAI's paged-attention pipeline, which `LLMPipeline` wraps. Stepping it lets a sequence outlive a run."""

from itertools import count
from pathlib import Path
from time import perf_counter

import numpy as np
import openvino
import openvino_genai

from benchmarks.race.engines import Prompts


class OpenVino:
    version = f"openvino-genai {openvino_genai.__version__.split('-')[0]}"

    def __init__(self, model: Path, *, cache: str, threads: int) -> None:
        if cache == "16-bit":  # it refuses bf16 on a CPU that lacks the instructions
            cache = "bf16" if "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES") else "f16"
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = 1024  # as fast as any larger chunk, and a little faster than the default
        scheduler.cache_size = 1  # GB, taken now, so that no timed step has to grow it
        properties = {"KV_CACHE_PRECISION": cache, "INFERENCE_NUM_THREADS": threads}
        self.pipeline = openvino_genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
        self.request_ids = count()
        self.handles: list[openvino_genai.GenerationHandle] = []

    def prefill(self, prompts: Prompts, room: int) -> float:
        for handle in self.handles:
            handle.cancel()
        while self.pipeline.has_non_finished_requests():
            self.pipeline.step()
        settings = openvino_genai.GenerationConfig(max_new_tokens=room + 2, ignore_eos=True, do_sample=False)
        tensors = [openvino.Tensor(np.array([prompt])) for prompt in prompts]
        start = perf_counter()
        self.handles = [self.pipeline.add_request(next(self.request_ids), ids, settings) for ids in tensors]
        while not all(handle.can_read() for handle in self.handles):
            self.pipeline.step()
        return perf_counter() - start

    def decode(self, steps: int) -> float:
        self._read()
        start = perf_counter()
        for _ in range(steps):
            self.pipeline.step()
        seconds = perf_counter() - start
        if (made := self._read()) != steps * len(self.handles):
            raise SystemExit(f"OpenVINO made {made} tokens in {steps} steps of {len(self.handles)} sequences")
        return seconds

    def _read(self) -> int:
        """Take the tokens that are waiting, and count them."""
        made = 0
        for handle in self.handles:
            while handle.can_read():
                made += sum(len(output.generated_ids) for output in handle.read().values())
        return made
