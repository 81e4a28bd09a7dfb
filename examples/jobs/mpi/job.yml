# muster job submit examples/jobs/mpi/job.yml
display_name: Integrate for pi with MPI
code: .
command: python pi.py
resources:
  instance_count: 3
distribution:
  type: mpi
  process_count_per_instance: 2
