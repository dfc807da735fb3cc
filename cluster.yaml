# A Ray cluster on AWS: a head node that runs no tasks, and spot workers that scale from zero.
# Follow docs/clusters.md, replace the placeholders in capitals, then run: ray up cluster.yaml
cluster_name: boxscore
max_workers: 12
idle_timeout_minutes: 5
upscaling_speed: 4

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

# boxscore reads each node type's `resources` and `max_workers` to plan a job.
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # prevents Ray from scheduling tasks on the head
    node_config:
      <<: &every_node
        # The image needs the NVIDIA driver, and python3 with pip or venv. scripts/setup installs Python 3.14.
        ImageId: ami-DEEP_LEARNING_BASE_UBUNTU
        # Without a security group and an instance profile, Ray opens SSH to all addresses and grants all of S3.
        SecurityGroupIds: [sg-FROM_THE_STACK]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}
      InstanceType: m7i.xlarge
      IamInstanceProfile: {Name: boxscore-head}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *every_node
      InstanceType: g6.2xlarge
      IamInstanceProfile: {Name: boxscore-worker}
      InstanceMarketOptions: {MarketType: spot}
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      <<: *every_node
      InstanceType: c7a.4xlarge
      IamInstanceProfile: {Name: boxscore-worker}
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  ~/boxscore: .
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_exclude: [.git, .venv, .tools, runs, scores]
rsync_filter: [.gitignore]

setup_commands:
  - ~/boxscore/scripts/setup boto3  # the head uses boto3 to launch workers
  - |
    cat > ~/boxscore.env <<'END'
    export PATH="$HOME/boxscore/.venv/bin:$PATH"
    export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
    # The pipeline file that `python jobs/train_all.py` runs when it has no arguments.
    export BOXSCORE_TRAIN_PIPELINE=s3://RESULTS_BUCKET/train.yaml
    END
  # Inserted as the first line, because Ubuntu's .bashrc returns early in a non-interactive shell.
  - grep -q boxscore.env ~/.bashrc || sed -i '1i . ~/boxscore.env' ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

# Jobs run in the directory where Ray was started.
head_start_ray_commands:
  - . ~/boxscore.env && ray stop
  - >-
    . ~/boxscore.env && cd ~/boxscore && ulimit -n 65536 &&
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - . ~/boxscore.env && ray stop
  - . ~/boxscore.env && cd ~/boxscore && ulimit -n 65536 && ray start --address=$RAY_HEAD_IP:6379
