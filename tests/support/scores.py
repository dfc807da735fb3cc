"""A small scores directory, and snapshots that show whether a command changed any file."""

from contextlib import nullcontext

import boxscore
from boxscore.artifacts.tables import read_table
from boxscore.runtime import local_pool
from boxscore.storage import Directory
from support.blocks import build_voc_xml, generate_box, write_images


def run_workers_in_threads(monkeypatch):
    """Start no worker process, so that a stage is quick and sees the patches of the test."""
    monkeypatch.setattr(local_pool, "open_workers", lambda stage, environments: nullcontext(stage))


def write_labelled_images(location, seeds):
    data = write_images(location, seeds)
    for seed in seeds:
        data.write(f"{seed}.xml", build_voc_xml(generate_box(seed)))
    return data


def run_score(run, data="data", out="scores", **settings):
    """Score `data`, and return the counts of new and changed images."""
    scores = boxscore.score(data, run=run.url, out=out, **settings)
    return scores.new, scores.changed


def read_rows(location, table="predictions"):
    return read_table(Directory(location), table).sort_by("image").to_pylist()


def read_files(location):
    directory = Directory(location)
    return {key: directory.read(key) for key in directory.list_files()["path"].to_pylist()}
