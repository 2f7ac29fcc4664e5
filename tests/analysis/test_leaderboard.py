"""`leaderboard`, `compare`, `agree` and `explain`."""

import csv
import io
import json
import re
from random import Random

import pytest

from labinstruct.analysis.published import TABLE
from labinstruct.sim import SimJudge
from tests.support.data import IDS, edit_json, reply, write_json
from tests.support.results import NAMES, ONE_CRITICAL_MISS, write_benchmark, write_verdicts, zeros


@pytest.fixture
def ask(cli, tmp_path, monkeypatch):
    """In a folder where `weak` scores 50 and `strong` 75."""
    monkeypatch.chdir(tmp_path)
    write_benchmark(tmp_path / "data")
    write_verdicts(tmp_path / "vlm" / "weak", zeros(0, 1, 2, 6, 7, 8))
    write_verdicts(tmp_path / "vlm" / "strong", zeros(0, 6, 11))
    return lambda *arguments: cli(*arguments, "--data", "data")


def by_model(result):
    return {row["model"]: row for row in result.json["models"]}


def test_the_papers_tiers(cli):
    models = cli("leaderboard", "--published", "--json").json["models"]
    assert [model["tier"] for model in models] == ["T0"] * 3 + ["T1"] * 2 + ["T2"] * 3
    assert [m["model"] for m in models[:4]] == ["minimax-h3", "seedance2.0", "wan3.0", "wan2.2"]
    assert [m["pooled"]["overall"] for m in models[:4]] == [46.3, 45.1, 44.4, 25.9]
    assert sum(model["mean_rank"] for model in models) == pytest.approx(sum(range(1, 9)))


def test_the_papers_agreement_table(cli):
    pooled = cli("agree", "--published", "--json").json["pooled"]
    assert (pooled["pearson"], pooled["spearman"]) == pytest.approx((0.980, 0.928), abs=0.002)
    assert pooled["mae"] == pytest.approx(9.35, abs=0.02)
    assert pooled["top3_overlap"] == 3


def test_the_shipped_scores_are_the_papers(official):
    ours, theirs = (
        list(csv.DictReader(path.read_text().splitlines()))
        for path in (TABLE, official.parent / "published_results.csv")
    )
    assert ours == theirs


def test_models_are_ranked_with_intervals_and_marked_as_a_subset(ask):
    result = ask("leaderboard", "vlm", "--json")
    strong, weak = result.json["models"]
    assert (strong["model"], strong["mean_rank"], weak["mean_rank"]) == ("strong", 1, 2)
    assert (strong["pooled"]["overall"], weak["pooled"]["overall"]) == (75, 50)
    # Each source's two clips agree, so this is an interval over six scores, not over twelve.
    assert weak["intervals"]["pooled"]["overall"] == pytest.approx([12.28, 87.72], abs=0.01)
    assert weak["coverage"] == {"judged": 12, "total": 12}
    assert ask("leaderboard", "vlm").out.count("weak (unchecked; subset)") == 4


def test_rows_within_noise_share_a_tier(ask, tmp_path):
    def tiers():
        return {
            name: row["tier"] for name, row in by_model(ask("leaderboard", "vlm", "--json")).items()
        }

    write_verdicts(tmp_path / "vlm" / "perfect")
    assert tiers() == {"perfect": "T0", "strong": "T0", "weak": "T0"}
    write_verdicts(tmp_path / "vlm" / "strong", zeros(0))
    write_verdicts(tmp_path / "vlm" / "weak", zeros(*range(11)))
    assert tiers() == {"perfect": "T0", "strong": "T0", "weak": "T1"}
    write_verdicts(tmp_path / "vlm" / "strong", zeros(*range(5)))
    write_verdicts(tmp_path / "vlm" / "weak", zeros(*range(12)))
    assert tiers() == {"perfect": "T0", "strong": "T1", "weak": "T2"}
    for file in tmp_path.glob("vlm/*/*_materials_science.json"):  # four sources remain
        file.unlink()
    assert set(tiers().values()) == {None}


def test_a_result_that_departs_from_the_protocol_stands_apart_from_the_papers(ask, tmp_path):
    for file in write_verdicts(tmp_path / "eager").iterdir():
        edit_json(file, lambda saved: saved.update(judge={"model": "gpt-5.6-sol", "prompt": "yes"}))
    rows = ["leaderboard", "eager", "vlm/weak", "--published"]
    _, apart, _, papers, *others = ask(*rows, "--format", "markdown").out.split("\n\n")
    assert re.search(r"\| eager .* \| judge, prompt, tasks, length \|", apart)
    assert re.search(r"\| weak .* \| tasks, length \|", apart)
    assert "published" in papers
    assert not any("| eager" in table or "| weak" in table for table in (papers, *others))
    models = ask(*rows, "--json").json["models"]
    assert [row["published"] for row in models] == [False] * 2 + [True] * 8
    assert models[1]["protocol"] == {"paper": False, "differences": ["tasks", "length"]}


@pytest.mark.parametrize("command", ["compare", "leaderboard", "report"])
def test_the_same_videos_under_two_judges_are_not_compared(ask, tmp_path, command):
    write_verdicts(tmp_path / "other", judge="qwen")
    result = ask(command, "other", "vlm/weak")
    assert (result.status, result.out, (tmp_path / "report.html").exists()) == (2, "", False)
    assert all(words in result.err for words in ("judged by", "`agree`", "`eval --videos`"))


def fail(folder, *numbers):
    for number in numbers:
        (folder / f"{NAMES[number]}.json").unlink()
        (folder / f"{NAMES[number]}.failed").write_text("HTTP 400")


@pytest.mark.parametrize("worst", [(0, 1, 2, 6, 7, 8), range(6, 12)], ids=["some", "a level"])
def test_a_judge_that_fails_on_the_zeros_gives_bounds_and_no_rank(ask, tmp_path, worst):
    fail(write_verdicts(tmp_path / "vlm" / "weak", zeros(*worst)), *worst)
    strong, weak = ask("leaderboard", "vlm", "--json").json["models"]
    assert (weak["pooled"], weak["bounds"]["pooled"], weak["mean_rank"]) == (None, [50, 100], None)
    assert (strong["pooled"]["overall"], strong["mean_rank"]) == (75, None)
    for command in (["leaderboard", "vlm"], ["score", "--verdicts", "vlm/weak"]):
        for form, bounds in {"table": "50.0 to 100.0", "latex": "$50.0$ to $100.0$"}.items():
            assert bounds in ask(*command, "--format", form).out
    *_, pooled = csv.DictReader(io.StringIO(ask("leaderboard", "vlm", "--format", "csv").out))
    assert [pooled[f"overall{end}"] for end in ("", "_min", "_max")] == ["", "50.0", "100.0"]
    assert ask("score", "--verdicts", "vlm/weak", "--json").json["bounds"]["pooled"] == [50, 100]
    refused = ask("compare", "vlm/weak", "vlm/strong")
    assert (refused.status, "Only 6 of 12 tasks" in refused.err) == (2, True)


@pytest.mark.parametrize("seed", range(12))
def test_a_rank_is_given_only_if_it_is_the_true_one(ask, tmp_path, seed):
    random, models = Random(seed), {"a": 1, "b": 6, "c": 11}
    for name, count in models.items():
        write_verdicts(tmp_path / "m" / name, zeros(*random.sample(range(12), count)))
    true = by_model(ask("leaderboard", "m", "--json"))
    fail(tmp_path / "m" / random.choice("abc"), *random.sample(range(12), 1 + seed % 3))
    for name, row in by_model(ask("leaderboard", "m", "--json")).items():
        assert row["mean_rank"] in (None, true[name]["mean_rank"])
        for view, (low, high) in row["bounds"].items():
            assert low - 1e-9 <= true[name][view]["overall"] <= high + 1e-9
            assert row[view] in (None, true[name][view])


def test_rows_that_are_far_apart_keep_their_ranks(ask, tmp_path):
    write_verdicts(tmp_path / "vlm" / "strong")
    fail(tmp_path / "vlm" / "weak", 0)
    assert [row["mean_rank"] for row in ask("leaderboard", "vlm", "--json").json["models"]] == [
        1,
        2,
    ]


def test_a_mean_stands_alone_if_its_bounds_lie_within_a_point(cli, tmp_path):
    names = [f"{n:03}_L1_{n:03}_physics" for n in range(100)]
    data = write_benchmark(tmp_path / "many", names)
    for name in names:
        write_json(tmp_path / "v" / f"{name}.json", reply())
    for name, overall in zip(names, ["100.0 [", "98.0 to 100.0"], strict=False):
        (tmp_path / "v" / f"{name}.json").unlink()
        table = cli("leaderboard", tmp_path / "v", "--data", data, "--format", "markdown").out
        assert f"subset) | {overall}" in table


def test_a_simulated_row_is_marked_as_such(ask, tmp_path):
    for file in write_verdicts(tmp_path / "toy").iterdir():
        edit_json(file, lambda saved: saved.update(judge=SimJudge().identity.model_dump()))
    assert "toy (unchecked; simulated lab)" in ask("leaderboard", "toy", "--published").out


def test_breakdowns_count_a_task_in_each_of_its_domains(ask):
    scores = ask("score", "--verdicts", "vlm/weak", "--json").json
    groups = scores["by_discipline"] | scores["by_domain"]
    assert {
        name: (g["figures"]["overall"], g["coverage"]["total"]) for name, g in groups.items()
    } == {
        "materials_science": (100, 4),
        "physics": (25, 8),
        "liquid_handling": (50, 12),
        "solid_handling": (0, 3),
    }


def test_compare_pairs_tasks(ask):
    result = ask("compare", "vlm/weak", "vlm/strong", "--json").json
    assert result["pooled"]["overall"] == 25
    assert result["won"] == [NAMES[n] for n in (1, 2, 7, 8)]
    assert (result["lost"], len(result["tied"])) == ([NAMES[11]], 7)
    low, high = result["intervals"]["pooled"]["overall"]
    reverse = ask("compare", "vlm/strong", "vlm/weak", "--json").json
    assert reverse["intervals"]["pooled"]["overall"] == pytest.approx([-high, -low])


def test_a_task_judged_on_one_side_is_left_out_of_both(ask, tmp_path):
    (tmp_path / "vlm" / "strong" / f"{NAMES[11]}.json").unlink()
    result = ask("compare", "vlm/weak", "vlm/strong", "--json")
    assert (result.status, result.json["coverage"]) == (1, {"judged": 11, "total": 12})
    assert result.json["pooled"]["overall"] == pytest.approx(400 / 11)
    assert result.json["bounds"]["pooled"] == pytest.approx([25, 100 / 3])
    table = ask("compare", "vlm/weak", "vlm/strong", "--format", "markdown").out
    assert re.search(r"\| strong .* \| 75.0 to 83.3 \|", table)
    assert re.search(r"\| Difference on all tasks .* \| \+25.0 to \+33.3 \|", table)


def test_a_sample_unjudged_on_one_side_is_left_out_of_both(ask, tmp_path):
    for model in "ab":
        write_verdicts(tmp_path / model)
        write_verdicts(tmp_path / model / "sample-2", zeros(*range(12)))
    for name in NAMES[:8]:
        (tmp_path / "b" / "sample-2" / f"{name}.json").unlink()
    result = ask("compare", "a", "b", "--json").json
    assert (result["pooled"]["overall"], len(result["tied"])) == (0, 12)


ONE_LEVEL = [
    ["score", "--verdicts", "vlm/weak"],
    ["leaderboard", "vlm"],
    ["compare", "vlm/weak", "vlm/strong"],
    ["agree", "vlm/weak", "vlm/strong"],
    ["calibrate", "vlm/weak", "--ratings", "ratings.json"],
]


@pytest.mark.parametrize("command", ONE_LEVEL, ids=lambda command: command[0])
def test_no_table_calls_one_level_pooled(ask, ratings, tmp_path, command):
    def says_pooled():
        outputs = [ask(*command, "--format", f).out for f in ("table", "csv", "markdown", "latex")]
        return {"Pooled" in out or ",pooled," in out for out in outputs}

    assert says_pooled() == {True}
    for file in tmp_path.glob("vlm/*/*_L2_*"):
        file.unlink()
    assert says_pooled() == {False}
    assert '"pooled": ' in ask(*command, "--json").out


def test_a_result_of_one_level_is_ranked_on_that_level_alone(ask, tmp_path):
    """It scores 66.7 there: below `strong`'s 83.3, and above its pooled score of 41.7."""
    write_verdicts(tmp_path / "vlm" / "strong", zeros(0, *range(6, 12)))
    for file in write_verdicts(tmp_path / "vlm" / "part", zeros(0, 1)).glob("*_L2_*"):
        file.unlink()
    result = ask("leaderboard", "vlm", "--json")
    ranks = {name: row["mean_rank"] for name, row in by_model(result).items()}
    assert ranks == {"strong": 1, "part": 2, "weak": 3}

    markdown = ask("leaderboard", "vlm", "--format", "markdown").out
    _, overview, *_, pooled, _ = markdown.split("\n\n")
    assert re.search(r"\| part \(.*\) \| 66.7 \[.*\] \| n/a \| n/a \| 6/12 \|", overview)
    assert "| Rank on Level 1 |" in overview
    assert ("strong" in pooled, "part" in pooled) == (True, False)


def test_folders_of_one_name_are_told_apart(ask, tmp_path):
    write_verdicts(tmp_path / "other" / "weak")
    models = by_model(ask("leaderboard", "vlm/weak", "other/weak", "--json"))
    assert {name: row["pooled"]["overall"] for name, row in models.items()} == {
        "other/weak": 100,
        "vlm/weak": 50,
    }


def test_two_judges_item_by_item(ask):
    result = ask("agree", "vlm/strong", "vlm/weak", "--json").json
    scene = result["dimensions"]["Scene Consistency"]
    assert (scene["count"], scene["leniency"]) == (12, 25)
    assert scene["kappa"] == pytest.approx((7 / 12 - 0.5) / 0.5)
    assert result["dimensions"]["Visual Safety"]["kappa"] is None
    assert result["pooled"]["mae"] == pytest.approx(500 / 12)


@pytest.fixture
def ratings(tmp_path):
    """People are harsher on `weak`; `third` is in the older form, with bare answers."""

    def answers(model, number):
        words = dict.fromkeys(IDS, "yes") | ({"q03": "unjudgable"} if model == "weak" else {})
        words |= {"q07": "no"} if model == "third" and number % 4 else {}
        return {k: word if model == "third" else {"answer": word} for k, word in words.items()}

    models = ("weak", "strong", "third")
    document = {name: {m: answers(m, n) for m in models} for n, name in enumerate(NAMES)}
    write_json(tmp_path / "ratings.json", document)
    return tmp_path / "ratings.json"


def test_human_ratings_are_scored_as_they_are(ask, ratings):
    edit_json(ratings, lambda document: document[NAMES[0]]["weak"].pop("q02"))
    result = ask("score", "--verdicts", "ratings.json:Weak", "--json")
    assert result.json["pooled"]["overall"] == pytest.approx(ONE_CRITICAL_MISS)
    assert list(result.json["unjudged"]) == [NAMES[0]]
    assert by_model(ask("leaderboard", ratings, "--json"))["third"]["pooled"]["overall"] == 25
    assert "ratings.json:weak" in ask("score", "--verdicts", ratings).err


def test_a_judge_against_people_over_models(ask, ratings, tmp_path):
    write_verdicts(tmp_path / "vlm" / "third")
    result = ask("agree", "vlm", ratings, "--json").json
    assert (result["over"], result["pooled"]["max_rank_shift"]) == ("models", 2)
    assert result["pooled"]["mae"] == pytest.approx((50 - ONE_CRITICAL_MISS + 25 + 75) / 3)


def test_explain_names_gates_and_critical_items_and_sums_them(ask, tmp_path):
    misses = {
        0: {"q01": "no", "q07": "no"},
        1: {"q03": "no", "q04": "unjudgeable"},
        2: {"q03": "no"},
        3: {"q07": "unjudgeable"},
    }
    write_verdicts(tmp_path / "v", misses)
    result = ask("explain", "v", "--json").json
    assert result["causes"]["videos"] == {
        "scored_zero": 2,
        "scene_gate": 1,
        "safety_gate": 1,
        "critical_items": 1,
        "one_critical_item": 1,
        "lesser_items": 1,
        "passed": 8,
    }
    assert result["causes"]["dimensions"]["Action Fidelity"]["critical_missed"] == 3
    [one] = ask("explain", "v", "--task", "002", "--json").json["videos"].values()
    assert [(m["qa_id"], m["effect"]) for m in one["missed"]] == [
        ("q03", "critical miss"),
        ("q04", "critical miss"),
    ]


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("table", "=SUM(1) [bold]\\input{x} & 5% <b>|_  [2J"),
        ("markdown", r"=SUM(1) \[bold\]\\input{x} \& 5% \<b\>\|\_  \[2J"),
        ("latex", r"{[}bold{]}\textbackslash{}input\{x\} \& 5\% \textless{}b\textgreater{}"),
        ("csv", ",'=SUM(1) [bold]"),
    ],
)
def test_a_judges_text_stays_text(ask, tmp_path, monkeypatch, form, expected):
    monkeypatch.setenv("COLUMNS", "200")
    said = "=SUM(1) [bold]\\input{x} & 5% <b>|_\n\x1b[2J"
    file = tmp_path / "vlm" / "weak" / f"{NAMES[0]}.json"
    edit_json(file, lambda document: document["qa_results"][0].update(rationale=said))
    assert expected in ask("explain", "vlm/weak", "--format", form).out


@pytest.mark.parametrize(
    "command",
    [
        ["score", "--verdicts", "vlm/weak"],
        ["leaderboard", "vlm"],
        ["compare", "vlm/weak", "vlm/strong"],
        ["agree", "vlm/weak", "vlm/strong"],
        ["explain", "vlm/weak"],
    ],
)
@pytest.mark.parametrize("form", ["table", "json", "csv", "markdown", "latex"])
def test_every_format_of_every_result_says_that_it_is_a_subset(ask, command, form):
    result = ask(*command, "--format", form)
    assert result.status == 0
    assert "A subset, or other data: 12 tasks" in result.out


@pytest.mark.parametrize(
    "command",
    [
        ["score", "--verdicts", "vlm/weak"],
        ["leaderboard", "vlm", "--published"],
        ["compare", "vlm/weak", "vlm/strong"],
        ["compare", "vlm/strong", "vlm/weak"],
        ["agree", "vlm/strong", "vlm/weak"],
        ["explain", "vlm/weak", "--task", "002"],
        ["calibrate", "vlm/weak", "--ratings", "ratings.json"],
    ],
)
def test_every_table_of_a_contaminated_model_is_marked(ask, ratings, tmp_path, command):
    def marks():
        lines = ask(*command, "--format", "markdown").out.splitlines()
        return {"(contaminated" in line for line in lines if line.startswith("**")}

    assert marks() == {False}
    (tmp_path / "vlm/weak/CONTAMINATED.txt").write_text("The mark counts, in any words.")
    assert marks() == {True}


def test_the_csv_holds_the_jsons_scores(ask):
    rows = csv.DictReader(io.StringIO(ask("leaderboard", "vlm", "--format", "csv").out))
    models = by_model(ask("leaderboard", "vlm", "--json"))
    assert [
        [json.loads(row[key]) for key in ("core", "core_low", "core_high")] for row in rows
    ] == [
        [model[view]["core"], *model["intervals"][view]["core"]]
        for model in models.values()
        for view in ("L1", "L2", "pooled")
    ]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["leaderboard"], "--published"),
        (["leaderboard", "nowhere"], "nowhere"),
        (["compare", "vlm", "vlm/weak"], "vlm:strong"),
        (["compare", "vlm:other", "vlm/weak"], "strong, weak"),
        (["agree", "vlm"], "two"),
        (["explain", "vlm/weak", "--task", "99"], NAMES[0]),
    ],
)
def test_a_wrong_name_is_explained(ask, command, said):
    result = ask(*command)
    assert (result.status, result.out) == (2, "")
    assert said in result.err


@pytest.mark.thorough
def test_a_run_stands_for_its_best_round_on_dev(cli, train, tmp_path):
    assert train("--train.rounds", 2).status == 0
    folder = tmp_path / "run"
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    dev, test = (
        [r[k] for r in rows if k in r] for k in ("dev/pooled/overall", "test/pooled/overall")
    )
    best = max((1, 2), key=dev.__getitem__)
    models = by_model(cli("leaderboard", folder, f"{folder}:0", "--json"))
    assert {name: row["pooled"]["overall"] for name, row in models.items()} == {
        f"run:{best}": test[best],
        "run:0": test[0],
    }
    for name in ("evaluation.json", "nothing"):  # a round without it is read through the recipe
        change = cli("compare", f"{folder}:0", folder / "eval" / "round-0002", "--json").json
        assert change["pooled"]["overall"] == pytest.approx(test[2] - test[0])
        for file in folder.rglob(name):
            file.unlink()
    assert "0 to 2" in cli("compare", f"{folder}:0", f"{folder}:3").err
