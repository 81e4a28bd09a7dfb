# muster job submit examples/jobs/pytorch/job.yml
display_name: Fit a line with DistributedDataParallel
code: .
command: python fit.py --steps ${{inputs.steps}} --model ${{outputs.model}}
inputs:
  steps: 100
outputs:
  model:
    type: uri_folder
resources:
  instance_count: 2
  gpus_per_instance: 1
distribution:
  type: pytorch
  process_count_per_instance: 1
