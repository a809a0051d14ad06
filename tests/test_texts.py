import csv
import json
import tracemalloc
from contextlib import nullcontext

import kit
import pyarrow
import pyarrow.parquet
import pytest
from transformers import LlamaConfig

from shrinklab.data import formats, texts, tokens
from shrinklab.errors import LabError

TEXTS = ["Première, with a comma", 'Two; "quoted"']
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
CONFIG = LlamaConfig(hidden_size=64, num_attention_heads=4, max_position_embeddings=1024)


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
        ("a.pdf", b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>", "but a PDF"),
        ("a.txt", rb"{\rtf1\ansi Hello}", "but an RTF"),
        ("a.txt", b"<!-- saved -->\n<!DOCTYPE html><p>Hello", "but HTML"),
        ("a.html", b"<p>Hello</p>", "but markup"),
        ("a.txt", b'{"text": "Hello"}', "suffix .jsonl"),
        ("a.txt", "Hello there".encode("utf-16-le"), "NUL characters"),
        ("a.csv", "text\nHello".encode("utf-16-be"), "NUL characters"),
        ("a.txt", b"word " * 1000 + bytes(9), "NUL characters"),
        ("a.jsonl", rb'{"text": "H\u0000i"}', "row 1, for NUL characters"),
        ("a.json", b'[{"text": "a"}, {"text": "b"}', "row 3, .* ends inside its array"),
        ("a.json", b'[{"text": "a"}, {"text" "b"}]', "row 2, is not JSON"),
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


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(name)
    return str(root)


@pytest.mark.parametrize(
    ("read", "skipped"),
    [
        (["a.md", "night-train.txt", "sub/b.txt"], ["minutes.docx", "scan.pdf"]),
        (["blood-test.txt", "notes.txt", "train-times.txt"], []),
        (["train-00000.txt", "train_1.txt"], ["night-train.txt", "notes.txt", "test.txt"]),
        (["train/a.txt"], ["test/a.txt"]),
        (["wiki.train.raw"], ["about.txt", "wiki.test.raw"]),
    ],
)
def test_a_folder_is_read_whole_unless_it_has_splits_and_skipped_files_are_named(tmp_path, capsys, read, skipped):
    rows = texts.read_rows(folder_of(tmp_path, *read, *skipped, ".hidden.txt"), "train")
    said = capsys.readouterr().err
    assert (
        [row["text"] for row in rows] == read and all(name in said for name in skipped) and bool(said) == bool(skipped)
    )


def test_a_folder_with_nothing_to_read_names_what_it_has(tmp_path):
    with pytest.raises(LabError, match=r"test.txt \(not of the split 'train'\); scan.pdf \(not data"):
        texts.read_rows(folder_of(tmp_path, "scan.pdf", "test.txt"), "train")


def test_files_past_the_last_row_read_are_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(texts, "MAX_ROWS", 1)
    texts.read_rows(folder_of(tmp_path, "a.txt", "b.txt"), "train")
    assert "not read: b.txt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "opening", "piece", "refusal"),
    [
        ("a.txt", "", "word ", None),
        ("a.txt", "", "a line\n", None),
        ("a.json", "[", '{"text": "' + "word " * 50 + '"},', None),
        ("a.json", '[{"text": "', "word ", "over 100,000 characters"),
        ("a.jsonl", '{"text": "', "word ", "line 1, has over"),
        ("a.csv", "text\n", "word ", "line 2, has over"),
    ],
)
def test_a_huge_file_is_never_held_whole(tmp_path, monkeypatch, name, opening, piece, refusal):
    monkeypatch.setattr(texts, "MAX_CHARACTERS", 100_000)
    monkeypatch.setattr(formats, "MAX_ROW_CHARACTERS", 100_000)
    monkeypatch.setattr(formats, "PIECE_CHARACTERS", 1000)
    (tmp_path / name).write_text(opening + piece * (10_000_000 // len(piece)))
    limit = csv.field_size_limit()
    tracemalloc.start()
    try:
        with pytest.raises(LabError, match=refusal) if refusal else nullcontext():
            rows = texts.read_rows(str(tmp_path / name), "train")
            assert 100_000 < sum(len(row["text"]) for row in rows) < 103_000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
        csv.field_size_limit(limit)
