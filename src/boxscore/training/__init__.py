"""Model training, in the order of the calls that `workflows.train` makes:

1. `requested_models` resolves `--models`, and `run_plan` builds a `TrainingJob` per missing model.
2. `launcher` selects a backend: `local` (one child process) or `distributed` (Ray Data into Ray Train).
3. The backend decodes `blocks` of images, which each worker caches or streams as `splits`.
4. `worker` runs the epochs in `loop` and stores the files from `export`.
"""
