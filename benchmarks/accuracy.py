"""Train with no flags on hard datasets and print the metrics: the accuracy table of docs/benchmarks.md.

    python benchmarks/accuracy.py DATA RUNS [CASE ...] [--recipe '{"epochs": 100}']

DATA contains the directories aquarium, road-signs, football and pets; the shapes are generated. Each case
trains in RUNS/CASE, and resumes there if it was interrupted. `--recipe` overrides the small model's recipe,
for an ablation. Only `val` is printed without `--test`, so that no ablation selects on `test`.
"""

import argparse
import json
from pathlib import Path

import boxscore

CASES = {
    "aquarium": ("aquarium", None),
    "road-signs": ("road-signs", None),
    "football": ("football", None),
    "shapes": ("shapes", None),
    "pets": ("pets", None),
    "aquarium-accurate": ("aquarium", "accurate.yaml"),
    "pets-accurate": ("pets", "accurate.yaml"),
}
SHAPES = {"count": 200, "objects": 20, "width": 4000, "height": 3000, "object_size": 20}
METRICS_SQL = """
    SELECT split, s.images, s.map, s.map50, s.mean_iou, train_seconds,
        arg_min(label, c.map50) AS worst_class, min(c.map50) AS worst_map50
    FROM summary s JOIN classes c USING (model, split)
    WHERE model != 'constant' GROUP BY ALL ORDER BY split DESC
"""
METRICS_FORMAT = (
    "{case}, {images} {split}: mAP {map:.3f}, mAP50 {map50:.3f}, mean IoU {mean_iou:.3f}, "
    "lowest AP50 {worst_map50:.3f} ({worst_class}), trained in {train_seconds:.0f} s"
)


def train_case(case, data_directory, runs_directory, recipe):
    """Train the model of `case`, and return its output directory."""
    dataset, pipeline = CASES[case]
    data, output_directory = data_directory / dataset, runs_directory / case
    if dataset == "shapes" and not data.exists():
        boxscore.synth(data := runs_directory / "shapes-data", **SHAPES)
    if pipeline:
        boxscore.train(pipeline, data=data, out=output_directory)
    else:
        presets = {"small": {"like": "mobilenetv2", "recipe": recipe}}
        boxscore.train(data, out=output_directory, models=["small"], presets=presets)
    return output_directory


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--recipe", type=json.loads, default={}, help="recipe fields, as JSON")
    parser.add_argument("--test", action="store_true", help="also print the metrics on `test`")
    arguments = parser.parse_args()
    for case in arguments.cases:
        output_directory = train_case(case, arguments.data, arguments.runs, arguments.recipe)
        for row in boxscore.query(output_directory, METRICS_SQL).to_pylist():
            if row["split"] == "val" or (row["split"] == "test" and arguments.test):
                print(METRICS_FORMAT.format(case=case, **row), flush=True)


if __name__ == "__main__":
    main()
