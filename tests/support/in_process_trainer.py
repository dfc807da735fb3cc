"""Training in the test's process, which has already imported torch and the ONNX exporter."""

from functools import partial

from boxscore.runtime.resources import Node, Resources
from boxscore.training import launcher, local


def train_in_process(monkeypatch):
    """Make `train` start no child process, so that it is quick and sees the patches of the test."""
    monkeypatch.setattr(launcher, "LocalTrainer", _InProcessTrainer)


class _InProcessTrainer(local.LocalTrainer):
    resources = Resources([Node(1, 0)])

    def __init__(self):
        pass

    def call_function(self, function, placement=None):
        return function()

    def train_models(self, jobs, data, placement):
        for job in jobs:
            events = []
            get_inputs = partial(local.prepare_inputs, job, [data.train, data.val], events.append)
            events.append(local.run_job(job, get_inputs, events.append))
            yield from ((job.config.name, event) for event in events)

    def close(self):
        pass
