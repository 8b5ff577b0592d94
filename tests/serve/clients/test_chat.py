"""OpenAI's client with tools, reasoning and constraints in chat completions."""

from typing import Any

import openai
from openai.types.chat import ParsedChatCompletion
from scripted import ANSWER, SECOND_THOUGHT, THOUGHT
from served import NAME, QUESTION, Served, Tide

USER: Any = {"role": "user", "content": QUESTION}
TOOLS = [openai.pydantic_function_tool(Tide, name="tide")]
BASE: dict[str, Any] = {"model": NAME, "messages": [USER], "max_tokens": 200}


class Chat(Served):
    def whole(self, **options: Any) -> ParsedChatCompletion[Any]:
        return self.client.chat.completions.parse(**BASE | options)

    def streamed(self, **options: Any) -> ParsedChatCompletion[Any]:
        with self.client.chat.completions.stream(**BASE | options) as stream:
            return stream.get_final_completion()

    def test_a_loop_calls_a_tool_and_answers(self) -> None:
        for ask in [self.whole, self.streamed]:
            with self.subTest(ask.__name__):
                [first] = ask(tools=TOOLS).choices
                [call] = first.message.tool_calls or []
                self.assertEqual(first.finish_reason, "tool_calls")
                self.assertEqual(first.message.to_dict()["reasoning_content"], THOUGHT)
                self.assertEqual(call.function.parsed_arguments, Tide(port="Oban"))

                result = {"role": "tool", "tool_call_id": call.id, "content": "06:00"}
                history = [USER, first.message, result]
                [second] = ask(tools=TOOLS, messages=history).choices
                self.assertEqual(second.finish_reason, "stop")
                self.assertEqual(second.message.content, ANSWER)

    def test_arguments_stream_as_they_come(self) -> None:
        kind = "tool_calls.function.arguments.delta"
        with self.client.chat.completions.stream(**BASE, tools=TOOLS) as stream:
            deltas = [
                it.to_dict()["arguments_delta"] for it in stream if it.type == kind
            ]
        self.assertGreater(len([it for it in deltas if it]), 1)

    def test_a_named_call_is_not_the_one_that_the_model_prefers(self) -> None:
        tools = [*TOOLS, openai.pydantic_function_tool(Tide, name="ferry")]
        choice = {"type": "function", "function": {"name": "ferry"}}
        [reply] = self.whole(tools=tools, tool_choice=choice, temperature=0).choices
        [call] = reply.message.tool_calls or []
        self.assertEqual(call.function.name, "ferry")
        self.assertIsInstance(call.function.parsed_arguments, Tide)

    def test_reasoning_comes_apart_and_can_be_turned_off(self) -> None:
        for effort, thought in [("high", SECOND_THOUGHT), ("none", None)]:
            message = self.streamed(reasoning_effort=effort).choices[0].message
            self.assertEqual(message.to_dict().get("reasoning_content"), thought)
            self.assertEqual(message.content, ANSWER)

    def test_constrained_output(self) -> None:
        for ask in [self.whole, self.streamed]:
            message = ask(response_format=Tide, temperature=0).choices[0].message
            self.assertIsInstance(message.parsed, Tide)
        for constraint in [
            {"structured_outputs": {"regex": "0[1-9]:00"}},
            {"grammar": 'root ::= "0" [1-9] ":00"'},
        ]:
            message = self.whole(extra_body=constraint).choices[0].message
            self.assertRegex(message.content or "", "^0[1-9]:00$")

    def test_a_last_assistant_message_is_continued(self) -> None:
        start = {"role": "assistant", "content": "High water:"}
        message = self.whole(messages=[USER, start]).choices[0].message
        self.assertEqual(message.content, " six.")

    def test_an_unsupported_keyword_is_named(self) -> None:
        schema = {"name": "ports", "schema": {"type": "array", "uniqueItems": True}}
        with self.assertRaisesRegex(openai.BadRequestError, "uniqueItems"):
            self.whole(response_format={"type": "json_schema", "json_schema": schema})
