# Use this to look at gradients and to edit them. It draws gradient_flow.png in the run's folder. Drawing needs
# matplotlib: pip install ".[plot]"
#
#   python -m examples.train fit --config configs/demo.yaml --config configs/gradients.yaml
trainer:
  # Callbacks run in this order, so the monitor sees the gradients before they are edited.
  callbacks:
    - class_path: lightning.pytorch.callbacks.TQDMProgressBar
    - class_path: lightning_fsdp_ext.callbacks.GradientMonitor
      init_args:
        every_n_steps: 2
        per: parameter
        on_non_finite: raise
        heat_map: true
    - class_path: examples.centralize.CentralizeGradients
