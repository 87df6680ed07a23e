"""Size against accuracy, for kvfold's weight formats and for llama.cpp's files of the same model.

python -m benchmarks.weight_sizes TEXT_FILE FOLDER ... [--chart docs/images/weights.svg]

Each folder holds the original as `hf`, and its Q4_K_M.gguf, Q5_K_M.gguf and Q6_K.gguf without a tokenizer.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.accuracy import divergence, exact_logprobs, figure, first_ids, print_row
from kvfold.cli.convert import calibration
from kvfold.conversation.text import read_text
from kvfold.kernels import get_backend
from kvfold.measure.charts import chart
from kvfold.models import load_model, save_converted

THEIRS, OURS = ("Q4_K_M", "Q5_K_M", "Q6_K"), ("int4", "int5", "int6")
Series = dict[str, dict[str, tuple[float, float]]]  # MB and KL, by format


def measure(folder: Path, text: str) -> Series:
    original, backend = folder / "hf", get_backend("cpu")
    ids = first_ids(original, text)
    exact, input_rms = exact_logprobs(original, ids), calibration(str(original), None)

    def point(label: str, model: Path, weights: str | None = None, file: Path | None = None) -> tuple[float, float]:
        kl, top1, held = divergence(model, ids, exact, weights, "f16")
        size = (held if file is None else file.stat().st_size) / 1e6
        print_row([folder.name, label, f"{size:,.1f}", figure(kl), f"{top1:.1%}"])
        return size, kl

    def calibrated(weights: str) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as scratch:
            model, out = (
                load_model(original, backend=backend, weights=weights, input_rms=input_rms),
                Path(scratch, "out"),
            )
            save_converted(out, model.tensors, config=model.config, weights=weights, backend=backend)
            return point(f"{weights}, calibrated", out, file=out / "kvfold.safetensors")

    return {
        "llama.cpp's files": {name: point(name, file := folder / f"{name}.gguf", file=file) for name in THEIRS},
        "kvfold, calibrated": {name: calibrated(name) for name in OURS},
        "kvfold, at load": {name: point(name, original, name) for name in (*OURS, "int8")},
    }


def draw(models: dict[str, Series], path: Path) -> None:
    with chart(path, len(models)) as panels:
        for axes, (title, series) in zip(panels, models.items(), strict=True):
            for (label, points), look in zip(series.items(), ("s-C0", "o-C3", "o:C1"), strict=True):
                axes.plot(*zip(*points.values(), strict=True), look[:2], color=look[2:], label=label)
                for name, place in points.items():
                    axes.annotate(name, place, (5, 3), textcoords="offset points", color=look[2:], fontsize=9)
            axes.set(title=title, xlabel="MB", ylabel="KL from float32 (lower is better)", yscale="log", xmargin=0.12)
            axes.set_yticks(ticks := (0.002, 0.005, 0.01, 0.02, 0.05, 0.1), map(str, ticks))
            axes.minorticks_off()
            axes.legend()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    models = {folder.name: measure(folder, read_text(args.text)) for folder in args.folders}
    if args.chart:
        draw(models, args.chart)


if __name__ == "__main__":
    main()
