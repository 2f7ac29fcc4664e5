"""Other instructions for the same tasks, and one video from a photo and a sentence."""

import json

import pytest

from labinstruct import InputError, load_tasks
from labinstruct.eval.instructions import with_instructions
from tests.support.data import TASKS, write_json

NEW = ["pour, slowly", "add 5 µL", "stir"]
ROWS = 't1_L1,"pour, slowly"\nt2_L2,add 5 µL\nt3_L2,stir\n'
FILES = {
    "plain.csv": f"task_id,instruction\n{ROWS}",
    "untidy.csv": f"\ufeffMy prompts\r\n\r\n Task ID , Prompt \r\n{ROWS},\nt3_l2,stir\nother,x\n",
    "semicolons.csv": "task;instruction\nt1_L1;pour, slowly\nt2_L2;add 5 µL\nt3_L2;stir",
    "pandas.csv": ',task_id,instruction\n0,t1_L1,"pour, slowly"\n1,t2_L2,add 5 µL\n2,t3_L2,stir',
    "object.JSON": json.dumps({f"{t.upper()} ": f" {n}" for t, n in zip(TASKS, NEW, strict=True)}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_as_people_save_it(data, tmp_path, name):
    (tmp_path / name).write_text(FILES[name], "utf-8")
    assert [t.instruction for t in with_instructions(load_tasks(data), tmp_path / name)] == NEW


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", FILES["plain.csv"].replace("stir", ""), "no instruction for t3_L2"),
        ("a.csv", FILES["plain.csv"] + "t3_L2,shake", "two instructions for t3_L2"),
        ("a.csv", FILES["plain.csv"].replace('"', ""), "line 2: 'slowly' is in a column without"),
        ("a.csv", ROWS, "needs a header"),
        ("a.json", '["pour"]', "one object"),
        ("a.json", '{"t1_L1": {"caption": "pour"}}', "t1_L1 is not a text"),
    ],
)
def test_a_wrong_file_is_refused(data, tmp_path, name, text, message):
    (tmp_path / name).write_text(text, "utf-8")
    with pytest.raises(InputError, match=message):
        with_instructions(load_tasks(data), tmp_path / name)


@pytest.mark.thorough
def test_the_model_gets_them_and_the_result_says_so(cli, tiny_wan, data, server, tmp_path):
    write_json(file := tmp_path / "new.json", dict.fromkeys(TASKS, "fill the blue beaker"))
    out, model = tmp_path / "new", ["--model", tiny_wan(), "--data", data]
    judge = ["--judge.model", "vlm", "--judge.base-url", server.url]
    command = ["eval", *model, *judge, "--out", out, "--json"]
    cli(*command, "--instructions", file, "--level", "L1")
    mixed = cli(*command, "--level", "L2")
    assert (mixed.status, "other_instructions True" in mixed.err) == (2, True)

    scores = cli(*command, "--instructions", file, "--level", "L2").json
    assert (list(scores["tasks"]), scores["origin"]["other_instructions"]) == (TASKS, True)
    alone = cli("score", "--data", data, "--verdicts", out / "verdicts", "--json").json
    for each in (scores, alone):
        assert [caveat["kind"] for caveat in each["caveats"]] == ["other_instructions"]
    assert "fill the red beaker" not in (out / "report.html").read_text()

    cli("generate", *model, "--out", tmp_path / "own", "--level", "L1")
    cli("generate", *model, "--out", tmp_path / "again", "--level", "L1", "--instructions", file)
    folders = (out / "videos", tmp_path / "again", tmp_path / "own")
    new, again, own = ((folder / "t1_L1/video.mp4").read_bytes() for folder in folders)
    assert new == again != own


@pytest.mark.thorough
def test_one_video_is_the_one_that_its_task_would_get(cli, tiny_wan, data, tmp_path):
    model, out = ["generate", "--model", tiny_wan(), "--level", "L2"], tmp_path / "one" / "a.mp4"
    one = [*model, "--image", data / "first_frames/t2_L2.jpg", "--out", out, "--prompt"]
    assert cli(*one, "fill the red beaker").out == f"{out}\n"
    assert sorted(file.name for file in out.parent.iterdir()) == ["a.mp4", "a.mp4.json"]
    assert cli(*one, "fill the red beaker").status == 0
    other = cli(*one, "empty the red beaker")
    assert (other.status, "with a different instruction" in other.err) == (2, True)

    cli(*model, "--data", data, "--out", tmp_path / "all")
    assert out.read_bytes() == (tmp_path / "all/t2_L2/video.mp4").read_bytes()
    out.write_bytes(b"my own film")
    assert (cli(*one, "fill the red beaker").status, out.read_bytes()) == (2, b"my own film")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "a.mp4"], "both --image and --prompt"),
        (["--out", "a.mp4", "--prompt", "pour", "--data", "data"], "either --data"),
        (["--out", "a.mp4", "--prompt", " "], "--prompt is empty"),
        (["--out", "videos", "--prompt", "pour"], "ends in .mp4"),
        (["--out", "a.mp4", "--prompt", "pour", "--samples", 2], "change --seed"),
        (["--out", "a.mp4", "--prompt", "pour", "--level", "L3"], "Use L1 or L2"),
        (["--out", "a.mp4", "--prompt", "pour"], "absent.jpg is not a readable picture"),
    ],
)
def test_one_video_is_refused_before_the_model_is_looked_for(cli, flags, message):
    result = cli("generate", "--model", "absent", "--image", "absent.jpg", *flags)
    assert (result.status, message in result.err) == (2, True)
