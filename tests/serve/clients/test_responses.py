"""OpenAI's client with the Responses API."""

from typing import Any

import openai
from openai.types.responses import ParsedResponse
from scripted import ANSWER, SECOND_THOUGHT, THOUGHT
from served import NAME, QUESTION, Served, Tide

USER = {"role": "user", "content": QUESTION}
TOOLS = [openai.pydantic_function_tool(Tide, name="tide")]
BASE: dict[str, Any] = {"model": NAME, "input": QUESTION, "max_output_tokens": 200}


class Responses(Served):
    def whole(self, **options: Any) -> ParsedResponse[Any]:
        return self.client.responses.parse(**BASE | options)

    def streamed(self, **options: Any) -> ParsedResponse[Any]:
        with self.client.responses.stream(**BASE | options) as stream:
            return stream.get_final_response()

    def test_a_loop_calls_a_tool_and_answers(self) -> None:
        for ask in [self.whole, self.streamed]:
            with self.subTest(ask.__name__):
                thought, call = ask(tools=TOOLS).output
                assert thought.type == "reasoning" and call.type == "function_call"
                self.assertEqual([it.text for it in thought.content or []], [THOUGHT])
                self.assertEqual(call.parsed_arguments, Tide(port="Oban"))

                result = {
                    "type": "function_call_output",
                    "call_id": call.call_id,
                    "output": "06:00",
                }
                second = ask(tools=TOOLS, input=[USER, thought, call, result])
                self.assertEqual(second.status, "completed")
                self.assertEqual(second.output_text, ANSWER)

    def test_the_stream_helper_gathers_text_and_reasoning(self) -> None:
        thought, text = "", ""
        with self.client.responses.stream(**BASE) as stream:
            for event in stream:
                if event.type == "response.reasoning_text.delta":
                    thought += event.delta
                elif event.type == "response.output_text.delta":
                    text = event.snapshot
        self.assertEqual((thought, text), (SECOND_THOUGHT, ANSWER))

    def test_constrained_output(self) -> None:
        for ask in [self.whole, self.streamed]:
            reply = ask(text_format=Tide, temperature=0)
            self.assertIsInstance(reply.output_parsed, Tide)

    def test_a_reply_that_is_cut_off_is_incomplete(self) -> None:
        reply = self.whole(max_output_tokens=2, reasoning={"effort": "none"})
        assert reply.incomplete_details
        self.assertEqual(reply.incomplete_details.reason, "max_output_tokens")
        self.assertEqual(reply.output_text, "High water is at")

    def test_input_tokens(self) -> None:
        count = self.client.responses.input_tokens.count(model=NAME, input=QUESTION)
        usage = self.whole().usage
        assert usage
        self.assertEqual(count.input_tokens, usage.input_tokens)

    def test_nothing_is_stored(self) -> None:
        with self.assertRaises(openai.BadRequestError) as caught:
            self.whole(previous_response_id=self.whole().id)
        self.assertEqual(caught.exception.param, "previous_response_id")
