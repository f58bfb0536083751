from types import SimpleNamespace

from outlast_api.launch import NodeSettings
from outlast_core.attempt import Attempt
from outlast_core.output.log import RunLog
from outlast_core.planning.layout import Layout
from outlast_runtime import messages
from outlast_runtime.node_duty import NodeDuty


def test_what_a_rank_leaves_on_its_node_lasts_as_long_as_the_run(finished_output, tmp_path):
    folder, sent = tmp_path / "snapshots", []
    names = dict.fromkeys(["token", "address", "node", "machine", "supervisor"], "unused")
    duty = NodeDuty(NodeSettings(**names, snapshot_folder=str(folder)), None, print, None)
    duty.workers, duty.ready = SimpleNamespace(workers=[SimpleNamespace(send=sent.append)]), True
    layout = Layout(dp=1, tp=1, stage_layers=(3,), micro_batch_size=1)
    attempt = Attempt(job=RunLog(str(finished_output)).job, output="unused", layout=layout)

    def scratch_of_attempt(number):
        sent.clear()
        start = {"task": "train", "attempt": attempt, "first_rank": 0, "start": None}
        duty.obey(messages.Start(number=number, **start))
        return sent[0].start.attempt.scratch

    (scratch := scratch_of_attempt(1)).mkdir()
    (scratch / "reference").write_text("kept")
    assert (scratch_of_attempt(2) / "reference").read_text() == "kept"
    duty.sweep()
    assert not folder.exists()
