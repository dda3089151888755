# A Ray cluster on AWS: `ray up cluster.yaml`, from the root of the checkout.
# It is valid under Ray's schema, but has not been launched on a cloud. See docs/cluster.md.
cluster_name: wdsray
max_workers: 24
upscaling_speed: 2.0
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2 # That of the bucket.
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  # With no CPUs to offer, the head runs Ray's services and the jobs' drivers, but no tasks.
  head:
    resources: {CPU: 0}
    labels: {role: head}
    node_config:
      InstanceType: m6i.2xlarge
      # The launcher's default image is Ubuntu 18.04, which is too old for PyTorch's wheels.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      IamInstanceProfile: {Name: wdsray-head}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3}

  # On demand, since losing a trainer restarts training from its last checkpoint.
  # The second label keeps reading away, which would otherwise launch these nodes for their CPUs.
  trainer:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    labels: {role: trainer, wdsray/reads: never}
    node_config:
      InstanceType: g5.12xlarge
      ImageId: *image
      IamInstanceProfile: {Name: wdsray-worker}
      BlockDeviceMappings: *disk

  # Spot, since a lost reader's tasks run again elsewhere and give the same batches.
  reader:
    min_workers: 0
    max_workers: 20
    resources: {CPU: 32}
    labels: {role: reader}
    node_config:
      InstanceType: c6i.8xlarge
      ImageId: *image
      IamInstanceProfile: {Name: wdsray-worker}
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk

# wdsray is not on PyPI, so every node gets the checkout and installs that.
# A folder named ~/wdsray would hide the package from programs that start in ~.
file_mounts:
  ~/wdsray-checkout: .
rsync_exclude: ["**/.git", "**/.venv", "**/*.tar"]
rsync_filter: [.gitignore]

# Nodes join days apart, and Ray refuses one whose Python or Ray differs, even by a patch version.
setup_commands:
  - /usr/bin/python3 -m pip install --user uv
  - test -d ~/venv || ~/.local/bin/uv venv --python 3.11.7 ~/venv
  - >-
    ~/.local/bin/uv pip install --python ~/venv --constraint ~/wdsray-checkout/constraints.txt
    --reinstall-package wdsray --editable "$HOME/wdsray-checkout[all]" boto3
  # The C extensions are optional, so the installer would not say that one had failed to build.
  - ~/venv/bin/python -c 'from wdsray.media import _jpeg_window, _png, _resize'
  - grep -q venv/bin/activate ~/.bashrc || echo '. ~/venv/bin/activate' >> ~/.bashrc

# The dashboard and its job server stay on the head's loopback: reach them with `ray dashboard`.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --object-manager-port=8076
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
