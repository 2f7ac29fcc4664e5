"""The JSON schema to which a server can constrain a judge's reply."""

from collections.abc import Sequence
from typing import Any

from labinstruct.data.task import Task
from labinstruct.reward.verdicts import Verdict

# Greedy decoding can loop within a string. At this length, 20 items fit in 4,096 tokens.
MAX_RATIONALE_LENGTH = 160


def response_format(task: Task, keys: Sequence[str], in_order: bool) -> dict[str, Any]:
    """`keys` are those of one result, in the order in which the prompt asks for them.

    vLLM and llama.cpp can fix each item's id, `in_order`. OpenAI's strict mode cannot, so there the
    schema only lists the ids and gives their number.
    """
    ids = [item.qa_id for item in task.checklist]

    def result(allowed: list[str]) -> dict[str, Any]:
        kinds = {
            "qa_id": {"type": "string", "enum": allowed},
            "verdict": {"type": "string", "enum": [verdict.value for verdict in Verdict]},
            "confidence": {"type": "number"},
            "rationale": {"type": "string", "maxLength": MAX_RATIONALE_LENGTH},
        }
        return _object({key: kinds[key] for key in keys})

    items = {"prefixItems": [result([id_]) for id_ in ids]} if in_order else {"items": result(ids)}
    results = {"type": "array", **items, "minItems": len(ids), "maxItems": len(ids)}
    schema = {"name": "verdicts", "strict": True, "schema": _object({"qa_results": results})}
    return {"type": "json_schema", "json_schema": schema}


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}
