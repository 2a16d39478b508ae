# yaml-language-server: $schema=../../docs/job.schema.json
#
# Reinforcement learning in miniature: a policy learns to guess the reward service's number. It is plain Python, so
# simulated GPUs do as well as real ones. In this folder:
#
#     nodeagent run --simulate 2x4 -f job.yaml
version: 1
name: guess
time: 10m
grace: 5s

groups:
  trainer:
    command: [python, trainer.py]
    gpus: 2
    env:
      STEPS: 30
      LEARNING_RATE: 2.0

  inference:
    command: [python, services.py, inference]
    workers: 4
    gpus-per-worker: 1
    service: true

  reward:
    command: [python, services.py, reward]
    gpus: 0
    cpus: 1
    service: true
    env:
      ANSWER: 7
