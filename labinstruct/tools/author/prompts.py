"""The prompt of each stage. Their text is part of the cache key of the model's replies."""

ROLE = (
    "You write test material for laboratory procedures. You state only what can be seen on the "
    "bench, and you reply with one JSON object and nothing else."
)

FROM_CLIP = """\
The first image is a laboratory bench before work begins. The other {count} are the frames of a \
recording of that work, in order. Write down what is there and what is done."""

FROM_PHOTO = """\
The image is a laboratory bench before work begins. Write down what is there, and plan this work \
on it, with the objects in view alone: {procedure}"""

NOTE = "\nWhoever recorded it says: {note}"

SPEC = """{situation}

- List each object that is handled or changed, and the most prominent others. Give each an id.
- Break the work into atomic actions: one hand or tool does one thing to one object. {actions}
- target_object is the id of a listed object.
- Give the visible state before and after each action, or null where nothing visibly changes.
- Do not guess at chemicals, quantities or purposes that the images do not show.

Reply in this form:
{{"title": "<a few words>", "description": "<two sentences>",
 "discipline": "<agronomy, biology, chemistry, materials_science or physics>",
 "domain": ["<any of: instrument_operations, liquid_handling, solid_handling, \
container_operations, measurement, filtration_separation, heating_cooling>"],
 "viewpoint": "<first_person or nearby_observer>",
 "scene": {{"objects": [{{"id": "<snake_case>", "name": "<plain words>", "contents": "<or N/A>", \
"material": "<what of>"}}], "spatial_relations": ["<where things are at the start>"], \
"environment": "<the room>"}},
 "action_sequence": [{{"action": "<who does what>", "target_object": "<an id>", \
"contact": "<hand_object, hand_tool, tool_object, tool_liquid or none>", \
"state_transition": {{"from": "<before>", "to": "<after>"}}}}]}}"""

ANY_DOMAIN = (
    "<any of these, joined by ' | ': instrument_operations, liquid_handling, solid_handling, "
    "container_operations, measurement, filtration_separation, heating_cooling>"
)

ACTIONS = "There must be {least} to {most} of them."

INSTRUCTION = """\
Here is a record of some laboratory work:
{spec}

Turn it into the instruction for a video model, which will get that and a photo of the bench.

- One paragraph of 60 to 180 words, in the present tense: the viewpoint and the starting scene, \
then every action in order, each with its visible result.
- Call objects by what they look like, never by id.
- Any correct way of doing the work must fit. Leave out what only this one execution did: its \
timing, the hand used where either would do, paths, hesitations, clothing, camera movement.
- Add no step, object or quantity.

Reply in this form: {{"instruction": "<the paragraph>"}}"""

CHECKLIST = """\
A video is meant to show this laboratory work:
{instruction}

Write {least} to {most} yes-or-no questions that tell whether it does. Whoever answers will see \
the video and the question, but not the text above.

- Word each so that "yes" means that the video is right. Ask about one visible thing in each, \
and name the objects in full.
- Ask only for what the text requires, so that any correct way of doing the work passes.
- Use each of these dimensions at least once:
  Scene Consistency: the place and the viewpoint hold, with no cut.
  Object Consistency: objects keep their identity, number and shape.
  Action Fidelity: each action is done, to the right object, in the right order.
  State Correctness: each action leaves its visible result.
  Physical Plausibility: contact, support and flow are as they can be in reality.
  Visual Safety: the work is shown free of visible hazards.
- A question is "critical" if the work has failed without it, "standard" if it matters, and \
"supplementary" if it is a nicety. At least one Action Fidelity question is critical.

Reply in this form:
{{"items": [{{"dimension": "<one of the six>", "importance": "<one of the three>", \
"question": "<in English>", "question_zh": "<the same in Chinese>"}}]}}"""

PROPOSALS = """\
The image is a laboratory bench. These objects are on it:
{scene}

One task on this bench already is: {title}

Propose up to {count} other procedures that a careful worker could do there, starting from exactly \
this scene and using these objects alone. Each must be safe, make sense in a laboratory, and \
change something that can be seen. Level L1 has 1 to 3 atomic actions and takes about 4 seconds. \
Level L2 has 4 to 10, some of which depend on earlier ones, and takes about 12. Mix the levels. \
Give fewer if the bench allows fewer.

Reply in this form:
{{"proposals": [{{"level": "<L1 or L2>", "procedure": "<one or two sentences>", \
"objects": ["<the ids of those that it uses>"]}}]}}"""

BENCH = """\
Invent a laboratory bench, and some work that is about to begin on it. This is bench {number}.

Discipline: {discipline}
Kind of operation: {domain}
Length: {least} to {most} atomic actions, in which one hand or tool does one thing to one object, \
in about {seconds} seconds.

- Choose ordinary, safe work whose result can be seen, with objects that an image model can draw.
- Choose the equipment, the materials, the room and the viewpoint freely. The viewpoint is the \
worker's own, or that of an observer nearby.
- The picture shows the moment before the work. In at most 45 words, say what is there, with the \
objects first. Do not say what will happen.{earlier}

Reply in this form:
{{"picture": "<the starting scene>", "objects": ["<each object that the work needs, at most \
8>"], "procedure": "<the work, in one to three sentences>", "title": "<a few words>"}}"""

EARLIER_BENCHES = "\n- These exist already, so choose clearly different work: {titles}."

PICTURE = "Photo of a laboratory bench. {picture} Realistic, evenly lit, in focus, no captions."

PICTURE_CHECK = """\
The image should be a laboratory bench just before this work begins: {procedure}

The work needs these objects: {objects}

Look at the image, and report:
- missing: each of those objects that is absent, hidden, or too malformed to be used.
- begun: whether any part of the work is already under way or done.
- realistic: whether the image could be one photo of a real bench.

Reply in this form:
{{"seen": "<what the image shows, in one sentence>", "missing": ["<an object>"], \
"begun": <true or false>, "realistic": <true or false>}}"""

STEPS = """\
The {count} images are one shot of a laboratory recording, one second apart. Each has its number \
in its top left corner.

Find the parts that each show one complete piece of manual work, with the bench and the hands in \
view.

- A part starts just before its first action, and ends when its result can be seen.
- A part has either 1 to 3 atomic actions and lasts 3 to 6 seconds, or 4 to 10 actions and lasts \
8 to {most} seconds. In an atomic action, one hand or tool does one thing to one object.
- List the parts in order. They do not overlap.
- Leave out talking, titles, waiting, and work that the first or the last image cuts off. The list \
may be empty.

Reply in this form:
{{"steps": [{{"first": <the number of its first image>, "last": <the number of its last image>, \
"work": "<what is done, in one sentence>"}}]}}"""

AGAIN = "That cannot be used:\n{faults}\nReply with the whole object again, corrected."
