"""Index shards on a cluster. It takes the options of `wdsray index`.

    ray job submit --runtime-env jobs/runtime_env.yaml -- python jobs/index.py \
        s3://lab/screen/ --index-dir s3://lab/index --column json.experiment
"""

import sys

from wdsray.cli import main

if __name__ == "__main__":
    main(["index", *sys.argv[1:]])
