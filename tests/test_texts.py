import json
from types import SimpleNamespace

import kit
import pyarrow
import pyarrow.parquet
import pytest

from shrinklab.data import texts, tokens
from shrinklab.errors import LabError

TEXTS = ["Première, with a comma", 'Two; "quoted"']
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
CONFIG = SimpleNamespace(hidden_size=64, max_position_embeddings=1024)


@pytest.fixture(scope="module")
def tokenizer():
    return kit.make_tokenizer()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)),
        ("a.JSONL", "\ufeff\r\n" + "".join(json.dumps({" Text": text}) + '\r\n\r\n{"text": ""}\r\n' for text in TEXTS)),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=1)),
        ("a.jsonl", "\n".join(json.dumps({"text": text}, indent=1) for text in TEXTS)),
        ("a.csv", 'id,text\n1,"Première, with a comma"\n2,"Two; ""quoted"""\n'),
        ("a.csv", 'My export\r\n\r\nID;TEXT \r\n1;Première, with a comma\r\n;\r\n2;"Two; ""quoted"""\r\n'),
        ("a.csv", 'text\nPremière, with a comma\n\nTwo; "quoted"\n'),
        ("a.tsv", 'text\tid\nPremière, with a comma\t1\nTwo; "quoted"\t2'),
        ("a.txt", '\n\nPremière, with a comma\r\n \r\nTwo; "quoted"'),
    ],
)
def test_each_way_of_saving_gives_the_same_text(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert [row["text"] for row in texts.read_rows(str(tmp_path / name), "train")] == TEXTS


def test_messages_come_from_parquet_csv_and_sharegpt(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"messages": [CHAT]}), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text('messages\n"' + json.dumps(CHAT).replace('"', '""') + '"\n')
    (tmp_path / "a.json").write_text(
        '[{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}]'
    )
    for path in tmp_path.iterdir():
        assert texts.read_rows(str(path), "train") == [{"messages": CHAT}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2"),
        ("a.jsonl", b'{"prompt": "a"}', "only: prompt"),
        ("a.jsonl", b'{"messages": "hello"}', "JSON list"),
        ("a.csv", b"id,body\n1,a", "no column named text"),
        ("a.csv", b"id,text\n1,a,b", "line 2, has more cells"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", b"\n", "holds no text"),
        ("a.parquet", b"text", "Cannot read"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LabError, match=message):
        texts.read_rows(str(tmp_path / name), "train")


def test_a_hub_name_is_found_in_data_dir_and_otherwise_explained(tmp_path):
    (tmp_path / "my-set").mkdir()
    (tmp_path / "my-set" / "train-00000.jsonl").write_text('{"text": "from train"}')
    (tmp_path / "my-set" / "test.jsonl").write_text('{"text": "from test"}')
    assert texts.read_rows("owner/My_Set", "train", str(tmp_path))[0]["text"] == "from train"
    with pytest.raises(LabError, match="put a copy under data_dir"):
        texts.read_rows("owner/absent", "train", str(tmp_path))


def test_a_hub_data_set_is_streamed_once(settings, monkeypatch):
    streamed, rows = [], [{"text": text} for text in TEXTS] + [{"messages": CHAT}]
    monkeypatch.setattr("datasets.load_dataset", lambda name, *_, **__: streamed.append(name) or iter(rows))
    remote = settings.replace(calibration_data="owner/words")
    assert len(kit.reader(remote).calibration(remote.calibration, enough=1).rows) == 1
    first, again = (kit.calibration_text(remote).rows for _ in range(2))
    assert first == again and len(first) == 3 and len(streamed) == 2  # a glance, and then one whole read


def test_rows_are_always_capped(tokenizer, settings, tmp_path):
    book = " ".join(texts.as_text(row) for row in kit.calibration_text(settings).rows)
    (tmp_path / "long.jsonl").write_text(
        "".join(json.dumps({"text": book[start:]}) + "\n" for start in range(0, 8000, 1000))
    )
    (tmp_path / "long.txt").write_text(book.replace("\n", " "))
    for name in ("long.jsonl", "long.txt"):
        rows = kit.calibration_text(settings.replace(calibration_data=tmp_path / name)).tokenize(tokenizer, CONFIG)
        assert len(rows) >= 8 and max(map(len, rows)) == settings.calibration.max_seq_length


@pytest.mark.parametrize("text", ["Too short.", "the same words again " * 5000])
def test_degenerate_calibration_text_fails(tokenizer, settings, tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(LabError, match="Too little or too repetitive"):
        kit.calibration_text(settings.replace(calibration_data=tmp_path / "a.txt")).tokenize(tokenizer, CONFIG)


@pytest.mark.parametrize("row", [{"text": "Hi"}, {"text": "<s>Hi"}, {"messages": CHAT}])
def test_there_is_exactly_one_bos(tokenizer, row):
    ids = tokens.encode(tokenizer, row, 100)
    assert ids[0] == tokenizer.bos_token_id and ids.count(tokenizer.bos_token_id) == 1


def test_the_bundled_texts_share_no_passage(settings):
    def phrases(rows):
        return {
            tuple(words[i : i + 8])
            for words in (texts.as_text(row).split() for row in rows)
            for i in range(len(words) - 7)
        }

    assert not phrases(kit.calibration_text(settings).rows) & phrases(kit.heldout_text(settings).rows)
