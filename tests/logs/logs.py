"""One run, with a spike at step 600, written in each format that the report reads."""

import json
import math
import random

from tensorboard.compat.proto.event_pb2 import Event

from pymonitor.formats import event_framing

_noise = random.Random(0)
ROWS = [
    (
        10 * n,
        round(2 + 5 * math.exp(-n / 8) + _noise.gauss(0, 0.02) + 6 * (n == 60), 4),
        round(_noise.uniform(0.4, 0.6), 4),
    )
    for n in range(1, 101)
]


def lines(template, header="", every_tenth="", rows=ROWS):
    text = header
    for step, loss, norm in rows:
        text += template.format(step=step, loss=loss, norm=norm) + "\n"
        text += every_tenth.format(step=step) * (step % 100 == 0)
    return text


def events(as_tensors=False):
    frames = [Event(file_version="brain.Event:2")]
    for step, loss, norm in ROWS:
        for tag, value in {"train/loss": loss, "train/grad_norm": norm, "eval/loss": 99}.items():
            frames.append(event := Event(wall_time=1.7e9, step=step))
            if as_tensors:
                event.summary.value.add(tag=tag, tensor={"dtype": 1, "float_val": [value]})
            else:
                event.summary.value.add(tag=tag, simple_value=value)
    return b"".join(event_framing.frame(event.SerializeToString()) for event in frames)


def notebook(*outputs):
    """A cell for each list of outputs."""
    cells = [{"cell_type": "code", "source": ["loss = 7"], "outputs": each} for each in outputs]
    return json.dumps({"cells": cells, "nbformat": 4}, indent=1)


_HISTORY = [{"step": step, "loss": loss, "grad_norm": norm} for step, loss, norm in ROWS]
CSV = lines("{step},{loss},{norm}", "step,loss,grad_norm\n")
CONSOLE = lines(
    "step {step}/1000 | loss {loss} (+nanz)| norm {norm} | 4.2 ms",
    "| batch | 8 |\n",
    "val loss 99\n",
)
TRAINER_STATE = json.dumps(
    {
        "global_step": 1000,
        "log_history": [*_HISTORY, {"step": 1000, "eval_loss": 9, "train_loss": 9}],
    },
    indent=2,
)

LOGS = {
    "CSV": CSV,
    "Lightning": lines(
        "0,{step},{loss},,,{norm}",
        "epoch,step,train_loss_step,train_loss_epoch,val_loss,grad_2.0_norm_total\n",
        "0,{step},,9,9,\n",
    ),
    "W&B": lines(
        '"{step}","{loss}","0","99","{norm}"',
        '"Step","a - train/loss","a - train/loss__MIN","a - train/loss__MAX","a - grad_norm"\n',
    ),
    "Excel": "\ufeffsep=;\r\nMy run;;\r\n;;\r\n"
    + CSV.replace(",", ";").replace(".", ",").replace("\n", "\r\n").upper()
    + ";;\r\n",
    "UTF-16": CSV.replace(",", "\t").encode("utf-16"),
    "aligned": lines("{step:>6}  {loss:>8}  {norm:>8}", "  iter  loss  gnorm\n"),
    "trainer_state": TRAINER_STATE,
    "trainer_state on one line": json.dumps(json.loads(TRAINER_STATE)),
    "columns": json.dumps({name: [row[name] for row in _HISTORY] for name in _HISTORY[0]}),
    "JSON Lines": lines(
        '{{"mode":"train","iter":{step},"stats":{{"loss":{loss},"grad_norm":{norm}}}}}',
        "",
        '{{"mode":"val","iter":{step},"stats":{{"loss":99}}}}\n',
    ),
    "lines with commas": lines('{{"step": {step}, "loss": {loss}, "grad_norm": {norm}}},'),
    "fields with commas": lines('{{"step": {step}, "loss": {loss}, "grad_norm": {norm}, }}'),
    "fenced JSON": f"```json\n// from the last checkpoint\n{TRAINER_STATE}\n```\n",
    "console after JSON settings": f'{{\n "model": "small"\n}}\n{CONSOLE}',
    "an open list": lines(' {{"step": {step}, "loss": {loss}, "grad_norm": {norm}}}, ', "[\n"),
    "a metric a line": lines(
        '{{"step":{step},"loss":{loss}}}\n{{"step":{step},"grad_norm":{norm}}}'
    ),
    "events": events(),
    "tensor events": events(as_tensors=True),
    "console": CONSOLE,
    "terse": lines("s:{step} trl:{loss} lr:0.0001 norm:{norm}", "", "s:{step} tel:99\n"),
    "quoted": lines(
        '[2024-01-02 10:11:12,131][train] {{"update": 0.4, "loss": "{loss}", '
        '"num_updates": "{step}", "gnorm": "{norm}", "loss_scale": "64"}}',
        "",
        '[valid] {{"loss": "99"}}\n',
    ),
    "several words": lines(
        " iteration {step:>8}/ 1000 | lm loss: {loss:E} | loss scale: 1.0 | "
        "grad norm: {norm} | number of nan iterations: 0 |"
    ),
    "coloured": lines(
        "\x1b[32mStep {step:,}\x1b[0m: Loss=\x1b[1mtensor({loss}, device='cuda:0')\x1b[0m, "
        "GradNorm={norm}"
    ),
    "progress bar": lines(
        " 5%|█▌   | {step}/1000 [00:01<00:10, 43.20it/s, loss={loss}, grad_norm={norm}]"
    ).replace("\n", "\r"),
    "notebook": notebook([{"output_type": "stream", "name": "stdout", "text": CONSOLE}]),
    "a row a metric": "".join(
        ",".join([name, *(str(row[name]) for row in _HISTORY)]) + "\n" for name in _HISTORY[0]
    ),
    "printed table": lines("step   loss   gnorm\n{step}   {loss}   {norm}\nSaved"),
    "torn CSV": CSV + "1010,",
    "torn console": CONSOLE + "step 1010/1000 | lo",
    "torn JSON": TRAINER_STATE[:-60],
    "torn events": events() + events()[:50],
}


def write(folder, content, name="log.bin"):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
