"""Render the Python snippet that shows, on a model card, how to use an adapter.

A family's template gets `model`, `revision` (None for a folder), `settings` (the completed
evaluation settings), `two_experts`, `frozen_lora` (the folder of one in the export, or None) and
`frozen_loader`. It can include the parts in `SHARED_PARTS` by name.
"""

import jinja2

from labinstruct.errors import InputError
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
