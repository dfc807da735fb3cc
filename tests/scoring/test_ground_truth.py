"""A class rule that is given to `score` is either applied or rejected."""

import pytest
from support.blocks import build_model_card, build_voc_xml, generate_box, write_run
from support.scores import read_rows, run_score, write_labelled_images

from boxscore.errors import InputError
from boxscore.storage import Directory


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_labelled_images("data", range(3))
    data.write("1.xml", build_voc_xml(generate_box(1), "crimson"))
    data.write("2.xml", build_voc_xml(generate_box(2), "smudge"))
    return data


def read_true_labels():
    return [row["true_label"] for row in read_rows("scores")]


@pytest.mark.parametrize(
    "rule",
    [{"rename_classes": {"crimsn": "red"}}, {"drop_classes": ["crimsn"]}, {"keep_classes": ["crimsn"]}],
)
def test_a_misspelt_rule_is_rejected_before_any_write(run, rule):
    with pytest.raises(InputError, match=r"names 'crimsn'.* are 'crimson'"):
        run_score(run, **rule)
    assert not Directory("scores").has_key("")


def test_a_rule_stays_valid_after_its_last_box_is_deleted(run, data):
    run_score(run, rename_classes={"crimson": "red"})
    assert read_true_labels() == ["red", "red", "smudge"]
    data.remove_key("1.xml")
    assert run_score(run, rename_classes={"crimson": "red"}) == (0, 0)


def test_a_rule_is_combined_with_the_models_rules_unless_they_conflict():
    run = write_run("run", build_model_card("blocks", class_rules={"rename_classes": {"crimson": "red"}}))
    run_score(run, drop_classes=["smudge"])
    assert read_true_labels() == ["red", "red", None]
    with pytest.raises(InputError, match=r"rename_classes=.* conflicts with"):
        run_score(run, rename_classes={"crimson": "blue"})
