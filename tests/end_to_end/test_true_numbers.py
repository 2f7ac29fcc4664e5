"""After any commands and accidents, every figure is the true one, or the command refuses.

A seeded user works on a few folders. In each step something may go wrong, the user runs a command
again or changes it, and then reads the results. tests/support/true_scores.py knows what is true.
A failure lists the steps that led to it.
"""

import shutil
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count, product
from pathlib import Path
from random import Random
from unittest.mock import patch

import pytest

from tests.support import figures
from tests.support.data import edit_json
from tests.support.made_up_runs import write_run
from tests.support.server import JudgeServer
from tests.support.true_scores import (
    TASKS,
    Difference,
    Truth,
    Verdict,
    find_video,
    in_view,
    picture_of,
    sample_folder,
    samples_in,
)
from tests.support.workbench import (
    FOREIGN,
    JUDGE_AT,
    MODEL_STATES,
    TOOLS,
    Stock,
    Workbench,
    scores_zero,
)

pytestmark = pytest.mark.thorough

STEPS = 6
SEQUENCES, IN_A_CHUNK = 200, 50
IN_CI = (0, 2, 6)
CHOICES = {
    "command": ["eval", "eval", "eval", "judge", "generate"],
    "source": ["model", "model", "adapter", *TOOLS],
    "seed": [0, 1],
    "samples": [1, 1, 2, 3],
    "level": [None, None, None, "L1", "L2"],
    "judge": ["home", "home", "moved", "mine", "mine"],
    "votes": [1, 1, 3],
    "second_judge": [None, "home", "home", "elsewhere"],
    "shares_cache": [False, True],
}
KINDS = [
    *("delete", "replace a video", "rerun a tool", "copy", "strip the origin", "swap the model"),
    *("edit the judge", "swap the server", "refusals", "outage", "cap", "interruption", "--moved"),
    *(f"{command} answered" for command in ("score", "compare", "leaderboard", "report")),
    *("swap the tool", "generate", "judge", "eval", "best-of answered", "seeds answered"),
]
"""What must happen in each chunk of sequences."""
DELETIONS = [
    *("videos", "videos/sample-?", "videos/**/t?_L?", "videos/**/video.*", "videos/**/meta.json"),
    *("verdicts", "verdicts/sample-?", "verdicts/**/t?_L?.json", "second_judge", "**/.judge"),
    *("scores.json", "evaluation.json"),
]


@dataclass(frozen=True)
class Plan:
    """A command, as the user means it."""

    command: str
    source: str
    seed: int
    samples: int
    level: str | None
    judge: str
    votes: int
    second_judge: str | None
    shares_cache: bool

    @property
    def is_foreign(self):
        return self.source in TOOLS


class User:
    def __init__(self, cli, bench, seed):
        self.cli, self.bench, self.random = cli, bench, Random(seed)
        self.story, self.counts = [], Counter()
        self.plans = {}
        """The last command that each folder accepted."""
        self.given_up = set()
        self.judges_of = defaultdict(set)

    def work(self):
        for _ in range(STEPS):
            self.take_a_step()
            if [*self.plans.values()][-1].source == "model" and self.random.random() < 0.3:
                self.add_a_seed()

    def take_a_step(self):
        random, in_use = self.random, [out for out in self.plans if out not in self.given_up]
        if random.random() > 0.4 ** len(in_use):
            plan = self.plans[out := random.choice(in_use)]
            if random.random() < 0.8:
                self.have_an_accident(out, plan)
                self.score(out)
            changes = random.sample([*CHOICES], random.choice([0, 0, 0, 1, 1, 2]))
            plan = self.changed(self.plans[out], changes)
        else:
            out, plan = self.new_folder(), self.plan_for_a_new_folder()

        is_refused = self.write(out, plan) == 2
        self.score(out)
        if is_refused and random.random() < 0.6:  # as the refusal advises
            self.given_up.add(out)
            self.write(self.new_folder(), plan)
        random.choice([self.compare, self.compare, self.rank, self.report])(self.any_rows())

    def new_folder(self):
        return self.bench.folder / f"out-{len(self.plans)}"

    def add_a_seed(self):
        """Evaluate the latest folder's model with other noise, and pool the two."""
        first, second = [*self.plans][-1], self.new_folder()
        self.write(second, self.changed(self.plans[first], ["seed"]))
        if (first / "verdicts").exists() and (second / "verdicts").exists():
            rows = [self.any_name_of(first), self.any_name_of(second)]
            self.random.choice([self.compare, self.rank])([",".join(rows), rows[0]])

    def plan_for_a_new_folder(self):
        """After the first, it is another model, to be compared with an earlier one."""
        random = self.random
        if not self.plans:
            return Plan(**{name: random.choice(values) for name, values in CHOICES.items()})
        changes = ["source", *random.sample([*CHOICES], random.choice([0, 0, 1]))]
        return self.changed(random.choice([*self.plans.values()]), changes)

    def changed(self, plan, names):
        for name in names:
            others = [value for value in CHOICES[name] if value != getattr(plan, name)]
            plan = replace(plan, **{name: self.random.choice(others)})
        return plan

    def tell(self, kind, *details):
        self.counts[kind] += 1
        self.story.append(" ".join(map(str, [kind, *details])).replace(f"{self.bench.folder}/", ""))

    def run(self, *words):
        self.tell(*words)
        result = self.cli(*words)
        refusal = result.err.partition("labinstruct: ")[2].replace(f"{self.bench.folder}/", "")
        self.story[-1] += f" -> {result.status} {refusal.strip()}"
        assert result.status in (0, 1, 2, 130)
        assert "Traceback" not in result.err
        if result.status == 2:
            assert not result.out
            assert "labinstruct: " in result.err, "the flags are wrong"
        return result

    # Accidents

    def have_an_accident(self, out, plan):
        accidents = [self.replace_video, self.strip_origin, self.copy_in, *[self.delete] * 3]
        if plan.is_foreign:
            accidents += [self.replace_tools_video, self.rerun_tool, self.swap_tool] * 3
        else:
            accidents += [self.swap_model] * 3
        if plan.judge == "mine":
            accidents += [self.edit_judge] * 5
        else:
            accidents += [self.swap_server] * 3
        self.random.choice(accidents)(out, plan)

    def pick(self, folder, *patterns):
        """Return a path that matches one of the patterns, or None."""
        found = [paths for pattern in patterns if (paths := sorted(folder.glob(pattern)))]
        return self.random.choice(self.random.choice(found)) if found else None

    def delete(self, out, _):
        if not (path := self.pick(out, *DELETIONS)):
            return
        self.tell("delete", path)
        if path.name == "meta.json" and (video := find_video(path.parents[1], path.parent.name)):
            self.bench.make_anonymous(picture_of(video))
        (shutil.rmtree if path.is_dir() else Path.unlink)(path)

    def replace_video(self, folder, _, pattern="videos/**/video.*"):
        if old := self.pick(folder, pattern):
            new = old.with_suffix(self.random.choice([".mp4", ".mov"]))
            self.tell("replace a video", old, "by", new.name)
            old.unlink()
            self.bench.film(new)

    def replace_tools_video(self, _, plan):
        self.replace_video(self.bench.folder / plan.source, plan, "**/t?_L?.*")

    def rerun_tool(self, _, plan):
        samples = self.random.choice([1, 1, 2])
        self.tell("rerun a tool", plan.source, "with another model, and samples:", samples)
        self.bench.run_tool(plan.source, samples)

    def swap_tool(self, out, plan):
        """The other tool's folder may have fewer samples, and only one level may be asked for."""
        plan = replace(plan, source=TOOLS[plan.source == TOOLS[0]])
        self.tell("swap the tool", "of", out, "for", plan.source)
        self.plans[out] = self.changed(plan, ["level"])

    def copy_in(self, out, _):
        """Copy one video with its record, or one verdict, from another folder."""
        other = self.random.choice([folder for folder in self.plans if folder != out] or [out])
        path = self.pick(other, "videos/**/t?_L?", "verdicts/**/t?_L?.json")
        if not path or other == out:
            return
        self.tell("copy", path, "into", out)
        target = out / path.relative_to(other)
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.rmtree(target, ignore_errors=True)
            video = find_video(shutil.copytree(path, target).parent, path.name)
            picture = video and picture_of(video)
        else:
            shutil.copyfile(path, target)
            picture = Verdict.read(path.parent, path.stem, videos=out / "nowhere").picture
        if self.bench.makers[picture] & FOREIGN:
            self.bench.make_anonymous(picture)

    def strip_origin(self, out, _):
        """The official tools do not record which video a verdict is about."""
        if file := self.pick(out, "verdicts/**/t?_L?.json"):
            self.tell("strip the origin", "from", file)
            edit_json(file, lambda verdicts: verdicts.pop("video_origin", None))

    def swap_model(self, *_):
        state = self.random.choice([each for each in MODEL_STATES if each != self.bench.state])
        self.tell("swap the model", "for the", state, "one")
        self.bench.swap_model(state)

    def edit_judge(self, *_):
        version, rules = self.bench.code
        code = self.random.choice([(3 - version, rules), (version, 3 - rules)])
        self.tell("edit the judge", "to version {}, with the imported rules {}".format(*code))
        self.bench.write_judge(*code)

    def swap_server(self, out, plan):
        server = self.random.choice([name for name in JUDGE_AT if name != plan.judge])
        self.tell("swap the server", "of", out, "for", server)
        self.plans[out] = replace(plan, judge=server)

    @contextmanager
    def trouble(self, kind):
        """Let the judge fail on some videos, or press Ctrl-C at one of the command's writes."""
        bench, salt, last_write = self.bench, self.random.random(), self.random.randint(1, 20)
        rename, writes = Path.replace, count(1)

        def interrupted(path, target):
            if next(writes) == last_write:
                raise KeyboardInterrupt
            return rename(path, target)

        patches = {
            "refusals": (bench, "is_refused", scores_zero),
            "outage": (bench, "is_lost", lambda _, p: Random(f"{salt} {p}").random() < 0.2),
            "interruption": (Path, "replace", interrupted),
        }
        with ExitStack() as stack:
            if kind:
                self.tell(kind, "during the next command")
            if kind in patches:
                stack.enter_context(patch.object(*patches[kind]))
            yield

    # Commands that write

    def write(self, out, plan):
        trouble = self.random.choice([None] * 5 + ["refusals", "outage", "cap", "interruption"])
        if plan.is_foreign and plan.command == "generate":
            plan = replace(plan, command="judge")
        self.videos_asked_for(plan)  # so that no trouble disturbs the making of the true ones
        is_fresh, scores = not out.exists(), out / "scores.json"
        if is_fresh and plan.command == "judge" and not plan.is_foreign:
            self.generate(out, plan, trouble)
        before = scores.exists() and scores.read_text()
        with self.trouble(trouble):
            result, check = getattr(self, plan.command)(out, plan, trouble)

        if is_fresh and not trouble:
            assert result.status == 0, "a clean command on a fresh folder did not finish"
        if result.status != 2 or out not in self.plans:
            self.plans[out] = replace(plan, command="judge") if plan.command == "generate" else plan
        self.counts["written" if result.status != 2 else "refused to write"] += 1
        if result.out:
            check()
        if scores.exists() and scores.read_text() != before:
            figures.check_scores(scores.read_text(), self.truth(out))
        return result.status

    def generate(self, out, plan, _):
        flags = [*self.model_flags(plan), *self.task_flags(plan), "--out", out / "videos"]
        result, made = self.run("generate", *flags), self.videos_asked_for(plan)

        def check():
            for task, number in product(in_view(TASKS, plan.level), range(1, plan.samples + 1)):
                ours, true = (
                    find_video(sample_folder(f, number), task) for f in (out / "videos", made)
                )
                assert picture_of(ours) == picture_of(true)

        return result, check

    def judge(self, out, plan, trouble):
        videos = self.bench.folder / plan.source if plan.is_foreign else out / "videos"
        flags = [*self.task_flags(plan), *self.judge_flags("--", out, plan, trouble)]
        result = self.run("judge", "--videos", videos, "--out", out / "verdicts", *flags, "--json")

        def check():
            tasks = in_view(TASKS, plan.level)
            truth = Truth.of(out / "verdicts", tasks, samples_in(videos), videos)
            self.check_work(truth, plan, videos, is_complete=not trouble)
            assert result.json["coverage"] == {"judged": len(truth.by_task), "total": len(tasks)}
            assert len(result.json["unjudged"]) == len(truth.unjudged)

        return result, check

    def eval(self, out, plan, trouble):
        videos = self.videos_asked_for(plan)
        flags = ["--videos", videos] if plan.is_foreign else self.model_flags(plan)
        flags += [*self.task_flags(plan), *self.judge_flags("--judge.", out, plan, trouble)]
        samples = samples_in(videos) if plan.is_foreign else plan.samples
        if has_best_of := plan.second_judge and samples > 1:
            flags += ["--best-of", *self.names_of("--second-judge.", plan.second_judge, plan)]
        result = self.run("eval", *flags, "--out", out, *self.any_format())

        def check():
            truth = self.truth(out)
            assert {len(each) for each in truth.seeds[0].values()} == {samples}
            self.check_work(truth, plan, videos, is_complete=not trouble)
            figures.check_scores(result.out, truth)
            headlines = figures.headlines_in(out / "report.html")
            figures.check_cells(headlines, lambda view: figures.shown_score(truth, view))
            if has_best_of:
                best = self.truth(f"{out}:best-of")
                assert best.measures <= {(JUDGE_AT[plan.second_judge], 1)}
                figures.check_best_of(out / "scores.json", best)

        return result, check

    def check_work(self, truth, plan, videos, is_complete):
        """The verdicts are those of the judge, and on the videos, that the command named."""
        assert truth.measures <= {(self.bench.judge_behind(plan.judge), plan.votes)}
        for task in in_view(TASKS, plan.level):
            for number, verdict in enumerate(truth.seeds[0][task], 1):
                video = find_video(sample_folder(videos, number), task)
                if verdict:
                    assert video and verdict.picture == picture_of(video), (task, number)
                else:
                    assert not (video and is_complete), f"{task} was left unjudged for no reason"

    def videos_asked_for(self, plan):
        if plan.is_foreign:
            return self.bench.folder / plan.source
        return self.bench.expected_videos(plan.source == "adapter", plan.seed)

    def model_flags(self, plan):
        adapter = ["--lora", self.bench.stock.adapter] * (plan.source == "adapter")
        return [
            "--model",
            self.bench.model,
            *adapter,
            "--seed",
            plan.seed,
            "--samples",
            plan.samples,
        ]

    def task_flags(self, plan):
        return ["--data", self.bench.stock.data, *["--level", plan.level] * bool(plan.level)]

    def judge_flags(self, prefix, out, plan, trouble):
        flags = [*self.names_of(prefix, plan.judge, plan), f"{prefix}votes", plan.votes]
        judge = self.bench.judge_behind(plan.judge)
        if plan.judge != "mine":
            if trouble == "cap":
                flags += [f"{prefix}max-total-tokens", self.random.randint(1, 8) * 10**5]
            if self.has_only_moved(out, plan.judge) and self.random.random() < 0.7:
                self.counts["--moved"] += 1
                flags.append(f"{prefix}moved")
        self.judges_of[out].add(judge)
        return flags

    def names_of(self, prefix, judge, plan):
        keys = {"model": f"{self.bench.folder}/my_judge.py:Mine", "concurrency": 1}
        if judge != "mine":
            keys |= {"model": "vlm", "base-url": self.bench.servers[judge].url, "retries": 0}
        if plan.shares_cache:
            keys["cache"] = self.bench.folder / "shared-cache"
        return [word for key, value in keys.items() for word in (prefix + key, value)]

    def has_only_moved(self, out, server):
        """Say whether the folder has verdicts of this judge from another server, and no others."""
        files = [*out.glob("verdicts/t?_L?.json"), *out.glob("verdicts/*/t?_L?.json")]
        verdicts = [Verdict.read(file.parent, file.stem, videos=out / "nowhere") for file in files]
        judges = self.judges_of[out] | {verdict.judge for verdict in verdicts}
        return judges == {JUDGE_AT[server]} and any(each.server != server for each in verdicts)

    def any_format(self):
        return self.random.choice([["--json"], []])

    # Commands that read

    def truth(self, reference, level=None):
        """Call it for a result that a command has accepted, which must then mix nothing."""
        truth = Truth.named(str(reference), level)
        assert len(truth.measures) <= 1, f"{reference} mixes judges: {truth.measures}"
        seeds = [Truth([seed]).verdicts for seed in truth.seeds]
        makers = [self.bench.makers_of(each) for each in seeds]
        assert all(makers), f"{reference} mixes models"
        if len(seeds) > 1:
            pictures = [{verdict.picture for verdict in each} for each in seeds]
            assert pictures[0] != pictures[1], "one result counts as two seeds"
            # Nothing can tell whether another tool's two folders are seeds of one model.
            assert makers[0] & makers[1] or all(each & FOREIGN for each in makers)
        self.counts["bounded" if truth.unjudged else "scored"] += 1
        return truth

    def any_name_of(self, out):
        names = [f"{out}/verdicts"]
        if (out / "scores.json").exists() and (out / "verdicts").exists():
            names += [str(out)] * 3
            if (out / "second_judge/scores.json").exists():
                names += [f"{out}:best-of"] * 3 + [f"{out}/second_judge"]
            elif self.random.random() < 0.1:
                return f"{out}:best-of"
        return self.random.choice(names)

    def read(self, command, rows, *flags):
        """Return what the command printed and the truth of each row, or None if it refused."""
        level = self.random.choice([None] * 12 + ["L1", "L2"])
        flags = ["--data", self.bench.stock.data, *["--level", level] * bool(level), *flags]
        if command == "score":
            result = self.run(command, "--verdicts", *rows, *flags)
        else:
            result = self.run(command, *map("{}={}".format, "ABC", rows), *flags)
        if result.status == 2:
            self.counts["refused"] += 1
            return None
        self.counts[f"{command} answered"] += 1
        self.counts["seeds answered"] += any("," in row for row in rows)
        self.counts["best-of answered"] += any(":best-of" in row for row in rows)
        truths = [self.truth(row, level) for row in rows]
        assert len(set().union(*(truth.measures for truth in truths))) <= 1, "judges differ"
        return result.out, truths

    def score(self, out):
        if not (out / "verdicts").exists():
            return
        if answer := self.read("score", [self.any_name_of(out)], *self.any_format()):
            text, [truth] = answer
            figures.check_scores(text, truth)

    def any_rows(self):
        """Name the latest results, mostly in like ways. Two of them may be pooled as seeds."""
        folders = [out for out in self.plans if (out / "verdicts").exists()][-3:]
        self.random.shuffle(folders)
        rows = [self.any_name_of(out) for out in folders]
        if self.random.random() < 0.6:
            rows = [row.partition(":")[0].removesuffix("/second_judge") for row in rows]
        if len(rows) > 1 and self.random.random() < 0.1:
            rows[0] += f",{rows[1]}"
        return rows

    def compare(self, rows):
        if len(rows) > 1 and (answer := self.read("compare", rows[:2], *self.any_format())):
            text, truths = answer
            figures.check_comparison(text, Difference(*truths))

    def rank(self, rows):
        if rows and (answer := self.read("leaderboard", rows, *self.any_format())):
            text, truths = answer
            figures.check_leaderboard(text, dict(zip("ABC", truths, strict=False)))

    def report(self, rows):
        page = self.bench.folder / "report/report.html"
        if rows and (answer := self.read("report", rows[:2], "--out", page)):
            figures.check_report(page, answer[1])

    def export_a_run(self):
        """The evaluations of the run are real ones, under a judge that often fails."""
        bench, rounds = self.bench, range(3)
        shutil.copytree(bench.stock.data, bench.folder / "data")
        run = write_run(bench.folder / "run", [() for _ in rounds])
        tables = {"eval": {"frames": {"L1": 5, "L2": 9}}, "grpo": {}, "judge": {"model": "vlm"}}
        edit_json(run / "run.json", lambda record: record["recipe"].update(tables))
        for checkpoint in run.glob("checkpoints/*"):
            shutil.copytree(bench.stock.adapter, checkpoint, dirs_exist_ok=True)
        plan = Plan("eval", TOOLS[0], 0, 1, None, "home", 1, None, shares_cache=False)
        samples, truths = self.random.choice([1, 2]), {}
        for round_, split in product(rounds, ("dev", "test")):
            bench.run_tool(plan.source, samples)
            trouble = self.random.choice([None, None, "outage" if split == "dev" else "refusals"])
            with self.trouble(trouble):
                self.eval(out := bench.folder / f"{split}-{round_}", plan, trouble)
            shutil.rmtree(place := run / f"eval/round-{round_:04}" / split)
            truths[split, round_] = self.truth(out.rename(place))

        lost = {task for round_ in rounds for task, _ in truths["dev", round_].unjudged}
        shared = [task for task in TASKS if task not in lost]
        result = self.run("export", run, "--out", bench.folder / "export")
        assert result.status == (0 if 3 * len(shared) >= 2 * len(TASKS) else 2)
        assert not result.status or "dev cannot choose" in result.err
        self.counts["refused" if result.status else "exported"] += 1
        if not result.status:
            card = (bench.folder / "export/README.md").read_text()
            best = max(rounds[1:], key=lambda n: truths["dev", n].on(shared).bounds("pooled"))
            assert f"This is round {best}," in card
            figures.check_card(card, truths["test", 0], truths["test", best])


@pytest.fixture(scope="module")
def stock(tmp_path_factory, tiny_wan):
    return Stock(tmp_path_factory.mktemp("stock"), tiny_wan())


@pytest.fixture
def play(cli, stock, tmp_path, monkeypatch):
    """Let a new user take the same action for each seed. Return how often each thing happened."""

    def play(action, seeds):
        counts = Counter()
        for seed in seeds:
            (folder := tmp_path / str(seed)).mkdir()
            monkeypatch.syspath_prepend(folder)
            user = User(cli, Workbench(folder, stock, servers), seed)
            try:
                action(user)
            except Exception as failure:
                failure.add_note("\n".join([f"Seed {seed}, in {folder}:", *user.story]))
                raise
            shutil.rmtree(folder)
            counts += user.counts
        return counts

    with ExitStack() as stack:
        servers = {name: stack.enter_context(JudgeServer()) for name in JUDGE_AT}
        yield play


def check_variety(counts, sequences):
    """A property that held only because all was refused, or nothing went wrong, would be empty."""
    for outcome in ("scored", "bounded", "written", "refused", "refused to write"):
        assert counts[outcome] >= sequences, outcome
    assert counts["scored"] + counts["bounded"] > 3 * counts["refused"]
    assert counts["written"] > counts["refused to write"]


def test_every_figure_is_true_or_the_command_refuses(play):
    check_variety(play(User.work, IN_CI), len(IN_CI))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, SEQUENCES, IN_A_CHUNK))
def test_every_figure_is_true_in_many_sequences(play, first):
    counts = play(User.work, range(first, first + IN_A_CHUNK))
    check_variety(counts, IN_A_CHUNK)
    assert [kind for kind in KINDS if not counts[kind]] == []


@pytest.mark.parametrize("seeds", [(2, 3), pytest.param(range(30), marks=pytest.mark.slow)])
def test_an_export_has_the_true_round_and_the_true_scores(play, seeds):
    counts = play(User.export_a_run, seeds)
    assert min(counts["exported"], counts["refused"], counts["bounded"]) > 0
