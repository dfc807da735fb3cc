"""Time `query`, `export` and `schema`, and read the exports with the tools that they are for. Linux only.

    python benchmarks/exports.py times [--rows 1000 1000000]
    python benchmarks/exports.py consumers PYTHON [--tools spark label_studio ultralytics]

PYTHON is the interpreter of a separate environment with pyspark (which needs Java 17 or later),
label-studio-sdk and ultralytics. Run `consumers` without network access: Ultralytics sends analytics.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import duckdb
import numpy as np
from timing import time_command

import boxscore
from boxscore.artifacts.execution import open_execution
from boxscore.artifacts.keyed_table import ROWS_PER_FILE, get_file_key
from boxscore.artifacts.schemas import PREDICTIONS
from boxscore.artifacts.tables import conform_table, to_parquet
from boxscore.core.images import compute_content_hash
from boxscore.settings.score import ScoreSettings
from boxscore.storage import Directory

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from support.exports import build_row, store_model_rows, store_promotions  # noqa: E402
from support.finished_run import write_dataset, write_run  # noqa: E402

TOOLS = ("spark", "label_studio", "ultralytics")
DAY_COUNT, SELECTED_COUNT = 100, 1000
ROWS = f"""
    SELECT $model AS model, 'id-' || $model AS model_id, 'cam' || i % 4 || '/' || i || '.jpg' AS image,
           's3://bucket/' || image AS uri, $content_hash AS content_hash, 'ok' AS status, 480 AS width,
           200 AS height, 1 AS orientation, 0.5 AS threshold, random() AS score, now() AS scored_at,
           to_timestamp(1798761600 + i * {DAY_COUNT} * 86400 // $row_count) AS captured_at,
           'unlabelled' AS split,
           [{{'label': 'class' || (i + rank) % 5, 'score': 1 - (rank + random()) / 6,
              'xmin': 200 * random(), 'ymin': 90 * random(), 'xmax': 220 + 200 * random(),
              'ymax': 100 + 90 * random()}} FOR rank IN range(6)] AS detections
    FROM range($start, $end) AS _(i)"""
"""Three of each row's six detections are above the threshold."""


def write_rows(scores, model, start, end, row_count, content_hash):
    for first in range(start, end, ROWS_PER_FILE):
        parameters = {"model": model, "row_count": row_count, "content_hash": content_hash}
        rows = duckdb.sql(ROWS, params=parameters | {"start": first, "end": min(first + ROWS_PER_FILE, end)})
        key = get_file_key(f"predictions/id-{model}", first // ROWS_PER_FILE)
        scores.write(key, to_parquet(conform_table(rows.to_arrow_table(), PREDICTIONS)))


def time_commands(directory, row_count):
    """Print a table row for each command, on `row_count` images of which `SELECTED_COUNT` have a file."""
    write_dataset(directory / "sample", count=1)
    image, data = next(directory.glob("sample/*.jpg")).read_bytes(), Directory(directory / "data")
    for index in range(SELECTED_COUNT):
        data.write(f"cam{index % 4}/{index}.jpg", image)
    scores, content_hash = Directory(directory / "scores"), compute_content_hash(image)
    with open_execution(scores, "score", ScoreSettings(data=data.url, out=scores.url), data, overwrite=False):
        write_rows(scores, "old", 0, row_count, row_count, content_hash)
    shutil.copytree(scores.url, directory / "scores2", copy_function=os.link)

    def report(name, *arguments):
        timing = time_command(sys.executable, "-m", "boxscore", *arguments, cwd=directory, watch_memory=True)
        figures = f"{timing.seconds:.1f} | {timing.cpu_seconds:.1f} | {timing.peak_mb:.0f}"
        print(f"| {name} | {row_count:,} | {figures} |", flush=True)

    export_table = ["export", "scores", "--format", "parquet", "--out", "lake"]
    report("Parquet export, first", *export_table)
    report("Parquet export, nothing changed", *export_table)
    write_rows(scores, "new", row_count - row_count // DAY_COUNT, row_count, row_count, content_hash)
    store_promotions(scores.url, "old", "new")
    report("Parquet export, one day rescored by a promoted model", *export_table)
    assert duckdb.sql(f"SELECT count(*) FROM '{directory}/lake/**/*.parquet'").fetchall() == [
        (3 * row_count,)
    ]
    report("schema", "schema", "scores")
    report(
        "query of `current`",
        "query",
        "scores",
        "SELECT model, count(*), avg(score) FROM current GROUP BY ALL",
    )
    query = "SELECT run, camera, label, count(*) FROM detections GROUP BY ALL"
    report("query of two runs, by slice", "query", "scores*", query, "--slice", r"camera=(cam\d)")
    where = rf"regexp_extract(image, '/(\d+)', 1)::int < {SELECTED_COUNT}"
    for name in ("yolo", "coco", "label_studio"):
        arguments = ["export", "scores", "--format", name, "--where", where, "--out", name]
        report(f"{name} export of {SELECTED_COUNT:,} images", *arguments)
        assert len(os.listdir(directory / name / "images")) == min(SELECTED_COUNT, row_count)


def run_consumer(python, function_name, argument):
    environment = os.environ | {
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    environment |= {"YOLO_CONFIG_DIR": str(Path(argument).parent), "PYSPARK_PYTHON": python}
    script = HERE / "peers/export_consumers.py"
    return json.loads(time_command(python, script, function_name, argument, env=environment).last_line)


def check_spark(python, directory):
    """Compare Spark with `boxscore query`, on files of 0.3.0 beside those of a promoted model."""
    scores = shutil.copytree(HERE.parent / "tests/released/0.3.0/scores", directory / "scores")
    rows = [
        build_row("0.jpg", 1, class_thresholds=[("cat", 0.7)]),
        build_row("new.jpg", 2, class_thresholds=[("dog", 0.7)]),
    ]
    store_model_rows(scores, "new", rows)
    store_promotions(scores, "new")
    boxscore.export(scores, format="parquet", out=directory / "lake")
    boxes = "SELECT model, image, label, score, xmax, outcome{} FROM {} ORDER BY ALL"
    day = ", CAST(CAST(coalesce(captured_at, scored_at) AS date) AS string)"
    current_boxes, exported_day = boxes.format(day, "current_detections"), ", CAST(date AS string)"
    names = boxscore.query(scores, "SHOW TABLES")["name"].to_pylist()
    shared_queries = [
        "SELECT "
        + ", ".join(f"(SELECT count(*) FROM {name}) AS {name}_count" for name in names if name != "history"),
        "SELECT image, model FROM current ORDER BY ALL",
        boxes.format(day, "detections"),
        current_boxes,
    ]
    queries = {query: query for query in shared_queries} | {
        boxes.format(exported_day, "exported_detections"): current_boxes,
        boxes.format(exported_day, f"parquet.`{directory}/lake/detections`"): current_boxes,
        boxes.format(day, f"parquet.`{directory}/lake/detections/*/*.parquet`"): current_boxes,
    }
    ddl = "\n".join(boxscore.schema(location, dialect="spark") for location in (scores, directory / "lake"))
    (directory / "request.json").write_text(json.dumps({"ddl": ddl, "queries": [*queries]}))
    reply = run_consumer(python, "query_spark", directory / "request.json")
    for (spark_query, query), actual in zip(queries.items(), reply["rows"], strict=True):
        expected = [[*row.values()] for row in boxscore.query(scores, query).to_pylist()]
        assert expected and actual == expected, (spark_query, actual, expected)
    print(f"Spark {reply['version']}: {len(queries)} queries return the rows of boxscore query")


def check_importer(python, directory, tool):
    """Compare the boxes that `tool` imports with the detections. Every second image has an EXIF rotation."""
    write_dataset(directory / "data", count=12)
    run = write_run(directory / "data", directory / "run").url
    boxscore.export(run, format={"ultralytics": "yolo"}.get(tool, tool), out=directory / "export")
    actual = sorted(run_consumer(python, f"import_{tool}", directory / "export"))
    query = """SELECT label, greatest(xmin, 0) AS x, greatest(ymin, 0) AS y, least(xmax, width) - x AS w,
                      least(ymax, height) - y AS h FROM current_detections"""
    expected = sorted([*row.values()] for row in boxscore.query(run, query).to_pylist())
    assert [box[0] for box in actual] == [box[0] for box in expected], actual
    np.testing.assert_allclose([box[1:] for box in actual], [box[1:] for box in expected], atol=1e-3)
    print(f"{tool}: {len(actual)} boxes equal the detections")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("times").add_argument("--rows", type=int, nargs="+", default=[1000, 1_000_000])
    consumers = commands.add_parser("consumers")
    consumers.add_argument("python")
    consumers.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    arguments = parser.parse_args()
    if arguments.command == "times":
        print("| command | rows | seconds | CPU seconds | peak MB |\n|---|---|---|---|---|")
    for case in arguments.rows if arguments.command == "times" else arguments.tools:
        with tempfile.TemporaryDirectory() as directory:
            if arguments.command == "times":
                time_commands(Path(directory), case)
            elif case == "spark":
                check_spark(arguments.python, Path(directory))
            else:
                check_importer(arguments.python, Path(directory), case)


if __name__ == "__main__":
    main()
