"""The Prometheus metrics of scoring, which Ray exports from the driver's node."""

import time

from boxscore.runtime import cluster


class ScoringMetrics:
    """Records one scoring pass into `output_url`. If Ray is not running, it neither records nor imports."""

    def __init__(self, output_url: str) -> None:
        self._tags, self._start_time, self._scored_count = {"out": output_url}, time.monotonic(), 0
        self._is_enabled = cluster.is_ray_running()
        if self._is_enabled:
            from ray.util.metrics import Counter, Gauge

            self._images = Counter("boxscore_images", "Images read, by status.", ("out", "status"))
            self._rate = Gauge(
                "boxscore_overall_images_per_second", "Images scored per second, with start-up.", ("out",)
            )

    def record_batch(self, scored_count: int, failed_count: int, unchanged_count: int) -> None:
        """Count a batch of images. `failed_count` is a part of `scored_count`."""
        if not self._is_enabled:
            return
        counts = {"ok": scored_count - failed_count, "error": failed_count, "unchanged": unchanged_count}
        for status, count in counts.items():
            if count:  # Ray rejects an increment of 0
                self._images.inc(count, self._tags | {"status": status})
        self._scored_count += scored_count
        self._rate.set(self._scored_count / (time.monotonic() - self._start_time), self._tags)
