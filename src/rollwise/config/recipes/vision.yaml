# SmolVLM-256M learns to name the colour of one of four digits in a picture, on two CPU cores.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_args: {do_image_splitting: false}
data:
  train: builtin:colors
reward:
  functions: [{name: exact, args: {ignore_case: true}}]
sampling:
  max_new_tokens: 6
  truncated: keep # an answer that runs on is a wrong one
optimizer:
  lr: 2.0e-5
eval:
  max_prompts: 32
  samples: 8
run:
  steps: 5
  eval_every: 5
