"""The adapter for DETR, D-FINE and RF-DETR checkpoints."""

import json
import shutil
from copy import deepcopy

import pytest
import safetensors.torch
import torch
import transformers
from support.checkpoints import CHECKPOINT_CLASSES, save_checkpoint
from support.training import build_uniform_manifest

from boxscore.errors import BoxscoreError, InputError, NonRetryableError
from boxscore.models.detector import sum_losses
from boxscore.models.geometry import Targets
from boxscore.models.network import create_network
from boxscore.models.presets import resolve_preset
from boxscore.models.spec import UNLABELLED_CLASS_BASE, NetworkSpec
from boxscore.models.transfer import create_initial_network
from boxscore.models.transformer import checkpoints, losses
from boxscore.models.transformer.families import FAMILIES
from boxscore.settings.presets import Preset
from boxscore.settings.train import TrainSettings
from boxscore.storage import Directory
from boxscore.training.config import TrainingData, resolve_training_config
from boxscore.training.requested_models import resolve_requested_models

SIDE = 128
IMAGES = torch.randint(256, (2, SIDE, SIDE, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
each_family = pytest.mark.parametrize("model_type", FAMILIES)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def models(root):
    return {model_type: save_checkpoint(model_type, root / model_type) for model_type in FAMILIES}


@pytest.fixture
def directory(root, models, tmp_path):
    return shutil.copytree(root / "detr", tmp_path / "my detr")


def build_spec(location, class_count=3, size_wh=(SIDE, SIDE)):
    preset = resolve_preset(str(location), {})
    return NetworkSpec(preset.backbone, None, preset.head, class_count, *size_wh, 16, 100, preset.options)


def load_checkpoint(location, classes=CHECKPOINT_CLASSES, size_wh=(SIDE, SIDE)):
    spec = build_spec(location, len(classes), size_wh)
    weights = checkpoints.fetch_pretrained_weights("mine", spec)
    return create_initial_network(spec, weights.data, classes, weights.classes).eval()


def build_targets(labels, ignore=False):
    labels = torch.tensor(labels)
    boxes = torch.tensor([10.0, 20, 70, 90]).repeat(*labels.shape, 1)
    return Targets(boxes, labels, torch.full(labels.shape, ignore))


def update_config(directory, **values):
    file = directory / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@each_family
@torch.no_grad()
def test_detections_equal_those_of_the_family_image_processor(model_type, root, models):
    processor = {
        "detr": transformers.DetrImageProcessor,
        "d_fine": transformers.RTDetrImageProcessor,
        "rf_detr": transformers.RfDetrImageProcessor,
    }[model_type](do_resize=False, do_pad=False)
    outputs = models[model_type](processor([*IMAGES.numpy()], return_tensors="pt").pixel_values)
    expected = processor.post_process_object_detection(outputs, 0, [(SIDE, SIDE)] * 2)[1]
    best = expected["scores"].argmax()

    boxes, scores, labels = load_checkpoint(root / model_type)(IMAGES)
    torch.testing.assert_close(scores[1, :3], expected["scores"].topk(3).values)
    torch.testing.assert_close(boxes[1, 0], expected["boxes"][best], atol=1e-2, rtol=0)
    assert labels[1, 0] == expected["labels"][best]


@each_family
def test_known_classes_start_from_the_checkpoint(model_type, root, models):
    source = models[model_type].state_dict()
    tensors = load_checkpoint(root / model_type, ["new", "scout"]).detector.state_dict()
    class_keys = [key for key, tensor in tensors.items() if tensor.shape != source[key].shape]
    assert class_keys
    for key, tensor in tensors.items():
        if key in class_keys:  # a third row is "no object"
            assert torch.equal(tensor[1], source[key][1]) and torch.equal(tensor[2:], source[key][3:])
            assert not any(torch.equal(tensor[0], row) for row in source[key])
        else:
            assert torch.equal(tensor, source[key]), key


def test_dfine_keeps_a_prediction_head_per_layer(root, models, tmp_path):
    update_config(shutil.copytree(root / "d_fine", tmp_path / "tied"), tie_word_embeddings=True)
    actual = load_checkpoint(tmp_path / "tied").detector.model.decoder
    expected = models["d_fine"].model.decoder
    torch.testing.assert_close(actual.class_embed.state_dict(), expected.class_embed.state_dict())
    torch.testing.assert_close(actual.bbox_embed.state_dict(), expected.bbox_embed.state_dict())


@each_family
def test_loss_equals_that_of_transformers(model_type, root, models):
    network, targets = load_checkpoint(root / model_type).train(), build_targets([[1], [-1]])
    labels = [
        {"class_labels": torch.tensor([1]), "boxes": torch.tensor([[40, 55, 60, 70]]) / SIDE},
        {"class_labels": torch.zeros(0, dtype=torch.long), "boxes": torch.zeros(0, 4)},
    ]
    reference = deepcopy(network.detector)
    if model_type == "detr":  # the loss after each decoder layer
        references = [deepcopy(reference), reference]
        del references[0].model.decoder.layers[1]
    else:
        references = [reference]
    torch.manual_seed(0)
    expected = sum(model(network.normalize_images(IMAGES), labels=labels).loss for model in references)
    torch.manual_seed(0)
    torch.testing.assert_close(sum_losses(network(IMAGES, targets)), expected)


@each_family
def test_mixed_precision_accepts_any_input_size_and_empty_images(model_type, root, models):
    network = load_checkpoint(root / model_type, size_wh=(70, 40)).train()
    for labels in ([[0], [1]], [[-1], [-1]]):
        with torch.autocast("cpu", torch.bfloat16):
            loss = sum_losses(network(IMAGES[:, :40, :70], build_targets(labels)))
        assert loss.dtype == torch.float32 and loss.isfinite()


@each_family
def test_unknown_ground_truth_is_not_trained_as_background(model_type, root, models):
    network = load_checkpoint(root / model_type).train()
    biases = [
        bias
        for name in network.label_class_rows([])
        if (bias := getattr(network.get_submodule(name), "bias", None)) is not None
    ]

    def compute_class_gradients(targets):
        loss = sum_losses(network(IMAGES, targets))
        return sum(torch.autograd.grad(loss, biases, materialize_grads=True))

    assert (compute_class_gradients(build_targets([[-1], [-1]]))[:3] > 0).all()
    unlabelled = compute_class_gradients(build_targets([[UNLABELLED_CLASS_BASE - 1]] * 2, ignore=True))
    assert unlabelled[1] <= 0 and unlabelled[0] > 0 and unlabelled[2] > 0
    crowd = build_targets([[0], [0]], ignore=True)._replace(
        boxes=torch.tensor([[[-1e3, -1e3, 1e3, 1e3]]] * 2)
    )
    assert not compute_class_gradients(crowd).any()


@pytest.mark.parametrize("model_type", ["detr", "d_fine"])
def test_workers_weight_every_box_equally(model_type, monkeypatch):
    monkeypatch.setattr(losses.dist, "is_initialized", lambda: True)
    monkeypatch.setattr(losses.dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(losses.dist, "all_reduce", lambda count: count.fill_(4))
    family, box_losses = FAMILIES[model_type], ([1.0], [2.0, 3.0, 6.0])

    def compute_worker_loss(values):
        terms = {f"{family.mean_loss_prefix}_0": torch.tensor(10.0), "loss_bbox": torch.tensor(values).mean()}
        loss = losses.BatchLoss(
            lambda *_: (sum(terms.values()), terms, None), family, build_targets([[0] * len(values)])
        )
        logits, boxes = torch.zeros(1, 5, 3), torch.zeros(1, 5, 4)
        config = transformers.AutoConfig.for_model(model_type)
        return loss(logits, loss.labels, logits.device, boxes, config, None, None)[0]

    assert sum(map(compute_worker_loss, box_losses)) / 2 == pytest.approx(10 + (1 + 2 + 3 + 6) / 4)


@each_family
def test_non_finite_weights_give_nan_scores_and_loss(model_type, root, models):
    network = load_checkpoint(root / model_type)
    network.gain.fill_(torch.nan)
    assert network(IMAGES)[1].isnan().all()
    assert sum_losses(network.train()(IMAGES, build_targets([[0], [1]]))).isnan()


def test_rf_detr_learning_rates_decay_with_depth(root, models):
    network = load_checkpoint(root / "rf_detr")
    rates = {parameter: rate for group, rate in network.list_parameter_groups(0.5) for parameter in group}
    assert len(rates) == len([*network.parameters()])
    backbone, model = network.backbone, network.detector
    assert rates[backbone.embeddings.cls_token] == pytest.approx(0.5 * 0.8**4)
    assert rates[backbone.encoder.layer[1].norm1.weight] == pytest.approx(0.5 * 0.8**2)
    assert (rates[model.model.decoder.layernorm.weight], rates[model.class_embed.weight]) == (0.7, 1)


def test_weights_flag_initializes_the_backbone(directory, models):
    spec, backbone = build_spec(directory), models["detr"].model.backbone.model
    network = create_network(spec, safetensors.torch.save(backbone.state_dict()))
    torch.testing.assert_close(network.backbone.state_dict(), backbone.state_dict())
    with pytest.raises(NonRetryableError, match="give its directory to --models"):
        create_network(spec, (directory / "model.safetensors").read_bytes())


@pytest.mark.parametrize(
    ("model_type", "expected_wh"), [("detr", (1120, 576)), ("d_fine", (640, 640)), ("rf_detr", (96, 96))]
)
def test_default_input_is_the_authors_unless_objects_need_tiles(model_type, expected_wh, root, models):
    preset = resolve_preset(str(root / model_type), {})
    large, small = (
        resolve_training_config(
            "mine", preset, TrainingData(build_uniform_manifest(20, (4000, 2000), side)), ""
        )
        for side in (500, 20)
    )
    assert (large.resize.width, large.resize.height) == expected_wh
    assert large.recipe.first_scale == 1
    assert small.resize.fit == "tiles"


def test_preset_overrides_single_fields_of_the_family_recipe(root, models):
    mine = Preset(backbone=str(root / "rf_detr"), recipe={"learning_rate": 0.5})
    recipe = resolve_preset("mine", {"mine": mine}).recipe
    assert (recipe.learning_rate, recipe.ema_decay, recipe.optimizer) == (0.5, 0.993, "adam")
    with pytest.raises(InputError, match="Remove head"):
        resolve_preset("mine", {"mine": Preset(backbone=mine.backbone, head="dense")})


def test_changed_weights_in_a_directory_change_the_spec(directory):
    spec = build_spec(directory)
    assert spec == build_spec(directory)
    (directory / "model.safetensors").write_bytes(b"retrained")
    assert spec != build_spec(directory)


def test_repository_is_named_and_has_its_licence(directory, monkeypatch):
    def fetch_hub_file(name, repository, file, remedy):
        if repository != "acme/finder" or not (directory / file).exists():
            raise BoxscoreError(f"no {repository}")
        return (directory / file).read_bytes()

    monkeypatch.setattr(checkpoints, "fetch_hub_file", fetch_hub_file)
    settings = TrainSettings(models=["hf:acme/finder", "hf:acme/absent", str(directory)])
    requested = resolve_requested_models(settings, Directory(directory))
    assert ([*requested.presets], [*requested.fetch_errors]) == (["finder", "my-detr"], ["absent"])

    spec = build_spec("hf:acme/finder")
    assert checkpoints.fetch_pretrained_weights("finder", spec).licence == "unknown"
    (directory / "README.md").write_text("---\r\nlicense: cc-by-nc-4.0\r\n---\r\n# Finder\r\n* a: [b\r\n")
    weights = checkpoints.fetch_pretrained_weights("finder", spec)
    assert (weights.source, weights.licence) == ("https://huggingface.co/acme/finder", "cc-by-nc-4.0")


@pytest.mark.parametrize(
    ("names", "message"), [("hf:a/best", "reserved"), ("resnet18,hf:a/resnet18", "also")]
)
def test_conflicting_names_are_rejected(names, message, tmp_path):
    with pytest.raises(InputError, match=message):
        resolve_requested_models(TrainSettings(models=names), Directory(tmp_path))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "yolos"}, "Use a checkpoint of detr, d_fine, rf_detr"),
        ({"model_type": "rf_detr"}, "does not describe a detector"),
        ({"decoder_layers": 3}, "the weights lack"),
        ({"backbone_config": {"model_type": "bert"}}, "backbone_config.model_type must be"),
        ({"backbone_config": None, "backbone": "local-dir:absent"}, "must be the name of a timm model"),
    ],
)
def test_invalid_configuration_is_rejected(directory, values, message):
    update_config(directory, **values)
    with pytest.raises(InputError, match=message):
        load_checkpoint(directory)


def test_keys_that_select_code_are_ignored(directory):
    update_config(directory, attn_implementation="absent", auto_map={"AutoModel": "custom.Model"})
    config = load_checkpoint(directory).detector.config
    assert config._attn_implementation == "sdpa" and not hasattr(config, "auto_map")


def test_pickled_weights_are_not_read(directory, models):
    spec = build_spec(directory)
    torch.save(models["detr"].state_dict(), directory / "model.safetensors")
    with pytest.raises(InputError, match="not a valid checkpoint"):
        checkpoints.fetch_pretrained_weights("mine", spec)
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"There is no model\.safetensors"):
        build_spec(directory)
