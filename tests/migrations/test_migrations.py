"""What the released folders cannot show: later formats, damaged files and rare earlier runs."""

import pytest

from labinstruct import InputError, migrations
from tests.support.data import write_json

READERS = [
    migrations.audit,
    migrations.distilled_judge,
    migrations.draft_record,
    lambda path: migrations.manifest(path, None),
    migrations.rating_study,
    migrations.run_record,
    migrations.scores,
    migrations.verdicts,
    migrations.video_meta,
]


@pytest.mark.parametrize("read", READERS)
def test_a_later_format_is_refused_by_name(read, tmp_path):
    write_json(file := tmp_path / "stored.json", {"format": 99})
    with pytest.raises(InputError, match=r"stored\.json has format 99.*Upgrade"):
        read(file)


def test_an_earlier_file_that_lacks_a_key_is_named_and_left_as_it_is(tmp_path):
    write_json(file := tmp_path / "run.json", {"format": 1, "id": "a"})
    before = file.read_bytes()
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        migrations.run_record(file)
    assert file.read_bytes() == before


@pytest.mark.parametrize("other", [{"model": "theirs"}, {"format": "mp4"}, ["a list"]])
def test_another_tools_meta_is_no_record_of_ours(other, tmp_path):
    write_json(file := tmp_path / "meta.json", other)
    assert migrations.video_meta(file) == {}


@pytest.mark.parametrize(("limit", "kept"), [(None, ["a", "b"]), (3, ["a", "b"]), (2, None)])
def test_an_earlier_run_keeps_the_dev_tasks_that_it_evaluated_unless_a_limit_chose_them(
    limit, kept, tmp_path
):
    recipe = {"data": {"dev": None}, "train": {"objective": "grpo"}, "eval": {"limit": limit}}
    write_json(file := tmp_path / "run.json", {"format": 1, "recipe": recipe, "inputs": {}})
    write_json(
        tmp_path / "eval/round-0000/dev/evaluation.json", {"tasks": [{"id": "a"}, {"id": "b"}]}
    )
    assert migrations.run_record(file)["dev_tasks"] == kept
