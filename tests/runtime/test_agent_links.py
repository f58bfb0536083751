from types import SimpleNamespace

from outlast_api.launch import NodeSettings
from outlast_core.data.prepared import PreparedData, PreparedSource, Shard, Version
from outlast_core.planning.layout import Layout
from outlast_core.policy.actions import Launch
from outlast_runtime import messages
from outlast_runtime.agent_links import AgentLinks, Link
from outlast_runtime.log_records import origin
from outlast_runtime.node_duty import NodeDuty
from tests.train.jobs import make_job


def test_a_rank_gets_the_whole_job_though_no_start_lists_its_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(origin, "attempt", origin.attempt)
    version = Version(size=2, stamp="")
    shard = Shard(prefix="tokens/a-shard", tokens=1, bin=version, idx=version)
    data = PreparedData(sequence_length=8, sources=[PreparedSource(field="", shards=[shard])])
    log = SimpleNamespace(job=make_job().model_copy(update={"data": data}), output=str(tmp_path))
    orders, forks = [], []
    agents = AgentLinks(SimpleNamespace(log=log), workers=1, token="unused")
    agents.links["node"] = Link(SimpleNamespace(send=orders.append), "unused")
    layout = Layout(dp=1, tp=1, stage_layers=(3,), micro_batch_size=1)
    agents.carry_out(Launch(1, "train", ("node",), layout, None, (), None, None))
    (start,) = map(messages.encode, orders)
    assert shard.prefix.encode() not in start

    names = dict.fromkeys(["token", "address", "node", "machine", "supervisor"], "unused")
    duty = NodeDuty(NodeSettings(**names, snapshot_folder=str(tmp_path / "s")), None, print, None)
    duty.take_up(SimpleNamespace(workers=1, data=data, output=log.output))
    duty.workers, duty.ready = SimpleNamespace(workers=[SimpleNamespace(send=forks.append)]), True
    duty.obey(messages.decode(start))
    duty.sweep()
    assert forks[0].start.attempt.job == log.job
