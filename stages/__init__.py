"""One module per DVC stage, each run as `python -m stages NAME`."""

import sys
from importlib.util import find_spec

# `.venv/bin/dvc repro` starts the stages with whichever Python comes first on PATH.
if not all(map(find_spec, ("dvc", "torch", "transformers", "mlflow"))):
    sys.exit(
        f"error: {sys.executable} lacks this project's packages. Run `python3 start.py setup` "
        "once, then activate the environment that it names."
    )
