$schema: https://azuremlschemas.azureedge.net/latest/commandJob.schema.json
name: resnet-1
display_name: ResNet für Bilder
experiment_name: vision
description: |
  Two lines
  of text.
tags:
  python: 3.10
  draft:
environment: azureml:torch@latest
compute: azureml:gpu-cluster
code: ./src
command: >-
  python train.py --lr ${{inputs.lr}}
  --data ${{ inputs.data }} --out ${{outputs.model}}
inputs:
  lr: 1e-3
  seed: 007
  data:
    type: uri_folder
    path: /mnt/images
    mode: ro_mount
  labels:
    path: ./src/conf/labels.csv
outputs:
  model:
  report:
    type: uri_file
    path: /mnt/report.txt
environment_variables:
  NCCL_DEBUG: INFO
  SEED: ${{inputs.seed}}
resources:
  instance_count: 2
  instance_type: Standard_NC24
  gpus_per_instance: 4
  cpus_per_instance: 16
  memory_per_instance: 64GiB
  node_labels:
    rack: a
distribution:
  type: PyTorch
  process_count_per_instance: 4
queue_settings:
  job_tier: Spot
  priority: 3
  team: cv
  resource_exhausted_strategy: throw_error
  timeout: 1h30m
limits:
  timeout: 3600
  max_restarts: 0
  stop_grace: 2.5
services:
  board:
    job_service_type: TensorBoard
    log_dir: runs/tb
  lab:
    type: jupyter_lab
    command: jupyter lab
    port: 8888
    nodes: all
