"""Drives Eggroll's own job client at HOST:PORT, on three nodes of two GPUs, with files in DIR."""

import io
import sys
import zipfile
from pathlib import Path

from eggroll.config import Config
from eggroll.core.meta_model import CommandURI
from eggroll.deepspeed.client import BaseClient
from eggroll.deepspeed.sdk_client import EggrollClient
from eggroll.deepspeed.submit.client import ContentType, DeepspeedJob

host, port = sys.argv[1].rsplit(":", 1)
folder = Path(sys.argv[2])
config = Config().load_default()
script = str(Path(__file__).with_name("eggroll_train.py"))
summaries = ["rank 0: total 6, part 4", "rank 1: total 6, part 2", "rank 2: total 6, part 4"]

with zipfile.ZipFile(folder / "code.zip", "w", zipfile.ZIP_DEFLATED) as archive:
    archive.write(script, "train.py")


def submit(job, ranks, gate, **changes):
    arguments = dict(
        world_size=ranks,
        command_arguments=[str(folder / gate)],
        files={"notes.txt": script},
        zipped_files={"src": str(folder / "code.zip")},
        options={"eggroll.container.deepspeed.script.path": "src/train.py"},
    )
    return job.submit(**{**arguments, **changes})


def refused(words, job, ranks, **changes):
    try:
        submit(job, ranks, "never", **changes)
    except Exception as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no error about {words}")


class Encoded:
    """Stands for a message that Eggroll's Python package lacks."""

    def __init__(self, data=b""):
        self.data = data

    def SerializeToString(self):
        return self.data

    def ParseFromString(self, data):
        self.data = data


def enough(check, gpus):
    """Only Eggroll's JVM client has this call, so the Python client carries it ready encoded."""
    reply = BaseClient(config, host, port).do_sync_request(
        Encoded(b"\x0a\x09VGPU_CORE\x10%c\x1a%c%s" % (gpus, len(check), check.encode())),
        output_type=Encoded,
        command_uri=CommandURI("v1/cluster-manager/resource/queryClusterResourceInfo"),
    )
    assert reply.data.count(b"HEALTHY") == 3
    return reply.data.startswith(b"\x08\x01")


job = DeepspeedJob(host=host, port=port, config=config)
assert job.query_status().status == ""
ranks = submit(job, 3, "go").processors
assert [rank.status for rank in ranks] == ["RUNNING"] * 3
assert len({rank.serverNodeId for rank in ranks}) == 2
assert job.query_status().status == "ACTIVE"
assert [enough("clusterCheck", 3), enough("clusterCheck", 4)] == [True, False]
assert [enough("nodeCheck", 2), enough("nodeCheck", 3)] == [True, False]

lines = []
followers = job.write_logs_to(rank="2", logging=lines.append)
(folder / "go").touch()
assert job.await_finished() == "FINISHED"
assert [rank.status for rank in job.query_session().processors] == ["FINISHED"] * 3

inline = job.download_job(ranks=[2, 0], content_type=ContentType.MODELS).container_content
assert [zipfile.ZipFile(io.BytesIO(c.content)).read("summary").decode() for c in inline] == summaries[::-2]
job.download_job_to(rank_to_path=lambda rank: str(folder / f"{rank}.zip"))
for rank, summary in enumerate(summaries):
    with zipfile.ZipFile(folder / f"{rank}.zip") as archive:
        assert archive.read("models/summary").decode() == summary
        assert archive.read("logs/stdout.log").startswith(f"joined {rank} gloo".encode())
        assert {"notes.txt", "src/train.py"} <= set(archive.namelist())
job.cleanup()
for follower in followers:
    follower.join()
assert lines == [summaries[2]], lines

refused("already exists", job, 1)
refused("zero ranks", DeepspeedJob("bad", host, port, config), 0)
refused("leaves the job's folder", DeepspeedJob("bad", host, port, config), 1, files={"../x": script})
assert DeepspeedJob("bad", host, port, config).query_status().status == ""

for action in (EggrollClient.stop, EggrollClient.kill):
    client = EggrollClient(config, host, port)
    submit(client, 1, "never")
    assert action(client) == {"session_id": client.session_id, "status": "KILLED"}
    assert enough("clusterCheck", 6)
assert client.get_log(client.session_id, rank="0", logType="stdout") == {"status": "KILLED"}
print("all done")
