# muster job submit examples/jobs/tensorflow/job.yml
display_name: Sum squares on a parameter server
code: .
command: python squares.py
resources:
  instance_count: 3
distribution:
  type: tensorflow
  worker_count: 2
  parameter_server_count: 1
services:
  board:
    type: tensor_board
