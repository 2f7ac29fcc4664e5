# One node, the whole model on each GPU:
#   export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280  # seconds after SIGTERM to save the answers in flight
#   accelerate launch --config_file launch/ddp.yaml -m labinstruct train RECIPE --out RUN
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"  # the recipe's model.dtype sets the precision
