"""A plain model of the true scores, which shares no scoring code with the package.

Its judges answer by a fixed lottery on a video's frames. They sign each reply, in its rationale,
with who they are and what they saw. So a verdict file tells the truth about itself, whatever the
package believes about it.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean
from uuid import uuid4

from labinstruct.video.sampling import sample

LEVELS = ["L1", "L1", "L2", "L2"]
TASKS = [f"t{number}_{level}" for number, level in enumerate(LEVELS, 1)]
VIEWS = ("L1", "L2", "pooled")
WEIGHTS = {"q01": 0.5, "q02": 0.25, "q03": 1, "q04": 1, "q05": 0.5, "q06": 0.5, "q07": 0.5}

_pictures = {}


def picture_in(jpegs):
    return hashlib.sha256(b"".join(jpegs)).hexdigest()[:12]


def picture_of(video):
    """Return a name for what a judge would see of this file."""
    if (content := hashlib.sha256(video.read_bytes()).digest()) not in _pictures:
        _pictures[content] = picture_in(sample(video).jpegs)
    return _pictures[content]


def missed_items(judge, picture):
    lottery = Random(f"{judge} {picture}")
    return {item for item in WEIGHTS if lottery.random() < 0.2}


def signed_answers(judge, picture, server="none"):
    missed, signature = missed_items(judge, picture), f"{judge} {server} {picture} {uuid4()}"
    return [
        {"qa_id": item, "verdict": "no" if item in missed else "yes", "rationale": signature}
        for item in WEIGHTS
    ]


def metrics_of(missed):
    """The paper's formulas, for the checklist of `write_tasks`."""
    critical = len(missed & {"q03", "q04"})
    dimensions = {
        "object_consistency": 1 / (1 + 0.25 * ("q02" in missed)),
        "action_fidelity": 1 / (1 + critical),
        "state_correctness": 1 / (1 + 0.5 * ("q05" in missed)),
        "physical_plausibility": 1 / (1 + 0.5 * ("q06" in missed)),
    }
    objects, action, state, physics = dimensions.values()
    factors = {
        "core": (objects * action * state * physics) ** 0.25,
        "completion": 1 - critical / 2,
        "scene_gate": "q01" not in missed,
        "safety_gate": "q07" not in missed,
    }
    core, completion, scene, safety = factors.values()
    overall = {"overall": core * completion * scene * safety}
    return {name: 100 * value for name, value in (dimensions | factors | overall).items()}


def mean(each):
    """Average the metrics that are not None."""
    known = [metrics for metrics in each if metrics]
    return {name: fmean(metrics[name] for metrics in known) for name in known[0]} if known else None


def in_view(tasks, view):
    return [task for task in tasks if view in (None, "pooled") or task.endswith(view)]


def sample_folder(folder, number):
    return folder / f"sample-{number}" if number > 1 else folder


def samples_in(folder):
    return max((int(path.name[-1]) for path in folder.glob("sample-?")), default=1)


def scope_of(evaluation):
    """Return the tasks and the number of samples that an evaluation says it has."""
    if (file := evaluation / "evaluation.json").exists():
        manifest = json.loads(file.read_text())
        return [task["id"] for task in manifest["tasks"]], manifest["samples"]
    scores = json.loads((evaluation / "scores.json").read_text())
    listed = {Path(video).name for video in (*scores["tasks"], *scores["unjudged"])}
    return sorted(listed), scores["samples_per_task"]


def find_video(folder, task):
    return min([*folder.glob(f"{task}/video.m[po][4v]"), *folder.glob(f"{task}.m*")], default=None)


@dataclass(frozen=True)
class Verdict:
    judge: str
    server: str
    votes: int
    picture: str
    reply: str
    is_checked: bool

    @classmethod
    def read(cls, verdicts, task, videos=None):
        """Return None if there is no verdict, or if another video has taken its video's place."""
        if not (file := verdicts / f"{task}.json").exists():
            return None
        stored = json.loads(file.read_text())
        judge, server, picture, reply = stored["qa_results"][0]["rationale"].split()
        if origin := stored.get("video_origin"):
            judged = verdicts / origin["file"]
            videos = videos or (judged.parent.parent if judged.stem == "video" else judged.parent)
            if (video := find_video(videos, task)) and picture_of(video) != picture:
                return None
        return cls(judge, server, stored["judge"]["votes"], picture, reply, bool(origin))

    @property
    def metrics(self):
        return metrics_of(missed_items(self.judge, self.picture))

    @property
    def merit(self):
        """Best-of chooses by Overall, and then by the weight of the passed items."""
        missed = missed_items(self.judge, self.picture)
        return round(self.metrics["overall"], 6), -sum(WEIGHTS[item] for item in missed)


@dataclass(frozen=True)
class Truth:
    """For each seed and task, the verdict on each sample. An unjudged video has None."""

    seeds: list[dict[str, list[Verdict | None]]]
    levels: frozenset[str] = frozenset(LEVELS)
    """A folder of verdicts lists no tasks, so tables omit a level of which it has no file."""

    @classmethod
    def named(cls, reference, level=None):
        """Read a result as users name it: a folder, `FOLDER:best-of`, or `SEED,SEED`."""
        if "," in reference:
            first, second = (cls.named(seed, level) for seed in reference.split(","))
            assert first.tasks == second.tasks, "seeds on different tasks were pooled"
            return cls(first.seeds + second.seeds, first.levels | second.levels)
        folder = Path(reference.removesuffix(":best-of"))
        if folder.name == "verdicts":
            files = [*folder.glob("t?_L?.*"), *folder.glob("sample-?/t?_L?.*")]
            whole = cls.of(folder, in_view(TASKS, level), samples_in(folder))
            return cls(whole.seeds, frozenset(file.stem[-2:] for file in files))
        tasks, samples = scope_of(folder)
        tasks = in_view(tasks, level)
        videos = (folder.parent if folder.name == "second_judge" else folder) / "videos"
        first = cls.of(folder / "verdicts", tasks, samples, videos)
        if not reference.endswith(":best-of"):
            return first
        second = cls.of(folder / "second_judge/verdicts", tasks, samples, videos)
        return first.best_as_scored_by(second)

    @classmethod
    def of(cls, verdicts, tasks, samples, videos=None):
        def read(task, n):
            own_videos = videos and sample_folder(videos, n)
            return Verdict.read(sample_folder(verdicts, n), task, own_videos)

        return cls([{task: [read(task, n) for n in range(1, samples + 1)] for task in tasks}])

    def best_as_scored_by(self, second):
        assert len(self.measures) <= 1, "two judges chose the videos"
        best = {}
        for task, choosing in self.seeds[0].items():
            scoring, best[task] = second.seeds[0][task], [None]
            if all(choosing) and all(scoring):
                chosen = max(choosing, key=lambda verdict: verdict.merit)
                best[task] = [scorer := scoring[choosing.index(chosen)]]
                assert chosen.reply != scorer.reply, "the reply that chose a video also scored it"
                if chosen.is_checked and scorer.is_checked:
                    assert chosen.picture == scorer.picture, "another video was scored"
        return Truth([best])

    @property
    def tasks(self):
        return list(self.seeds[0])

    @property
    def asked(self):
        return [task for task in self.tasks if task[-2:] in self.levels]

    @property
    def verdicts(self):
        return [one for seed in self.seeds for each in seed.values() for one in each if one]

    @property
    def measures(self):
        return {(verdict.judge, verdict.votes) for verdict in self.verdicts}

    @property
    def unjudged(self):
        return {
            (task, number)
            for seed in self.seeds
            for task, samples in seed.items()
            for number, verdict in enumerate(samples, 1)
            if not verdict
        }

    @property
    def by_task(self):
        """The metrics of each task that has a verdict."""
        means = {
            task: mean(mean(one.metrics for one in seed[task] if one) for seed in self.seeds)
            for task in self.tasks
        }
        return {task: metrics for task, metrics in means.items() if metrics}

    def on(self, tasks):
        return Truth([{task: seed[task] for task in tasks} for seed in self.seeds])

    def without(self, videos):
        def kept(task, samples):
            return [None if (task, n) in videos else one for n, one in enumerate(samples, 1)]

        return Truth([{task: kept(task, seed[task]) for task in seed} for seed in self.seeds])

    def mean(self, view):
        return mean(self.by_task.get(task) for task in in_view(self.tasks, view))

    def bounds(self, view):
        """Return Overall with the unjudged videos at 0 and at 100, or None without tasks."""
        tasks = in_view(self.tasks, view)
        videos = [one for seed in self.seeds for task in tasks for one in seed[task]]
        if not videos:
            return None
        return [fmean(one.metrics["overall"] if one else end for one in videos) for end in (0, 100)]


@dataclass(frozen=True)
class Difference:
    """The second result minus the first, on the tasks that both have."""

    first: Truth
    second: Truth

    @property
    def tasks(self):
        return [task for task in self.first.asked if task in self.second.asked]

    @property
    def by_task(self):
        """A video counts only if it is unjudged on neither side."""
        lost = self.first.unjudged | self.second.unjudged
        before, after = (side.without(lost).by_task for side in (self.first, self.second))
        return {
            task: {name: after[task][name] - value for name, value in before[task].items()}
            for task in before.keys() & after.keys()
        }

    def mean(self, view):
        return mean(self.by_task.get(task) for task in in_view(self.tasks, view))

    def bounds(self, view):
        before, after = (side.on(self.tasks).bounds(view) for side in (self.first, self.second))
        return before and [after[0] - before[1], after[1] - before[0]]


def rank(row, rows, view):
    """Return a row's place, where ties share theirs, or None if unjudged videos could change it."""
    place = 1
    low, high = (round(end, 6) for end in row.bounds(view))
    for other in (other for other in rows if other is not row):
        start, end = (round(each, 6) for each in other.bounds(view))
        if start > high:
            place += 1
        elif low == high == start == end:
            place += 0.5
        elif end >= low:
            return None
    return place
