"""REINFORCE over ten guesses. The inference workers sample from the policy, and the reward service scores them."""

import json
import math
import os
import time
from http.client import HTTPConnection


def ask(endpoint, question):
    """All groups start together, so a service may not be listening yet."""
    while True:
        connection = HTTPConnection(endpoint)
        try:
            connection.request("POST", "/", json.dumps(question))
            return json.load(connection.getresponse())
        except ConnectionRefusedError:
            time.sleep(0.1)
        finally:
            connection.close()


servers = os.environ["NODEAGENT_GROUP_INFERENCE_ENDPOINTS"].split(",")
judge = os.environ["NODEAGENT_GROUP_REWARD_ENDPOINTS"]
logits = [0.0] * 10

for step in range(int(os.environ["STEPS"])):
    policy = [math.exp(logit) for logit in logits]
    guesses = [guess for server in servers for guess in ask(server, policy)]
    rewards = ask(judge, guesses)
    mean = sum(rewards) / len(rewards)
    for guess, reward in zip(guesses, rewards, strict=True):
        logits[guess] += float(os.environ["LEARNING_RATE"]) * (reward - mean) / len(guesses)
    if step % 5 == 0:
        print(f"step {step}: mean reward {mean:.2f}")

print(f"the policy guesses {logits.index(max(logits))}")
