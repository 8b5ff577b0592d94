"""Anthropic's client with the Messages API."""

from typing import Any

import anthropic
from anthropic.types import ParsedMessage
from scripted import ANSWER, THOUGHT
from served import NAME, QUESTION, TIDE_SCHEMA, Served, Tide

USER: Any = {"role": "user", "content": QUESTION}
TOOLS: Any = [{"name": "tide", "input_schema": TIDE_SCHEMA}]
BASE: dict[str, Any] = {"model": NAME, "messages": [USER], "max_tokens": 200}


class Messages(Served):
    def setUp(self) -> None:
        self.messages = self.anthropic_client().messages

    def whole(self, **options: Any) -> ParsedMessage[Any]:
        return self.messages.parse(**BASE | options)

    def streamed(self, **options: Any) -> ParsedMessage[Any]:
        with self.messages.stream(**BASE | options) as stream:
            return stream.get_final_message()

    def assert_says(self, reply: ParsedMessage[Any], text: str) -> None:
        self.assertEqual([it.text for it in reply.content if it.type == "text"], [text])

    def test_a_loop_calls_a_tool_and_answers(self) -> None:
        options: dict[str, Any] = {"tools": TOOLS, "thinking": {"type": "adaptive"}}
        for ask in [self.whole, self.streamed]:
            with self.subTest(ask.__name__):
                first = ask(**options)
                thought, call = first.content
                assert thought.type == "thinking" and call.type == "tool_use"
                self.assertEqual(first.stop_reason, "tool_use")
                self.assertEqual(thought.thinking, THOUGHT)
                self.assertEqual((call.name, call.input), ("tide", {"port": "Oban"}))

                result = {"type": "tool_result", "tool_use_id": call.id, "content": "6"}
                history = [
                    USER,
                    {"role": "assistant", "content": first.content},
                    {"role": "user", "content": [result]},
                ]
                second = ask(**options, messages=history)
                self.assertEqual(second.stop_reason, "end_turn")
                self.assert_says(second, ANSWER)

    def test_the_clients_own_loop_runs_the_tool(self) -> None:
        ports = []

        @anthropic.beta_tool
        def tide(port: str) -> str:
            """Gives the time of high water."""
            ports.append(port)
            return "06:00"

        runner = self.anthropic_client().beta.messages.tool_runner(
            model=NAME, messages=[USER], max_tokens=200, tools=[tide]
        )
        [block] = runner.until_done().content
        self.assertEqual((ports, block.to_dict()["text"]), (["Oban"], ANSWER))

    def test_a_named_call_is_not_the_one_that_the_model_prefers(self) -> None:
        tools = [*TOOLS, {"name": "ferry", "input_schema": TIDE_SCHEMA}]
        choice = {"type": "tool", "name": "ferry"}
        greedy = {"temperature": 0}
        [call] = self.streamed(
            tools=tools, tool_choice=choice, extra_body=greedy
        ).content
        assert call.type == "tool_use"
        self.assertEqual(call.name, "ferry")
        Tide.model_validate(call.input)

    def test_constrained_output(self) -> None:
        for ask in [self.whole, self.streamed]:
            reply = ask(output_format=Tide, extra_body={"temperature": 0})
            self.assertIsInstance(reply.parsed_output, Tide)

    def test_a_stop_sequence(self) -> None:
        reply = self.streamed(stop_sequences=["never", "at si"])
        self.assert_says(reply, "High water is ")
        self.assertEqual(reply.stop_reason, "stop_sequence")
        self.assertEqual(reply.stop_sequence, "at si")

    def test_a_last_assistant_message_is_continued(self) -> None:
        start = {"role": "assistant", "content": "High water:"}
        self.assert_says(self.whole(messages=[USER, start]), " six.")

    def test_count_tokens(self) -> None:
        count = self.messages.count_tokens(model=NAME, messages=[USER], tools=TOOLS)
        usage = self.streamed(tools=TOOLS).usage
        total = usage.input_tokens + (usage.cache_read_input_tokens or 0)
        self.assertEqual(count.input_tokens, total)

    def test_refusals(self) -> None:
        image = {"type": "image", "source": {"type": "base64", "data": ""}}
        with self.assertRaisesRegex(anthropic.BadRequestError, "`image`") as caught:
            self.whole(messages=[{"role": "user", "content": [image]}])
        self.assertEqual(caught.exception.type, "invalid_request_error")
        with self.assertRaises(anthropic.AuthenticationError):
            self.anthropic_client("wrong").messages.create(**BASE)
