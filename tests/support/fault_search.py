"""Inject each storage fault into each type of request of a command, and compare with an undisturbed run.

A transient fault hits the first request of every type in one run, which must then succeed. A persistent fault
hits one type of request until the run ends, and one undisturbed rerun must repair the output. Workers run as
threads, so that a case needs no process start and all retries are short.
"""

import hashlib
import io
import json
import random
import re
import uuid
from collections import Counter
from dataclasses import dataclass
from itertools import chain, zip_longest
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import boxscore
from boxscore.artifacts import lease
from boxscore.errors import BoxscoreError
from boxscore.models.network import Network
from boxscore.storage import Directory
from boxscore.training import export
from support.blocks import build_voc_xml, encode_test_image, generate_box, write_images, write_run
from support.in_process_trainer import train_in_process
from support.proxy import ERROR_STATUSES, REPLY_FAULTS, shorten_retries
from support.scores import run_workers_in_threads

TRANSIENT_FAULTS = [*sorted(ERROR_STATUSES.keys() - {"InvalidObjectState"}), "reset", "stall", *REPLY_FAULTS]
_TIMING_FIELDS = re.compile(r"seconds|latency|per_second|speed_up|execution_id")
_TINY_PRESET = {
    "backbone": "mobilenetv3_small_100",
    "cut_after": "blocks.0",
    "head": "regressor",
    "recipe": {"size": 32, "epochs": 2, "batch_size": 8, "frozen_stride": 0, "augment": False},
}


@dataclass(frozen=True)
class FaultCase:
    fault: str
    request_type: str | None = None
    """The type that fails persistently. None makes the first request of every type fail once."""
    skipped_count: int = 0
    """The number of requests of that type that succeed first."""


class FaultSearch:
    """Runs `command` ("train", "score" or "rescore", which continues an output) below the URL `root_url`."""

    def __init__(self, command, root_url, proxy, monkeypatch):
        self._command, self._root, self._proxy = command, Directory(root_url), proxy
        _patch_for_speed(monkeypatch)
        self._prepare_inputs()
        output_directory = self._create_output()
        proxy.requests.clear()
        self._run_command(output_directory)
        self.request_counts = Counter(self._classify_request(*request) for request in proxy.requests)
        self._expected = _read_snapshot(output_directory)

    def list_cases(self):
        """Return the transient cases, then the persistent ones in rounds of one random case per request type.

        The drivers reduce every persistent fault to a denial, an archived object, or an outage in which a
        request does or does not take effect.
        """
        rng, cases_by_type = random.Random(0), []
        for request_type, count in sorted(self.request_counts.items()):
            faults = ["AccessDenied", "reset"]
            faults += {"GET": ["InvalidObjectState"], "PUT": ["reset reply"], "POST": ["reset reply"]}.get(
                request_type.split()[0], []
            )
            cases = [
                FaultCase(fault, request_type, skipped_count)
                for skipped_count in sorted({0, count // 2})
                for fault in faults
            ]
            cases_by_type.append(rng.sample(cases, len(cases)))
        rng.shuffle(cases_by_type)
        persistent_cases = filter(None, chain.from_iterable(zip_longest(*cases_by_type)))
        return [*map(FaultCase, TRANSIENT_FAULTS), *persistent_cases]

    def run_case(self, case):
        """Return the number of injected faults, and a description of each violation."""
        output_directory, counts, injected, violations = self._create_output(), Counter(), [], []

        def select_fault(method, path):
            request_type = self._classify_request(method, path)
            counts[request_type] += 1
            if case.request_type is None:
                is_selected = counts[request_type] == 1
            else:
                is_selected = request_type == case.request_type and counts[request_type] > case.skipped_count
            if is_selected:
                injected.append(request_type)
            return case.fault if is_selected else None

        self._proxy.fault = select_fault
        try:
            with pytest.MonkeyPatch.context() as monkeypatch:
                shorten_retries(
                    monkeypatch,
                    retry_timeout_seconds=30 if case.request_type is None else 0.02,
                    read_timeout_seconds=0.5 if "stall" in case.fault else None,
                )
                self._run_command(output_directory)
        except Exception as error:
            if case.request_type is None or not isinstance(error, (BoxscoreError, OSError)):
                violations.append(f"the disturbed run raised {error!r}")
        finally:
            self._proxy.inject_faults()
        if case.request_type is not None:
            try:
                self._run_command(output_directory)
            except Exception as error:
                violations.append(f"the rerun raised {error!r}")
        actual = _read_snapshot(output_directory)
        keys = sorted(actual.keys() | self._expected.keys())
        violations += [f"{key} differs" for key in keys if actual.get(key) != self._expected.get(key)]
        return len(injected), violations

    def _prepare_inputs(self):
        data = write_images(self._root.get_uri("data"), range(20 if self._command == "train" else 6))
        for index in range(len(data.list_files())):
            data.write(f"{index}.xml", build_voc_xml(generate_box(index)))
        if self._command != "train":
            write_run(self._root.get_uri("run"))
        if self._command == "rescore":
            self._run_command(Directory(self._root.get_uri("earlier")))
            for index in (0, 1, 6, 7):  # two changed images and two new ones
                data.write(f"{index}.png", encode_test_image(generate_box(100 + index)))
                data.write(f"{index}.xml", build_voc_xml(generate_box(100 + index)))
            data.write("2.xml", build_voc_xml(generate_box(200)))

    def _create_output(self):
        output_directory = Directory(self._root.get_uri(f"out-{uuid.uuid4().hex}"))
        for key in self._root.list_files("earlier")["path"].to_pylist():
            output_directory.write(key.removeprefix("earlier/"), self._root.read(key))
        return output_directory

    def _run_command(self, output_directory):
        data_url = self._root.get_uri("data")
        if self._command == "train":
            model = {"models": ["tiny"], "weights": {"tiny": "random"}, "presets": {"tiny": _TINY_PRESET}}
            boxscore.train(data_url, out=output_directory.url, max_error_rate=0, **model)
        else:
            boxscore.score(data_url, run=self._root.get_uri("run"), out=output_directory.url)

    def _classify_request(self, method, path):
        """Return the operation and the key, with indexes and ids replaced by `*`."""
        url = urlsplit(path)
        if prefixes := parse_qs(url.query).get("prefix"):
            method, key = "LIST", prefixes[0]
        else:
            key = unquote(url.path)
        key = key.partition(f"{self._root.url.rpartition('/')[2]}/")[2]
        return f"{method} {re.sub(r'[0-9a-f]{12,}|\b\d+\b', '*', key)}".strip()


def _read_snapshot(directory):
    """Return each result's content by key, without timestamps, durations and the history of executions."""
    snapshot = {}
    for key in directory.list_files()["path"].to_pylist():
        if key.startswith(("_work/", "tensorboard/")):
            continue
        data = directory.read(key)
        if key.startswith(("runs/", "checks/")) or key.endswith((".html", ".yaml")):
            snapshot[key] = bool(data)
        elif key.endswith(".parquet"):
            table = pq.read_table(io.BytesIO(data))
            names = [field.name for field in table.schema if not pa.types.is_timestamp(field.type)]
            snapshot[key] = sorted(repr(_drop_timings(row)) for row in table.select(names).to_pylist())
        elif key.endswith(".json"):
            snapshot[key] = json.loads(data, object_hook=_drop_timings)
        else:
            snapshot[key] = hashlib.sha256(data).hexdigest()
    return snapshot


def _drop_timings(record):
    return {name: value for name, value in record.items() if not _TIMING_FIELDS.search(name)}


def _patch_for_speed(monkeypatch):
    shorten_retries(monkeypatch, retry_timeout_seconds=30)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2)
    run_workers_in_threads(monkeypatch)
    train_in_process(monkeypatch)
    # Quantization is slow, and has its own tests.
    monkeypatch.setattr(export, "build_int8_model", lambda *_: None)
    graphs, export_onnx = {}, Network.export

    def export_once(network):
        weights = b"".join(tensor.numpy().tobytes() for tensor in network.state_dict().values())
        if weights not in graphs:
            graphs[weights] = export_onnx(network)
        return graphs[weights]

    monkeypatch.setattr(Network, "export", export_once)
