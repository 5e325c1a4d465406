from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pymonitor import MonitoredOptimizer
from tests.support import assert_bit_identical

VOCABULARY, LENGTH, END, TURN, IGNORED = 40, 12, 2, 3, -100


@pytest.fixture(autouse=True)
def _check_does_not_fail(caplog):
    yield
    assert not [r for r in caplog.get_records("call") if "stopped looking" in r.getMessage()]


def train(model, losses, **options):
    """The findings about labels, by their causes."""
    inner = torch.optim.Adam(model.parameters(), 1e-3)
    with MonitoredOptimizer(inner, model, **options) as optimizer:
        for loss in losses:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return {f.evidence["cause"]: f for f in optimizer.findings() if f.code == "suspect_labels"}


def entropy(scores, targets, **options):
    return F.cross_entropy(scores.flatten(0, 1), targets.flatten(), **options)


def texts(steps=4, rows=8):
    return torch.randint(5, VOCABULARY, (steps, rows, LENGTH))


class Tokens(nn.Module):
    def __init__(self, end=None):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
        self.config = SimpleNamespace(eos_token_id=end)

    def forward(self, tokens, attention_mask=None):
        return self.head(self.mix(self.embed(tokens)))

    def mix(self, x):
        return x


class CausalAttention(Tokens):
    def mix(self, x):
        return x + F.scaled_dot_product_attention(x, x, x, is_causal=True)


class FullAttention(Tokens):
    def mix(self, x):
        return x + F.scaled_dot_product_attention(x, x, x, is_causal=False)


class MaskedByHand(Tokens):
    def mix(self, x):
        return x + torch.ones(LENGTH, LENGTH).tril() @ x


class Recurrent(Tokens):
    def __init__(self, bidirectional=False):
        super().__init__()
        self.rnn = nn.GRU(8, 4 if bidirectional else 8, bidirectional=bidirectional)

    def mix(self, x):
        return self.rnn(x)[0]


class RecurrentAutoencoder(Recurrent):
    def __init__(self):
        super().__init__()
        self.decoder = nn.GRU(8, 8)

    def mix(self, x):
        return self.decoder(self.rnn(x)[1].expand_as(x))[0]


class Summarizing(Recurrent):
    def mix(self, x):
        return self.rnn(x)[0][-1].expand_as(x)


class Stacked(RecurrentAutoencoder):
    def mix(self, x):
        return self.decoder(self.rnn(x)[0])[0]


class GivenAMask(Tokens):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 1, 8, batch_first=True)

    def forward(self, tokens, mask):
        return self.head(self.layer(self.embed(tokens), mask))


@pytest.mark.parametrize("kind", [CausalAttention, MaskedByHand, Recurrent, Stacked])
@pytest.mark.parametrize("shift", [0, 1])
def test_unshifted_targets_of_a_causal_model(kind, shift):
    model = kind()
    losses = (entropy(model(ids)[:, :-1], ids.roll(-shift, 1)[:, :-1]) for ids in texts())
    assert list(train(model, losses)) == ([] if shift else ["equal_to_inputs"])


def test_unshifted_targets_with_padding_and_the_positions_first():
    model, is_padding = Recurrent(), torch.arange(LENGTH) > 8
    losses = (
        entropy(model(ids.T).transpose(0, 1), ids.masked_fill(is_padding, IGNORED))
        for ids in texts()
    )
    assert list(train(model, losses)) == ["equal_to_inputs"]


@pytest.mark.parametrize("is_causal", [True, False])
def test_mask_that_is_made_outside_the_model_shows_whether_it_is_causal(is_causal):
    model, mask = GivenAMask(), torch.ones(LENGTH, LENGTH).triu(1).bool()
    mask = mask if is_causal else torch.zeros_like(mask)
    assert bool(train(model, (entropy(model(ids, mask), ids) for ids in texts()))) == is_causal


@pytest.mark.parametrize(
    "make",
    [
        Tokens,
        FullAttention,
        RecurrentAutoencoder,
        Summarizing,
        lambda: Recurrent(bidirectional=True),
    ],
)
def test_autoencoder_is_meant_to_repeat_its_input(make):
    model = make()
    assert not train(model, (entropy(model(ids), ids) for ids in texts()))


@pytest.mark.parametrize("labels_all", [True, False], ids=["denoising", "masked"])
def test_corrupted_inputs_are_not_the_targets(labels_all):
    model = CausalAttention(END)

    def loss(ids):
        ids[:, -1], is_hidden = END, torch.rand(ids.shape) < 0.15
        is_hidden[:, -1] = False
        labels = ids if labels_all else ids.masked_fill(~is_hidden, IGNORED)
        return entropy(model(ids.masked_fill(is_hidden, 1)), labels)

    assert not train(model, map(loss, texts(8)))


@pytest.mark.parametrize("shift", [0, 1])
def test_copying_from_an_encoder_is_sound_if_the_decoders_input_is_shifted(shift):
    model = CausalAttention()
    losses = (entropy(model(ids) + model(ids.roll(shift, 1)), ids) for ids in texts())
    assert bool(train(model, losses)) == (not shift)


def padded(make_text, pad, side="right", has_mask=True, prompt=0, end=END, rows=8, hides=None):
    """Trains as Transformers does, with the labels of the padding token masked."""
    model = CausalAttention(end)

    def loss():
        ids, mask = torch.full((rows, LENGTH), pad), torch.zeros(rows, LENGTH).long()
        labels = torch.full_like(ids, IGNORED)
        for row in range(rows):
            text = torch.tensor(make_text())
            start = 0 if side == "right" else LENGTH - len(text)
            places = slice(start, start + len(text))
            ids[row, places], mask[row, places], labels[row, places] = text, 1, text
            labels[row, : start + prompt] = IGNORED
        labels[ids == (pad if hides is None else hides)] = IGNORED
        scores = model(ids, attention_mask=mask if has_mask else None)
        return entropy(scores, F.pad(labels, (0, 1), value=IGNORED)[:, 1:])

    return train(model, (loss() for _ in range(4 + 24 // rows)))


def words():
    return torch.randint(5, VOCABULARY, (int(torch.randint(3, 7, ())),)).tolist()


each_layout = pytest.mark.parametrize(
    ("side", "has_mask"), [("right", True), ("right", False), ("left", True), ("left", False)]
)


@each_layout
@pytest.mark.parametrize("stop", [[], [4]], ids=["any last word", "a full stop"])
def test_end_token_that_is_also_the_padding(side, has_mask, stop):
    finding = padded(lambda: [*words(), *stop, END], END, side, has_mask)["end_token_never_a_label"]
    assert (finding.severity, finding.evidence["token"]) == ("warning", END)


@each_layout
def test_end_token_that_is_taught(side, has_mask):
    assert not padded(lambda: [*words(), END], 0, side, has_mask, prompt=2)


def test_end_token_is_found_with_one_text_a_step_and_after_a_prompt():
    assert padded(lambda: [*words(), END], END, rows=1, prompt=2)


def test_end_token_that_no_config_names_is_known_by_the_mask():
    assert padded(lambda: [*words(), TURN], TURN, end=None)
    assert not padded(words, 0, end=None)
    assert not padded(words, 0, end=None, has_mask=False)


@each_layout
def test_chat_template_with_an_end_of_its_own(side, has_mask):
    assert not padded(lambda: [7, 8, TURN, *words(), TURN], END, side, has_mask)
    assert not padded(lambda: [7, 8, TURN, *words(), TURN, END], END, side, has_mask, prompt=3)
    assert not padded(lambda: [*words(), TURN], END, side, has_mask, prompt=2)


def test_packed_text_and_a_vocabulary_that_is_half_unused():
    model = CausalAttention(END)
    batches = torch.randint(20, VOCABULARY, (40, 8, LENGTH))
    assert not train(model, (entropy(model(ids)[:, :-1], ids[:, 1:]) for ids in batches))


def classify(batches, classes=10, held_out=None, **options):
    model = nn.Linear(4, classes)

    def losses():
        for step, labels in enumerate(batches):
            if held_out is not None and step % 10 == 9:
                with torch.no_grad():
                    F.cross_entropy(model(torch.randn(len(held_out), 4)), held_out)
            yield F.cross_entropy(model(torch.randn(len(labels), 4)), labels)

    return train(model, losses(), **options).get("classes_never_seen")


def drawn(low, high, steps=64):
    return torch.randint(low, high, (steps, 16))


@pytest.mark.parametrize(
    ("classes", "seen", "severity"), [(10, 5, "warning"), (2, 1, "warning"), (10, 9, "info")]
)
def test_classes_that_are_never_a_label(classes, seen, severity):
    finding = classify(drawn(0, seen), classes)
    assert (finding.severity, finding.evidence["classes"]) == (severity, [*range(seen, classes)])


def test_held_out_labels_show_whether_the_missing_classes_exist():
    assert classify(drawn(0, 9), held_out=torch.arange(10)).severity == "warning"
    assert not classify(drawn(0, 5), held_out=torch.arange(5))


@pytest.mark.parametrize(
    "make",
    [
        lambda: drawn(0, 10),
        lambda: drawn(1, 10),
        lambda: drawn(0, 2),
        lambda: drawn(0, 5, steps=10),
        lambda: torch.multinomial(0.3 ** torch.arange(10), 1024, True).view(64, 16),
        lambda: torch.arange(10).repeat_interleave(128).view(-1, 16),
        lambda: torch.cat([drawn(0, 3, 32), drawn(3, 6, 32)]),
        lambda: torch.arange(5).expand(64, 5),
    ],
    ids=["all", "from 1", "a larger head", "short", "long tail", "sorted", "tasks", "contrastive"],
)
def test_classes_that_are_missing_for_a_good_reason(make):
    assert not classify(make())


def test_later_task_takes_the_finding_back_before_anyone_is_told():
    told = []
    model = nn.Linear(4, 10)
    inner = torch.optim.Adam(model.parameters())
    with MonitoredOptimizer(inner, model, on_finding=told.append) as optimizer:
        for labels in torch.cat([drawn(0, 5), drawn(5, 10, 32)]):
            optimizer.zero_grad()
            F.cross_entropy(model(torch.randn(16, 4)), labels).backward()
            optimizer.step()
            optimizer.flush()
    assert "suspect_labels" not in [finding.code for finding in told + optimizer.findings()]


def test_it_stops_listening_once_every_class_has_come():
    builtin, model = torch._C._nn.cross_entropy_loss, nn.Linear(4, 10)
    others = ("not_learning", "train_mode", "overfitting")
    optimizer = MonitoredOptimizer(torch.optim.Adam(model.parameters()), model, mute=others)
    is_listening = []
    for labels in drawn(0, 10, 12):
        optimizer.zero_grad()
        F.cross_entropy(model(torch.randn(16, 4)), labels).backward()
        optimizer.step()
        is_listening.append(torch._C._nn.cross_entropy_loss is not builtin)
    assert is_listening[0]
    assert not any(is_listening[8:])


def test_results_are_those_of_a_run_that_is_not_looked_at():
    outcomes = []
    for mute in ((), "all"):
        torch.manual_seed(0)
        model = CausalAttention(END)
        train(model, (entropy(model(ids), ids) for ids in texts()), mute=mute)
        outcomes.append((model.state_dict(), torch.get_rng_state()))
    assert_bit_identical(*outcomes)


@pytest.mark.parametrize(("shifts", "is_found"), [((2,), True), ((1, 2), False), ((2, 3), False)])
def test_labels_that_are_shifted_twice(shifts, is_found):
    model = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY))

    def loss(tokens):
        targets = (tokens[:, shift:][:, :LENGTH].flatten() for shift in shifts)
        return sum(F.cross_entropy(model(tokens[:, :LENGTH]).flatten(0, 1), t) for t in targets)

    found = train(model, map(loss, torch.randint(VOCABULARY, (8, 8, LENGTH + 3))))
    assert [f.evidence["shift"] for f in found.values()] == [2] * is_found


@pytest.mark.parametrize(("highest", "classes"), [(0, [1, 2]), (2, None)])
def test_masks_in_which_a_class_never_comes(highest, classes):
    model, masks = nn.Conv2d(1, 3, 1), torch.zeros(2, 6, 6, dtype=torch.long)
    masks[0, 0, :3] = torch.tensor([255, highest // 2, highest])
    images = torch.randn(230, 2, 1, 6, 6)
    found = train(model, (F.cross_entropy(model(x), masks, ignore_index=255) for x in images))
    assert next((finding.evidence["classes"] for finding in found.values()), None) == classes


class FusedLoss(Tokens):
    """Passes for a model of Transformers', whose loss calls no function of torch's."""

    __module__ = "transformers.models.made_up"

    def __init__(self, is_encoder_decoder=False):
        super().__init__(END)
        self.generation_config = SimpleNamespace()
        self.config.is_encoder_decoder = is_encoder_decoder

    def forward(self, input_ids, labels, shift_labels=None):
        targets = labels[:, 1:] if shift_labels is None else shift_labels[:, :-1]
        scores = super().forward(input_ids)[:, :-1].log_softmax(-1)
        return -scores.gather(-1, targets.clamp(min=0)[..., None])[targets != IGNORED].mean()


@pytest.mark.parametrize("masks_the_end", [True, False])
def test_labels_of_a_fused_loss_are_taken_from_the_models_arguments(masks_the_end):
    model, batches = FusedLoss(), texts(6)
    batches[..., -1] = END
    hidden = END if masks_the_end else 0
    losses = (
        model(input_ids=ids, labels=ids.masked_fill(ids == hidden, IGNORED)) for ids in batches
    )
    assert list(train(model, losses)) == (["end_token_never_a_label"] if masks_the_end else [])


@pytest.mark.parametrize("how", ["as labels", "as shift_labels", "to an encoder"])
def test_shifted_labels_are_a_mistake_only_where_the_model_shifts_them(how):
    model = FusedLoss(is_encoder_decoder=how == "to an encoder")

    def loss(ids):
        shifted = F.pad(ids[:, 1:], (0, 1), value=IGNORED)
        return model(ids, labels=shifted, shift_labels=shifted if "shift" in how else None)

    assert list(train(model, map(loss, texts()))) == (
        ["equal_to_inputs"] if how == "as labels" else []
    )
