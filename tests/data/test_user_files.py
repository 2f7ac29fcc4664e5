"""Files as editors and spreadsheets save them are read as meant, or refused with the cause."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labinstruct import InputError, load_tasks
from labinstruct.data.sources import load_sources
from labinstruct.files import locked, read_text, read_toml
from labinstruct.models.negative_prompts import read_negative_prompt
from labinstruct.tools.author.inputs import read_inputs
from tests.support.authoring import by_rote
from tests.support.data import reply, scene, write_footage, write_json, write_video
from tests.support.ffmpeg import ffmpeg, needs_ffmpeg
from tests.support.results import NAMES, write_benchmark

HEADER = "file,start,end,note\n"
WESTERN = [
    "µL",
    "add 5 µL",
    "37 °C ± 1",
    "2 \u00d7 10 mL",
    "bécher “sec”",
    "Fill the beaker ½ full with water",
]
CHINESE = "滴定管里装有氢氧化钠"


@pytest.fixture
def table(tmp_path):
    write_video(tmp_path / "a.mp4", frames=64)

    def read(text, encoding="utf-8"):
        (tmp_path / "cuts.csv").write_bytes(text.encode(encoding))
        return read_inputs([tmp_path / "cuts.csv"]).tasks

    return read


@pytest.mark.parametrize(
    ("encoding", "note"),
    [
        *(("cp1252", note) for note in WESTERN),
        *((name, f"H₂O₂ ≥ 3 % {CHINESE}") for name in ("utf-8", "utf-8-sig", "utf-16")),
        ("gbk", CHINESE),
        ("cp1251", "Добавьте 5 µL буфера в пробирку"),
        ("cp1250", "Přidejte 5 µL pufru do zkumavky"),
        ("cp1250", "Wlać roztwór do zlewki i wymieszać"),
        ("shift_jis", "試験管に緩衝液を 5 μL 加える"),
        ("cp932", "ピペットで①を移す"),
    ],
)
def test_every_text_file_in_the_encodings_of_windows(table, tmp_path, caplog, encoding, note):
    assert table(f"{HEADER}a.mp4,0,1,{note}\r\n", encoding)[0].note == note
    assert not caplog.text
    (file := tmp_path / "saved.txt").write_bytes(f'[eval]\r\ntext = "{note}"\r\n'.encode(encoding))
    assert read_toml(file) == {"eval": {"text": note}}
    file.write_bytes(f"blurry\r\n{note}\r\n".encode(encoding))
    assert read_negative_prompt(file) == f"blurry\n{note}"


def test_bytes_that_are_no_text_are_refused(tmp_path):
    (file := tmp_path / "cuts.csv").write_bytes(bytes(range(256)))
    with pytest.raises(InputError, match=r"cuts\.csv is in no known encoding .*Save it as UTF-8"):
        read_text(file)


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_utf_8_is_never_taken_for_something_else(tmp_path_factory, text):
    (file := tmp_path_factory.getbasetemp() / "text.txt").write_bytes(text.encode())
    assert read_text(file) == text


@pytest.mark.parametrize(
    "rows",
    [
        'a.mp4,1,2,"brine\na.mp4,2,3,salt\n',
        'a.mp4,1,2,"brine',
        'a.mp4,1,2,"brine\na.mp4,2,3,"salt, dry"\n',
        'a.mp4,1,2,"\na.mp4,2,3,"\n',
        'a.mp4,1,2,"brine\n' + "a.mp4,2,3,salt\n" * 10_000,
    ],
    ids=["open", "on the last line", "above a quoted cell", "ditto marks", "a long table"],
)
@pytest.mark.parametrize("separator", ",;\t")
def test_an_unclosed_quote_is_refused_with_its_line(table, rows, separator):
    with pytest.raises(InputError, match=r"cuts\.csv, line 3: a quote"):
        table(f"{HEADER}a.mp4,0,1,water\n{rows}".replace(",", separator))


def test_quotes_that_people_mean(table):
    notes = ['"first,\nthen ""stir""" ', 'a 6" tube', '"brine" ']
    rows = "".join(f"a.mp4,{n},{n + 1},{note}\n" for n, note in enumerate(notes))
    assert [t.note for t in table(HEADER + rows)] == ['first, then "stir"', 'a 6" tube', "brine"]


def test_other_forms_of_a_heading_are_used(table, caplog):
    header = "File name,Start time (s),END_SEC,Notes,Instructions,Source video\n"
    [task] = table(header + "a.mp4,\uff10\uff1a\uff10\uff11,2,brine,Pour it.,monday\n")
    assert task.cut == (1, 2)
    assert (task.note, task.instruction, task.source) == ("brine", "Pour it.", "monday")
    assert not caplog.text


def test_a_column_that_is_not_used_is_named(table, caplog):
    [task] = table("file,start,end,note,notes,operator,spare\na.mp4,0,1,brine,salt,Z,\n")
    assert task.note == "brine"
    assert "not used: notes, operator." in caplog.text
    with pytest.raises(InputError, match="begin is not a known column"):
        table("file,begin,stop\na.mp4,0,1\n")
    with pytest.raises(InputError, match="two columns named start"):
        table("file,start (s),start time,end\na.mp4,0,1,2\n")


def test_the_list_of_sources_keeps_its_notes(tmp_path):
    tasks = load_tasks(write_benchmark(tmp_path, NAMES[:1]))
    (tmp_path / "video_sources.csv").write_text("Source video ID;Source URL;Notes\n1;finebio;1.mp4")
    assert load_sources(tmp_path, tasks)[0].note == "1.mp4"


@needs_ffmpeg
def test_a_cameras_folder_is_used_and_its_other_files_are_named(cli, server, tmp_path):
    (card := tmp_path / "card").mkdir()
    ffmpeg("-i", write_footage(tmp_path / "a.mp4", 0, seconds=2), "-c", "copy", card / "00001.MTS")
    scene(1).save(card / "IMG_1.HEIC")
    (card / "IMG_1.TXT").write_bytes("Add 5 µL.".encode("cp1252"))
    for name in ("IMG_2.CR3", "00001.MTS.txt", ".DS_Store"):
        (card / name).write_text("other")
    server.respond = by_rote
    model = ["--model", "vlm", "--base-url", server.url, "--dev-share", 0]
    result = cli("author", card, "--out", tmp_path / "lab", *model)
    assert result.status == 0
    assert "not used: 00001.MTS.txt, IMG_2.CR3." in result.err
    clip, photo = load_tasks(tmp_path / "lab" / "train")
    assert (clip.id, clip.photo().size) == ("00001", (160, 96))
    assert (photo.instruction, photo.photo().size) == ("Add 5 µL.", (320, 180))


@pytest.mark.parametrize(
    ("asked", "shown"),
    [
        ("pour", "pour"),
        ("POUR", "pour"),
        ("pour-2", "pour-2"),
        ("pour_2", "pour_2"),
        ("7", "007_a"),
    ],
)
def test_an_exact_id_wins_in_explain(cli, tmp_path, asked, shown):
    names = ["pour", "pour_2", "pour-2", "007_a", "070_a"]
    for name in names:
        write_json(tmp_path / "v" / f"{name}.json", reply(q03="no"))
    for spec in (write_benchmark(tmp_path / "data", names) / "specs").iterdir():
        write_json(spec, {"split": "L1"})
    result = cli("explain", tmp_path / "v", "--data", tmp_path / "data", "--task", asked, "--json")
    assert list(result.json["videos"]) == [shown]


@pytest.mark.parametrize("command", ["frames", "prepare", "download"])
def test_a_folder_that_another_command_writes_to_is_refused(cli, tmp_path, command):
    folder = write_benchmark(tmp_path / "data", NAMES[:1])
    video = write_video(folder / "source_videos" / "001.mp4")
    (folder / "video_sources.csv").write_text("source_video_id,source_url\n001,finebio")
    (folder / "source_annotations").mkdir()
    (folder / "source_annotations" / "001.txt").write_text("0,1,L1")
    arguments = {
        "frames": ["frames", video, "--out", folder],
        "prepare": ["data", "prepare", "--data", folder],
        # The name is invalid, so that no request could be sent even without the lock.
        "download": ["data", "download", "--repository", "not/a/name", "--out", folder],
    }
    with locked(folder):
        result = cli(*arguments[command])
    assert (result.status, "Another command is writing" in result.err) == (2, True)
    assert not list(folder.rglob("*.jpg"))
