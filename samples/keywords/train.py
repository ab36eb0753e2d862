"""Train a keyword spotter on a Speech Commands folder, and export it to ONNX.

    python train.py speech_commands/

Nothing here knows of Voxloom: keywords.toml describes the result to it.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from corpus import RATE, WORDS, clips
from python_speech_features import logfbank
from torch import nn
from torch.nn import functional

FILTERS, STACK = 32, 3  # the network takes three 10 ms frames at a time
SLOT, SLOTS, BATCH = 120, 3, 16  # frames for a clip, clips in a sequence, sequences in a batch
OTHER, UNSCORED = len(WORDS), -100


class Spotter(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(FILTERS * STACK, 64)
        self.lstm = nn.LSTM(64, 96, num_layers=2, batch_first=True, dropout=0.15)
        self.classify = nn.Linear(96, len(WORDS) + 1)

    def logits(self, features, state=None):
        x = (features.clamp(min=0) - 9) / 4  # digital silence has a log energy of -36
        x, state = self.lstm(self.embed(x).relu(), state)
        return self.classify(x), state

    def forward(self, features):
        return self.logits(features)[0].softmax(-1)


def uniform(low, high, *shape):
    return low + (high - low) * torch.rand(shape)


def scene(words, labels, noises):
    """Clips moved, stretched, coloured and mixed with noise, with a target for every frame.

    Log energies are cheap to alter, so the audio is analysed only once.
    """
    n = len(words)
    backwards = torch.rand(n) < 0.12  # a word played backwards is speech, but no keyword
    words = torch.where(backwards[:, None, None], words.flip(1), words)
    labels = torch.where(backwards, OTHER, labels)

    # Put the loudest 0.3 s of each clip at a random place in its slot.
    loudness = functional.avg_pool1d((words / 2).exp().sum(-1)[:, None], 31, 1, 15)
    middle, place = loudness[:, 0].argmax(1, keepdim=True), uniform(30, 70, n, 1)
    since = torch.arange(SLOT) - place
    times = (middle + since * uniform(0.8, 1.25, n, 1)) / (words.shape[1] - 1) * 2 - 1
    bands = torch.linspace(-1, 1, FILTERS)
    warped = bands + uniform(-0.09, 0.09, n, 1) * (1 - bands**4)  # another vocal tract
    grid = torch.stack(torch.broadcast_tensors(warped[:, None], times[..., None]), -1)
    x = functional.grid_sample(words[:, None], grid, align_corners=True)[:, 0]

    colour = functional.interpolate(torch.randn(n, 1, 5), FILTERS, mode="linear")
    x = x + 0.8 * colour + uniform(-3, 2, n, 1, 1)
    noise = noises[torch.randint(len(noises), (n,))][:, torch.arange(SLOT) % noises.shape[1]]
    level = x.amax(1).mean(1) - noise.mean((1, 2)) - uniform(3, 14, n)
    x = torch.logaddexp(x, noise + level[:, None, None])
    hidden = (bands - uniform(-1, 1, n, 1, 1)).abs() < uniform(0, 0.15, n, 1, 1)
    x = torch.where(hidden, x.mean(2, keepdim=True), x)

    # Name the word just after it ends, and only then.
    since = since[:, STACK - 1 :: STACK]
    targets = torch.where((since > 22) & (since < 48), labels[:, None], OTHER)
    unsure = ((since > 12) & (since <= 22)) | ((since >= 48) & (since < 58))
    targets[unsure & (labels != OTHER)[:, None]] = UNSCORED
    return x.reshape(BATCH, -1, FILTERS * STACK), targets.reshape(BATCH, -1)


def train(folder, steps):
    features, labels, quiet = [], [], []
    for word, samples in clips(folder, held_out=False):
        features.append(logfbank(samples, RATE, nfilt=FILTERS).clip(0).astype(np.float32))
        labels.append(WORDS.index(word) if word in WORDS else OTHER)
        quiet.append(word is None)
    features, labels = torch.tensor(np.array(features)), torch.tensor(labels)
    noises = features[torch.tensor(quiet)]

    model, state = Spotter(), None
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, steps, pct_start=0.15)
    weight = torch.tensor([1.0] * len(WORDS) + [0.4])
    for step in range(steps):
        chosen = torch.randint(len(features), (BATCH * SLOTS,))
        x, targets = scene(features[chosen], labels[chosen], noises)
        logits, state = model.logits(x, state)
        loss = functional.cross_entropy(logits.transpose(1, 2), targets, weight)
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        schedule.step()
        # Most sequences carry on from the last batch, as a microphone's stream is never reset.
        carried = torch.rand(BATCH, 1) < 0.8
        state = tuple(part.detach() * carried for part in state)
        if step % 500 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.3f}", flush=True)
    return model.eval()


def export(model, path):
    example = torch.zeros(1, 50, FILTERS * STACK)  # (batch, time, features)
    torch.onnx.export(
        model,
        (example,),
        path,
        input_names=["features"],
        output_names=["scores"],
        dynamic_axes={"features": {1: "time"}, "scores": {1: "time"}},
        dynamo=False,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=10000)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("keywords.onnx"))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    export(train(arguments.folder, arguments.steps), arguments.output)
