"""examples/pretrained.py, on a tiny model and a made-up WordNet."""

import pytest

transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxruntime")

from examples import pretrained  # noqa: E402


@pytest.fixture
def folder(tmp_path):
    lines = [
        f"{parent}{child} 03 n 01 noun_{child} 0 001 @ {parent:08} n 0000 | sense {child}; an example"
        for parent in range(80)
        for child in range(4 + parent % 2)
    ]
    (tmp_path / "data.noun").write_text("\n".join(["  1 a licence with an @ in it", *lines]))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "noun", "sense", *"01234"]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=len(words), num_labels=1, initializer_range=0.5, **sizes)
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    return tmp_path


def test_each_question_starts_with_its_own_definition(folder):
    splits = pretrained.read_splits(folder)
    assert sum(map(len, splits)) == 80
    for noun, choices in (question for split in splits for question in split):
        assert choices[0] == noun.replace("noun", "sense")
        assert len(set(choices)) == pretrained.CHOICES


def test_it_converts_trains_and_exports(folder, monkeypatch):
    """Every split is the same eight questions, which ten steps can learn."""
    splits = [pretrained.read_splits(folder)[0][: pretrained.BATCH]] * 3
    monkeypatch.setattr(pretrained, "read_splits", lambda _: splits)
    monkeypatch.setitem(pretrained.QUICK, "rates", (1e-9, 1e-2))
    monkeypatch.setitem(pretrained.QUICK, "steps", 10)
    results = pretrained.main([str(folder), "--quick", "--model", str(folder), "--onnx", str(folder / "model.onnx")])
    assert results["conversion gap"] < 1e-4
    assert all(results[head]["losses"][0] < results[head]["loss before"] for head in ("linear", "Tversky"))
    assert results["export gap"] < 1e-4


def test_a_folder_without_the_data_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        pretrained.main([str(tmp_path)])
    assert str(tmp_path) in capsys.readouterr().err
