"""Train on a cluster. It takes the options of examples/train_experiments.py, which it runs.

ray job submit --runtime-env jobs/runtime_env.yaml -- python jobs/train.py \
    --shards s3://lab/small/ --group json.experiment --workers 8 --gpu \
    --reader-label role=reader --storage s3://lab/runs
"""

import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"

if __name__ == "__main__":
    sys.path.insert(0, str(EXAMPLES))
    # As __main__, its functions reach the workers by value, so they need not import it.
    runpy.run_path(str(EXAMPLES / "train_experiments.py"), run_name="__main__")
