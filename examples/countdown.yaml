# Countdown: make a target from a few numbers. From the repository's root: rollwise train examples/countdown.yaml
model:
  name: Qwen/Qwen2.5-3B-Instruct
data:
  train: builtin:countdown
reward:
  functions: examples/countdown.py:reaches_target
sampling:
  stop: "</answer>"
batch:
  groups: 32
algorithm:
  preset: dapo
run:
  steps: 300
  eval_every: 25
