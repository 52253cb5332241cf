"""python -m examples.finetune fit --config configs/finetune.yaml [--config configs/lora.yaml] [--data.path FILE]"""

import sys
from importlib.util import find_spec

if __name__ == "__main__":
    if missing := [name for name in ("jsonargparse", "transformers", "peft") if not find_spec(name)]:
        sys.exit(f'error: fine-tuning needs {", ".join(missing)}. Run: pip install ".[finetune]"')

    from examples.finetune.cli import main

    main()
