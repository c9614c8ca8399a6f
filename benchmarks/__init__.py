"""jaxmlr timed beside its peers. Run `python -m benchmarks --help`.

`suites` lists the cases. Each case pairs a `data.Spec` with one of the `jobs`, which holds a float64 reference
and the contenders. `measure` times them, `compare` judges them, and `report` and `chart` show the result.
"""

import os

# The peers, and the probes' own processes, need their share of the card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
