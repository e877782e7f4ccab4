"""`tk.sbert` against the real sentence-transformers and FAISS, on a tiny encoder."""

import copy
import json

import faiss
import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import evaluation, losses
from sentence_transformers.util import dot_score
from transformers import BertConfig, BertModel, BertTokenizer

import tversky_kernels as tk

QUERIES, POSITIVES, NEGATIVES = ([form.format(i) for i in range(8)] for form in ("sort {}", "kind {}", "1{} 80 81"))
COLUMNS = {"query": QUERIES, "positive": POSITIVES, "negative": NEGATIVES}
ROUTES = {"query": "query", "positive": "document", "negative": "document"}
MARGINS = torch.linspace(0, 1, 8)
LOSSES = {
    "multiple negatives": lambda model: losses.MultipleNegativesRankingLoss(model, 2, dot_score),
    "cached": lambda model: losses.CachedMultipleNegativesRankingLoss(model, 2, dot_score, mini_batch_size=3),
    "margin MSE": losses.MarginMSELoss,
}


def save_encoder(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "kind", "sort", *map(str, range(90))]
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = BertConfig(vocab_size=len(words), hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    BertModel(config).save_pretrained(folder)


@pytest.fixture
def original(tmp_path):
    """A saved model, with its own card, as one from the Hub has."""
    save_encoder(tmp_path / "bert")
    SentenceTransformer(str(tmp_path / "bert"), local_files_only=True).save(str(tmp_path / "original"))
    return SentenceTransformer(str(tmp_path / "original"), device="cpu", local_files_only=True)


@pytest.fixture
def model(original):
    return tk.sbert.convert(original, 19)


def embed(model, texts):
    """What the layer is given."""
    return model[1](model[0](model.preprocess(texts)))["sentence_embedding"]


def layer_scores(model, queries, documents):
    return model[-1].layer(embed(model, queries), embed(model, documents))


def served_scores(model):
    return model.similarity(model.encode_query(QUERIES), model.encode_document(POSITIVES))


def trainer_of(model, loss, folder, **options):
    options = {"router_mapping": ROUTES, "max_steps": 1, "save_strategy": "no", "use_cpu": True} | options
    arguments = SentenceTransformerTrainingArguments(str(folder), disable_tqdm=True, **options)
    data = Dataset.from_dict(COLUMNS | {"label": MARGINS})
    return SentenceTransformerTrainer(model, arguments, data, loss=LOSSES[loss](model))


def test_the_models_similarity_is_the_layers(original):
    a, b = (original.encode(texts, convert_to_tensor=True) for texts in (QUERIES, POSITIVES))
    model = tk.sbert.convert(original, 19, alpha=0.75)
    assert model is original and model.similarity_fn_name == "dot" and model[-1].layer.alpha == 0.75
    assert model.encode_query(QUERIES[0]).shape == (model.get_embedding_dimension(),) == (38,)
    with torch.no_grad():
        torch.testing.assert_close(served_scores(model), model[-1].layer(a, b))


@pytest.mark.parametrize("count", [19, 64, 70])
def test_the_bank_starts_as_orthonormal_bases_and_their_negatives(original, count):
    features = tk.sbert.convert(original, count)[-1].layer.features.detach()
    for basis in features.split(32):
        torch.testing.assert_close(basis @ basis.T, torch.eye(len(basis)))
    assert count < 64 or torch.equal(features[32:64], -features[:32])


def test_a_named_init_is_kept(original):
    assert tk.sbert.convert(original, 19, init="uniform")[-1].layer.features.min() >= 0


def test_the_layer_takes_the_models_dtype(original):
    model = tk.sbert.convert(original.bfloat16(), 19)
    assert model.encode_query(QUERIES, convert_to_tensor=True).dtype == torch.bfloat16


@pytest.mark.parametrize("options", [{}, {"task": "passage"}], ids=str)
def test_encode_needs_a_task(model, options):
    with pytest.raises(ValueError, match="encode_query or encode_document"):
        model.encode(QUERIES, **options)


def test_training_needs_a_task_for_every_column(model, tmp_path):
    with pytest.raises(ValueError, match="router_mapping"):
        trainer_of(model, "multiple negatives", tmp_path, router_mapping={"query": "query"}).train()


def test_a_refused_model_stays_as_it_was(original):
    with pytest.raises(ValueError, match=r"ratio|contrast"):
        tk.sbert.convert(original, 19, model="ratio")
    with original.truncate_embeddings(8), pytest.raises(ValueError, match="truncate_dim"):
        tk.sbert.convert(original, 19)
    assert len(original) == 2 and original.similarity_fn_name == "cosine"
    with pytest.raises(TypeError, match="SentenceTransformer; got BertModel"):
        tk.sbert.convert(original.transformers_model, 19)
    with pytest.raises(ValueError, match="already converted"):
        tk.sbert.convert(tk.sbert.convert(original, 19), 19)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_step_of_the_trainer_follows_the_layers_own_gradient(model, loss, tmp_path):
    expected = copy.deepcopy(model)
    scores = layer_scores(expected, QUERIES, POSITIVES + NEGATIVES)
    if loss == "margin MSE":
        F.mse_loss(scores.diagonal() - scores.diagonal(8), MARGINS).backward()
    else:
        F.cross_entropy(2 * scores, torch.arange(8)).backward()
    assert all(parameter.grad.any() for parameter in expected[-1].parameters())
    torch.optim.SGD(expected.parameters(), 0.1).step()

    trainer_of(model, loss, tmp_path, optim="sgd", learning_rate=0.1, max_grad_norm=0).train()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-4, rtol=1e-4)


def test_training_resumes_from_a_checkpoint(model, tmp_path):
    resumed, options = copy.deepcopy(model), {"max_steps": 2, "learning_rate": 0.01}
    trainer_of(model, "margin MSE", tmp_path, save_strategy="steps", save_steps=1, **options).train()
    trainer_of(resumed, "margin MSE", tmp_path, **options).train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(served_scores(resumed), served_scores(model))


def test_the_evaluators_rank_by_the_layer(model):
    scores = layer_scores(model, QUERIES, POSITIVES).detach()
    ranks = (scores >= scores.diagonal()[:, None]).sum(1)
    reciprocal_rank = pytest.approx((1 / ranks).mean().item())

    ids = list(map(str, range(8)))
    retrieval = evaluation.InformationRetrievalEvaluator(
        dict(zip(ids, QUERIES, strict=True)), dict(zip(ids, POSITIVES, strict=True)), {i: {i} for i in ids}
    )
    assert retrieval(model)["dot_mrr@10"] == reciprocal_rank
    samples = [
        {"query": QUERIES[i], "positive": [POSITIVES[i]], "negative": POSITIVES[:i] + POSITIVES[i + 1 :]}
        for i in range(8)
    ]
    assert evaluation.RerankingEvaluator(samples)(model)["mrr@10"] == reciprocal_rank
    triplets = [(QUERIES[i], POSITIVES[j], POSITIVES[k]) for i, (*_, k, j) in enumerate(scores.argsort().tolist())]
    assert evaluation.TripletEvaluator(*map(list, zip(*triplets, strict=True)))(model)["dot_accuracy"] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_save_keeps_the_layer_and_its_options(original, dtype, tmp_path):
    model = tk.sbert.convert(original, 19, intersection="gmean", normalize=True, scale=2.5, straight_through=False)
    model[-1].layer.beta.data += 1
    model.to(dtype).save(str(tmp_path / "saved"))
    loaded = SentenceTransformer(str(tmp_path / "saved"), device="cpu", trust_remote_code=True, local_files_only=True)
    assert torch.equal(served_scores(loaded), served_scores(model))
    assert repr(loaded[-1]) == repr(model[-1]) and "gmean" in repr(loaded)
    assert "encode_query" in (tmp_path / "saved" / "README.md").read_text(encoding="utf-8")
    # Saved models import this name.
    modules = json.loads((tmp_path / "saved" / "modules.json").read_text())
    assert modules[-1]["type"] == "tversky_kernels.sbert.vectors.TverskyVectors"


def test_a_model_never_loads_without_its_layer(model, tmp_path):
    def load(**options):
        return SentenceTransformer(str(tmp_path / "saved"), local_files_only=True, **options)

    model.save(str(tmp_path / "saved"))
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        load()
    with pytest.raises(ValueError, match="truncate_dim"):
        load(trust_remote_code=True, truncate_dim=8)
    file = tmp_path / "saved" / "2_TverskyVectors" / "layer.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut short"):
        load(trust_remote_code=True)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=r"layer\.safetensors"):
        load(trust_remote_code=True)


def test_a_reloaded_model_trains_and_saves_over_its_own_folder(model, tmp_path):
    def load():
        return SentenceTransformer(str(tmp_path / "saved"), device="cpu", trust_remote_code=True, local_files_only=True)

    model.save(str(tmp_path / "saved"))
    trained = load()
    trainer_of(trained, "margin MSE", tmp_path, learning_rate=0.01).train()
    assert not torch.equal(trained[-1].layer.features, model[-1].layer.features)
    assert torch.equal(served_scores(load()), served_scores(model))
    trained.save(str(tmp_path / "saved"))
    assert torch.equal(served_scores(load()), served_scores(trained))


@pytest.mark.parametrize("intersection", ["product", "mean", "gmean"])
@torch.no_grad()
def test_a_flat_index_returns_the_results_of_topk(intersection):
    layer, a, b = tk.TverskySimilarity(16, 64, intersection=intersection), torch.randn(50, 16), torch.randn(2000, 16)
    targets = layer.target_vectors(b).numpy()
    index = faiss.IndexFlatIP(targets.shape[1])
    index.add(targets)
    found = tuple(map(torch.from_numpy, index.search(layer.query_vectors(a).numpy(), 10)))
    torch.testing.assert_close(found, tuple(layer.topk(a, b, 10)))
