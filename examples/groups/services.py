"""The two services. Each worker listens on the port that nodeagent leased for it, until it is stopped."""

import json
import os
import random
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

RANK = int(os.environ["RANK"])


def inference(policy):
    return random.choices(range(len(policy)), weights=policy, k=16)


def reward(guesses):
    return [float(guess == int(os.environ["ANSWER"])) for guess in guesses]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer(question)).encode())

    def log_message(self, *arguments):
        pass


answer = {"inference": inference, "reward": reward}[sys.argv[1]]
random.seed(RANK)
endpoint = os.environ[f"NODEAGENT_GROUP_{os.environ['NODEAGENT_GROUP'].upper()}_ENDPOINTS"].split(",")[RANK]
server = HTTPServer((endpoint.rpartition(":")[0], int(os.environ["NODEAGENT_PORT"])), Handler)
print(f"serving at {endpoint}, with GPUs [{os.environ['CUDA_VISIBLE_DEVICES']}]")
server.serve_forever()
