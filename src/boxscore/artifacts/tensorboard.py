"""A model's history as TensorBoard scalars."""

import tempfile
from pathlib import Path
from typing import Any


def get_tensorboard_key(name: str) -> str:
    return f"tensorboard/{name}/events.out.tfevents.0.boxscore"


def serialize_tensorboard_events(history: list[dict[str, Any]]) -> bytes:
    """Serialize all of `history` as one events file, because object stores cannot append."""
    from tensorboardX import SummaryWriter

    with tempfile.TemporaryDirectory() as directory:
        with SummaryWriter(directory) as writer:
            for row in history:
                for name, value in row.items():
                    if isinstance(value, float):
                        writer.add_scalar(
                            name.replace("train_", "train/").replace("val_", "val/"), value, row["epoch"]
                        )
        return next(Path(directory).iterdir()).read_bytes()
