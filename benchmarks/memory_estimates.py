"""The plan's estimate of peak memory against the measured peak, on the CPU. Exits with 1 if one is over 20% off."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import MODEL, in_fresh_process, write_json
from benchmarks.planned_runs import TOLERANCE, Case, describe, measure
from benchmarks.random_models import SHAPES, save_random_model

HYBRID, VISION = "qwen3.5-100m", "HuggingFaceTB/SmolVLM-256M-Instruct"
FLOAT32 = {"model.dtype": "float32"}
CASES = {
    "dense": (MODEL, Case(50, 64, 2, FLOAT32)),
    "dense-lora": (MODEL, Case(50, 64, 2, FLOAT32 | {"model.lora": True})),
    "dense-nf4": (MODEL, Case(50, 64, 2, FLOAT32 | {"model.lora": True, "model.quantization": "nf4"})),
    "hybrid": (HYBRID, Case(100, 64, 2, FLOAT32)),
    "vision": (VISION, Case(0, 32, 2, FLOAT32 | {"model.processor_args": {"do_image_splitting": False}})),
}


def pictures() -> list[dict]:
    from PIL import Image

    return [
        {"prompt": "Describe it at length.", "image": Image.effect_noise((512, 512), 8 * each)} for each in range(1, 9)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory_estimates", description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append", help="all by default")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    arguments, results = parser.parse_args(), {}
    for name in arguments.case or CASES:
        model, case = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            if model in SHAPES:
                model = save_random_model(Path(folder), SHAPES[model])
            results[name] = in_fresh_process(measure, model, case, "cpu", pictures() if model == VISION else None)
        print(describe(name, results[name]), flush=True)
        write_json(arguments.json, results)
    sys.exit(any(abs(result["estimate_error"]) > TOLERANCE for result in results.values()))


if __name__ == "__main__":
    main()
