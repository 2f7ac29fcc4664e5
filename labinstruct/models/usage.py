"""Render the Python snippet that shows, on a model card, how to use an adapter.

A family's template gets `model`, `revision` (None for a folder), `settings` (the completed
evaluation settings), `two_experts`, `frozen_lora` (the folder of one in the export, or None) and
`frozen_loader`. It can include the parts in `SHARED_PARTS` by name.
"""

import ast
from pathlib import Path

import jinja2

from labinstruct.errors import InputError
from labinstruct.models.adapter_files import adapter_files, tensor_names
from labinstruct.models.hub import is_folder
from labinstruct.models.settings import GenerationSettings

SHARED_PARTS = {
    "setup": """\
model = {{ model | pprint }}
revision = {{ revision | pprint }}
weights = "pytorch_lora_weights.safetensors"
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
""",
    "frozen": """\
{% if frozen_loader == "renaming" %}

import json

from safetensors.torch import load_file


def merge(transformer, folder):
    # This adds every tensor of the frozen LoRA. The loader of diffusers would drop some.
    with open(f"{folder}/names.json") as file:
        names = json.load(file)
    lora = {names[key]: value.float() for key, value in load_file(f"{folder}/{weights}").items()}
    for name, weight in transformer.named_parameters():
        layer, change = name.removesuffix(".weight"), lora.get(name, torch.zeros(()))
        if (down := lora.get(f"{layer}.lora_A.weight")) is not None:
            down = down.to(device) * (float(lora.get(f"{layer}.alpha", len(down))) / len(down))
            up = lora[f"{layer}.lora_B.weight"].to(device)
            change = change.to(device) + (up.flatten(1) @ down.flatten(1)).view_as(weight)
        weight.data = (weight.data.float() + change.to(device)).to(weight.dtype).view_as(weight)


merge(pipeline.transformer, "{{ frozen_lora }}")
{% if two_experts %}
merge(pipeline.transformer_2, "{{ frozen_lora }}/transformer_2")
{% endif %}
{% elif frozen_lora %}
pipeline.load_lora_weights("{{ frozen_lora }}", weight_name=weights)
{% if two_experts %}
pipeline.load_lora_weights(
    "{{ frozen_lora }}/transformer_2", weight_name=weights, load_into_transformer_2=True
)
{% endif %}
{% for expert in ["transformer", "transformer_2"][: 1 + two_experts] %}
pipeline.{{ expert }}.fuse_lora()
pipeline.{{ expert }}.unload_lora()
{% endfor %}
{% endif %}
""",
    "frozen_in_transformer": """\
{% if frozen_lora %}
pipeline.transformer.load_lora_adapter("{{ frozen_lora }}", weight_name=weights)
pipeline.transformer.fuse_lora()
pipeline.transformer.unload_lora()
{% endif %}
""",
    "shift": """\
{% if settings.shift %}
pipeline.scheduler = pipeline.scheduler.from_config(
    pipeline.scheduler.config,
    shift={{ settings.shift }},
    flow_shift={{ settings.shift }},
    use_karras_sigmas=False,
    use_dynamic_shifting=False,
)
{% endif %}
""",
    "arguments": """\
        image=photo,
        prompt=instruction,
        height=photo.height,
        width=photo.width,
        num_frames=frames,
        generator=torch.Generator().manual_seed(seed),
""",
}

# For runs that predate the recorded snippet: a layer that only this family's adapters had then.
# A new family needs no entry.
FAMILY_BY_LAYER = {
    "blocks.0.attn1.to_q": "wan",
    "transformer_blocks.0.attn1.to_q": "ltx",
    "layers.0.self_attn.add_q_proj": "cosmos",
    "transformer_blocks.0.attn.to_q": "minimax",
    "blocks.0.attn.to_q": "lingbot",
}


def render_usage(
    template: str,
    model: str,
    revision: str | None,
    settings: GenerationSettings,
    two_experts: bool,
    frozen_lora: str | None = None,
    frozen_loader: str | None = None,
) -> str:
    """Return the snippet without a final newline."""
    environment = jinja2.Environment(
        loader=jinja2.DictLoader(SHARED_PARTS),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    try:
        snippet = environment.from_string(template).render(
            model=model,
            revision=revision,
            settings=settings,
            two_experts=two_experts,
            frozen_lora=frozen_lora,
            frozen_loader=frozen_loader,
        )
    except jinja2.TemplateError as error:
        raise InputError(
            f"The usage template of the family of {model} cannot be rendered "
            f"({type(error).__name__}: {error}). Correct ModelSpec.usage."
        ) from error
    return snippet.strip("\n")


def usage_of_unrecorded_run(
    adapter_folder: Path, model_name: str, revision: str | None, settings: GenerationSettings
) -> str:
    """Render the snippet of a run whose run.json has none, without torch or the base model."""
    template = _template_of(family_of_unrecorded_run(adapter_folder))
    commit = None if is_folder(model_name) else revision
    two_experts = len(adapter_files(adapter_folder)) > 1
    return render_usage(template, model_name, commit, settings, two_experts)


def family_of_unrecorded_run(adapter_folder: Path) -> str:
    files = adapter_files(adapter_folder)
    tensors = tensor_names(files[0])
    for layer, family in FAMILY_BY_LAYER.items():
        if f"transformer.{layer}.lora_A.weight" in tensors:
            return family
    raise InputError(f"{files[0]} is not an adapter that `train` wrote. Copy the run again.")


def _template_of(family: str) -> str:
    """Read the constant USAGE from a family's source, because importing the file needs torch."""
    source = Path(__file__).with_name("families") / f"{family}.py"
    assignments = (s for s in ast.parse(source.read_bytes()).body if isinstance(s, ast.Assign))
    [value] = [each.value for each in assignments if ast.unparse(each.targets[0]) == "USAGE"]
    return str(ast.literal_eval(value))
