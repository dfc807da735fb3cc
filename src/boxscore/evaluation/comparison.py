"""Compare two models on the same labelled images."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from boxscore.artifacts.schemas import Row
from boxscore.evaluation.bootstrap import Bootstrap, Interval
from boxscore.evaluation.matcher import Matcher
from boxscore.evaluation.metrics import METRICS
from boxscore.evaluation.scratch import Partition, open_scratch_database
from boxscore.evaluation.selection import ImageNames, ImageSelection
from boxscore.evaluation.split_metrics import compute_margins, compute_metrics
from boxscore.evaluation.stored import StoredPredictions
from boxscore.evaluation.verdict import MIN_IMAGE_COUNT


@dataclass(frozen=True)
class ModelComparison:
    candidate: Row
    """The candidate's metrics, as columns of `summary`."""
    baseline: Row
    margins: dict[str, Interval]
    """By ranking metric, `candidate - baseline` with its paired 95% interval."""
    notes: list[str]
    shared_class_margin: Interval | None = None
    """The margin in mAP over `shared_classes`, if they were given. It has no value without such an object."""

    @property
    def has_enough_images(self) -> bool:
        """Whether enough images have objects. With fewer, the intervals are too narrow."""
        return self.candidate["images"] - self.candidate["empty_images"] >= MIN_IMAGE_COUNT

    def is_significantly_better(self, metric: str) -> bool:
        """Return whether the whole interval of the candidate's margin in `metric` is above zero."""
        return self.has_enough_images and (self.margins[metric].low or 0) > 0


def compare_models(
    candidate: StoredPredictions,
    baseline: StoredPredictions,
    *,
    excluded_hashes: Iterable[pa.ChunkedArray] = (),
    labelled_images: ImageNames | None = None,
    shared_classes: Collection[str] | None = None,
) -> ModelComparison | None:
    """Compare two models on the labelled images that both scored with equal content and objects.

    The rows may be in different output directories, and their splits are disregarded. Images with a content
    hash in `excluded_hashes`, or outside `labelled_images`, are omitted. Return None if no object remains.
    """
    with open_scratch_database() as database:
        selection = ImageSelection(database, [candidate, baseline])
        if labelled_images is not None:
            selection.restrict_to_listing(labelled_images)
        selection.merge_splits()
        selection.select_common_images()
        selection.exclude_content(excluded_hashes)
        images = selection.build_ranked_images()
        if images is None or len(images.models) < 2 or not (matcher := Matcher(images)).split:
            return None
        bootstrap, metrics, shared_maps = Bootstrap(len(images)), [], []
        for model in images.models:
            with matcher.match_model(model) as matches:
                [(_, results)] = matches.iter_results(Partition(np.zeros(len(images))))
                metrics.append(compute_metrics(results, bootstrap, matcher.vocabulary))
                names = matcher.vocabulary.names
                if shared := [
                    item for item in results.rankings if names[item.label] in (shared_classes or ())
                ]:
                    shared_maps.append(METRICS["map"].compute(replace(results, rankings=shared), bootstrap))
    shared_margin = None if shared_classes is None else Interval()
    if shared_maps:
        shared_margin = (shared_maps[0] - shared_maps[1]).compute_interval(bootstrap, minimum=-1)
    first, second = metrics
    margins = compute_margins(first, second, bootstrap)
    return ModelComparison(first.summary, second.summary, margins, selection.notes, shared_margin)
