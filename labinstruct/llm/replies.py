"""Read a chat completion: its usage, its answer without any thinking, and the JSON in that."""

import json
import re
from contextlib import suppress
from typing import Any

from labinstruct.files import unique_keys
from labinstruct.llm.usage import Usage

# Gemini appends its reason to a finish reason, as in "content_filter: PROHIBITED_CONTENT".
OUT_OF_TOKENS = ("length", "model_length")
FILTERED = ("content_filter", "refusal", "safety", "sensitive", "prohibited_content", "blocklist")
INTERRUPTED = ("abort", "error")
MORE_TOKENS = "Raise max_completion_tokens or the server's context length"

_THOUGHT = r"(?:\w+:)?(?:think|thinking|thoughts?|reasoning|analysis|reflection|scratchpad)"
THINKING_TAG = re.compile(
    rf"(?P<start>[<◁]{_THOUGHT}[>▷]|\[think]|<\|(?:start|begin_of)_{_THOUGHT}\|>"
    rf"|<\|channel\|?>{_THOUGHT})"
    rf"|[<◁]/{_THOUGHT}[>▷]|\[/think]|<\|(?:end|end_of)_{_THOUGHT}\|>"
    r"|<\|channel\|>final|assistantfinal|<channel\|>",
    re.IGNORECASE,
)
OBJECT_START = re.compile(r'\{\s*(?P<first_key>"[^"]*")')


class BadReply(Exception):
    """The server replied, but the reply cannot be used. Asking again may help."""


class Declined(BadReply):
    """The model or its content filter would not answer."""


def usage_of(completion: Any) -> Usage | None:
    try:
        counts = completion["usage"]
        input_tokens = int(counts["prompt_tokens"])
        # Some servers count reasoning tokens only in the total.
        output_tokens = max(
            int(counts.get("completion_tokens") or 0),
            int(counts.get("total_tokens") or 0) - input_tokens,
        )
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return Usage(1, input_tokens, output_tokens) if input_tokens > 0 else None


def answer_of(completion: Any) -> str:
    """Return the text of a finished answer. Fields such as `reasoning_content` are never read."""
    match completion:
        case {"choices": [dict(choice), *_]} if isinstance(choice.get("message") or {}, dict):
            # Gemini sends no message when it blocks a reply.
            message, details = choice.get("message") or {}, choice | {"message": None}
        case {"promptFeedback": {"blockReason": reason}}:  # Gemini
            raise Declined(f"the server blocked the request: {reason}")
        case _:
            raise BadReply(f"the reply is not a chat completion: {as_text(completion)}")

    content = message.get("content")
    if refusal := message.get("refusal") or _joined_parts(content, "refusal"):
        raise Declined(f"the model refused: {refusal}")
    finish_reason = str(details.get("finish_reason")).lower()
    if finish_reason.startswith(OUT_OF_TOKENS):
        raise BadReply(f"the reply was cut off ({finish_reason}). {MORE_TOKENS}")
    if finish_reason.startswith(FILTERED):
        raise Declined(f"the server withheld the reply: {as_text(details)}")
    if finish_reason.startswith(INTERRUPTED):
        raise BadReply(f"the server broke off the reply: {as_text(details)}")
    text = content if isinstance(content, str) else _joined_parts(content, "text")
    if answer := _without_thinking(text).strip():
        return answer
    raise BadReply(f"the reply is empty, or holds only thinking: {as_text(details | message)}")


def extract_json(text: str) -> Any:
    """Return the answer's JSON object, which may have code fences or prose around it.

    Prose may quote a fragment, so the longest object is the answer. If another one begins with the
    same key, one of the two is a draft, and there is no safe way to tell which.
    """
    objects = _objects_in(text)
    if not objects:  # most models decline in plain prose
        raise (BadReply if "{" in text else Declined)("the reply holds no JSON object")
    first_key, answer = max(objects, key=lambda each: len(each[1]))
    if len({"".join(each.split()) for key, each in objects if key == first_key}) > 1:
        raise BadReply("the reply's JSON is malformed, or it gives several different answers")
    try:
        return json.loads(answer, strict=False, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise BadReply(f"the reply is not valid JSON ({error})") from None


def as_text(value: Any) -> str:
    """Return a part of a server's reply as it is quoted to the user."""
    if isinstance(value, dict):
        value = {key: each for key, each in value.items() if each is not None}
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _joined_parts(content: Any, kind: str) -> str:
    """Content may be a list of parts. Mistral puts its thinking in parts of their own."""
    parts = content if isinstance(content, list) else []
    return "".join(
        str(part.get(kind) or "")
        for part in parts
        if isinstance(part, dict) and part.get("type") == kind
    )


def _without_thinking(text: str) -> str:
    """A server without a reasoning parser leaves the model's thinking in the content."""
    with suppress(ValueError, RecursionError):
        json.loads(text, strict=False)
        return text  # any tag in it is part of a string

    answer, position, is_thinking = "", 0, False
    for tag in THINKING_TAG.finditer(text):
        if not is_thinking:
            # An end tag alone means that the chat template opened the thinking in the prompt.
            answer = answer + text[position : tag.start()] if tag["start"] else ""
        position, is_thinking = tag.end(), bool(tag["start"])
    return answer if is_thinking else answer + text[position:]


def _objects_in(text: str) -> list[tuple[str, str]]:
    """Return the first key and the text of each outermost object, up to its first fault."""
    decoder, objects, end = json.JSONDecoder(strict=False), [], 0
    while start := OBJECT_START.search(text, end):
        try:
            _, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            end = max(error.pos, start.end())
        except (ValueError, RecursionError):  # a number or a nesting beyond Python's limits
            end = len(text)
        objects.append((start["first_key"], text[start.start() : end]))
    return objects
