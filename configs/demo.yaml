# Start here. This trains a small GPT with the default options. It uses 2 CPU ranks, so it runs on any machine.
#
#   python -m examples.train fit --config configs/demo.yaml
#
# Add `--trainer.accelerator gpu --trainer.devices auto` to use GPUs, or `--trainer.strategy ddp` to compare.
seed_everything: 0
trainer:
  strategy: fsdp_ext
  accelerator: cpu
  devices: 2
  max_steps: 300
  gradient_clip_val: 1.0
  # Validation is scheduled by steps instead of epochs, so the run takes the same time on any text.
  val_check_interval: 100
  check_val_every_n_epoch: null
  limit_val_batches: 10
  log_every_n_steps: 1
  # Each run gets its own runs/demo/version_N, with its metrics, configuration and checkpoints.
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args:
      save_dir: runs
      name: demo
  callbacks:
    - class_path: lightning.pytorch.callbacks.TQDMProgressBar
    # This adds gradient statistics, such as grad_norm/total, to metrics.csv.
    - class_path: lightning_fsdp_ext.callbacks.GradientMonitor
      init_args:
        every_n_steps: 10
        per: block
model:
  context: 64
  width: 128
  layers: 4
data:
  batch_size: 16
