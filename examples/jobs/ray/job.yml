# muster job submit examples/jobs/ray/job.yml
display_name: Count primes with Ray
code: .
command: python primes.py
resources:
  instance_count: 3
  gpus_per_instance: 1
  cpus_per_instance: 1
distribution:
  type: ray
