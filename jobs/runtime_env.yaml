# For `ray job submit --runtime-env jobs/runtime_env.yaml`, from the root of the checkout.
# Your programs travel with the job. The package does not: it would come first on every worker's
# path, and hide the one whose C extensions were built for the node by cluster.yaml.
working_dir: .

# Ray also leaves out whatever .gitignore names.
excludes: [/wdsray, /.git, /.venv, /benchmarks, /docs, /tests, "*.tar", "*.tar.*"]

env_vars:
  PYTHONUNBUFFERED: "1"
