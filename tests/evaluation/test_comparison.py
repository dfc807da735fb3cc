import numpy as np
import pytest
from support.results import build_images_table, generate_single_object_scene, store_rows

from boxscore.evaluation.comparison import compare_models
from boxscore.evaluation.stored import load_stored_predictions
from boxscore.storage import Directory


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """A precise and an imprecise model with one name, in two outputs that assign different splits."""
    objects, predict = generate_single_object_scene(np.random.default_rng(0), 100)
    models = []
    for split, noise_pixels, image_count in (("val", 2, 100), ("all", 8, 90)):
        output_directory = Directory(tmp_path_factory.mktemp("out"))
        images = build_images_table(objects[:image_count], split=split)
        store_rows(output_directory, images, model=predict(noise_pixels)[:image_count])
        models += load_stored_predictions(output_directory)
    return *models, images["content_hash"]


def test_only_the_better_model_is_significantly_better(scene):
    precise, imprecise, hashes = scene
    comparison = compare_models(precise, imprecise, excluded_hashes=[hashes[:20], hashes[10:30]])
    assert comparison.candidate["images"] == comparison.baseline["images"] == 60
    value, low, high = comparison.margins["map"]
    assert (
        low < value == pytest.approx(comparison.candidate["map"] - comparison.baseline["map"])
        and value < high
    )
    assert comparison.is_significantly_better("map")
    assert not compare_models(imprecise, precise).is_significantly_better("map")
    assert not compare_models(precise, precise).is_significantly_better("map")


def test_too_few_images_show_no_significance_and_none_gives_no_comparison(scene):
    precise, imprecise, hashes = scene
    comparison = compare_models(precise, imprecise, excluded_hashes=[hashes[20:]])
    assert comparison.margins["mean_iou"].low > 0 and not comparison.is_significantly_better("mean_iou")
    assert compare_models(precise, imprecise, excluded_hashes=[hashes]) is None
