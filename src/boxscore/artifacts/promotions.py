"""The table `promotions`, which orders the models of an output directory. Its last row scores new images."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import pyarrow as pa

from boxscore.artifacts.lease import Lease
from boxscore.artifacts.schemas import Row, create_versioned_schema
from boxscore.artifacts.tables import build_table_key, from_parquet, to_parquet
from boxscore.storage import Directory

PROMOTIONS = create_versioned_schema(
    promoted_at=pa.timestamp("us", "UTC"),
    model=pa.string(),
    model_id=pa.string(),
    training_run=pa.string(),  # `query` adds a column `run`, for the output directory
    trained_as=pa.string(),
    train_seconds=pa.float64(),
    alias=pa.string(),  # the value of `score --models` that selects the promoted model
    reason=pa.string(),  # initial, better or forced
    metric=pa.string(),
    margin=pa.float64(),
    margin_low=pa.float64(),
    margin_high=pa.float64(),
    images=pa.int64(),
    execution_id=pa.string(),
    tags=pa.map_(pa.string(), pa.string()),
)
"""One row for each time that a model became the one that scores new images."""
_KEY = build_table_key("promotions")


@dataclass(frozen=True)
class PromotionHistory:
    """The rows of `promotions`, oldest first."""

    rows: list[Row] = field(default_factory=list)
    etag: str | None = None

    @property
    def model_ids(self) -> list[str]:
        """The promoted model, and then the earlier ones in the order of the view `current`."""
        return list(dict.fromkeys(row["model_id"] for row in reversed(self.rows)))

    @property
    def aliases(self) -> set[str]:
        """The values of `score --models` that select the promoted model."""
        return {"best", self.rows[-1]["alias"]} if self.rows else set()

    @property
    def run_urls(self) -> set[str]:
        return {row["training_run"] for row in self.rows}


def load_promotions(output_directory: Directory) -> PromotionHistory:
    try:
        data, etag = output_directory.read_with_etag(_KEY)
    except FileNotFoundError:
        return PromotionHistory()
    return PromotionHistory(from_parquet(data, output_directory.get_uri(_KEY)).to_pylist(), etag)


def append_promotions(lease: Lease, history: PromotionHistory, new_rows: list[Row]) -> PromotionHistory:
    """Append `new_rows` in the leased directory, with one write that is conditional on `history`."""
    rows = list(history.rows)
    for row in new_rows:
        # `current` orders by this time, so it must increase even if this machine's clock is behind.
        earliest_times = [last["promoted_at"] + timedelta(microseconds=1) for last in rows[-1:]]
        rows.append(row | {"promoted_at": max([datetime.now(UTC), *earliest_times])})
    data = to_parquet(pa.Table.from_pylist(rows, PROMOTIONS))
    lease.confirm_ownership()
    return PromotionHistory(rows, lease.token.directory.write_if_match(_KEY, data, history.etag))
