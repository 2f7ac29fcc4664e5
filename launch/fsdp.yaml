# One node, the transformer's weights divided among the GPUs:
#   export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280  # seconds after SIGTERM to save the answers in flight
#   accelerate launch --config_file launch/fsdp.yaml -m labinstruct train RECIPE --out RUN
# It is the same as model.shard = true. The trainer wraps the blocks itself, so no other key of
# fsdp_config has an effect.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: "no"  # the recipe's model.dtype sets the precision
fsdp_config:
  fsdp_version: 2
  fsdp_cpu_ram_efficient_loading: false
