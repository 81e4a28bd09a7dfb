"""Writes and reads event files with TensorBoard's own code: write DIR, or read DIR..."""

import sys

# TensorBoard has all that it needs without TensorFlow, which takes long to import.
sys.modules["tensorflow"] = None  # type: ignore[assignment]


def write(folder: str) -> None:
    from tensorboard.summary import Writer

    writer = Writer(folder)
    for step in range(100):
        writer.add_scalar("loss", step / 2, step)
    writer.close()


def read(folder: str) -> None:
    from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
    from tensorboard.util.tensor_util import make_ndarray

    runs = EventMultiplexer(tensor_size_guidance={"scalars": 0}).AddRunsFromDirectory(folder).Reload()
    for run in runs.Runs():
        events = runs.Tensors(run, "loss")
        print(run, len(events), sum(float(make_ndarray(e.tensor_proto)) for e in events))


for argument in sys.argv[2:]:
    {"write": write, "read": read}[sys.argv[1]](argument)
