# GSM8K with a calculator. From the repository's root: rollwise train examples/calculator.yaml
model:
  name: Qwen/Qwen3-0.6B
data:
  train: openai/gsm8k:main:train
  system_prompt: Use the calculator for all arithmetic. Put the final answer in \boxed{}.
  chat_template_args: {enable_thinking: false}
environment:
  tools: examples/calculator.py:calculator
batch:
  groups: 32
run:
  steps: 200
  eval_every: 25
