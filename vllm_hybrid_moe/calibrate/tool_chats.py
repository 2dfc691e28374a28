"""Model-written chats with tools, each up to the assistant's turn."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

# Each has a description and its parameters' types.
TOOLS = {
    "get_forecast": ("Weather for the coming days.", {"city": "string", "days": "integer"}),
    "web_search": ("Search the web.", {"query": "string"}),
    "python": ("Run Python and return what it prints.", {"code": "string"}),
    "grep": ("Find a pattern in source files.", {"pattern": "string", "directory": "string"}),
    "translate": ("Translate a text.", {"text": "string", "language": "string"}),
    "stockQuote": ("The latest price of a share.", {"ticker": "string"}),
    "http_get": ("Fetch a URL.", {"url": "string"}),
    "add_todo": ("Add a task to the list.", {"task": "string", "urgent": "boolean"}),
    "find_recipes": ("Recipes that use the ingredients.", {"ingredients": "string"}),
    "route": ("Driving directions.", {"start": "string", "end": "string"}),
}
BRIEF = "You are a helpful assistant. Call a function when one fits, and answer briefly."
CODER = "You are an autonomous programmer. Work in small steps, and check each with a tool."
CAREFUL = "Never guess a fact that a tool can give you. Write tool calls as JSON."


class Chat(NamedTuple):
    system: str | None
    tools: str
    request: str
    # The arguments and the result of a call that has been made to the first tool.
    earlier: tuple[dict[str, Any], Any] | None = None


# The first few are all that a short calibration sees, so they differ the most.
CHATS = (
    Chat(CODER, "grep python", "Where in lib/ is parse_header defined?"),
    Chat(
        None,
        "get_forecast",
        "Will I need an umbrella in Bergen tomorrow?",
        ({"city": "Bergen", "days": 1}, {"rain_mm": 14, "high_c": 9}),
    ),
    Chat(
        CAREFUL,
        "stockQuote",
        "Get the price of IBM, and then that of SAP.",
        ({"ticker": "IBM"}, {"price": 231.4, "currency": "USD"}),
    ),
    Chat(BRIEF, "add_todo", "I must renew my passport, and soon. Note that down."),
    Chat(None, "python", "Work out the sum of the primes below 5000."),
    Chat(BRIEF, "translate web_search", 'How do I say "the bill, please" in Greek?'),
    Chat(
        CODER,
        "python",
        "Print the square root of 7921.",
        ({"code": "print(sqrt(7921))"}, "NameError: name 'sqrt' is not defined"),
    ),
    Chat(None, "find_recipes", "I have leeks, eggs and feta. What can I cook?"),
    Chat(CAREFUL, "http_get", "What does https://example.org/api/v2/status return?"),
    Chat(None, "route get_forecast", "Wie komme ich mit dem Auto von Graz nach Triest?"),
    Chat(
        BRIEF,
        "web_search",
        "Who designed the Sydney Opera House?",
        ({"query": "Sydney Opera House architect"}, [{"title": "Jørn Utzon (1918–2008)"}]),
    ),
    Chat(CODER, "grep", "List every FIXME under services/billing."),
    Chat(None, "get_forecast", "Compare the next five days in Nairobi and Lima."),
    Chat(CAREFUL, "web_search stockQuote", "How is Nvidia trading today?"),
    Chat(
        None,
        "add_todo",
        "Add two tasks, neither urgent: water the ferns, and oil the gate.",
        ({"task": "Water the ferns", "urgent": False}, {"id": 17, "saved": True}),
    ),
    Chat(BRIEF, "translate", "请把“会议推迟到星期五”翻译成英文。"),
    Chat(CODER, "python http_get", "Check whether the regex ^a+b?$ matches 'aaab'."),
    Chat(
        CODER,
        "grep",
        "Does anything in app/ still import urllib2?",
        ({"pattern": "urllib2", "directory": "app"}, ["app/feeds.py:3: import urllib2"]),
    ),
    Chat(None, "web_search", "Find recent news about sodium batteries."),
    Chat(CAREFUL, "route", "How long is the drive from Tucson to Santa Fe?"),
    Chat(
        None,
        "http_get",
        "Summarise https://example.com/changelog.",
        ({"url": "https://example.com/changelog"}, {"status": 301, "location": "/releases"}),
    ),
    Chat(BRIEF, "find_recipes add_todo", "Busca una receta con garbanzos y espinacas."),
    Chat(CAREFUL, "python", "How many days lie between 3 May 1998 and 9 January 2021?"),
    Chat(None, "stockQuote translate", 'Put "no entry after dusk" into Polish.'),
)


def _schema(name: str) -> dict[str, Any]:
    description, types = TOOLS[name]
    # Some templates need each parameter to have a description.
    properties = {key: {"type": kind, "description": f"The {key}."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _render(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> str:
    names = chat.tools.split()
    opening = {"system": chat.system, "user": chat.request}
    messages: list = [{"role": role, "content": text} for role, text in opening.items() if text]

    def rendered() -> str:
        tools = [_schema(name) for name in names]
        return tokenizer.apply_chat_template(
            messages, tools, add_generation_prompt=True, tokenize=False
        )

    if chat.earlier:
        # Mistral's templates insist on nine letters or digits.
        call, number = {"name": names[0], "arguments": chat.earlier[0]}, "call00001"
        turn: dict[str, Any] = {"role": "assistant", "content": ""}
        result = {"role": "tool", "tool_call_id": number, "content": json.dumps(chat.earlier[1])}
        calls = [{"id": number, "type": "function", "function": call}]
        before = rendered().count(names[0])
        messages += [turn | {"tool_calls": calls}, result]
        # Granite 3's template shows only a turn's content.
        if rendered().count(names[0]) == before:
            marker = "<|tool_call|>" * ("<|tool_call|>" in tokenizer.get_added_vocab())
            messages[-2] = turn | {"content": marker + json.dumps([call])}
    return rendered()


def tool_prompts(tokenizer: PreTrainedTokenizerBase) -> Iterator[list[int]]:
    """Of the chats that the model's template accepts, and whose tools it shows."""
    for chat in CHATS if tokenizer.chat_template else ():
        with suppress(TemplateError, TypeError, ValueError):
            text = _render(chat, tokenizer)
            if TOOLS[chat.tools.split()[0]][0] in text:
                yield tokenizer.encode(text, add_special_tokens=False)
