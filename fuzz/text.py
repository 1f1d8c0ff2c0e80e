"""Think tags and tool calls in a model's text. However it is split, a listener hears just the reply's answer."""

import atheris

from fuzz.harness import Choices, run, several, split

with atheris.instrument_imports(include=["streamflow.wire", "streamflow.providers"]):
    from streamflow.llm.model import Listener
    from streamflow.providers.text_tools import LiveAnswer, read_constrained, read_free
    from streamflow.wire.reasoning import LiveReasoning, split_reasoning

SPACES = (" ", "\n", "\t", " " * 70, "\n" * 70)
THOUGHTS = ("<think>", "</think>", "<", "</", "think>", "a", "\u4e2d", "```", *SPACES)
CALLS = (
    *('{"name": "f", "arguments": {"a": 1}}', '{"name": "g"', "{", '"name"', ":", '"f"', '"' + "f" * 70 + '"', "}"),
    *(', "arguments": ', ', "parameters": ', "[", "NaN", "1e999", "1" * 5000, '"\\ud800"', ', "name": 1'),
    *("<tool_call>", "</tool_call>", "```", "```json", "<", "a", "a" * 70, *SPACES),
)
ANSWERS = ('"', '"}', "a", "\\", "\\n", "\\u", "00e9", "\\ud83d", "\\ude00", "\\x", *SPACES)


class Heard(Listener):
    text = ""

    def chunk(self, at: float, text: str, thinking: str) -> None:
        self.text += text


def check_thinking(choices: Choices) -> None:
    text, live = "".join(several(choices, THOUGHTS, 10)), LiveReasoning(lambda mark: False)
    heard = [*map(live.feed, split(choices, text)), live.flush()]
    said, thought = ("".join(pieces) for pieces in zip(*heard, strict=True))
    answer, thinking = split_reasoning(text, None, lambda mark: False)
    if text.lstrip().startswith(("<think>", "</think>")):
        assert (said, thought.strip()) == (answer, thinking), text
    else:  # a closing tag that was never opened comes too late for a listener
        assert (said, thought) == (text, "") and text.endswith(answer), text


def check_calls(choices: Choices, *, constrained: bool) -> None:
    if constrained:
        text = '{"answer": "' + "".join(several(choices, ANSWERS, 10))
        answer, calls = read_constrained(text, None)
    else:
        text = "".join(several(choices, CALLS, 12))
        answer, calls = read_free(text, {"f"})
    live = LiveAnswer(heard := Heard(), constrained)
    for piece in split(choices, text):
        live.chunk(0.0, piece, "")
    live.finish(answer)
    assert heard.text == answer, (text, heard.text, answer)
    "".join([answer, *(call.function.name + call.function.arguments for call in calls)]).encode()


def check(choices: Choices) -> None:
    if choices.ConsumeIntInRange(0, 3) == 0:
        check_thinking(choices)
    else:
        check_calls(choices, constrained=choices.ConsumeBool())


if __name__ == "__main__":
    run(check)
