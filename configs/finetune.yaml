# Use this to fine-tune a Hugging Face language model on your own text. It needs: pip install ".[finetune]"
#
#   python -m examples.finetune fit --config configs/finetune.yaml --data.path book.txt
#
# It runs on 2 CPU ranks. Add `--trainer.accelerator gpu --trainer.devices auto` to use GPUs.
seed_everything: 0
trainer:
  strategy:
    class_path: lightning_fsdp_ext.FSDPExtStrategy
    init_args:
      activation_checkpointing_policy: auto
      state_dict_type: sharded
  accelerator: cpu
  devices: 2
  max_steps: 100
  accumulate_grad_batches: 2
  gradient_clip_val: 1.0
  # This counts micro-batches, so validation runs every 50 optimizer steps.
  val_check_interval: 100
  check_val_every_n_epoch: null
  limit_val_batches: 5
  log_every_n_steps: 1
  # Each run gets its own runs/finetune/version_N, with its metrics, configuration, checkpoints and model.
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args:
      save_dir: runs
      name: finetune
  callbacks:
    - class_path: lightning.pytorch.callbacks.TQDMProgressBar
    # This keeps the latest checkpoint, so that you can resume a run that was stopped.
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        every_n_train_steps: 50
        save_last: link
    # With this, a resumed run sees the same data and random numbers as one that was never stopped.
    - class_path: lightning_fsdp_ext.callbacks.ExactResume
    - class_path: lightning_fsdp_ext.callbacks.GradientMonitor
      init_args:
        every_n_steps: 10
        per: block
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  learning_rate: 1.0e-4
data:
  context: 128
  batch_size: 2
