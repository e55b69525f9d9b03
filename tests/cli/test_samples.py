"""Samples in files as people save them."""

import json
import wave

import numpy as np
import pytest

from bidroute_cli.samples import read
from bidroute_cli.tables import Columns

pytestmark = pytest.mark.own_device
TEXTS = ["a good film", "NA", "bad, and «dull»"]


@pytest.fixture
def texts(tmp_path):
    def of(name, content, *names, header=None, kind="text"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(str(tmp_path / name), kind, Columns(list(names), header))

    return of


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n1,a good film\n2,NA\n3,"bad, and «dull»"\n'),
        ("[B].CSV", '\ufefftext\r\na good film\r\nNA\r\n"bad, and «dull»"\r\n\r\n'),
        ("bare-comma.csv", "text\na good film\nNA\nbad, and «dull»\n"),
        ("no-header.csv", 'a good film,1\nNA,0\n"bad, and «dull»",0\n'),
        ("own-names.csv", 'Kritik,Note\na good film,1\nNA,0\n"bad, and «dull»",0\n'),
        ("quoted.csv", '"id","text"\n"1","a good film"\n"2","NA"\n"3","bad, and «dull»"\n'),
        ("semicolons.csv", "id;Text\n1;a good film\n2;NA\n3;bad, and «dull»\n"),
        ("excel.csv", "sep=;\nid;text\n1;a good film\n2;NA\n3;bad, and «dull»\n;\n"),
        ("tabs.csv", "id\ttext\n1\ta good film\n2\tNA\n3\tbad, and «dull»\n"),
        ("trailing.csv", 'text,label\na good film,pos,\nNA,,\n"bad, and «dull»",neg,\n'),
        ("one-trailing.csv", 'text,\na good film,\nNA,\n"bad, and «dull»",\n'),
        ("c.tsv", "label\ttext\n1\ta good film\n\tNA\n0\tbad, and «dull»\n1\t\n"),
        ("d.jsonl", "".join(json.dumps({"id": 1, "text": t}) + "\n" for t in [*TEXTS, None])),
        ("list.json", json.dumps(TEXTS, indent=1)),
        ("e.txt", "\ufeff" + "\r\n\r\n".join(TEXTS)),
    ],
)
def test_any_file_gives_the_texts_of_a_clean_one(texts, name, content):
    assert texts(name, content) == TEXTS


def test_a_quotation_mark_in_a_tsv_swallows_no_row(texts):
    expected = ['"Good, he said', "dull", 'a "fine" film']
    assert texts("a.tsv", "text\tlabel\n" + "".join(f"{t}\t1\n" for t in expected)) == expected
    assert texts("b.tsv", "text\n" + "\n".join(expected)) == expected
    assert texts("c.tsv", 'text\tlabel\n"two\nlines, ""so"""\t1\n') == ['two\nlines, "so"']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", 'text\tlabel\n"Good\t1\ndull\t0\nof 12"\t1\n', "Line 3 .* either a row"),
        ("one.tsv", 'text\n"Good\ndull\nof 12"\n', "Line 3 .* either a row"),
        ("a.csv", "a good film\ndull\n", "--header or --no-header"),
        ("a.csv", "text,label\ngood,1\nbad, and dull,0\n", "Line 3 .* the columns of the first"),
        ("a.csv", "id,question,context\nq1,who,she did\n", r"'question', 'context'\].*--column"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "isn't in UTF-8"),
        ("a.jsonl", "", "has no texts"),
        ("a.jsonl", '{"text": "a"}\n{"text": }\n', "Line 2 .* isn't JSON"),
        ("a.xlsx", "", "must end in"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(texts, name, content, message):
    with pytest.raises(ValueError, match=message):
        texts(name, content)


def test_the_user_can_settle_it(texts):
    assert texts("a.csv", "a good film\ndull\n", header=False) == ["a good film", "dull"]
    table = "id,question,context\nq1,who,she did\n"
    assert texts("a.csv", table, "3", "QUESTION") == [("she did", "who")]
    assert texts("a.csv", table, kind="pair") == [("who", "she did")]


def test_audio_is_read_as_one_channel_at_the_models_rate(tmp_path):
    with wave.open(str(tmp_path / "clip.wav"), "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(np.full(2 * 4000, 8192, np.int16).tobytes())
    (clip,) = read(str(tmp_path), "audio", Columns([]))
    assert (clip.shape, np.median(clip)) == ((8000,), pytest.approx(0.25, abs=0.01))
