"""Starts the real server, on the CPU and on loopback, for OpenAI's and Anthropic's own clients.

HIPGRAPH=target/debug/hipgraph python -m unittest discover tests/serve/clients
"""

import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import Any, Literal

import anthropic
import openai
import pydantic
from scripted import write_model

KEY = "test-key"
NAME = "tiny"
QUESTION = "When is high water in Oban?"


class Tide(pydantic.BaseModel):
    """The arguments of the tool, and the form of a constrained answer."""

    port: Literal["Oban", "Wick"]


TIDE_SCHEMA: dict[str, Any] = Tide.model_json_schema()


class Served(unittest.TestCase):
    """The tests of one class share a server. Clients check every response against their types."""

    url: str
    client: openai.OpenAI

    @classmethod
    def model(cls) -> Path:
        folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        write_model(folder, "tide", ['{"port": ', '"Oban"}'])
        return folder

    @classmethod
    def setUpClass(cls) -> None:
        flags = f"--backend cpu --port 0 --context 1024 --served-model-name {NAME}"
        server = subprocess.Popen(
            [os.environ["HIPGRAPH"], "serve", "--model", cls.model(), *flags.split()],
            env=os.environ | {"HIPGRAPH_API_KEY": KEY},
            stderr=subprocess.PIPE,
            text=True,
        )
        cls.enterClassContext(server)
        cls.addClassCleanup(server.terminate)
        assert server.stderr
        log = ""
        for line in server.stderr:
            log += line
            if line.startswith("Ready"):
                break
        else:
            raise RuntimeError(log)
        cls.url = re.findall(r"http://127.0.0.1:\d+", log)[0]
        cls.client = cls.openai_client()

    @classmethod
    def openai_client(cls, key: str = KEY, strict: bool = True) -> openai.OpenAI:
        client = openai.OpenAI(
            base_url=f"{cls.url}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=strict,
        )
        return cls.enterClassContext(client)

    @classmethod
    def anthropic_client(cls, key: str = KEY) -> anthropic.Anthropic:
        client = anthropic.Anthropic(
            base_url=cls.url,
            api_key=key,
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )
        return cls.enterClassContext(client)
