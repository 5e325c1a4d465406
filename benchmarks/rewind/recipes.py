"""The healthy runs from which the dying and the shifting ones are made."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards import data, models, tasks
from benchmarks.guards.loops import adamw, plain_sgd, sgd
from benchmarks.guards.models import ParallelDecoder, PatchEncoder
from benchmarks.guards.recipes import Recipe, transformer
from benchmarks.guards.tasks import Rows, perceptron, squared_error
from benchmarks.guards.training import adam, nesterov, using
from benchmarks.rewind.schedules import inverse_root, linear, staircase, trapezoid

_rmsprop = using(torch.optim.RMSprop, foreach=True)
_adam = using(torch.optim.Adam, betas=(0.9, 0.95), fused=True)
_nadam = using(torch.optim.NAdam)
_adamax = using(torch.optim.Adamax)
_adagrad = using(torch.optim.Adagrad)
_amsgrad = using(torch.optim.Adam, amsgrad=True, fused=True)
_decaying_adamw = using(torch.optim.AdamW, betas=(0.9, 0.98), weight_decay=0.1, fused=True)


def small_classifier() -> Recipe:
    train, test = tasks.digit_classes()
    model = perceptron(64, 48, 48, 10)
    return Recipe(model, sgd, 0.06, train.shuffled_batches(700), test, metric=tasks.percent_wrong)


def inpainter() -> Recipe:
    train, test = tasks.digit_halves()
    model = perceptron(32, 80, 80, 32)
    return Recipe(model, adamw, 4e-3, train.shuffled_batches(700), test, tasks.squared_error)


def sgd_inpainter() -> Recipe:
    return replace(inpainter(), optimizer=sgd, rate=0.5)


def regressor() -> Recipe:
    train, test = tasks.digit_values()
    model = perceptron(64, 48, 48, 1, norm=True)
    return Recipe(model, adamw, 6e-3, train.shuffled_batches(700), test, tasks.squared_error)


def plain_transformer() -> Recipe:
    return transformer(norm=False)


def smoothed_entropy(model: nn.Module, rows: Rows) -> Tensor:
    """Without smoothing, the held-out loss hangs on a few sure mistakes, and so on the seed."""
    return functional.cross_entropy(model(rows.inputs), rows.targets, label_smoothing=0.05)


def conv_net() -> Recipe:
    train, test = tasks.digit_classes()
    batches = train.shuffled_batches(520, size=20)
    return Recipe(models.conv_net(False), _adam, 0.01, batches, test, smoothed_entropy)


def batch_norm_conv_net() -> Recipe:
    train, test = tasks.digit_classes()
    batches = train.shuffled_batches(480, size=20)
    return Recipe(models.conv_net(True), nesterov, 0.04, batches, test, smoothed_entropy)


def residual_classifier() -> Recipe:
    train, test = tasks.digit_classes()
    model = models.residual_mlp(64, 10, norm=False)
    batches = train.shuffled_batches(640, size=40)
    return Recipe(model, sgd, 0.05, batches, test, smoothed_entropy, warm_up=20)


def residual_denoiser() -> Recipe:
    train, test = (
        Rows.clean(rows.inputs + 0.25 * torch.randn_like(rows.inputs), rows.inputs)
        for rows in tasks.digit_classes()
    )
    model = models.residual_mlp(64, 64, norm=True)
    batches = train.shuffled_batches(560, size=40)
    return Recipe(model, adamw, 5e-3, batches, test, tasks.squared_error, warm_up=25)


def autoencoder() -> Recipe:
    train, test = (replace(rows, targets=rows.inputs) for rows in tasks.digit_classes())
    batches = train.shuffled_batches(900, size=48)
    return Recipe(models.autoencoder(), _rmsprop, 3e-3, batches, test, tasks.squared_error)


def adamw_autoencoder() -> Recipe:
    return replace(autoencoder(), optimizer=adamw, rate=8e-3)


def row_gru() -> Recipe:
    """The task is to predict each row of a digit's pixels from the rows above it."""
    pictures = (rows.inputs.unflatten(1, (8, 8)) for rows in tasks.digit_classes())
    train, test = (Rows.clean(picture[:, :-1], picture[:, 1:]) for picture in pictures)
    model = models.SequenceReader(nn.Identity(), nn.GRU(8, 32, batch_first=True), 8)
    batches = train.shuffled_batches(450, size=28)
    return Recipe(model, _adam, 0.02, batches, test, tasks.squared_error)


def character_lstm() -> Recipe:
    train, test = tasks.passages(16)
    batches = train.shuffled_batches(420, size=12)
    return Recipe(models.character_lstm(), _rmsprop, 0.01, batches, test, warm_up=10)


def character_mlp() -> Recipe:
    """The task is to predict a character from the four before it."""
    train, test = (replace(rows, targets=rows.targets[:, -1:]) for rows in tasks.passages(4))
    model = nn.Sequential(
        nn.Embedding(tasks.CHARACTERS, 24),
        nn.Flatten(),
        tasks.perceptron(4 * 24, 64, tasks.CHARACTERS),
        nn.Unflatten(1, (1, -1)),
    )
    return Recipe(model, adamw, 8e-3, train.shuffled_batches(750, size=64), test)


def row_lstm() -> Recipe:
    def last_output(model: nn.Module, rows: Rows) -> Tensor:
        return functional.cross_entropy(
            model(rows.inputs)[:, -1], rows.targets, label_smoothing=0.05
        )

    train, test = tasks.digit_classes()
    model = models.SequenceReader(nn.Unflatten(1, (8, 8)), nn.LSTM(8, 40, batch_first=True), 10)
    batches = train.shuffled_batches(680, size=24)
    return Recipe(model, _rmsprop, 0.01, batches, test, last_output, warm_up=10)


def encoder() -> Recipe:
    train, test = tasks.digit_classes()
    batches = train.shuffled_batches(460, size=20)
    return Recipe(models.Encoder(), adamw, 0.01, batches, test, smoothed_entropy, warm_up=40)


def plant() -> Recipe:
    train, test = data.plant()
    model = perceptron(12, 56, 56, 4, activation=nn.GELU)
    return staircase(Recipe(model, sgd, 0.15, train.shuffled_batches(1100), test, squared_error))


def tanh_plant() -> Recipe:
    train, test = data.plant(1)
    model = perceptron(12, 40, 4, activation=nn.Tanh)
    return linear(Recipe(model, plain_sgd, 0.7, train.shuffled_batches(1600), test, squared_error))


def clusters() -> Recipe:
    train, test = data.clusters()
    batches = train.shuffled_batches(600, size=48)
    return trapezoid(Recipe(models.gated_mlp(16, 8), _decaying_adamw, 8e-3, batches, test))


def batch_norm_clusters() -> Recipe:
    train, test = data.clusters(1)
    model = perceptron(16, 72, 72, 8, norm=True)
    return linear(Recipe(model, _adamax, 0.05, train.shuffled_batches(660, size=64), test))


def forecaster() -> Recipe:
    train, test = data.waves()
    batches = train.shuffled_batches(780, size=36)
    return linear(Recipe(models.temporal_conv_net(), _nadam, 0.01, batches, test, squared_error))


def recommender() -> Recipe:
    train, test = data.user_ratings()
    model = models.Factors(data.USERS + data.ITEMS)
    return Recipe(model, sgd, 0.3, train.shuffled_batches(1300, size=96), test, squared_error)


def terrain() -> Recipe:
    train, test = data.terrain()
    batches = train.shuffled_batches(1200, size=64)
    model = perceptron(2, 48, 48, 48, 1)
    return trapezoid(Recipe(model, _amsgrad, 0.01, batches, test, squared_error, warm_up=50))


def decoder() -> Recipe:
    train, test = data.sentences()
    batches = train.shuffled_batches(440, size=12)
    model = models.Decoder(data.TOKENS)
    return inverse_root(Recipe(model, _decaying_adamw, 0.01, batches, test, warm_up=35))


def deep_set() -> Recipe:
    train, test = data.point_clouds()
    batches = train.shuffled_batches(950, size=24)
    return Recipe(models.DeepSet(), adamw, 0.05, batches, test, squared_error, warm_up=15)


def digits() -> Recipe:
    train, test = tasks.digit_classes()
    model = perceptron(64, 96, 40, 10, activation=nn.LeakyReLU)
    batches = train.shuffled_batches(850, size=44)
    return Recipe(model, _adagrad, 0.05, batches, test, smoothed_entropy, decays=False)


@data.fixed
def _echoes() -> tuple[Rows, Rows]:
    """Text in which a symbol nearly always follows from the one three places before it."""
    text, successor = torch.randint(data.SYMBOLS, (6000, 17)), torch.randperm(data.SYMBOLS)
    for place in range(3, 17):
        is_echo = torch.rand(len(text)) < 0.95
        text[:, place] = successor[text[:, place - 3]].where(is_echo, text[:, place])
    return data.parts(text[:, :-1], text[:, 1:], 400)


def post_norm(warm_up: int = 1) -> Recipe:
    train, test = data.chain_text()
    model = models.Transformer(data.SYMBOLS, depth=3, norm_first=False)
    return Recipe(model, adamw, 8e-3, train.shuffled_batches(300, 12), test, warm_up=warm_up)


def pre_norm(warm_up: int) -> Recipe:
    train, test = _echoes()
    model = models.Transformer(data.SYMBOLS, depth=2, norm_first=True)
    optimizer = using(torch.optim.AdamW, betas=(0.9, 0.95), fused=True)
    return Recipe(model, optimizer, 6e-3, train.shuffled_batches(400, 10), test, warm_up=warm_up)


def parallel_decoder() -> Recipe:
    train, test = _echoes()
    model = ParallelDecoder(data.SYMBOLS)
    return Recipe(model, adamw, 8e-3, train.shuffled_batches(450, 10), test, warm_up=120)


def patch_encoder() -> Recipe:
    train, test = data.gratings()
    return Recipe(PatchEncoder(6), adamw, 3e-3, train.shuffled_batches(450, 24), test, warm_up=40)


def gratings() -> Recipe:
    train, test = data.gratings()
    model = models.image_net(norm=False)
    return Recipe(model, adamw, 6e-3, train.shuffled_batches(800), test, warm_up=20)


def arm() -> Recipe:
    train, test = data.arm()
    model = perceptron(3, 64, 64, 64, 2)
    return Recipe(model, sgd, 0.05, train.shuffled_batches(1400), test, squared_error)


def kiln() -> Recipe:
    train, test = data.kiln()
    model = perceptron(10, 64, 64, 1, activation=nn.GELU)
    return Recipe(model, adam, 5e-3, train.shuffled_batches(1200, 48), test, squared_error)


def spring() -> Recipe:
    train, test = data.spring(20)
    model = models.Recurrent(nn.LSTM(1, 20), 1)
    return Recipe(model, adam, 0.01, train.shuffled_batches(750, 20), test, squared_error)


def grades() -> Recipe:
    train, test = data.grades()
    model = perceptron(14, 64, 64, 5).insert(1, nn.LayerNorm(64))
    return Recipe(model, nesterov, 0.04, train.shuffled_batches(1100, 48), test)


def spirals() -> Recipe:
    train, test = data.spirals()
    model, rmsprop = perceptron(2, 48, 48, 4), using(torch.optim.RMSprop, momentum=0.5)
    return Recipe(model, rmsprop, 3e-3, train.shuffled_batches(1000, 64), test)
