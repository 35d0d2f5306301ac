# kvcomm serve --ray-config configs/serve/ray.yaml --model MODEL --store redis://HOST
# Every node needs kvcomm with its `ray` extra, and must reach the store.
version: 1

# The cluster that this machine is a node of. Without an address, a local Ray is started.
address: auto

# That of the application in Ray Serve. Starting again under one name replaces what a killed command left.
name: kvcomm

# Any options of Ray Serve's `@serve.deployment`.
deployment:
  ray_actor_options: {num_cpus: 4, num_gpus: 1}
  # A replica with this many calls is overloaded, and a team's next call goes to another.
  max_ongoing_requests: 16
  autoscaling_config: {min_replicas: 2, max_replicas: 8, target_ongoing_requests: 8}
