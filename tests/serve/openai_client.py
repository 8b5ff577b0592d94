"""OpenAI's own Python client against the real server, on the CPU and on loopback.

python tests/serve/openai_client.py target/debug/hipgraph
"""

import json
import os
import re
import subprocess
import sys
import unittest
from pathlib import Path

import openai
from prometheus_client.openmetrics.parser import text_string_to_metric_families

MODEL = "tests/fixtures/llama"
KEY = "test-key"
CASES = {
    case["name"]: case
    for case in json.loads(Path(MODEL, "reference.json").read_text())["cases"]
}


def connect(port, key):
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        # Every response is checked against the client's own types.
        _strict_response_validation=True,
    )


class Client(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        server = subprocess.Popen(
            [COMMAND, "serve", "--backend", "cpu", "--model", MODEL, "--port", "0"],
            env=os.environ | {"HIPGRAPH_API_KEY": KEY},
            stderr=subprocess.PIPE,
            text=True,
        )
        cls.enterClassContext(server)
        cls.addClassCleanup(server.terminate)
        cls.port = re.search(r":(\d+),", server.stderr.readline())[1]
        next(line for line in server.stderr if line.startswith("Ready"))
        cls.client = cls.enterClassContext(connect(cls.port, KEY))

    def chat_arguments(self):
        return {
            "model": MODEL,
            "messages": [{"role": "user", "content": CASES["chat"]["prompt"]}],
            "max_completion_tokens": len(CASES["chat"]["tokens"]),
            "temperature": 0,
            "extra_body": {"ignore_eos": True},
        }

    def chat(self, **options):
        return self.client.chat.completions.create(**self.chat_arguments() | options)

    def complete(self, **options):
        arguments = {
            "model": MODEL,
            "prompt": CASES["short"]["prompt"],
            "max_tokens": len(CASES["short"]["tokens"]),
            "temperature": 0,
        }
        return self.client.completions.create(**arguments | options)

    def test_models(self):
        self.assertEqual([model.id for model in self.client.models.list()], [MODEL])

    def test_chat_whole(self):
        reply = self.chat(logprobs=True, top_logprobs=2)
        choice = reply.choices[0]
        self.assertEqual(choice.message.content, CASES["chat"]["text"])
        self.assertEqual(choice.finish_reason, "length")
        self.assertEqual(len(choice.logprobs.content[0].top_logprobs), 2)
        self.assertEqual(reply.usage.prompt_tokens, len(CASES["chat"]["prompt_tokens"]))

    def test_chat_streamed(self):
        *chunks, last = self.chat(stream=True, stream_options={"include_usage": True})
        text = "".join(chunk.choices[0].delta.content for chunk in chunks)
        self.assertEqual(text, CASES["chat"]["text"])
        self.assertEqual(last.usage.completion_tokens, len(CASES["chat"]["tokens"]))

    def test_chat_through_the_stream_helper(self):
        with self.client.chat.completions.stream(**self.chat_arguments()) as stream:
            stream.until_done()
            message = stream.current_completion_snapshot.choices[0].message
        self.assertEqual(message.role, "assistant")
        self.assertEqual(message.content, CASES["chat"]["text"])

    def test_completion_whole(self):
        choice = self.complete(logprobs=1).choices[0]
        self.assertEqual(choice.text, CASES["short"]["text"])
        self.assertEqual(len(choice.logprobs.tokens), len(CASES["short"]["tokens"]))

    def test_completion_streamed(self):
        # The client's type for a chunk wants a finish reason, which only the last one has.
        lenient = self.client.with_options(
            _extra_kwargs={"_strict_response_validation": False}
        )
        full = CASES["short"]["text"]
        stop = full[-3:]
        chunks = lenient.completions.create(
            model=MODEL,
            prompt=CASES["short"]["prompt"],
            temperature=0,
            stop=[stop],
            stream=True,
        )
        choices = [chunk.choices[0] for chunk in chunks]
        self.assertEqual("".join(it.text for it in choices), full[: full.index(stop)])
        self.assertEqual(choices[-1].finish_reason, "stop")

    def test_cached_tokens(self):
        replies = [self.complete(prompt=list(range(50, 90))) for _ in range(2)]
        cached = [it.usage.prompt_tokens_details.cached_tokens for it in replies]
        self.assertEqual(cached, [0, 32])

    def test_refusals(self):
        with self.assertRaises(openai.BadRequestError) as caught:
            self.chat(tools=[{"type": "function", "function": {"name": "f"}}])
        self.assertEqual(caught.exception.param, "tools")
        with (
            self.assertRaises(openai.AuthenticationError),
            connect(self.port, "wrong") as client,
        ):
            client.models.list()

    def test_prometheus_can_parse_the_metrics(self):
        self.chat()
        text = self.client.get(f"http://127.0.0.1:{self.port}/metrics", cast_to=str)
        kinds = {it.name: it.type for it in text_string_to_metric_families(text)}
        self.assertEqual(kinds["hipgraph_time_to_first_token_seconds"], "histogram")
        self.assertEqual(kinds["hipgraph_graph_replays"], "counter")


if __name__ == "__main__":
    COMMAND = sys.argv.pop(1)
    unittest.main()
