"""Initial weights: from the model hub, from a file, or random on request."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from boxscore.errors import BoxscoreError, InputError
from boxscore.storage import read_file

if TYPE_CHECKING:
    from boxscore.artifacts.model_cards import Origin

RANDOM = "random"
PLAIN_CNN = "plain_cnn"
"""The only backbone that boxscore defines. It has no pretrained weights."""
BUILTIN_LICENCES = {
    "mobilenetv2_100.ra_in1k": "apache-2.0",
    "mobilenetv3_large_100.ra_in1k": "apache-2.0",
    "mobilenetv4_conv_small.e2400_r224_in1k": "apache-2.0",
    "resnet18.a1_in1k": "apache-2.0",
    "resnet50.a1_in1k": "apache-2.0",
    "resnet50.tv_in1k": "bsd-3-clause",
    "vgg16.tv_in1k": "bsd-3-clause",
    "vit_small_patch14_dinov2.lvd142m": "apache-2.0",
    "xception41.tf_in1k": "apache-2.0",
}
"""The built-in presets' backbones, all at `timm/NAME`. Looking them up in timm would import torch."""
_HUB_FILE = "model.safetensors"
_MAX_TIMEOUT_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Weights:
    source: str
    data: bytes | None
    """The file's bytes; None for random weights."""
    licence: str | None = None
    parent_model_id: str | None = None
    """The model that `data` is from, if it is in a run. `source` and `licence` are then its origin's."""
    classes: list[str] | None = None
    """The classes of a trained model's `data`, or an empty list if they are unknown. None for a backbone."""

    @property
    def origin(self) -> "Origin":
        from boxscore.artifacts.model_cards import Origin  # imports Arrow, which listing presets must not

        return Origin(source=self.source, licence=self.licence, parent_model_id=self.parent_model_id)


class HubCheckpoint(NamedTuple):
    repository: str | None
    """None if timm publishes no weights on the hub."""
    file: str
    licence: str | None


def find_hub_checkpoint(backbone: str) -> HubCheckpoint:
    """Return the location and the licence of the pretrained weights of the timm model `backbone`."""
    if backbone in BUILTIN_LICENCES:
        return HubCheckpoint(f"timm/{backbone}", _HUB_FILE, BUILTIN_LICENCES[backbone])
    import timm

    config = timm.models.get_pretrained_cfg(backbone) or timm.models.PretrainedCfg()
    return HubCheckpoint(config.hf_hub_id or None, config.hf_hub_filename or _HUB_FILE, config.license)


def load_user_weights(pairs: list[str], names: list[str]) -> dict[str, Weights]:
    """Read the files of `--weights NAME=FILE`, by model name. NAME is optional if `names` has one entry."""
    weights = {}
    for pair in pairs:
        name, _, source = pair.partition("=") if "=" in pair or len(names) > 1 else (names[0], "", pair)
        if name not in names or not source:
            raise InputError(f"--weights {pair} must be NAME=FILE, where NAME is one of {', '.join(names)}.")
        try:
            weights[name] = Weights(source, None if source == RANDOM else read_file(source))
        except (FileNotFoundError, IsADirectoryError):
            raise InputError(f"--weights {pair}: there is no file {source}. Check the path.") from None
    return weights


def fetch_hub_weights(name: str, backbone: str) -> Weights:
    """Fetch the pretrained weights of the timm model `backbone` for the model `name`."""
    if backbone == PLAIN_CNN:
        return Weights(RANDOM, None)
    repository, file, licence = find_hub_checkpoint(backbone)
    if not repository:
        raise BoxscoreError(
            f"timm has no weights for {backbone} on the Hugging Face hub. "
            f"Name a file with --weights {name}=FILE, or train from scratch with --weights {name}={RANDOM}."
        )
    return Weights(f"https://huggingface.co/{repository}", fetch_hub_file(name, repository, file), licence)


def fetch_hub_file(name: str, repository: str, file: str, remedy: str | None = None) -> bytes:
    """Return `file` of the hub's `repository` for the model `name`, from the local cache if possible."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    # httpcore2 passes these timeouts to epoll, which raises OverflowError above 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    path = try_to_load_from_cache(repository, file)
    try:
        if not isinstance(path, str):
            path = hf_hub_download(repository, file)
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        remedy = remedy or f"name a file with --weights {name}=FILE"
        raise BoxscoreError(
            f"its weights could not be fetched from {repository} on the Hugging Face hub ({reason}). "
            f"Try again, or {remedy}."
        ) from error
    return Path(path).read_bytes()
