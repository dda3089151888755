"""Filter, resize, shuffle or group shards on a cluster. It takes the options of `wdsray reshard`.

    ray job submit --runtime-env jobs/runtime_env.yaml -- python jobs/preprocess.py \
        s3://lab/screen/ s3://lab/small/ --resize 256 --shuffle --max-bytes 500MB
"""

import sys

from wdsray.cli import main

if __name__ == "__main__":
    main(["reshard", *sys.argv[1:]])
