"""Presets: named combinations of a backbone, a detection head and a training recipe."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from boxscore.settings.base import Settings


class RateDrop(Settings):
    """A step decay schedule for the learning rate."""

    every: int = Field(ge=1)
    """The interval in epochs. The learning rate decays at the start of each epoch whose number is a multiple
    of this.
    """
    factor: float = Field(gt=0, le=1)
    """The factor that multiplies the learning rate at each decay."""
    lowest: float = Field(0, ge=0)
    """The minimum learning rate."""


class Recipe(Settings):
    """The training hyperparameters of a model. Unset values are derived from the dataset.

    A field that is None is excluded from `model_id`, so None in a new field must select the behaviour that
    preceded the field.
    """

    size: int | None = Field(None, ge=32, le=2048)
    """The input resolution: the input has about `size` × `size` pixels."""
    input_wh: tuple[PositiveInt, PositiveInt] | None = None
    """The exact input width and height in pixels. With `size`, it sets only the aspect ratio."""
    fit: Literal["stretch", "letterbox"] = "stretch"
    """How images are resized: `stretch` to the dataset's typical aspect ratio, or `letterbox` (keep the
    aspect ratio and pad to a square).
    """
    tiles: bool | None = None
    """Cover each image with overlapping tiles of the input size, and train on crops. Default: only if the
    objects are too small for a whole-image input, and neither `size` nor `input_wh` is set.
    """
    stride: Literal[4, 8, 16] | None = None
    """The output stride: the size of one cell of the head's feature map, in input pixels."""
    epochs: int | None = Field(None, ge=1)
    """The number of training epochs."""
    epoch_steps: int | None = Field(None, ge=1)
    """The number of optimizer steps per epoch. Each epoch continues through the images where the previous one
    stopped. Default: one pass over the training images.
    """
    effort: float = Field(1, gt=0)
    """A multiplier for the automatically selected number of epochs."""
    detail: float = Field(1, gt=0)
    """A multiplier for the automatically selected input size."""
    batch_size: int | None = Field(None, ge=2)
    """The number of images per optimizer step, summed over all workers."""
    optimizer: Literal["muon", "adam"] = "muon"
    """`muon` uses Muon for convolutions that mix channels and AdamW for all other parameters. `adam` uses
    AdamW for all.
    """
    learning_rate: float = Field(5e-3, gt=0)
    """The peak learning rate of the head."""
    backbone_rate: float | None = Field(None, ge=0)
    """The backbone's learning rate, as a multiple of `learning_rate`. Default: proportional to the standard
    deviation of the backbone's weights.
    """
    weight_decay: float = Field(0.05, ge=0)
    """The decoupled weight decay, as in AdamW."""
    max_gradient_norm: float | None = Field(None, gt=0)
    """Clip the norm of all gradients together to this value. Default: no clipping."""
    ema_decay: float | None = Field(None, gt=0, lt=1)
    """Validate and store an exponential moving average (EMA) of the weights, with this decay per step.
    Default: no average.
    """
    ema_warmup_steps: int | None = Field(None, ge=1)
    """The time constant, in steps, with which the decay rises from 0 to `ema_decay`. Default: no warm-up."""
    anneal: bool = True
    """Warm up the learning rate, then decay it to zero."""
    rate_drop: RateDrop | None = None
    """A step decay schedule for the learning rate."""
    frozen_stride: int | None = Field(None, ge=0)
    """Freeze the backbone up to and including its last layer with this stride. 0 freezes nothing. Default:
    half of `stride`, so that the layers that feed the head are trained.
    """
    frozen_statistics: bool | None = True
    """Freeze the batch-norm statistics of a pretrained backbone, because small batches estimate them poorly.
    """
    first_scale: float = Field(0.7, gt=0, le=1)
    """Progressive resizing: training starts at this fraction of the input size and grows to the full size."""
    augment: bool = True
    """Randomly vary each training image's scale, aspect ratio, position and colour."""
    flip: bool = True
    """Randomly flip training images horizontally, except those with classes that are found to be mirror
    images. It has no effect on gradient steps if `augment` is off.
    """
    keep_best: bool = True
    """Keep the best checkpoint on `val`, and stop early when it no longer improves. If off, keep the last
    checkpoint.
    """
    seed: int = 0
    """The random seed for the head's initial weights, the image order and the augmentation."""


class Preset(Settings):
    """A model definition: a backbone, a detection head and a training recipe."""

    like: str | None = None
    """The built-in preset from which all unset keys are inherited."""
    backbone: str = ""
    """A timm model name, the name of a built-in preset whose backbone is used, or a DETR, D-FINE or RF-DETR
    checkpoint: `hf:ORG/NAME` or a directory.
    """
    head: str = "dense"
    """The detection head, which predicts boxes from the backbone's features."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Options specific to the selected head."""
    cut_after: str | None = None
    """Truncate the backbone after the module with this name. Default: use the whole backbone."""
    recipe: Recipe = Field(default_factory=lambda: Recipe.model_validate({}))
    """The training hyperparameters."""
    about: str = ""
    """A one-line description of the preset."""

    @model_validator(mode="after")
    def _require_backbone(self) -> Self:
        if not (self.backbone or self.like):
            raise ValueError("give it a 'backbone', or name a preset that it is 'like'")
        return self
