"""Training schedules. `progress_fraction` runs from 0 to 1, whatever the number of workers."""

from boxscore.core.input_size import SIZE_STEP
from boxscore.training.config import TrainingConfig

_WARMUP_END, _DECAY_START = 0.04, 0.3
_FULL_SIZE_START = 0.65
_AUGMENTATION_DECAY_START = 0.6
_EPOCHS_FOR_FULL_AUGMENTATION, _MIN_AUGMENTATION = 24, 0.3


def compute_lr_factor(config: TrainingConfig, progress_fraction: float) -> float:
    """Return the learning-rate multiplier: the recipe's step decay, times linear warmup and decay."""
    factor = 1.0
    if drop := config.recipe.rate_drop:
        epoch = int(progress_fraction * config.epochs) + 1
        factor = max(drop.factor ** (epoch // drop.every), drop.lowest / config.recipe.learning_rate)
    if not config.recipe.anneal:
        return factor
    return factor * min(progress_fraction / _WARMUP_END, 1, (1 - progress_fraction) / (1 - _DECAY_START))


def compute_input_wh(config: TrainingConfig, progress_fraction: float) -> tuple[int, int]:
    """Return the input size under progressive resizing, which makes the early steps cheaper."""
    first_scale = config.recipe.first_scale
    scale = 1 - (1 - first_scale) * (1 - min(progress_fraction / _FULL_SIZE_START, 1) ** 3)
    if scale == 1:
        return config.spec.width, config.spec.height
    width, height = (
        max(2, round(side * scale / SIZE_STEP)) * SIZE_STEP
        for side in (config.spec.width, config.spec.height)
    )
    return width, height


def compute_augmentation_strength(config: TrainingConfig, progress_fraction: float) -> float:
    """Return a strength that decays at the end, so that batch statistics and boxes adapt to plain images."""
    if not config.recipe.augment:
        return 0
    # A short schedule cannot overfit, so strong augmentation would only slow its convergence.
    peak_strength = min(max(config.epochs / _EPOCHS_FOR_FULL_AUGMENTATION, _MIN_AUGMENTATION), 1)
    return peak_strength * (
        1 - 0.7 * max(0, (progress_fraction - _AUGMENTATION_DECAY_START) / (1 - _AUGMENTATION_DECAY_START))
    )
