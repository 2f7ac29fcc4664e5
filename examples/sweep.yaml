# A W&B sweep on the simulated lab. Run `make demo` first, and then:
#
#     wandb sweep --project labinstruct examples/sweep.yaml
#     wandb agent --count 8 ENTITY/labinstruct/SWEEP_ID
#
# Each trial goes to runs/sweep/RUN_ID. For your own model, name your recipe below.
program: labinstruct
command: ["${env}", "${program}", train, runs/demo/recipe.toml, --out, runs/sweep, "${args}"]
method: bayes
metric:
  name: result/dev  # dev chooses, so that test stays held out
  goal: maximize
parameters:  # any key of a recipe
  train.learning_rate:
    distribution: log_uniform_values
    min: 0.001
    max: 0.02
  rollout.group_size:
    values: [8, 16]
  train.rounds:
    value: 1
  wandb.adapter:
    value: false
