# For `ray job submit --runtime-env jobs/runtime_env.yaml`, from the root of the checkout.
# The checkout travels with the job and comes first on every worker's path, so a job runs the code
# as it is now. Its dependencies are on the nodes already: see setup_commands in cluster.yaml.
working_dir: .

# Ray also leaves out whatever .gitignore names.
excludes: [/.git, /.venv, /benchmarks, /docs, /tests, "*.tar", "*.tar.*"]

env_vars:
  PYTHONUNBUFFERED: "1"
