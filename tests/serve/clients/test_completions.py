"""OpenAI's client with plain chats and raw prompts, against the tiny Llama's reference replies."""

import json
from pathlib import Path
from typing import Any

import openai
from openai.types import Completion
from openai.types.chat import ChatCompletion
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from scripted import LLAMA
from served import NAME, Served

REFERENCE = json.loads((LLAMA / "reference.json").read_text())
CASES = {case["name"]: case for case in REFERENCE["cases"]}
CHAT: dict[str, Any] = {
    "model": NAME,
    "messages": [{"role": "user", "content": CASES["chat"]["prompt"]}],
    "max_completion_tokens": len(CASES["chat"]["tokens"]),
    "temperature": 0,
    "extra_body": {"ignore_eos": True},
}
SHORT = CASES["short"]
TEXT: dict[str, Any] = {
    "model": NAME,
    "prompt": SHORT["prompt"],
    "max_tokens": len(SHORT["tokens"]),
    "temperature": 0,
}


class Completions(Served):
    @classmethod
    def model(cls) -> Path:
        return LLAMA

    def chat(self, **options: Any) -> ChatCompletion:
        reply: ChatCompletion = self.client.chat.completions.create(**CHAT | options)
        return reply

    def complete(self, **options: Any) -> Completion:
        reply: Completion = self.client.completions.create(**TEXT | options)
        return reply

    def test_models(self) -> None:
        self.assertEqual([model.id for model in self.client.models.list()], [NAME])

    def test_chat_whole(self) -> None:
        reply = self.chat(logprobs=True, top_logprobs=2)
        choice = reply.choices[0]
        assert choice.logprobs and choice.logprobs.content and reply.usage
        self.assertEqual(choice.message.content, CASES["chat"]["text"])
        self.assertEqual(choice.finish_reason, "length")
        self.assertEqual(len(choice.logprobs.content[0].top_logprobs), 2)
        self.assertEqual(reply.usage.prompt_tokens, len(CASES["chat"]["prompt_tokens"]))

    def test_chat_streamed(self) -> None:
        *chunks, last = self.client.chat.completions.create(
            **CHAT, stream=True, stream_options={"include_usage": True}
        )
        text = "".join(str(chunk.choices[0].delta.content) for chunk in chunks)
        assert last.usage
        self.assertEqual(text, CASES["chat"]["text"])
        self.assertEqual(last.usage.completion_tokens, len(CASES["chat"]["tokens"]))

    def test_several_choices_are_the_same_whole_and_through_the_stream_helper(
        self,
    ) -> None:
        options: dict[str, Any] = {"n": 3, "temperature": 2, "seed": 1}
        texts = [choice.message.content for choice in self.chat(**options).choices]
        with self.client.chat.completions.stream(**CHAT | options) as stream:
            choices = stream.until_done().current_completion_snapshot.choices
        self.assertEqual([choice.message.content for choice in choices], texts)
        self.assertEqual({choice.message.role for choice in choices}, {"assistant"})
        self.assertEqual(len(set(texts)), 3)

    def test_completion_whole(self) -> None:
        choice = self.complete(logprobs=1).choices[0]
        assert choice.logprobs and choice.logprobs.tokens
        self.assertEqual(choice.text, SHORT["text"])
        self.assertEqual(len(choice.logprobs.tokens), len(SHORT["tokens"]))

    def test_completion_streamed(self) -> None:
        full = SHORT["text"]
        stop = full[-3:]
        # The client's type for a chunk wants a finish reason, which only the last one has.
        chunks = self.openai_client(strict=False).completions.create(
            **TEXT, stop=[stop], stream=True
        )
        choices = [chunk.choices[0] for chunk in chunks]
        self.assertEqual("".join(it.text for it in choices), full[: full.index(stop)])
        self.assertEqual(choices[-1].finish_reason, "stop")

    def test_a_list_of_prompts(self) -> None:
        prompts = ["Fog", SHORT["prompt"]]
        alone = [self.complete(prompt=it).choices[0].text for it in prompts]
        together = self.complete(prompt=prompts).choices
        self.assertEqual([(it.index, it.text) for it in together], [*enumerate(alone)])

    def test_echo_scores_a_text_as_it_was_scored_when_made(self) -> None:
        made = self.complete(logprobs=0).choices[0].logprobs
        tokens = SHORT["prompt_tokens"] + SHORT["tokens"]
        # The client's type has no room for the null that OpenAI too gives the first token.
        reply = self.openai_client(strict=False).completions.create(
            model=NAME, prompt=tokens, max_tokens=0, echo=True, logprobs=0
        )
        echoed = reply.choices[0].logprobs
        assert made and made.token_logprobs and echoed and echoed.token_logprobs
        self.assertIsNone(echoed.token_logprobs[0])
        again = echoed.token_logprobs[len(SHORT["prompt_tokens"]) :]
        for found, expected in zip(again, made.token_logprobs, strict=True):
            self.assertAlmostEqual(found, expected, delta=0.02)

    def test_tokenize_and_a_bias_for_the_token(self) -> None:
        def post(path: str, **body: Any) -> Any:
            return self.client.post(self.url + path, body=body, cast_to=object)

        [token] = post("/tokenize", content="z")["tokens"]
        self.assertEqual(post("/detokenize", tokens=[token] * 2)["content"], "zz")
        reply = self.chat(logit_bias={str(token): 100}, max_completion_tokens=4)
        self.assertEqual(reply.choices[0].message.content, "zzzz")

    def test_cached_tokens(self) -> None:
        for expected in [0, 32]:
            usage = self.complete(prompt=list(range(50, 90))).usage
            assert usage and usage.prompt_tokens_details
            self.assertEqual(usage.prompt_tokens_details.cached_tokens, expected)

    def test_refusals(self) -> None:
        with self.assertRaisesRegex(openai.BadRequestError, "template") as caught:
            self.chat(tools=[{"type": "function", "function": {"name": "f"}}])
        self.assertEqual(caught.exception.param, "tools")
        with self.assertRaises(openai.AuthenticationError):
            self.openai_client("wrong").models.list()

    def test_prometheus_can_parse_the_metrics(self) -> None:
        self.chat()
        text = self.client.get(f"{self.url}/metrics", cast_to=str)
        families = text_string_to_metric_families(text)  # type: ignore[no-untyped-call]
        kinds = {it.name: it.type for it in families}
        self.assertEqual(kinds["hipgraph_time_to_first_token_seconds"], "histogram")
        self.assertEqual(kinds["hipgraph_graph_replays"], "counter")
